import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul

from torch import Tensor

from torchext._ops import composite, native, publish
from torchext._ops.arguments import alike, integers, listed, tensor
from torchext.matrix._triangles import BOTH, LOWER, _map_triangles


@native
def _block_diag_matmul(x: Tensor, blocks: list[Tensor], transpose: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], sum(block.shape[-2 if transpose else -1] for block in blocks))


@native
def _matmul_diag_blocks(a: Tensor, rows: list[int], columns: list[int]) -> Tensor:
    return a.new_empty(*a.shape[:-2], sum(r * c for r, c in zip(rows, columns, strict=True)))


@composite("(Tensor x) -> Tensor")
def _gram(x: Tensor) -> Tensor:
    """x.T @ x, whose gradient takes one product and not two."""
    return _block_diag_matmul(x.mT, [x], False)


def _as_blocks(flat: Tensor, rows: list[int], columns: list[int]) -> list[Tensor]:
    if not rows:
        return []
    pieces = flat.split_with_sizes([r * c for r, c in zip(rows, columns, strict=True)], -1)
    leading = flat.shape[:-1]
    return [piece.view(*leading, r, c) for piece, r, c in zip(pieces, rows, columns, strict=True)]


def _as_gradients(flat: Tensor, rows: list[int], columns: list[int]) -> list[Tensor]:
    """As `_as_blocks`, with one view for each and not two where nothing will differentiate or trace them."""
    if flat.dim() > 1 or flat.requires_grad or type(flat) is not Tensor:
        return _as_blocks(flat, rows, columns)
    starts = accumulate(map(mul, rows, columns), initial=int(flat.storage_offset()))
    shapes, strides = zip(rows, columns, strict=True), [(width, 1) for width in columns]
    return list(map(flat.as_strided, shapes, strides, starts))


@_block_diag_matmul.gradient("x", "blocks")
def _block_diag_gradient(
    grad: Tensor, x: Tensor, blocks: list[Tensor], transpose: bool, want_x: bool, want_blocks: bool
) -> tuple[Tensor | None, list[Tensor] | None]:
    grad_x = _block_diag_matmul(grad, blocks, not transpose) if want_x else None
    if not want_blocks:
        return grad_x, None
    shapes = [block.shape for block in blocks]
    rows, columns = [shape[-2] for shape in shapes], [shape[-1] for shape in shapes]
    a, b = (grad, x) if transpose else (x, grad)
    return grad_x, _as_gradients(_matmul_diag_blocks(a.mT, b, rows, columns), rows, columns)


@_matmul_diag_blocks.gradient("a", "b")
def _diag_blocks_gradient(
    grad: Tensor, a: Tensor, b: Tensor, rows: list[int], columns: list[int], want_a: bool, want_b: bool
) -> tuple[Tensor | None, Tensor | None]:
    blocks = _as_gradients(grad.contiguous(), rows, columns)
    return (
        _block_diag_matmul(b, blocks, True).mT if want_a else None,
        _block_diag_matmul(a.mT, blocks, False) if want_b else None,
    )


@_gram.gradient("x")
def _gram_gradient(grad: Tensor, x: Tensor) -> Tensor:
    # The map copies the diagonal, which in grad + grad.T is doubled.
    both = _map_triangles(grad, BOTH, BOTH, 1.0)
    both.diagonal(0, -2, -1).mul_(2)
    return _block_diag_matmul(x, [both], False)


def sides(shapes: Iterable[Sequence[int]]) -> tuple[list[int], list[int]]:
    """The blocks' numbers of rows, and of columns."""
    pairs = listed(shapes, "shapes")
    for shape in pairs:
        if not hasattr(shape, "__len__") or len(shape) != 2:
            raise ValueError(f"shapes: expected (rows, columns) pairs, got {shape!r}")
    return integers([s[0] for s in pairs], "shapes"), integers([s[1] for s in pairs], "shapes")


def block_diag_matmul(x: Tensor, blocks: Sequence[Tensor], transpose: bool = False) -> Tensor:
    """`x @ block_diag(*blocks)`, without forming that matrix.

    Args:
        x: `[..., sum of r]`. The result is `[..., sum of c]`.
        blocks: The matrices on the diagonal, each `[r, c]` with its own r and c.
        transpose: Multiply by the transpose instead, from `[..., sum of c]` to `[..., sum of r]`.
    """
    if tensor(x, "x").dim() == 0:
        raise ValueError("x: expected shape [..., columns], got []")
    blocks = listed(blocks, "blocks")
    for position, block in enumerate(blocks):
        if tensor(block, "blocks").dim() != 2:
            raise ValueError(f"blocks[{position}]: expected shape [rows, columns], got {list(block.shape)}")
    x, *blocks = alike(x, *blocks)
    rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    result = _block_diag_matmul(rows, blocks, bool(transpose))
    return result if x.dim() == 2 else result.view(*x.shape[:-1], result.shape[-1])


def matmul_diag_blocks(a: Tensor, b: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The diagonal blocks of `a @ b`, each `[..., r, c]`, without the rest of the product.

    Args:
        a: `[..., sum of r, K]`.
        b: `[..., K, sum of c]`.
        shapes: Each block's (r, c).
    """
    operands = alike(tensor(a, "a"), tensor(b, "b"))
    rows, columns = sides(shapes)
    return _as_blocks(_matmul_diag_blocks(*operands, rows, columns), rows, columns)


def triangular_gram(l: Tensor) -> Tensor:  # noqa: E741
    """`L.T @ L` for a lower triangular L.

    Args:
        l: `[..., N, N]`, whose lower triangle is L. The rest is not read.
    """
    if not tensor(l, "l").is_floating_point() or l.dim() < 2 or l.shape[-1] != l.shape[-2]:
        raise ValueError(f"l: expected a floating tensor of shape [..., N, N], got {l.dtype} {list(l.shape)}")
    return _gram(_map_triangles(l, LOWER, LOWER, 1.0))


publish("block_diag_matmul(Tensor x, Tensor[] blocks, bool transpose=False) -> Tensor", block_diag_matmul)
publish("matmul_diag_blocks(Tensor a, Tensor b, int[][] shapes) -> Tensor[]", matmul_diag_blocks)
publish("triangular_gram(Tensor l) -> Tensor", triangular_gram)
