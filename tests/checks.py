"""Comparisons that all families' tests use."""

import torch


def assert_near(actual, expected, tolerance, least_row=2**-6):
    """Within `tolerance` of the largest finite expected value of each row, along the last dimension.

    A row counts as at least `least_row` of the largest, since one whose terms cancel keeps their rounding
    errors. Infinities and NaNs must be the same.
    """
    actual = torch.as_tensor(actual).detach().cpu().double()
    expected = torch.as_tensor(expected, dtype=torch.float64, device="cpu").detach()
    sizes = expected.abs().nan_to_num(0, 0, 0)
    if tolerance == 0 or not sizes.any():
        return assert_same_bits(actual, expected)
    assert actual.shape == expected.shape
    scale = sizes.amax(-1, keepdim=True).clamp(min=least_row * sizes.max())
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


def assert_replays(work, changing):
    """`work` can be captured on another stream, and the replay sees what `changing` holds by then."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        captured = work()
    changing.mul_(0.5)
    graph.replay()
    assert_same_bits(captured, work())
