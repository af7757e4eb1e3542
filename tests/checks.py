"""Comparisons that all families' tests use."""

import torch

#: A row counts as at least this much of the largest, since one that cancels still has rounding errors.
LEAST_ROW = 2**-6


def assert_near(actual, expected, tolerance):
    """Within `tolerance` of the largest finite expected value of each row, along the last dimension.

    Infinities and NaNs must be the same.
    """
    actual = torch.as_tensor(actual).detach().cpu().double()
    expected = torch.as_tensor(expected, dtype=torch.float64, device="cpu").detach()
    sizes = expected.abs().nan_to_num(0, 0, 0)
    if tolerance == 0 or not sizes.any():
        return assert_same_bits(actual, expected)
    assert actual.shape == expected.shape
    scale = sizes.amax(-1, keepdim=True).clamp(min=LEAST_ROW * sizes.max())
    return torch.testing.assert_close(
        actual / scale,
        expected / scale,
        rtol=0,
        atol=tolerance,
        equal_nan=True,
        msg=lambda text: f"Relative to each row's largest value: {text}",
    )


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
