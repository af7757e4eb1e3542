import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.attention.compare import DTYPES, randn
from tests.checks import assert_near, assert_same_bits
from tests.reference import attention as reference
from torchext import attention


def check(logits, beam_scores, k, *, exact=False, **options):
    """With `exact`, no two different scores are within rounding, so the indices must be the reference's."""
    scores, parents, tokens = attention.beam_step(logits, beam_scores, k, **options)
    expected = reference.beam_step(logits.double(), beam_scores.double(), k, **options)
    tolerance = 1e-12 if logits.dtype == torch.float64 else 1e-6
    # The error of a log probability does not shrink with its size.
    assert_near(scores, expected[0], tolerance, least_row=1)
    if exact:
        assert_same_bits((parents, tokens), expected[1:])
    assert ((tokens >= 0) & (tokens < logits.shape[2])).all()
    flat = parents * logits.shape[2] + tokens
    every = reference.candidate_scores(logits.double(), beam_scores.double(), **options)
    assert_near(scores, every.flatten(1).gather(1, flat), tolerance, least_row=1)
    assert not (scores[:, 1:] > scores[:, :-1]).any()
    assert (flat.diff() > 0)[scores[:, 1:] == scores[:, :-1]].all()
    return scores, parents, tokens


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("beams", "vocabulary"), [(1, 1), (3, 7), (2, 512), (5, 513), (4, 9001), (600, 3)])
def test_sizes(dtype, beams, vocabulary, device):
    logits = 3 * randn(3, beams, vocabulary, dtype=dtype, device=device)
    for k in {min(k, beams * vocabulary) for k in (1, 5, 64, 512, 513, 10**6)}:
        scores, parents, _ = check(logits, randn(3, beams, device=device), k)
        assert (scores.dtype, parents.dtype) == (torch.promote_types(dtype, torch.float32), torch.int64)


@pytest.mark.parametrize("k", [5, 64, 512])
def test_a_million_tokens(k, device):
    check(randn(1, 2, 1_000_000, device=device), randn(1, 2, device=device), k)


@pytest.mark.parametrize("k", [1, 7, 64, 600])
@pytest.mark.parametrize("normalize", [True, False])
def test_ties_go_to_the_lower_index(k, normalize, device):
    """The rows are equal, and start at different alignments."""
    for levels in (1, 3, 2000):
        row = torch.randint(levels, (2, 1, 10007), device=device) / 4
        check(row.repeat(1, 5, 1), torch.zeros(2, 5, device=device), k, normalize=normalize, exact=True)


@pytest.mark.parametrize("direction", [1, -1])
def test_sorted_logits(direction, device):
    logits = direction * torch.arange(3 * 12000.0, device=device).view(1, 3, -1)
    check(logits, torch.zeros(1, 3, device=device), 64, normalize=False, exact=True)


@pytest.mark.parametrize("shape", [(), (3000,), (4, 1), (2, 1, 3000), (2, 4, 3000)], ids=str)
@pytest.mark.parametrize("k", [6, 700])
def test_banned_tokens_still_count_in_the_softmax(shape, k, device):
    logits = randn(2, 4, 3000, dtype=torch.float64, device=device)
    check(logits, logits[:, :, 0], k, banned=torch.rand(shape, device=device) < 0.5, exact=True)


@pytest.mark.parametrize("k", [4, 30, 600])
def test_dead_and_finished_hypotheses_ignore_their_logits(k, device):
    logits = randn(3, 4, 1500, dtype=torch.float64, device=device)
    beam_scores = torch.tensor(
        [[0, -math.inf, -7, -math.inf], [-math.inf] * 4, [-1, -1, -3, -2]], device=device
    )
    finished = torch.tensor([[0, 1, 1, 0], [0, 1, 0, 0], [1, 1, 1, 1]], device=device).bool()
    logits[finished | beam_scores.isinf()] = math.nan
    banned = torch.arange(1500, device=device) % 2 == 0
    scores, parents, tokens = check(
        logits, beam_scores, k, banned=banned, finished=finished, eos=700, exact=True
    )
    assert (scores[2, :4].tolist(), parents[2, :4].tolist()) == ([-1, -1, -2, -3], [0, 1, 3, 2])
    assert (tokens[2, :4] == 700).all()


