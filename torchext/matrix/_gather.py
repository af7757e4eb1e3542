import torch
from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import tensor


def _resized(x: Tensor, rows: bool, size: int) -> Tensor:
    return x.new_empty(*x.shape[:-2], size, x.shape[-1]) if rows else x.new_empty(*x.shape[:-1], size)


@native
def _gather_forward(x: Tensor, index: Tensor, rows: bool) -> Tensor:
    return _resized(x, rows, index.shape[0])


@native
def _gather_backward(grad: Tensor, starts: Tensor, rows: bool) -> Tensor:
    return _resized(grad, rows, starts.shape[0] - 1)


@native
def _sum_column_ranges_forward(x: Tensor, ranges: Tensor) -> Tensor:
    return _resized(x, False, ranges.shape[0])


@native
def _sum_column_ranges_backward(grad: Tensor, width: int) -> Tensor:
    return _resized(grad, False, width)


@_gather_forward.gradient("x")
def _gather_gradient(grad: Tensor, x_shape: torch.Size, index: Tensor, rows: bool) -> Tensor:
    size = x_shape[-2 if rows else -1]
    if size < 2**31 - 1:  # a radix sort takes half the passes
        index = index.clamp(-1, size).int()
    keys, order = index.contiguous().sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(size + 1, dtype=keys.dtype, device=keys.device))
    return _gather_backward(grad, starts, order, rows)


@_sum_column_ranges_forward.gradient("x")
def _sum_column_ranges_gradient(grad: Tensor, x_shape: torch.Size, ranges: Tensor) -> Tensor:
    return _sum_column_ranges_backward(grad, ranges, x_shape[-1])


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """`[..., N, C]`: row n is row `index[n]` of x.

    Args:
        x: `[..., R, C]`.
        index: `[N]`, integers below R. -1 gives a row of zeros.
    """
    return _gather_forward(tensor(x, "x"), tensor(index, "index"), True)


def gather_columns(x: Tensor, index: Tensor) -> Tensor:
    """`[..., N]`: column n is column `index[n]` of x.

    Args:
        x: `[..., C]`.
        index: `[N]`, integers below C. -1 gives a column of zeros.
    """
    return _gather_forward(tensor(x, "x"), tensor(index, "index"), False)


def sum_column_ranges(x: Tensor, ranges: Tensor) -> Tensor:
    """`[..., K]`: column k is the sum of a range of the columns of x.

    Args:
        x: `[..., C]`.
        ranges: `[K, 2]`, integers: each range's first column, and the one after its last. Ranges may
            overlap or be empty.
    """
    return _sum_column_ranges_forward(tensor(x, "x"), tensor(ranges, "ranges"))


publish("gather_rows(Tensor x, Tensor index) -> Tensor", gather_rows)
publish("gather_columns(Tensor x, Tensor index) -> Tensor", gather_columns)
publish("sum_column_ranges(Tensor x, Tensor ranges) -> Tensor", sum_column_ranges)
