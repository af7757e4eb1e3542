"""Totals, posteriors, losses and best paths against the reference, and against PyTorch's CTC."""

import io
import math

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.graph.samples import PDFS, build, random_spec
from tests.reference import graph as reference
from tests.reference.graph import Spec
from torchext import Graph, GraphBatch, graph, lattice, nn

dtypes = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-5)], ids=str
)
LENGTHS = [9, 0, 23, 1]


def problem(seed, device, dtype=torch.float64, lengths=LENGTHS, **sizes):
    specs = [random_spec(10 * seed + item, **sizes) for item in range(len(lengths))]
    scores = (3 * torch.randn(len(lengths), max(lengths) + 1, PDFS + 1)).to(device, dtype).requires_grad_()
    return (
        specs,
        GraphBatch.from_graphs(map(build, specs)).to(device),
        scores,
        torch.tensor(lengths, device=device),
    )


def compare(actual, scores, expected_of, tolerance, **options):
    """Values and gradients. `expected_of` takes an item's index and its rows."""
    x = scores.detach().cpu().double().requires_grad_()
    expected = torch.stack([expected_of(item, x[item]) for item in range(len(x))])
    incoming = torch.randn(len(x))
    assert_near(actual, expected, tolerance)
    gradient = torch.autograd.grad(actual, scores, incoming.to(actual))[0]
    assert_near(gradient, torch.autograd.grad(expected, x, incoming.double())[0], tolerance, **options)


@dtypes
@pytest.mark.parametrize("leak", [0.0, 0.2])
@pytest.mark.parametrize(("states", "extra"), [(5, 6), (3, 300), (140, 200)])
def test_mmi_and_posteriors(device, dtype, tolerance, leak, states, extra):
    specs, numerators, scores, lengths = problem(0, device, dtype, states=states, extra=extra)
    shared = random_spec(99, states, 3 * extra)
    prior = torch.randn(PDFS + 1)
    options = {"leaky_hmm": leak, "acoustic_scale": 0.6, "log_prior": prior.to(device)}
    denominator = build(shared).to(device)

    def expected(item, x):
        x = 0.6 * (x - prior)[: LENGTHS[item]]
        return reference.forward(x, shared, leak)[0] - reference.forward(x, specs[item])[0]

    compare(
        graph.mmi_loss(scores, denominator, numerators, lengths, reduction="none", **options),
        scores,
        expected,
        tolerance,
        least_row=1,  # a small row is a difference of posteriors that are ten times the largest
    )
    gradient = torch.autograd.grad(
        graph.log_partition(scores, denominator, lengths, **options).sum(), scores
    )[0]
    assert_near(0.6 * graph.posteriors(scores, denominator, lengths, **options), gradient, tolerance)


@dtypes
@pytest.mark.parametrize(("states", "extra"), [(5, 6), (3, 300)])
def test_smbr(device, dtype, tolerance, states, extra):
    specs, graphs, scores, lengths = problem(1, device, dtype, states=states, extra=extra)
    targets = torch.randint(PDFS, (4, 23))

    def expected(item, x):
        return (
            LENGTHS[item] - reference.forward(0.4 * x[: LENGTHS[item]], specs[item], targets=targets[item])[1]
        )

    loss = graph.smbr_loss(scores, graphs, targets.to(device), lengths, acoustic_scale=0.4, reduction="none")
    compare(loss, scores, expected, tolerance, least_row=1)  # a small row is a difference of accuracies


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_graphs_on_both_sides_of_what_fits_shared_memory(device, dtype):
    specs = [
        random_spec(0, states, extra)
        for states, extra in [(3, 2), (40, 90), (1100, 300), (3, 200), (300, 4000)]
    ]
    graphs = GraphBatch.from_graphs(map(build, specs)).to(device)
    scores = torch.randn(PDFS, 9, 5).to(device, dtype).permute(2, 1, 0)
    lengths = torch.full((5,), 9, device=device)
    expected = [reference.forward(x.cpu().double(), spec)[0] for x, spec in zip(scores, specs, strict=True)]
    assert_near(graph.log_partition(scores, graphs, lengths), torch.stack(expected), 1e-6)
    # At this scale the sum is its largest term.
    best = graph.best_path(scores, graphs, lengths, acoustic_scale=1e9).score
    assert_near(best, graph.log_partition(scores.double(), graphs, lengths, acoustic_scale=1e9), 1e-6)


def test_a_huge_prior_cancels_a_huge_score(device):
    _, graphs, scores, lengths = problem(0, device)
    prior = torch.zeros(PDFS + 1, dtype=torch.float64, device=device)
    plain, huge = scores.detach().clone(), scores.detach().clone()
    plain[:, :, 1], huge[:, :, 1], prior[1] = 0, -1e30, -1e30
    assert_near(
        graph.posteriors(huge, graphs, lengths, log_prior=prior),
        graph.posteriors(plain, graphs, lengths),
        1e-12,
    )


