import math
from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply, call_backward
from torchext._ops.library import native, publish
from torchext._ops.reduction import choice
from torchext.matrix._arguments import number, tensor

# What an end of the map in csrc/matrix/triangles/triangles.h holds.
LOWER, UPPER, BOTH, PACKED = 1, 2, 3, 5
_SOURCES = ("lower", "upper", "mean")
_FILLS = ("lower", "upper", "symmetric")


def _side(packed: Tensor) -> Any:
    twice = 2 * packed.shape[-1]
    return math.isqrt(twice) if isinstance(twice, int) else torch.sym_int(torch.sym_sqrt(twice))


@native
def _map_triangles(x: Tensor, source: int, target: int, factor: float) -> Tensor:
    leading, side = (x.shape[:-1], _side(x)) if source == PACKED else (x.shape[:-2], x.shape[-1])
    return (
        x.new_empty(*leading, side * (side + 1) // 2)
        if target == PACKED
        else x.new_empty(*leading, side, side)
    )


@native
def _packed_diagonal_forward(packed: Tensor) -> Tensor:
    return packed.new_empty(*packed.shape[:-1], _side(packed))


@native
def _packed_diagonal_backward(grad: Tensor, packed: Tensor) -> Tensor:
    return packed.new_empty(packed.shape)


@native
def _update_packed_diagonal(packed: Tensor, scale: float, shift: float) -> Tensor:
    return packed.new_empty(packed.shape)


class _MapTriangles(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, source: int, target: int, factor: float) -> Any:
        return _map_triangles(x, source, target, factor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, ctx.source, ctx.target, ctx.factor = inputs
        ctx.shape = x.shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        result = call_backward(_map_triangles, grad, ctx.target, ctx.source, ctx.factor)
        # A compiler cannot see that a size which went through a square root comes back the same.
        return result.view(ctx.shape) if torch.compiler.is_compiling() else result, None, None, None


class _PackedDiagonal(torch.autograd.Function):
    @staticmethod
    def forward(packed: Tensor) -> Any:
        return _packed_diagonal_forward(packed)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.shape = inputs[0].shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return call_backward(_packed_diagonal_backward, grad, grad.new_empty(()).expand(ctx.shape))


class _UpdatePackedDiagonal(torch.autograd.Function):
    @staticmethod
    def forward(packed: Tensor, scale: float, shift: float) -> Any:
        return _update_packed_diagonal(packed, scale, shift)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return call_backward(_update_packed_diagonal, grad, ctx.scale, 0.0), None, None


def map_triangles(x: Tensor, source: int, target: int, factor: float = 1.0) -> Tensor:
    given = tensor(x, "packed" if source == PACKED else "x")
    result: Tensor = apply(_MapTriangles, given, source, target, factor)
    return result


def _from_square(x: Tensor, source: str, target: int) -> Tensor:
    read = (LOWER, UPPER, BOTH)[choice(source, _SOURCES, "source")]
    return map_triangles(x, read, target, 0.5 if read == BOTH else 1.0)


def pack_triangle(x: Tensor, source: str = "lower") -> Tensor:
    """[..., N, N] -> [..., N(N + 1) / 2], with element (i, j), j <= i, at i(i + 1) / 2 + j.

    That element is x[i, j] for "lower", x[j, i] for "upper", and their mean for "mean".
    """
    return _from_square(x, source, PACKED)


def unpack_triangle(packed: Tensor, fill: str = "lower") -> Tensor:
    """[..., N(N + 1) / 2] -> [..., N, N]: "lower" triangular, its transpose ("upper"), or "symmetric"."""
    return map_triangles(packed, PACKED, (LOWER, UPPER, BOTH)[choice(fill, _FILLS, "fill")])


def symmetrize(x: Tensor, source: str = "lower") -> Tensor:
    """[..., N, N] with its "lower" or "upper" triangle, or their "mean", on both sides of the diagonal."""
    return _from_square(x, source, BOTH)


def packed_diagonal(packed: Tensor) -> Tensor:
    """[..., N(N + 1) / 2] -> [..., N]."""
    result: Tensor = apply(_PackedDiagonal, tensor(packed, "packed"))
    return result


def update_packed_diagonal(packed: Tensor, scale: float, shift: float) -> Tensor:
    """A copy of `packed` with each diagonal element d replaced by scale * d + shift."""
    rule = number(scale, "scale"), number(shift, "shift")
    result: Tensor = apply(_UpdatePackedDiagonal, tensor(packed, "packed"), *rule)
    return result


publish('pack_triangle(Tensor x, str source="lower") -> Tensor', pack_triangle)
publish('unpack_triangle(Tensor packed, str fill="lower") -> Tensor', unpack_triangle)
publish('symmetrize(Tensor x, str source="lower") -> Tensor', symmetrize)
publish("packed_diagonal(Tensor packed) -> Tensor", packed_diagonal)
publish("update_packed_diagonal(Tensor packed, float scale, float shift) -> Tensor", update_packed_diagonal)
