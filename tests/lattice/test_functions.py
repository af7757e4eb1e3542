"""Totals, posteriors, best paths and per-edge values against the reference."""

import math

import pytest
import torch

from tests.checks import assert_near
from tests.lattice.samples import PDFS, random_edges, random_sample, sample_of
from tests.reference import lattice as reference
from tests.reference.lattice import Edge
from torchext import Lattice, LatticeBatch, lattice

TOLERANCES = {torch.float64: 1e-11, torch.float32: 3e-6}
dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def all_keywords(sample):
    like = {"dtype": sample.scores.dtype, "device": sample.scores.device}
    return {
        "acoustic_scale": 0.3,
        "graph_scale": 0.7,
        "word_penalty": -0.4,
        "log_prior": torch.randn(sample.scores.shape[2]).to(**like),
        "edge_scores": torch.randn(sample.lattices.num_edges).to(**like),
    }


def reference_weights(sample, keywords, stored=False):
    for item, edges in enumerate(sample.items):
        own = {name: x.cpu().double() if torch.is_tensor(x) else x for name, x in keywords.items()}
        if "edge_scores" in own:
            own["edge_scores"] = sample.edges_of(own["edge_scores"], item)
        yield reference.weights(None if stored else sample.scores[item].cpu().double(), edges, **own), edges


@dtypes
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("stored", [False, True])
def test_totals_and_posteriors(device, dtype, seed, stored):
    sample = random_sample(seed, device=device, dtype=dtype)
    keywords = all_keywords(sample)
    if stored:
        del keywords["log_prior"]
    scores = None if stored else sample.scores
    weights = list(reference_weights(sample, keywords, stored))
    totals = lattice.log_partition(scores, sample.lattices, **keywords)
    assert totals.dtype == (torch.float64 if stored else dtype)
    assert_near(totals, torch.stack([reference.forward(*item)[0] for item in weights]), TOLERANCES[dtype])

    by_edge = [reference.edge_posteriors(*item) for item in weights]
    assert_near(
        lattice.edge_posteriors(scores, sample.lattices, **keywords), torch.cat(by_edge), TOLERANCES[dtype]
    )
    if not stored:
        dense = [
            reference.scatter(p, edges, *scores.shape[1:])
            for p, edges in zip(by_edge, sample.items, strict=True)
        ]
        assert_near(
            lattice.posteriors(scores, sample.lattices, **keywords), torch.stack(dense), TOLERANCES[dtype]
        )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("stored", [False, True])
def test_best_path_is_the_best_of_all_paths(device, seed, stored):
    sample = random_sample(seed, device=device)
    keywords = all_keywords(sample) | {"log_prior": None}
    best = lattice.best_path(None if stored else sample.scores, sample.lattices, **keywords)
    most_words = 0
    for item, (w, edges) in enumerate(reference_weights(sample, keywords, stored)):
        paths = reference.paths(edges)
        most_words = max(most_words, *(sum(edges[index].word != 0 for index in path) for path in paths))
        path = max(paths, key=lambda path: w[path].sum())
        pdfs, words, frames = [], [], []
        for edge in (edges[index] for index in path):
            if edge.word:
                words.append(edge.word)
                frames.append(len(pdfs))
            pdfs += edge.pdfs
        padding = [0] * (best.words.shape[1] - len(words))
        assert_near(best.score[item], w[path].sum(), 1e-12)
        assert best.pdfs[item].tolist() == pdfs + [-100] * (best.pdfs.shape[1] - len(pdfs))
        assert best.words[item].tolist() == words + padding
        assert best.word_frames[item].tolist() == frames + padding
        assert best.word_lengths[item] == len(words)
    assert best.words.shape[1] == most_words
    assert best.pdfs.shape[1] == (40 if stored else sample.scores.shape[1])


def test_best_path_takes_the_lower_edge_in_a_tie(device):
    edges = [Edge(0, 1, [pdf % PDFS], [1], word=pdf) for pdf in range(3, 200)]
    sample = sample_of([edges], device)
    best = lattice.best_path(torch.zeros_like(sample.scores), sample.lattices)
    assert best.words.tolist() == [[3]]


