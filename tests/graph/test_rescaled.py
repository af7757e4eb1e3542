"""The two rescaled sweeps of shared graphs: their results, and that they decline what they would lose."""

import math
import random

import pytest
import torch

from tests.checks import assert_near, assert_replays, assert_same_bits
from tests.graph.samples import PDFS, build, mixed_spec, random_spec
from tests.graph.test_sums import compare
from tests.reference import graph as reference
from tests.reference.graph import Spec
from torchext import Graph, GraphBatch, graph
from torchext.structures import _graph_tables
from torchext.structures._graph_tables import GraphTables


@pytest.fixture(autouse=True, params=["tiled", "resident"])
def plan_every_graph(monkeypatch, request):
    monkeypatch.setattr(_graph_tables, "LEAST_ARCS", 1)
    if request.param == "tiled":
        monkeypatch.setattr(_graph_tables, "MOST_SCHEDULED_ARCS", 0)


def was_rescaled(scores, shared, lengths, **options):
    """For each item. Only the sweep of logs reads the ends of the segments, so emptying those shows it."""
    tables = GraphTables(*shared.tensors())
    segments = tables.segments.clone()
    segments[1] = 0
    rows = graph.posteriors(scores, list(tables._replace(segments=segments)), lengths, **options)
    return (rows.flatten(1).nan_to_num().any(1) | (lengths == 0)).tolist()


@pytest.mark.parametrize("items", [1, 7, 37])
@pytest.mark.parametrize("leak", [0.0, 0.1])
def test_totals_and_gradients(device, items, leak):
    spec = mixed_spec(items)
    shared = build(spec).to(device)
    lengths = [9, 0, 1, *(random.Random(item).randint(2, 6) for item in range(items))][:items]
    prior = torch.randn(PDFS + 2)
    scores = (8 * torch.randn(items, 10, PDFS + 2)).to(device)
    for item, length in enumerate(lengths):
        scores[item, length:] = math.nan
    scores[:, :, 2] = math.nan
    scores[0, 3, 4] = -math.inf
    options = {"leaky_hmm": leak, "acoustic_scale": 0.7, "log_prior": prior.to(device)}
    given = torch.tensor(lengths, device=device)
    assert all(was_rescaled(scores, shared, given, **options))

    def expected(item, x):
        return reference.forward(0.7 * (x - prior)[: lengths[item]], spec, leak)[0]

    compare(graph.log_partition(scores.requires_grad_(), shared, given, **options), scores, expected, 2e-6)
    rows = graph.posteriors(scores, shared, given, **options)
    assert rows[0, 3, 4] == 0
    assert not rows[~scores.isfinite()].any()
    assert_same_bits(rows, graph.posteriors(scores, shared, given, **options))