def test_a_state_with_far_more_arcs_than_the_others(device):
    spec = random_spec(0, 300, 0)
    spec.arcs.extend((*pair, s % PDFS, -s / 50, [], 1) for s in range(300) for pair in ((s, 0), (0, s)))
    scores = torch.randn(1, 6, PDFS, dtype=torch.float64, device=device, requires_grad=True)
    total = graph.log_partition(scores, build(spec).to(device), torch.tensor([6], device=device))
    compare(total, scores, lambda item, x: reference.forward(x, spec)[0], 1e-11)


def test_a_graph_and_scores_too_large_for_shared_memory(device):
    states = 20_000
    ring = Graph.from_arcs(
        range(states), [*range(1, states), 0], range(states), initial={19_998: 0.0}, final={2: -1.0}
    )
    scores = torch.randn(1, 4, states, device=device)
    pdfs = [19_998, 19_999, 0, 1]
    arguments = (scores, ring.to(device), torch.tensor([4], device=device))
    assert_near(graph.log_partition(*arguments)[0], scores[0, range(4), pdfs].sum() - 1, 1e-6)
    assert graph.best_path(*arguments).pdfs.tolist() == [pdfs]


@pytest.mark.parametrize("seed", range(4))
def test_best_paths_and_lattices_against_all_paths(device, seed):
    lengths = [5, 0, 6, 1]
    specs, graphs, scores, given = problem(seed, device, lengths=lengths)
    options = {"acoustic_scale": 0.5, "log_prior": torch.randn(PDFS + 1, dtype=torch.float64, device=device)}
    best = graph.best_path(scores, graphs, given, **options)
    wide, narrow, alone = (
        graph.make_lattices(scores, graphs, given, beam=beam, **options) for beam in (math.inf, 2.5, 0)
    )
    assert_near(
        lattice.log_partition(scores, wide, **options),
        graph.log_partition(scores, graphs, given, **options),
        1e-12,
    )
    assert_near(lattice.log_partition(None, alone, acoustic_scale=0.5), best.score, 1e-12)
    through_lattice = lattice.best_path(scores, narrow, **options)
    pruned = lattice.log_partition(scores, narrow, **options)

    for item, spec in enumerate(specs):
        paths = reference.paths(0.5 * (scores[item, : lengths[item]] - options["log_prior"]), spec)
        top, arcs = max(paths)
        spoken = [(word, t) for t, arc in enumerate(arcs) for word in arc[4]]
        assert_near(best.score[item], top, 1e-12)
        for found in (best, through_lattice):
            assert found.pdfs[item].tolist() == [arc[2] for arc in arcs] + [-100] * (7 - lengths[item])
            assert found.words[item, : found.word_lengths[item]].tolist() == [word for word, _ in spoken]
        assert best.word_frames[item, : len(spoken)].tolist() == [t for _, t in spoken]

        kept = {(t, id(arc)) for score, taken in paths if score >= top - 2.5 for t, arc in enumerate(taken)}
        inside = [score for score, taken in paths if all((t, id(arc)) in kept for t, arc in enumerate(taken))]
        if lengths[item]:
            assert_near(pruned[item], torch.tensor(inside, dtype=torch.float64).logsumexp(0), 1e-12)


@pytest.mark.parametrize("blank", [0, 4])
@pytest.mark.parametrize("gain", [1, 60])
def test_ctc_is_pytorchs(device, blank, gain):
    """With repeats, an empty transcript and an infeasible one. A gain of 60 would underflow probabilities."""
    lengths, counts = torch.tensor([400, 17, 9, 5, 0, 300]), torch.tensor([150, 0, 4, 5, 0, 1])
    targets = (torch.randint(1, 5, (6, 150)) + blank) % 5
    targets[3, :2] = 2
    logits = (gain * torch.randn(6, 400, 5)).to(device).requires_grad_()
    graphs = graph.ctc_graphs(targets.to(device), counts.to(device), blank)
    loss = -graph.log_partition(logits.log_softmax(2), graphs, lengths.to(device))
    assert loss[3] == math.inf

    def expected(item, x):
        x = x.log_softmax(1)[:, None]
        arguments = (targets[item, None], lengths[item, None], counts[item, None], blank, "sum", True)
        return torch.nn.functional.ctc_loss(x, *arguments)

    compare(loss.nan_to_num(posinf=0), logits, expected, 5e-5)
    pdfs = graph.best_path(logits, graphs, lengths.to(device)).pdfs.cpu()
    for item in (0, 1, 2, 5):
        runs = pdfs[item, : lengths[item]].unique_consecutive()
        assert runs[runs != blank].tolist() == targets[item, : counts[item]].tolist()
    assert (pdfs[3] == -100).all()


