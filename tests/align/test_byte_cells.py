"""The CPU tries local scores in bytes first. They must be exact, or give way to wider cells."""

import numpy as np
import pytest
import torch

from tests.align.samples import expected_score, tensors
from torchext import align

pytestmark = pytest.mark.parametrize("portable", ["0", "1"])


def check(a, b, portable, monkeypatch, **options):
    monkeypatch.setenv("TORCHEXT_PORTABLE", portable)
    # The reference walks along its first sequence, so that should be the short one.
    turned = {name: value.T if name == "matrix" else value for name, value in options.items()}
    expected = [expected_score(y, x, "local", **turned) for x, y in zip(a, b, strict=True)]
    assert align.local_score(*tensors(a, b, torch.uint8, "cpu"), **options).tolist() == expected
    return expected


@pytest.mark.parametrize(("gap_open", "gap_extend"), [(0, 0), (2, 0), (1, 1), (3, 1), (11, 1), (40, 9)])
@pytest.mark.parametrize("lowest", [-4, -90])
def test_random_pairs(gap_open, gap_extend, lowest, portable, monkeypatch):
    """Where a mismatch costs more than two gaps, best paths have gaps of both kinds side by side."""
    random = np.random.default_rng(gap_open)
    matrix = torch.tensor(random.integers(lowest, 0, (9, 9)) + np.diag(random.integers(3, 6, 9)))
    matrix.diagonal().clamp_(min=2)
    a = [random.integers(9, size=size).tolist() for size in (199, 200, 257, 513, 1100, 2100)]
    b = [random.integers(9, size=size).tolist() for size in (20, 90, 64, 33, 47, 70)]
    check(a, b, portable, monkeypatch, matrix=matrix, gap_open=gap_open, gap_extend=gap_extend)


def test_scores_on_both_sides_of_what_a_byte_holds(portable, monkeypatch):
    sizes = range(76, 92)
    a, b = [[0] * 130 + [1] * size for size in sizes], [[1] * size for size in sizes]
    scores = check(a, b, portable, monkeypatch, match=3, mismatch=-4, gap_open=5, gap_extend=2)
    assert scores == [3 * size for size in sizes]


@pytest.mark.parametrize("gap", [1, 17, 70])
def test_gaps_that_cross_lanes_and_stripes(gap, portable, monkeypatch):
    """A stripe ends at row 3,840 or 7,680, and a lane every 240 rows."""
    left, right = list(range(1, 21)), list(range(21, 41))
    ends = [240, 3839, 3840, 7680 - gap // 2, 7680 - gap, 7690]
    a = [([0] * (end - 20) + left + [0] * gap + right + [0] * 8000)[:8000] for end in ends]
    scores = check(
        a, [left + right] * len(a), portable, monkeypatch, match=5, mismatch=-9, gap_open=4, gap_extend=1
    )
    assert scores == [200 - 3 - gap] * len(ends)


@pytest.mark.parametrize("size", [40, 60])
def test_threads_that_share_one_pair(size, portable, monkeypatch, threads):
    """Each takes stripes in turn. The longer match outgrows a byte just after the first wide stripe ends."""
    monkeypatch.setenv("TORCHEXT_PORTABLE", portable)
    threads(2)
    a, b = torch.zeros(1, 31000, dtype=torch.uint8), torch.full((1, 4200), 255, dtype=torch.uint8)
    a[0, 7645 : 7645 + size] = b[0, 490 : 490 + size] = torch.arange(1, size + 1)
    assert align.local_score(a, b, match=5, mismatch=-9, gap_open=4, gap_extend=1).item() == 5 * size