@pytest.mark.parametrize("seed", range(4))
def test_edge_accuracies_are_means_over_paths(device, seed):
    sample = random_sample(seed, device=device)
    keywords = all_keywords(sample)
    rules = {"silence_phones": [1], "one_silence_class": bool(seed % 2)}
    actual = lattice.edge_accuracies(sample.scores, sample.lattices, sample.targets, **keywords, **rules)
    for item, (w, edges) in enumerate(reference_weights(sample, keywords)):
        pdfs, phones = sample.targets.pdfs[item].tolist(), sample.targets.phones[item].tolist()
        correct = reference.judge(edges, pdfs, phones, "pdf", **rules)[0]
        paths = [(path, w[path].sum(), correct[path].sum()) for path in reference.paths(edges)]
        expected = torch.zeros_like(w)
        for index in range(len(edges)):
            if through := [(score, count) for path, score, count in paths if index in path]:
                path_scores, counts = torch.tensor(through).unbind(1)
                expected[index] = path_scores.softmax(0) @ counts
        assert_near(sample.edges_of(actual, item), expected, 1e-11)


@dtypes
def test_edge_sums_and_their_transpose(device, dtype):
    sample = random_sample(5, device=device, dtype=dtype)
    keywords = all_keywords(sample)
    x = sample.scores.cpu().double() - keywords["log_prior"].cpu().double()
    expected = torch.cat([reference.edge_sums(x[item], edges) for item, edges in enumerate(sample.items)])
    assert_near(
        lattice.edge_acoustic_scores(sample.scores, sample.lattices, **keywords), expected, TOLERANCES[dtype]
    )

    values = keywords["edge_scores"]
    dense = [
        reference.scatter(sample.edges_of(values, i), edges, 40, 12) for i, edges in enumerate(sample.items)
    ]
    assert_near(lattice.scatter_edges(values, sample.lattices, 12), torch.stack(dense), TOLERANCES[dtype])


def test_scatter_keeps_tiny_huge_and_nan_values(device):
    edges = [Edge(0, 1, [pdf], [1]) for pdf in range(4)]
    values = torch.tensor([1e-30, 1e30, math.nan, -math.inf], device=device)
    dense = lattice.scatter_edges(values, sample_of([edges], device).lattices, 4)
    torch.testing.assert_close(dense[0, 0], values, rtol=0, atol=0, equal_nan=True)


def fan(widths, degree):
    """Layers of states. Each state is entered `degree` times, and the start also reaches it directly."""
    edges, previous, count = [], [0], 1
    for depth, width in enumerate([*widths, 1], 1):
        layer = list(range(count, count + width))
        pairs = [(previous[(7 * state + k) % len(previous)], state) for state in layer for k in range(degree)]
        pairs += [(state, layer[state % width]) for state in previous]
        edges += [Edge(s, t, [(s + 3 * t + k) % PDFS], [1], -(k % 5) / 2) for k, (s, t) in enumerate(pairs)]
        edges.append(Edge(0, layer[-1], [depth % PDFS] * depth, [1] * depth, 2.0 * depth))
        previous, count = layer, count + width
    return edges


@dtypes
@pytest.mark.parametrize(
    ("widths", "degree"),
    [([3, 5], 3), ([70, 9], 4), ([65, 66], 15), ([9, 10], 17), ([2, 3], 129), ([1100, 1100, 300], 1)],
    ids=["narrow", "medium", "two-rounds", "wide", "beyond-a-warp", "beyond-the-window"],
)
@pytest.mark.parametrize("portable", ["0", pytest.param("1", marks=pytest.mark.cuda)])
def test_every_degree_and_width(device, dtype, widths, degree, portable, monkeypatch):
    monkeypatch.setenv("TORCHEXT_PORTABLE", portable)
    sample = sample_of([fan(widths, degree), random_edges(0, 5)], device, dtype)
    weights = list(reference_weights(sample, {}))
    expected = torch.cat([reference.edge_posteriors(*item) for item in weights])
    assert_near(lattice.edge_posteriors(sample.scores, sample.lattices), expected, TOLERANCES[dtype])

    w, edges = weights[0]
    pdfs, phones = sample.targets.pdfs[0].tolist(), sample.targets.phones[0].tolist()
    accuracy = reference.forward(w, edges, reference.judge(edges, pdfs, phones, "pdf")[0])[1]
    stats = lattice.smbr_loss(sample.scores, sample.lattices, sample.targets, return_stats=True)[1]
    assert_near(stats.correct[0], accuracy, TOLERANCES[dtype])
    best = reference.forward(1e9 * w, edges)[0] / 1e9
    assert_near(lattice.best_path(sample.scores, sample.lattices).score[0], best, 1e-6)


