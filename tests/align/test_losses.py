"""soft_score, expected_risk and mwer_loss."""

import itertools
import math

import pytest
import torch

from tests.align.samples import expected_score, padded, related_pairs
from tests.checks import assert_near
from tests.reference import align as reference
from torchext import align
from torchext.nn import MWERLoss


def assert_soft_scores(expected_of, shapes, dtype, tolerance, device, spread=1.0, **options):
    heights, widths = torch.tensor(shapes).T
    given = (spread * torch.randn(len(shapes), heights.max(), widths.max())).to(dtype)
    exact, similarity = given.double().clone().requires_grad_(), given.to(device).requires_grad_()
    expected = torch.stack(
        [expected_of(item[:n, :m], **options) for item, (n, m) in zip(exact, shapes, strict=True)]
    )
    actual = align.soft_score(similarity, heights.to(device), widths.to(device), **options)
    assert_near(actual, expected, tolerance)
    weights = torch.rand(len(shapes)) + 0.5
    gradients = (
        torch.autograd.grad(y, x, weights.to(y))[0] for y, x in ((actual, similarity), (expected, exact))
    )
    assert_near(*gradients, tolerance)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(("gap_open", "gap_extend"), [(1.5, 0.25), (0.25, 2.0)])
def test_soft_score_counts_each_path_once(local, gap_open, gap_extend, device):
    shapes = list(itertools.product(range(5), range(4)))
    options = {"gap_open": gap_open, "gap_extend": gap_extend, "temperature": 0.8, "local": local}
    assert_soft_scores(reference.soft_score_by_paths, shapes, torch.float64, 1e-13, device, **options)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(
    ("dtype", "temperature", "tolerance"),
    [(torch.float64, 1.0, 1e-10), (torch.float32, 1.0, 2e-7), (torch.float32, 0.002, 2e-7)],
)
def test_soft_score_over_several_stripes(local, dtype, temperature, tolerance, device):
    options = {"gap_open": 3.0, "gap_extend": 0.5, "temperature": temperature, "local": local}
    shapes = [(130, 70), (64, 33), (65, 200), (1, 50)]
    assert_soft_scores(reference.soft_score, shapes, dtype, tolerance, device, spread=3.0, **options)


@pytest.mark.parametrize("local", [False, True])
def test_soft_score_gradcheck(local, device):
    similarity = torch.randn(2, 4, 5, dtype=torch.float64, device=device, requires_grad=True)
    lengths = torch.tensor([4, 2], device=device)
    assert torch.autograd.gradcheck(
        lambda x: align.soft_score(x, lengths, gap_open=0.7, local=local), similarity
    )


@pytest.mark.parametrize("mode", ["global", "local"])
def test_soft_score_falls_to_the_hard_score(mode, device):
    (a,), (b,) = related_pairs([(60, 75)], range(4))
    similarity = torch.where(torch.tensor(a)[:, None] == torch.tensor(b), 2.0, -3.0).double()[None].to(device)
    hard = expected_score(a, b, mode, 2, -3, None, 5, 2)
    for temperature in (1.0, 0.1, 1e-3, 1e-6):
        soft = align.soft_score(
            similarity, gap_open=5, gap_extend=2, temperature=temperature, local=mode == "local"
        )
        # There are fewer than 3^135 paths.
        assert -1e-9 <= soft.item() - hard <= temperature * 135 * math.log(3)


def test_soft_score_with_infinities_and_nan(device):
    similarity = torch.zeros(3, 2, 2, dtype=torch.float64, device=device)
    similarity[0] = -math.inf
    similarity[1, 1, 0] = math.nan
    similarity.requires_grad_()
    # Free gaps give 13 paths, of which 6 have no pair.
    scores = align.soft_score(similarity, gap_open=0.0)
    assert_near(scores, [math.log(6), math.nan, math.log(13)], 1e-14)
    assert_near(align.soft_score(similarity, gap_open=0.0, local=True), [0, math.nan, math.log(6)], 1e-14)
    (gradient,) = torch.autograd.grad(scores.sum(), similarity)
    assert not gradient[0].any() and gradient[1].isnan().any()
    scores = align.soft_score(similarity[::2], gap_open=math.inf)
    assert scores.tolist() == [-math.inf, 0]
    assert torch.autograd.grad(scores.sum(), similarity)[0][::2].tolist() == [
        [[0, 0], [0, 0]],
        [[1, 0], [0, 1]],
    ]


@pytest.mark.parametrize("cost", [1e15, 1e20, torch.finfo(torch.float32).max])
def test_a_huge_cost_on_every_path_means_no_path(cost, device):
    plain = torch.tensor([[0.0, 1, 0], [0, 0, 2]], device=device)
    similarity = torch.stack([plain, plain]).requires_grad_()
    lengths = torch.tensor([3, 2], device=device)
    scores = align.soft_score(similarity, b_lengths=lengths, gap_open=cost)
    scores.sum().backward()
    assert scores.tolist() == [-math.inf, 0]
    assert similarity.grad.tolist() == [[[0, 0, 0], [0, 0, 0]], [[1, 0, 0], [0, 1, 0]]]


