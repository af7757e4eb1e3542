import math
from typing import Any

import torch
from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import choice, number, tensor
from torchext._ops.library import constants

# What an end of the map in csrc/matrix/triangles/triangles.h holds.
LOWER, UPPER, PACKED = constants("triangle_lower", "triangle_upper", "triangle_packed")
BOTH = LOWER | UPPER
_SOURCES = ("lower", "upper", "mean")
_FILLS = ("lower", "upper", "symmetric")


def _side(packed: Tensor) -> Any:
    twice = 2 * packed.shape[-1]
    return math.isqrt(twice) if isinstance(twice, int) else torch.sym_int(torch.sym_sqrt(twice))


@native
def _map_triangles(x: Tensor, source: int, target: int) -> Tensor:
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
def _packed_diagonal_backward(grad: Tensor) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], grad.shape[-1] * (grad.shape[-1] + 1) // 2)


@native
def _update_packed_diagonal(packed: Tensor) -> Tensor:
    return packed.new_empty(packed.shape)


def _shaped(gradient: Tensor, shape: torch.Size) -> Tensor:
    """A compiler cannot see that a size which went through a square root comes back the same."""
    return gradient.view(shape) if isinstance(shape[-1], torch.SymInt) else gradient


@_map_triangles.gradient("x")
def _map_gradient(grad: Tensor, x_shape: torch.Size, source: int, target: int, factor: float) -> Tensor:
    return _shaped(_map_triangles(grad, target, source, factor), x_shape)


@_packed_diagonal_forward.gradient("packed")
def _packed_diagonal_gradient(grad: Tensor) -> Tensor:
    return _packed_diagonal_backward(grad)


@_update_packed_diagonal.gradient("packed")
def _update_gradient(grad: Tensor, scale: float) -> Tensor:
    return _update_packed_diagonal(grad, scale, 0.0)


def _from_square(x: Tensor, source: str, target: int) -> Tensor:
    read = (LOWER, UPPER, BOTH)[choice(source, _SOURCES, "source")]
    return _map_triangles(tensor(x, "x"), read, target, 0.5 if read == BOTH else 1.0)


def pack_triangle(x: Tensor, source: str = "lower") -> Tensor:
    """`[..., N(N + 1) / 2]`: a triangle row after row, with element (i, j), j <= i, at i(i + 1) / 2 + j.

    Args:
        x: `[..., N, N]`.
        source: That element is `x[i, j]` for "lower", `x[j, i]` for "upper", and their mean for "mean".
    """
    return _from_square(x, source, PACKED)


def unpack_triangle(packed: Tensor, fill: str = "lower") -> Tensor:
    """`[..., N, N]`: the matrix of a packed triangle.

    Args:
        packed: `[..., N(N + 1) / 2]`: a lower triangle, row after row.
        fill: "lower" for a lower triangular matrix, "upper" for its transpose, or "symmetric".
    """
    target = (LOWER, UPPER, BOTH)[choice(fill, _FILLS, "fill")]
    return _map_triangles(tensor(packed, "packed"), PACKED, target, 1.0)


def symmetrize(x: Tensor, source: str = "lower") -> Tensor:
    """`[..., N, N]`: one triangle on both sides of the diagonal.

    Args:
        x: `[..., N, N]`.
        source: Its "lower" or its "upper" triangle, or their "mean".
    """
    return _from_square(x, source, BOTH)


def packed_diagonal(packed: Tensor) -> Tensor:
    """`[..., N]`: the diagonal of a packed triangle.

    Args:
        packed: `[..., N(N + 1) / 2]`: a lower triangle, row after row.
    """
    return _packed_diagonal_forward(tensor(packed, "packed"))


def update_packed_diagonal(packed: Tensor, scale: float, shift: float) -> Tensor:
    """A copy of `packed` with each diagonal element d replaced by `scale * d + shift`.

    Args:
        packed: `[..., N(N + 1) / 2]`: a lower triangle, row after row.
        scale: A number. 0 overwrites a NaN too.
        shift: A number.
    """
    rule = number(scale, "scale"), number(shift, "shift")
    return _update_packed_diagonal(tensor(packed, "packed"), *rule)


publish('pack_triangle(Tensor x, str source="lower") -> Tensor', pack_triangle)
publish('unpack_triangle(Tensor packed, str fill="lower") -> Tensor', unpack_triangle)
publish('symmetrize(Tensor x, str source="lower") -> Tensor', symmetrize)
publish("packed_diagonal(Tensor packed) -> Tensor", packed_diagonal)
publish("update_packed_diagonal(Tensor packed, float scale, float shift) -> Tensor", update_packed_diagonal)