def test_no_path(device):
    cut = [Edge(0, 1, [1], [1]), Edge(2, 3, [1], [1])]
    sample = sample_of([[], cut, random_edges(0, 5), random_edges(1, 5)], device)
    sample.scores[2, 3] = -math.inf
    scores = sample.scores.requires_grad_()
    totals = lattice.log_partition(scores, sample.lattices)
    best = lattice.best_path(scores, sample.lattices)
    assert sample.lattices.lengths.tolist() == [0, 0, 5, 5]
    for value in (totals, best.score):
        assert value.tolist()[:3] == [-math.inf] * 3
        gradient = torch.autograd.grad(value.sum(), scores)[0]
        assert not gradient[:3].any()
        assert_near(gradient[3].sum(), 5, 1e-12)
    assert (best.pdfs[:3] == -100).all()
    assert best.word_lengths[:3].tolist() == [0, 0, 0]
    assert not lattice.posteriors(scores, sample.lattices)[:3].any()
    first = sample.lattices.edge_offsets[3]
    assert not lattice.edge_posteriors(scores, sample.lattices)[:first].any()
    assert not lattice.edge_accuracies(scores, sample.lattices, sample.targets)[:first].any()


def test_an_impossible_score_stays_impossible_at_scale_zero(device):
    edges = [Edge(0, 1, [0], [1]), Edge(0, 1, [1], [1]), Edge(0, 1, [2], [1], -math.inf)]
    sample = sample_of([edges], device)
    sample.scores[0, 0, 0] = -math.inf
    actual = lattice.edge_posteriors(sample.scores, sample.lattices, acoustic_scale=0.0, graph_scale=0.0)
    assert actual.tolist() == [0, 1, 0]


def test_nan_on_a_dead_end_is_not_used(device):
    sample = sample_of([[Edge(0, 1, [3], [1]), Edge(0, 2, [4], [1])]], device)
    sample.scores[0, 0, 3] = math.nan
    assert lattice.log_partition(sample.scores, sample.lattices) == sample.scores[0, 0, 4]
    assert lattice.edge_posteriors(sample.scores, sample.lattices).tolist() == [0, 1]


def test_unsupported_gradients_raise(device):
    sample = random_sample(0, device=device)
    prior = torch.zeros(PDFS + 2, device=device, requires_grad=True)
    for function in (lattice.log_partition, lattice.posteriors, lattice.edge_acoustic_scores):
        with pytest.raises(RuntimeError, match="gradient of log_prior is not supported"):
            function(sample.scores, sample.lattices, log_prior=prior).sum().backward()
    with pytest.raises(RuntimeError, match="gradient of edge_accuracies is not supported"):
        lattice.edge_accuracies(
            sample.scores.requires_grad_(), sample.lattices, sample.targets
        ).sum().backward()


def test_a_nan_in_the_incoming_gradient_stays_in_its_item(device):
    lattices = LatticeBatch.from_lattices([Lattice.from_paths([[0], [1]])] * 2).to(device)
    scores = torch.zeros(2, 1, 2, device=device, requires_grad=True)
    incoming = torch.tensor([math.nan, 0, 1, 0], device=device)
    gradient = torch.autograd.grad(lattice.edge_posteriors(scores, lattices), scores, incoming)[0]
    assert gradient[0].isnan().all()
    assert_near(gradient[1, 0], [0.25, -0.25], 1e-6)


def test_thousands_of_unlikely_paths_add_up(device):
    count, gap = 50_000, 16.7
    item = Lattice.from_edges(
        [0] * (count + 1), [1] * (count + 1), [[0]] + [[1]] * count, [0] + [-gap] * count
    )
    actual = lattice.posteriors(
        torch.zeros(1, 1, 2, device=device), LatticeBatch.from_lattices([item]).to(device)
    )
    assert_near(actual[0, 0], torch.tensor([0, math.log(count) - gap], dtype=torch.float64).softmax(0), 1e-6)
