import math

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.lattice.samples import HMMS, PDFS, build, build_words, random_word_edges, sample_of
from tests.reference import lattice as sums
from tests.reference import words as reference
from tests.words.samples import hypotheses, large_lattices, sausage, small_lattices
from torchext import LatticeBatch, WordLatticeBatch, align, lattice
from torchext.lattice._n_best import n_best_paths

SCALES = {"acoustic_scale": 0.3, "graph_scale": 0.8, "word_penalty": -0.4}


def assert_same_list(found, expected):
    assert [words for words, _ in found] == [words for words, _ in expected]
    assert [score for _, score in found] == pytest.approx([score for _, score in expected], rel=1e-12)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("sum_paths", [False, True])
def test_lists_and_gradients_are_those_of_all_paths(seed, sum_paths, device):
    sample = sample_of(small_lattices(seed), device, seed=seed)
    prior = torch.randn(sample.scores.shape[2], dtype=torch.float64)
    bonus = torch.randn(sample.lattices.num_edges, dtype=torch.float64, requires_grad=True)
    scores = sample.scores.cpu().requires_grad_()
    listed = [
        reference.all_sequences(
            sums.weights(
                scores[item], edges, **SCALES, log_prior=prior, edge_scores=sample.edges_of(bonus, item)
            ),
            edges,
        )
        for item, edges in enumerate(sample.items)
    ]
    assert any(len(paths) > 2 for sequences in listed for paths in sequences.values())
    for n in (1, 5, 40):
        options = {"log_prior": prior.to(device), "edge_scores": bonus.to(device), "sum_paths": sum_paths}
        best = lattice.n_best(scores.to(device), sample.lattices, n, **SCALES, **options)
        assert best.words.shape == (len(listed), n, best.word_lengths.max())
        incoming, total = torch.randn(best.score.shape, dtype=torch.float64), 0
        for item, sequences in enumerate(listed):
            chosen = sorted(sequences, key=lambda words: -sequences[words].max())[:n]
            scored = {w: sequences[w].logsumexp(0) if sum_paths else sequences[w].max() for w in chosen}
            chosen.sort(key=lambda words: -scored[words])
            assert_same_list(hypotheses(best, item), [(words, scored[words].item()) for words in chosen])
            total = total + sum(incoming[item, rank] * scored[words] for rank, words in enumerate(chosen))
        gradients = torch.autograd.grad(best.score, (scores, bonus), incoming.to(device))
        for got, wanted in zip(
            gradients, torch.autograd.grad(total, (scores, bonus), retain_graph=True), strict=True
        ):
            assert_near(got, wanted, 1e-12)