@pytest.mark.parametrize("items", [2, 35])
def test_smbr(device, items):
    spec = mixed_spec(items, 20)
    lengths = [12, *(item % 5 for item in range(1, items))]
    scores = (2 * torch.randn(items, 12, PDFS + 2)).to(device).requires_grad_()
    targets = torch.randint(PDFS + 2, (items, 12))
    arguments = (build(spec).to(device), targets.to(device), torch.tensor(lengths, device=device))

    def expected(item, x):
        return lengths[item] - reference.forward(x[: lengths[item]], spec, targets=targets[item])[1]

    compare(graph.smbr_loss(scores, *arguments, reduction="none"), scores, expected, 3e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_long_items_agree_with_the_sweep_of_logs(device, dtype):
    """Two loops that never meet keep every rounding error to the end."""
    arcs = [(0, 0, 0, -0.1234567, [], 1), (1, 1, 1, -0.1234, [], 1), (1, 1, 2, -9.0, [], 1)]
    item = build(Spec(2, arcs, {0: 0.0, 1: 0.0}, {0: 0.0, 1: 0.0}))
    scores = (0.01 * torch.randn(3, 3, 3000)).to(device, dtype).transpose(1, 2)
    lengths = torch.tensor([3000, 2000, 2999], device=device)
    shared, each = item.to(device), GraphBatch.from_graphs([item] * 3).to(device)
    assert all(was_rescaled(scores, shared, lengths))
    for function in (graph.log_partition, graph.posteriors):
        assert_near(function(scores, shared, lengths), function(scores.double(), each, lengths), 2e-5)


def test_rounding_does_not_add_up_on_scores_that_repeat(device):
    """Each frame's difference is less than half of a code's last place."""
    shared = Graph.from_arcs([0, 1], [0, 1], [0, 1], initial={0: 0, 1: 0}, final={0: 0, 1: 0}).to(device)
    scores = torch.tensor([0, -5e-8], device=device).expand(1, 20_000, 2)
    rows = graph.posteriors(scores, shared, torch.tensor([20_000], device=device))
    assert_near(rows[0], torch.tensor([0, -1e-3]).softmax(0).expand(20_000, 2), 5e-5)


def test_the_small_gradient_of_a_trained_network(device):
    targets = torch.randint(3, (2, 500))
    scores = (torch.randn(2, 500, 3) + 10 * torch.nn.functional.one_hot(targets)).to(device)
    shared = Graph.from_arcs([0] * 3, [0] * 3, range(3), final={0: 0}).to(device)
    rows = graph.posteriors(scores, shared, torch.tensor([500, 500], device=device))
    assert (rows - scores.double().softmax(2)).abs().max() < 1.5e-7


def test_posteriors_sum_to_one_at_any_size_of_arc_score(device):
    scores, lengths = torch.zeros(1, 4, 2, device=device), torch.tensor([4], device=device)
    for score in [13, *range(0, -800, -15)]:
        shared = Graph.from_arcs([0, 0], [0, 0], [0, 1], [score, score - 1], final={0: 0}).to(device)
        expected = torch.tensor([0.0, -1]).softmax(0).expand(1, 4, 2)
        assert_near(graph.posteriors(scores, shared, lengths), expected, 1e-6)


def test_the_largest_scores_and_leak_on_many_states(device):
    states = 1 << 15
    everywhere = dict.fromkeys(range(states), 13.0)
    arcs = (torch.randint(limit, (8 * states,)) for limit in (states, states, 2))
    item = Graph.from_arcs(*arcs, torch.full((8 * states,), 13.0), initial=everywhere, final=everywhere)
    scores, lengths = torch.randn(1, 3, 2, device=device), torch.tensor([3], device=device)
    rows = [graph.posteriors(x, item.to(device), lengths, leaky_hmm=1) for x in (scores, scores.double())]
    assert_near(*rows, 1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("items", [33, 70])
def test_a_graph_so_large_that_two_streams_share_the_batch(items):
    states = 40_000
    everywhere = dict.fromkeys(range(states), -10.0)
    arcs = (torch.randint(limit, (3 * states,)) for limit in (states, states, 50))
    shared = Graph.from_arcs(*arcs, -torch.rand(3 * states), initial=everywhere, final=everywhere).to("cuda")
    scores = torch.randn(items, 6, 50, device="cuda")
    lengths, targets = (
        torch.randint(*limits, device="cuda") for limits in ((1, 7, (items,)), (50, (items, 6)))
    )

    def results(x):
        x = x.detach().requires_grad_()
        rows = [graph.posteriors(x.detach(), shared, lengths, leaky_hmm=leak) for leak in (0.0, 0.1)]
        return [*rows, *torch.autograd.grad(graph.smbr_loss(x, shared, targets, lengths), x)]

    assert all(was_rescaled(scores, shared, lengths))
    for actual, expected in zip(results(scores), results(scores.double()), strict=True):
        assert_near(actual, expected, 1e-5)
    assert_replays(lambda: results(scores), scores)


def test_a_path_that_both_directions_would_lose(device):
    """The second loop starts and ends `depth` behind the first, and wins in between."""
    spec = Spec(2, [(0, 0, 0, 0.0, [], 1), (1, 1, 1, 0.0, [], 1)], {0: 0.0, 1: 0.0}, {0: 0.0, 1: 0.0})
    depths = [10, 400, 500, 620, 640, 800, 5000]
    scores = torch.zeros(len(depths), 80, 2)
    for item, depth in enumerate(depths):
        scores[item, :, 1] = -depth / 20
        scores[item, 20:60, 1] *= -1
        scores[item, 40, 1] += 1
    scores, lengths = scores.to(device).requires_grad_(), torch.full((len(depths),), 80, device=device)
    shared = build(spec).to(device)
    assert was_rescaled(scores, shared, lengths) == [True, True, False, False, False, False, False]
    total = graph.log_partition(scores, shared, lengths)
    compare(total, scores, lambda item, x: reference.forward(x, spec)[0], 1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_any_scale_of_scores_and_graph(device, seed):
    rng = random.Random(seed)
    spec = random_spec(seed, 12, 10)
    gain, shift = [(1, 0), (100, 0), (1000, 0), (1, -600), (1, 12), (1, 300)][seed]
    spec = spec._replace(arcs=[(*arc[:3], gain * arc[3] + shift, *arc[4:]) for arc in spec.arcs])
    leak = rng.choice([0, 1e-5, 1])
    scores = torch.randn(5, 30, PDFS) * torch.tensor([1, 30, 100, 300, 3000])[:, None, None]
    scores, lengths = scores.to(device).requires_grad_(), torch.full((5,), 30, device=device)
    total = graph.log_partition(scores, build(spec).to(device), lengths, leaky_hmm=leak)
    for item in range(5):
        assert_near(total[item], reference.forward(scores[item].detach().cpu().double(), spec, leak)[0], 1e-6)
    compare(total, scores, lambda item, x: reference.forward(x, spec, leak)[0], 1e-5)


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_finite_mask_acts_like_minus_infinity(device, mask):
    shared = build(mixed_spec(0)).to(device)
    scores, lengths = torch.randn(3, 8, PDFS + 1, device=device), torch.tensor([8, 3, 5], device=device)
    masked = (scores < 0) & (scores < scores[:, :, 3:].amax(2, keepdim=True))
    assert all(was_rescaled(scores.masked_fill(masked, mask), shared, lengths))
    rows = graph.posteriors(scores.masked_fill(masked, mask), shared, lengths)
    assert not rows[masked].any()
    assert_near(rows, graph.posteriors(scores.double().masked_fill(masked, -math.inf), shared, lengths), 2e-6)


def test_bad_items_do_not_touch_their_neighbours(device, monkeypatch):
    arcs = [(0, 1, 0, 0.0, [], 1), (1, 0, 1, 0.0, [], 1), (1, 0, 2, -1.0, [], 1)]
    shared = build(Spec(2, arcs, {0: 0.0}, {0: 0.0})).to(device)
    scores = torch.randn(1, 4, 3, device=device).repeat(5, 1, 1)
    scores[1, 0, 1] = scores[2, 1, 1] = math.nan  # on no path, and on one
    scores[3, 2] = -math.inf
    lengths = torch.tensor([4, 4, 4, 4, 3], device=device)
    total = graph.log_partition(scores, shared, lengths)
    assert_near(total[1], total[0], 1e-6)
    assert total[2].isnan()
    assert total[3:].tolist() == [-math.inf, -math.inf]
    rows = graph.posteriors(scores, shared, lengths)
    assert not rows[3:].any()
    assert not rows[0, 0, 1:].any()

    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    with pytest.raises(ValueError, match="expected 0 to 4 frames, got 5"):
        graph.log_partition(scores[:1], shared, lengths[:1] + 1)
    with pytest.raises(ValueError, match="targets: expected a pdf from 0 to 2, got 4"):
        graph.smbr_loss(scores[:1], shared, lengths[None, :4], lengths[:1])
    assert graph.log_partition(scores[:, :0], shared, 0 * lengths).abs().max() < 1e-12
