import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.attention.compare import DTYPES, assert_matches, poisoned, positions_of, randn
from tests.checks import assert_near, assert_same_bits
from tests.reference import attention as reference
from torchext import attention

both = pytest.mark.parametrize("name", ["masked_softmax", "masked_log_softmax"])
# Just before and past a packet, a warp's share and a block's, and rows for a cluster.
WIDTHS = [1, 2, 7, 8, 33, 50, 511, 512, 1024, 1025, 4099, 8192, 8193, 16385, 40000]


@both
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["lengths", "mask"])
def test_widths(name, dtype, kind, device):
    for width in WIDTHS:
        positions = positions_of(kind, 5, width, device)
        valid = reference.valid_positions(5, width, device, **positions)
        scores = poisoned(randn(5, width, dtype=dtype, device=device), valid)
        result, grad = assert_matches(name, [scores], **positions, scale=0.9)
        assert (result[~valid] == (0 if name == "masked_softmax" else -math.inf)).all()
        assert not grad[~valid].any()


@both
@pytest.mark.parametrize("portable", ["0", pytest.param("1", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("width", [20001, 85000, 1_000_000])
def test_wide_rows(name, portable, width, device, monkeypatch):
    monkeypatch.setenv("TORCHEXT_PORTABLE", portable)
    assert_matches(name, [3 * randn(3, width, device=device)], **positions_of("lengths", 3, width, device))


@pytest.mark.cuda
@pytest.mark.parametrize("width", [8200, 20000, 50257])
def test_enough_wide_rows_to_fill_the_gpu(width):
    for dtype in (torch.float32, torch.bfloat16):
        scores = randn(600, width, dtype=dtype, device="cuda")
        assert_matches("log_softmax", [scores])
        positions = positions_of("lengths", 600, width, "cuda")
        valid = reference.valid_positions(600, width, "cuda", **positions)
        assert_matches("masked_softmax", [poisoned(scores, valid)], **positions)


def test_a_million_equal_scores(device):
    result = attention.masked_softmax(torch.full((1, 1_000_000), 0.3, device=device))
    assert_near(result, torch.full((1, 1_000_000), 1e-6), 1e-6)


@both
@pytest.mark.parametrize("kind", ["all", "lengths", "mask"])
def test_index_and_middle_dimensions(name, kind, device):
    index = torch.tensor([3, 0, 3, 1, 4, 3], device=device)
    assert_matches(
        name, [randn(6, 2, 3, 21, device=device)], **positions_of(kind, 5, 21, device), index=index
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [24, 1000, 20000])
def test_views(dtype, width, device):
    base = randn(3, 3, 2, 2 * width, dtype=dtype, device=device)
    views = [base[..., :width], base[..., 1 : width + 1], base[..., ::2], base[..., :width].transpose(1, 2)]
    mask = (torch.rand(width + 1, 3, device=device) < 0.7).T[:, 1:]
    for view in [*views, base[:1, :, :1, :width].expand(3, -1, 2, -1)]:
        assert_matches("masked_softmax", [view], mask=mask)
        assert_matches("log_softmax", [view])


def test_log_softmax_of_any_rank(device):
    for shape in [(9,), (2, 1, 3, 9), (0, 9), (3, 0), (2, 0, 9)]:
        assert_matches("log_softmax", [randn(*shape, device=device)])


@both
@pytest.mark.parametrize("scale", [1.0, 0.3, -0.3, 0.0])
def test_very_low_scores_beside_a_masked_one(name, scale, device):
    scores = torch.tensor([[-20000.0, -20001.5, 0.0, -19999.25]], device=device)
    assert_matches(name, [scores], mask=torch.tensor([[True, True, False, True]], device=device), scale=scale)


def test_the_ends_of_float16(device):
    scores = torch.tensor([[65504, -65504, 65504, 0], [-65504, -65504, -65504, 65504]], device=device).half()
    lengths = torch.tensor([3, 2], device=device)
    result, _ = assert_matches("masked_softmax", [scores], lengths=lengths, scale=4.0)
    assert result.tolist() == [[0.5, 0, 0.5, 0], [0.5, 0.5, 0, 0]]
    scores.requires_grad_()
    logs = attention.masked_log_softmax(scores, lengths)
    assert_near(logs, result.detach().double().log(), 1e-3)
    # The second score's logarithm overflows, but it is valid and has a gradient.
    (grad,) = torch.autograd.grad(logs, scores, torch.ones_like(logs))
    assert_near(grad, [[-0.5, 1, -0.5, 0], [0] * 4], 1e-3, least_row=1)


def test_infinities_and_nan(device):
    inf, nan = math.inf, math.nan
    scores = torch.tensor(
        [[0, -inf, 0, 1], [-inf, -inf, -inf, 1], [0, nan, 0, 1], [0, inf, 0, 1]], device=device
    )
    result = attention.masked_softmax(scores, torch.full((4,), 3, device=device))
    assert_near(result, [[0.5, 0, 0.5, 0], [0] * 4, [nan, nan, nan, 0], [nan, nan, nan, 0]], 1e-7)


@both
def test_incoming_nan_at_masked_positions_changes_nothing(name, device):
    positions = positions_of("mask", 4, 37, device)
    scores = randn(4, 37, device=device).requires_grad_()
    result = getattr(attention, name)(scores, **positions)
    grad = torch.randn_like(result)
    clean = torch.autograd.grad(result, scores, grad, retain_graph=True)
    assert_same_bits(torch.autograd.grad(result, scores, poisoned(grad, positions["mask"])), clean)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 70), min_size=1, max_size=5), st.integers(-1000, 1000))
def test_rows_sum_to_one_whatever_the_level(lengths, level):
    lengths = torch.tensor(lengths)
    scores = (8 * torch.randn(len(lengths), 70)).round() / 8
    result = attention.masked_softmax(scores, lengths)
    assert_near(result.sum(1), lengths > 0, 1e-6)
    assert_same_bits(attention.masked_softmax(scores + level, lengths), result)