@pytest.mark.parametrize("n", [3, 16, 70])
def test_large_lattices(n, device):
    sample = sample_of(large_lattices(n), device)
    best = lattice.n_best(None, sample.lattices, n, **SCALES)
    summed = lattice.n_best(None, sample.lattices, n, sum_paths=True, **SCALES)
    for item, edges in enumerate(sample.items):
        w = sums.weights(None, edges, **SCALES)
        assert_same_list(hypotheses(best, item), reference.n_best(w, edges, n))
        found = hypotheses(summed, item)
        assert {words for words, _ in found} == {words for words, _ in hypotheses(best, item)}
        assert not (summed.score[item].diff() > 0).any()
        for words, score in found[:: n // 3]:
            assert score == pytest.approx(reference.path_sum(w, edges, words), rel=1e-12)


def test_far_more_than_there_are(device):
    """Lists grow for the one item that needs it. All its sequences' sums then make up the total."""
    items = [sausage([{1: 0.5, 2: 0.3, 0: 0.2}] * count) for count in (1, 9)]
    batch = LatticeBatch.from_lattices(map(build, items)).to(device)
    best = lattice.n_best(None, batch, 20_000, sum_paths=True)
    assert [len(dict(hypotheses(best, item))) for item in range(2)] == [3, 2**10 - 1]
    assert best.score.isfinite().sum(1).tolist() == [3, 2**10 - 1]
    assert best.score.logsumexp(1).tolist() == pytest.approx([0, 0], abs=1e-12)


def test_equal_scores_keep_one_order(device):
    """It is the CPU's, and depends on neither n nor the batch."""
    items = [build([e._replace(graph=0.0, stored=0.0) for e in edges]) for edges in large_lattices(0)]
    whole = lattice.n_best(None, LatticeBatch.from_lattices(items), 200)
    for n in (1, 33, 200):
        best = lattice.n_best(None, LatticeBatch.from_lattices(items[::-1]).to(device), n)
        for item in range(3):
            found = hypotheses(best, 2 - item)
            assert found == hypotheses(whole, item)[:n] and len(dict(found)) == n


@pytest.mark.parametrize("sum_paths", [False, True])
def test_paths_have_the_words_and_the_best_scores(sum_paths, device):
    sample = sample_of([[], *small_lattices(1)], device)
    best, paths = n_best_paths(None, sample.lattices, 7, sum_paths=sum_paths)
    assert_same_bits(best, lattice.n_best(None, sample.lattices, 7, sum_paths=sum_paths))
    assert (paths[best.score == -math.inf] == -1).all()
    for item, edges in enumerate(sample.items):
        w, first = sums.weights(None, edges), int(sample.lattices.edge_offsets[item])
        sequences = reference.all_sequences(w, edges)
        for (words, _), path in zip(hypotheses(best, item), paths[item].tolist(), strict=False):
            path = [edge - first for edge in path if edge >= 0]
            assert path in sums.paths(edges) and reference.words_of(edges, path) == words
            assert w[path].sum() == sequences[words].max()


@pytest.mark.parametrize("sum_paths", [False, True])
def test_impossible_edges_empty_lattices_and_nan(sum_paths, device):
    edges = small_lattices(0)[0]
    sample = sample_of([edges, [], edges, edges], device)
    ruled_out = torch.zeros(3, len(edges), dtype=torch.float64)
    ruled_out[0, ::4] = ruled_out[1] = -math.inf
    ruled_out[2, sums.paths(edges)[0][0]] = math.nan
    bonus = ruled_out.flatten().to(device).requires_grad_()
    best = lattice.n_best(None, sample.lattices, 500, sum_paths=sum_paths, edge_scores=bonus)
    sequences = reference.all_sequences(sums.weights(None, edges) + ruled_out[0], edges)
    assert sequences and {words for words, _ in hypotheses(best, 0)} == set(sequences)
    assert hypotheses(best, 1) == hypotheses(best, 2) == []
    assert best.score[3].isnan().all() and not best.word_lengths[3].any()
    (gradient,) = torch.autograd.grad(best.score, bonus, torch.ones_like(best.score))
    gradient = gradient.view(3, -1)
    assert gradient[0].isfinite().all() and gradient[0].any() and not gradient[0, ::4].any()
    assert not gradient[1].any() and gradient[2].isnan().all()


@pytest.mark.parametrize("sum_paths", [False, True])
def test_aligned_word_lattices(sum_paths, device):
    """They have HMM transitions and edges that cannot be aligned. All sequences together are the lattice."""
    items = [build_words(random_word_edges(seed, 9 + seed)) for seed in range(3)]
    scores = torch.randn(3, 12, PDFS, dtype=torch.float64, device=device, requires_grad=True)
    lattices = lattice.align_edges(scores, WordLatticeBatch.from_lattices(items, HMMS).to(device))
    found = lattice.n_best(scores, lattices, 300, sum_paths=sum_paths, **SCALES).score
    assert found[:, 1].isfinite().any() and found[:, -1].isinf().all()
    if sum_paths:
        pair = found.logsumexp(1), lattice.log_partition(scores, lattices, **SCALES)
    else:
        pair = found[:, 0], lattice.best_path(scores, lattices, **SCALES).score
    assert_near(*pair, 1e-12)
    assert_near(*(torch.autograd.grad(x.sum(), scores)[0] for x in pair), 1e-12)


@pytest.mark.parametrize("sum_paths", [False, True])
def test_it_compiles_as_one_graph_with_the_loss(sum_paths, device):
    def loss(scores, lattices):
        found = lattice.mbr_decode(scores.detach(), lattices)
        best = lattice.n_best(scores, lattices, 4, sum_paths=sum_paths)
        return align.mwer_loss(best.score, best.words, found.words, best.word_lengths, found.word_lengths)

    sample = sample_of(small_lattices(0), device)
    scores = sample.scores.requires_grad_()
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        pair = [
            f(scores, sample.lattices)
            for f in (torch.compile(loss, fullgraph=True, backend="aot_eager"), loss)
        ]
    assert_near(*pair, 1e-12)
    assert_near(*(torch.autograd.grad(x, scores)[0] for x in pair), 1e-12)


def test_it_feeds_the_mwer_loss(device):
    batch = LatticeBatch.from_lattices([build(sausage([{1: 0.6, 2: 0.4}, {3: 0.7, 0: 0.3}]))]).to(device)
    bonus = torch.zeros(4, dtype=torch.float64, device=device, requires_grad=True)
    best = lattice.n_best(None, batch, 6, sum_paths=True, edge_scores=bonus)
    right, length = torch.tensor([[2, 3]], device=device), torch.tensor([2], device=device)
    loss = align.mwer_loss(best.score, best.words, right, best.word_lengths, length)
    loss.backward()
    assert loss.item() == pytest.approx(0.6 + 0.3)
    assert bonus.grad.tolist() == pytest.approx([0.24, -0.24, -0.21, 0.21])


@pytest.mark.parametrize(
    ("n", "error"), [(0, ValueError), (-1, ValueError), (2**24 + 1, ValueError), (2.0, TypeError)]
)
def test_a_bad_n_is_named(n, error):
    with pytest.raises(error, match="n: expected"):
        lattice.n_best(None, sample_of(small_lattices(0)).lattices, n)
