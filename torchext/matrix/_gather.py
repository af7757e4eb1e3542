from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply, call_backward
from torchext._ops.library import native, publish
from torchext.matrix._arguments import tensor


def _resized(x: Tensor, rows: bool, size: int) -> Tensor:
    return x.new_empty(*x.shape[:-2], size, x.shape[-1]) if rows else x.new_empty(*x.shape[:-1], size)


@native
def _gather_forward(x: Tensor, index: Tensor, rows: bool) -> Tensor:
    return _resized(x, rows, index.shape[0])


@native
def _gather_backward(grad: Tensor, starts: Tensor, order: Tensor, rows: bool) -> Tensor:
    return _resized(grad, rows, starts.shape[0] - 1)


@native
def _sum_column_ranges_forward(x: Tensor, ranges: Tensor) -> Tensor:
    return _resized(x, False, ranges.shape[0])


@native
def _sum_column_ranges_backward(grad: Tensor, ranges: Tensor, width: int) -> Tensor:
    return _resized(grad, False, width)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, index: Tensor, rows: bool) -> Any:
        return _gather_forward(x, index, rows)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, index, ctx.rows = inputs
        ctx.size = x.shape[-2 if ctx.rows else -1]
        ctx.save_for_backward(index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (index,) = ctx.saved_tensors
        if ctx.size < 2**31 - 1:  # a radix sort takes half the passes
            index = index.clamp(-1, ctx.size).int()
        keys, order = index.contiguous().sort(stable=True)
        starts = torch.searchsorted(keys, torch.arange(ctx.size + 1, dtype=keys.dtype, device=keys.device))
        return call_backward(_gather_backward, grad, starts, order, ctx.rows), None, None


class _SumColumnRanges(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, ranges: Tensor) -> Any:
        return _sum_column_ranges_forward(x, ranges)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, ranges = inputs
        ctx.width = x.shape[-1]
        ctx.save_for_backward(ranges)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return call_backward(_sum_column_ranges_backward, grad, *ctx.saved_tensors, ctx.width), None


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """[..., R, C] -> [..., N, C]: row n is row index[n] of x, or zeros if that is -1."""
    result: Tensor = apply(_Gather, tensor(x, "x"), tensor(index, "index"), True)
    return result


def gather_columns(x: Tensor, index: Tensor) -> Tensor:
    """[..., C] -> [..., N]: column n is column index[n] of x, or zeros if that is -1."""
    result: Tensor = apply(_Gather, tensor(x, "x"), tensor(index, "index"), False)
    return result


def sum_column_ranges(x: Tensor, ranges: Tensor) -> Tensor:
    """[..., C] -> [..., K]: column k is the sum of the columns from ranges[k, 0] up to ranges[k, 1]."""
    result: Tensor = apply(_SumColumnRanges, tensor(x, "x"), tensor(ranges, "ranges"))
    return result


publish("gather_rows(Tensor x, Tensor index) -> Tensor", gather_rows)
publish("gather_columns(Tensor x, Tensor index) -> Tensor", gather_columns)
publish("sum_column_ranges(Tensor x, Tensor ranges) -> Tensor", sum_column_ranges)
