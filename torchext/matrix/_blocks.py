import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply, call_backward
from torchext._ops.library import native, publish
from torchext.matrix._arguments import alike, listed, sides, tensor
from torchext.matrix._triangles import BOTH, LOWER, _map_triangles, map_triangles


@native
def _block_diag_matmul(x: Tensor, blocks: list[Tensor], transpose: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], sum(block.shape[-2 if transpose else -1] for block in blocks))


@native
def _matmul_diag_blocks(a: Tensor, b: Tensor, rows: list[int], columns: list[int]) -> Tensor:
    return a.new_empty(*a.shape[:-2], sum(r * c for r, c in zip(rows, columns, strict=True)))


def _times_blocks(x: Tensor, transpose: bool, *blocks: Tensor) -> Any:
    """With the blocks as arguments of their own, where autograd sees them."""
    return _block_diag_matmul(x, list(blocks), transpose)


def _as_blocks(flat: Tensor, rows: list[int], columns: list[int]) -> list[Tensor]:
    if not rows:
        return []
    pieces = flat.split_with_sizes([r * c for r, c in zip(rows, columns, strict=True)], -1)
    leading = flat.shape[:-1]
    return [piece.view(*leading, r, c) for piece, r, c in zip(pieces, rows, columns, strict=True)]


class _BlockDiagMatmul(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, transpose: bool, *blocks: Tensor) -> Any:
        return _times_blocks(x, transpose, *blocks)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, ctx.transpose, *blocks = inputs
        ctx.save_for_backward(x, *blocks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, *blocks = ctx.saved_tensors
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = call_backward(_times_blocks, grad, not ctx.transpose, *blocks)
        if any(ctx.needs_input_grad[2:]):
            rows, columns = [block.shape[0] for block in blocks], [block.shape[1] for block in blocks]
            a, b = (grad, x) if ctx.transpose else (x, grad)
            flat = call_backward(_matmul_diag_blocks, a.mT, b, rows, columns)
            return grad_x, None, *_as_blocks(flat, rows, columns)
        return grad_x, None, *[None] * len(blocks)


class _MatmulDiagBlocks(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor, rows: list[int], columns: list[int]) -> Any:
        return _matmul_diag_blocks(a, b, rows, columns)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        a, b, ctx.rows, ctx.columns = inputs
        ctx.save_for_backward(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b = ctx.saved_tensors
        blocks = _as_blocks(grad.contiguous(), ctx.rows, ctx.columns)
        return (
            call_backward(_times_blocks, b, True, *blocks).mT if ctx.needs_input_grad[0] else None,
            call_backward(_times_blocks, a.mT, False, *blocks) if ctx.needs_input_grad[1] else None,
            None,
            None,
        )


def _gram_gradient(grad: Tensor, lower: Tensor) -> Any:
    # The map copies the diagonal, which in grad + grad.T is doubled.
    both = _map_triangles(grad, BOTH, BOTH, 1.0)
    both.diagonal(0, -2, -1).mul_(2)
    return _times_blocks(lower, False, both)


class _Gram(torch.autograd.Function):
    """x.T @ x, whose gradient takes one product and not two."""

    @staticmethod
    def forward(x: Tensor) -> Any:
        return _times_blocks(x.mT, False, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return call_backward(_gram_gradient, grad, *ctx.saved_tensors)


def block_diag_matmul(x: Tensor, blocks: Sequence[Tensor], transpose: bool = False) -> Tensor:
    """x @ block_diag(*blocks), or x times its transpose, without forming that matrix.

    With blocks of shapes [r, c], x is [..., sum of r] and the result [..., sum of c], or the reverse.
    """
    if tensor(x, "x").dim() == 0:
        raise ValueError("x: expected shape [..., columns], got []")
    blocks = listed(blocks, "blocks")
    for position, block in enumerate(blocks):
        if tensor(block, "blocks").dim() != 2:
            raise ValueError(f"blocks[{position}]: expected shape [rows, columns], got {list(block.shape)}")
    x, *blocks = alike(x, *blocks)
    rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    result: Tensor = apply(_BlockDiagMatmul, rows, bool(transpose), *blocks)
    return result if x.dim() == 2 else result.view(*x.shape[:-1], result.shape[-1])


def matmul_diag_blocks(a: Tensor, b: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The diagonal blocks of a @ b, whose (rows, columns) `shapes` lists, without the rest of the product.

    a is [..., sum of rows, K] and b is [..., K, sum of columns].
    """
    operands = alike(tensor(a, "a"), tensor(b, "b"))
    rows, columns = sides(shapes)
    return _as_blocks(apply(_MatmulDiagBlocks, *operands, rows, columns), rows, columns)


def triangular_gram(l: Tensor) -> Tensor:  # noqa: E741
    """L.T @ L for the lower triangle L of l, [..., N, N]. The rest of l is not read."""
    if not tensor(l, "l").is_floating_point() or l.dim() < 2 or l.shape[-1] != l.shape[-2]:
        raise ValueError(f"l: expected a floating tensor of shape [..., N, N], got {l.dtype} {list(l.shape)}")
    result: Tensor = apply(_Gram, map_triangles(l, LOWER, LOWER))
    return result


publish("block_diag_matmul(Tensor x, Tensor[] blocks, bool transpose=False) -> Tensor", block_diag_matmul)
publish("matmul_diag_blocks(Tensor a, Tensor b, int[][] shapes) -> Tensor[]", matmul_diag_blocks)
publish("triangular_gram(Tensor l) -> Tensor", triangular_gram)