@pytest.mark.parametrize("k", [4, 600])
@pytest.mark.parametrize("kind", [list, tuple, torch.tensor])
def test_with_several_end_tokens_a_finished_hypothesis_stays_one_candidate(k, kind, device):
    logits = randn(1, 3, 1500, dtype=torch.float64, device=device)
    logits[0, 1, [9, 1400]] = torch.tensor([21, 20], dtype=torch.float64, device=device)
    beam_scores = torch.tensor([[0.0, -1, -0.5]], device=device)
    finished = torch.tensor([[True, False, True]], device=device)
    found = attention.beam_step(logits, beam_scores, k, finished=finished, eos=kind([1400, 9, 700]))
    assert (found.parents[0, :4].tolist(), found.tokens[0, :4].tolist()) == (
        [0, 2, 1, 1],
        [1400, 1400, 9, 1400],
    )
    assert_same_bits(tuple(found), check(logits, beam_scores, k, finished=finished, eos=1400, exact=True))


def test_logits_of_minus_infinity(device):
    logits = torch.full((1, 2, 2000), -math.inf, device=device)
    logits[0, 1, [1200, 1900]] = -20000.0
    scores, parents, tokens = attention.beam_step(logits, torch.zeros(1, 2, device=device), 3)
    assert_near(scores, [[math.log(0.5), math.log(0.5), -math.inf]], 1e-7)
    assert (parents.tolist(), tokens.tolist()) == ([[1, 1, 0]], [[1200, 1900, 0]])


@pytest.mark.parametrize("k", [2, 600])
@pytest.mark.parametrize("ban", [False, True])
def test_nan_comes_first(k, ban, device):
    logits = randn(2, 3, 2000, device=device)
    logits[0, 1, 1500] = math.nan
    options = {"banned": torch.arange(2000, device=device) == 0} if ban else {}
    beam_scores = torch.zeros(2, 3, device=device)
    scores, parents, _ = attention.beam_step(logits, beam_scores, k, **options)
    assert scores[0].isnan().all() and (parents[0] == 1).all() and scores[1].isfinite().all()
    scores, parents, tokens = attention.beam_step(logits, beam_scores, k, normalize=False, **options)
    assert scores.isnan().nonzero().tolist() == [[0, 0]]
    assert (parents[0, 0], tokens[0, 0]) == (1, 1500)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("k", [4, 600])
def test_gradients(normalize, k, device):
    logits = randn(2, 3, 300, dtype=torch.float64, device=device).requires_grad_()
    beam_scores = torch.tensor([[0, -math.inf, -1], [-6, 0, 0.5]], device=device).double().requires_grad_()
    finished = torch.tensor([[0, 0, 1], [1, 0, 0]], device=device).bool()
    options = {"finished": finished, "eos": 2, "normalize": normalize}
    incoming = randn(2, k, dtype=torch.float64, device=device)

    def gradients(function):
        scores = function(logits, beam_scores, k, **options)[0]
        return torch.autograd.grad(scores.nan_to_num(neginf=0), (logits, beam_scores), incoming)

    for actual, expected in zip(gradients(attention.beam_step), gradients(reference.beam_step), strict=True):
        assert_near(actual, expected, 1e-12)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 1600), st.integers(1, 40), st.floats(0, 1))
def test_random_ties_and_bans(beams, vocabulary, k, banned_share):
    logits = torch.randint(50, (2, beams, vocabulary)).float()
    banned = torch.rand(logits.shape) < banned_share
    check(logits, logits[:, :, 0], min(k, beams * vocabulary), banned=banned, normalize=False, exact=True)