def test_soft_score_refuses_bad_arguments():
    similarity = torch.zeros(1, 2, 2)
    with pytest.raises(ValueError, match="temperature: expected a positive number"):
        align.soft_score(similarity, gap_open=1, temperature=0)
    with pytest.raises(ValueError, match="gap_extend: expected a cost of 0 or more"):
        align.soft_score(similarity, gap_open=1, gap_extend=math.nan)
    with pytest.raises(ValueError, match=r"similarity: expected shape \[B, La, Lb\], got \[2, 2\]"):
        align.soft_score(similarity[0], gap_open=1)
    with pytest.raises(TypeError, match="gap_open: expected a number"):
        align.soft_score(similarity, gap_open=torch.ones((), requires_grad=True))


def test_expected_risk(device):
    log_probs, risks = torch.randn(4, 5, dtype=torch.float64) - 900, torch.rand(4, 5, dtype=torch.float64)
    log_probs[1, 2:] = log_probs[2] = -math.inf
    risks[log_probs.isinf()] = math.nan
    expected = list(map(reference.expected_risk, log_probs.tolist(), risks.tolist()))
    log_probs, risks = log_probs.to(device).requires_grad_(), risks.to(device).requires_grad_()
    assert_near(align.expected_risk(log_probs, risks, reduction="none"), expected, 1e-14)
    assert_near(align.expected_risk(log_probs, risks, reduction="sum"), sum(expected), 1e-14)
    loss = align.expected_risk(log_probs, risks)
    assert_near(loss, sum(expected) / 4, 1e-14)
    for gradient in torch.autograd.grad(loss, (log_probs, risks)):
        assert torch.equal(gradient == 0, log_probs.isinf())
    assert align.expected_risk(log_probs[:0], risks[:0]).item() == 0
    assert align.expected_risk(log_probs[:1] * math.nan, risks[:1]).isnan()
    counts = torch.tensor([[1, 3]], device=device)
    assert_near(align.expected_risk(torch.zeros(1, 2, device=device).half(), counts), 2.0, 0)


def test_mwer_loss(device):
    a, b = related_pairs(torch.randint(12, (12, 2)).tolist(), range(4))
    log_probs = torch.randn(3, 4, dtype=torch.float64)
    log_probs[1, 3] = -math.inf
    risks = [[expected_score(a[4 * i + n], b[i], "edit") for n in range(4)] for i in range(3)]
    expected = list(map(reference.expected_risk, log_probs.tolist(), risks))
    (hypotheses, lengths), (references, reference_lengths) = (
        padded(a, torch.int32, device),
        padded(b[:3], torch.int64, device),
    )
    lengths[7] = -100
    log_probs = log_probs.to(device).requires_grad_()
    rest = (hypotheses.view(3, 4, -1), references, lengths.view(3, 4), reference_lengths)
    assert_near(align.mwer_loss(log_probs, *rest, reduction="none"), expected, 1e-14)
    assert_near(MWERLoss()(log_probs, *rest), sum(expected) / 3, 1e-14)
    assert_near(MWERLoss(reduction="sum")(log_probs, *rest), sum(expected), 1e-14)
    assert torch.autograd.gradcheck(lambda x: align.mwer_loss(x, *rest), log_probs)
    with pytest.raises(
        ValueError, match=r"hypotheses: expected shape \[B, N, L\] for log_probs of shape \[3, 2\]"
    ):
        align.mwer_loss(log_probs[:, :2], *rest)
    with pytest.raises(ValueError, match="reduction: expected one of"):
        MWERLoss(reduction="average")


def test_the_expected_alignment_stays_a_probability_at_any_temperature(device):
    similarity = torch.randn(1, 6, 7, device=device, requires_grad=True)
    for temperature in (1e-12, 1e-15, 1e-30):
        score = align.soft_score(similarity, gap_open=1, temperature=temperature)
        assert torch.autograd.grad(score, similarity)[0].max() <= 1


def test_errors_name_the_sentence_and_the_argument():
    shapes = ((2, 4, 3), (2, 3), (2, 4))
    arguments = (torch.zeros(2, 4), *(torch.zeros(shape, dtype=torch.long) for shape in shapes))
    with pytest.raises(ValueError, match=r"reference_lengths: .* got 9 for item 1$"):
        align.mwer_loss(*arguments, torch.tensor([1, 9]))
    with pytest.raises(TypeError, match="reference_lengths: expected a tensor, got list"):
        align.mwer_loss(*arguments, [1, 1])
    with pytest.raises(TypeError, match="a_lengths: expected a tensor, got list"):
        align.soft_score(torch.zeros(1, 3, 4), [3], gap_open=1)
    with pytest.raises(TypeError, match="a: expected only str, only bytes or only lists of int"):
        align.edit_distance([b"ab", torch.tensor([1, 2]).numpy()], [b"ab", b"cd"])