def test_no_path_nan_and_reductions(device):
    chain = Spec(
        3, [(0, 1, 1, 0.0, [], 1), (1, 2, 2, 0.0, [], 1), (0, 0, 3, -math.inf, [], 1)], {0: 0.0}, {2: 0.0}
    )
    numerators = GraphBatch.from_graphs(map(build, [chain, chain, Spec(0, [], {}, {})])).to(device)
    denominator = build(random_spec(0)).to(device)
    scores = torch.randn(3, 4, PDFS, device=device, requires_grad=True)
    lengths = torch.tensor([2, 4, 3], device=device)
    each = graph.mmi_loss(scores, denominator, numerators, lengths, reduction="none")
    assert (each == math.inf).tolist() == [False, True, True]
    assert graph.mmi_loss(scores, denominator, numerators, lengths) == math.inf
    mean = nn.LatticeFreeMMILoss(zero_infinity=True)(scores, denominator, numerators, lengths)
    assert_near(mean, each[0] / 2, 1e-6)
    assert (~torch.autograd.grad(each.sum(), scores)[0].flatten(1).any(1)).tolist() == [False, True, True]
    assert graph.make_lattices(scores, numerators, lengths).lengths.tolist() == [2, 0, 0]

    poisoned = scores.detach().clone()
    poisoned[:, :, 3] = poisoned[:, 1, 1] = math.nan  # on no path
    assert_same_bits(
        graph.posteriors(poisoned, numerators, lengths), graph.posteriors(scores, numerators, lengths)
    )
    poisoned[0, 1, 2] = math.nan
    assert graph.log_partition(poisoned, numerators, lengths).isnan().tolist() == [True, False, False]
    assert graph.best_path(poisoned, numerators, lengths).score.isnan().tolist() == [True, False, False]
    with pytest.raises(ValueError, match=r"expected a finite best path.*got nan for item 0"):
        graph.make_lattices(poisoned, numerators, lengths)


def test_bad_arguments(device, monkeypatch):
    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    specs, graphs, scores, lengths = problem(0, device)
    labels = torch.ones(4, 2, dtype=torch.long, device=device)
    counts = labels[:, 0]
    keyed = GraphBatch.from_graphs(map(build, specs), "abcd").to(device)
    for call, message in [
        (lambda: graph.log_partition(scores[:3], graphs, lengths[:3]), "graphs: expected 3 graphs.*got 4"),
        (
            lambda: graph.log_partition(scores, graphs, lengths[:3]),
            r"lengths: expected shape \[4\], got \[3\]",
        ),
        (
            lambda: graph.log_partition(scores[:, :, :2], keyed, lengths),
            "expected at least 6 pdfs.*got 2. That graph .*'[abcd]'",
        ),
        (
            lambda: graph.log_partition(scores[:, :20], keyed, lengths),
            r"0 to 20 frames, got 23 for item 2 \('c'\)",
        ),
        (
            lambda: graph.log_partition(scores, graphs, lengths, leaky_hmm=-1e-9),
            "leaky_hmm: expected a finite.*got -1e-09",
        ),
        (
            lambda: graph.smbr_loss(scores, graphs, labels, lengths),
            "the alignment is shorter than its length",
        ),
        (lambda: graph.make_lattices(scores, graphs, lengths, beam=-1), "beam: expected 0 or more"),
        (
            lambda: graph.ctc_graphs(labels, counts, blank=1),
            "targets: expected a label .* not the blank, got 1",
        ),
        (lambda: graph.ctc_graphs(labels, 3 * counts), "target_lengths: expected 0 to 2, got 3"),
        (
            lambda: graph.best_path(scores, graph.ctc_graphs(9 * labels, counts), lengths),
            "more than 9 pdfs, got 7",
        ),
        (lambda: Graph.from_arcs([0], [2**30], [0], final={}), "expected at most 67108864 states"),
        (lambda: Graph.from_arcs([0], [1], [0], final={1: 0}).for_chunks(), "got one with none of 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_graph_shows_its_arcs():
    item = Graph.from_arcs([0, 1], [1, 2], [7, 3], [-1.0, -2.0], final={2: 0.0})
    item.scores.zero_()
    shown = [column.tolist() for column in (item.sources, item.targets, item.pdfs, item.scores)]
    assert shown == [[0, 1], [1, 2], [7, 3], [-1.0, -2.0]]
    assert item.num_pdfs == 8


def test_storing(device):
    specs, graphs, scores, lengths = problem(0, device)
    for value in (build(specs[0]).for_chunks().to(device), graphs):
        file = io.BytesIO()
        torch.save(value, file)
        file.seek(0)
        loaded = torch.load(file, weights_only=True).to(device)
        assert_same_bits(
            tuple(graph.best_path(scores, loaded, lengths)), tuple(graph.best_path(scores, value, lengths))
        )
