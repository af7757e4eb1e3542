"""Masks, priors and targets that leave an item fewer paths or none, in each of the sweeps."""

import math

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.graph.samples import PDFS, build, random_spec
from torchext import Alignment, Graph, GraphBatch, graph, lattice

LENGTHS = [7, 9, 4]


@pytest.fixture(params=["small", "general", "tiled"])
def problem(request, device):
    item = build(random_spec(0, 40, 60 if request.param == "small" else 4200))
    graphs = item if request.param == "tiled" else GraphBatch.from_graphs([item] * 3)
    scores = torch.randn(3, 9, PDFS, device=device)
    return scores, graphs.to(device), torch.tensor(LENGTHS, device=device)


def results(scores, graphs, lengths, **options):
    """Each with a row for each item."""
    scores = scores.detach().requires_grad_()
    targets = torch.zeros(scores.shape[:2], dtype=torch.long, device=scores.device)
    totals = [
        graph.log_partition(scores, graphs, lengths, **options),
        graph.log_partition(scores, graphs, lengths, leaky_hmm=0.1, **options),
        graph.smbr_loss(scores, graphs, targets, lengths, reduction="none", **options),
        graph.best_path(scores, graphs, lengths, **options).score,
    ]
    return [
        *totals,
        *(torch.autograd.grad(total.sum(), scores)[0] for total in totals),
        graph.posteriors(scores, graphs, lengths, **options),
        graph.make_lattices(scores, graphs, lengths, beam=1.0, **options).edge_offsets.diff(),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mask", [-1e15, -1e20, "lowest"])
def test_a_huge_mask_acts_like_minus_infinity(problem, dtype, mask):
    """Every path of the second item crosses one."""
    scores, *others = problem
    masked = torch.zeros_like(scores, dtype=torch.bool)
    masked[:, :, 1] = masked[1, 3] = True
    value = torch.finfo(dtype).min if mask == "lowest" else mask
    found = [results(scores.to(dtype).masked_fill(masked, x), *others) for x in (value, -math.inf)]
    assert found[1][0].isfinite().tolist() == [True, False, True]
    for actual, expected in zip(*found, strict=True):
        assert_near(actual, expected, 1e-6)


def test_a_mask_that_float64_resolves_leaves_the_other_frames_right(problem):
    scores, *others = problem
    plain, masked = scores.clone(), scores.clone()
    plain[:, 3], masked[:, 3] = 0, -1e9
    assert_near(graph.posteriors(masked, *others), graph.posteriors(plain, *others), 1e-5)


def test_huge_scores_of_a_graph(device):
    scores, lengths = torch.randn(1, 5, 2, device=device), torch.tensor([5], device=device)
    for final, total, rows in ((-1e20, -math.inf, 0.0), (1e20, math.nan, math.nan)):
        loops = Graph.from_arcs([0, 0], [0, 0], [0, 1], final={0: final}).to(device)
        assert_near(graph.log_partition(scores, loops, lengths), [total], 0)
        assert_near(graph.posteriors(scores, loops, lengths), torch.full((1, 5, 2), rows), 0)


@pytest.mark.parametrize(("scale", "value"), [(0.7, -math.inf), (0.0, -math.inf), (0.7, -1e30)])
def test_a_prior_of_minus_infinity_rules_its_pdf_out(problem, scale, value):
    scores, *others = problem
    prior = torch.randn(PDFS, device=scores.device)
    never = torch.tensor([1], device=scores.device)
    options = {"acoustic_scale": scale, "log_prior": prior.index_fill(0, never, value)}
    expected = results(scores.index_fill(2, never, -math.inf), *others, acoustic_scale=scale, log_prior=prior)
    assert expected[0].isfinite().all()
    for actual, wanted in zip(results(scores, *others, **options), expected, strict=True):
        assert_near(actual, wanted, 1e-6)
    made = graph.make_lattices(scores, *others, beam=0.5, **options)
    assert lattice.log_partition(None, made).isfinite().all()


@pytest.mark.parametrize("wrap", [Alignment, torch.clone])
def test_smbr_takes_what_best_path_gives_an_item_without_a_path(problem, wrap):
    scores, graphs, lengths = problem
    targets = graph.best_path(scores, graphs, lengths).pdfs
    whole = graph.smbr_loss(scores.requires_grad_(), graphs, wrap(targets), lengths, reduction="none")
    targets[1] = -100
    each = graph.smbr_loss(scores, graphs, wrap(targets), lengths, reduction="none")
    assert each[1] == math.inf
    assert_same_bits(each[::2], whole[::2])
    mean = graph.smbr_loss(scores, graphs, wrap(targets), lengths, zero_infinity=True)
    assert_near(mean, whole[::2].sum() / sum(LENGTHS[::2]), 1e-6)
    assert torch.autograd.grad(mean, scores)[0].flatten(1).any(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("frames", "message"), [(5, "alignment of 4 frames.*longer"), (3, "shorter")])
def test_an_alignment_of_the_wrong_length(problem, frames, message, monkeypatch):
    scores, graphs, lengths = problem
    targets = Alignment.stack(Alignment([0] * count) for count in (*LENGTHS[:2], frames)).to(scores.device)
    if frames > LENGTHS[2]:  # a bare tensor's further frames are padding, and an empty item has no alignment
        assert graph.smbr_loss(scores, graphs, targets.pdfs, lengths).isfinite()
        assert graph.smbr_loss(scores, graphs, targets, lengths * (lengths > 4)).isfinite()
    if scores.is_cuda:
        each = graph.smbr_loss(scores, graphs, targets, lengths, reduction="none")
        assert each.isnan().tolist() == [False, False, True]
    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    with pytest.raises(ValueError, match=f"targets: .*{message}.* item 2"):
        graph.smbr_loss(scores, graphs, targets, lengths)
