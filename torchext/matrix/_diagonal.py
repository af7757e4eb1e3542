from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import alike, tensor
from torchext._ops.arguments import wide as widened


@native
def _diag_matmul_forward(a: Tensor, wide: bool) -> Tensor:
    return a.new_empty(a.shape[:-1], dtype=widened(a.dtype) if wide else a.dtype)


@native
def _diag_matmul_backward(like: Tensor, other: Tensor) -> Tensor:
    if like.stride(-2) == 1 and like.stride(-1) != 1:
        return other.new_empty(other.mT.shape).mT
    return other.new_empty(other.shape)


@_diag_matmul_forward.gradient("a", "b")
def _diag_matmul_gradient(
    grad: Tensor, a: Tensor, b: Tensor, want_a: bool, want_b: bool
) -> tuple[Tensor | None, Tensor | None]:
    grad = grad.to(a.dtype)
    return (
        _diag_matmul_backward(grad, a, b.mT) if want_a else None,
        _diag_matmul_backward(grad, b.mT, a).mT if want_b else None,
    )


def diag_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`[..., M]`: the diagonal of `a @ b`, without the product.

    Args:
        a: `[..., M, K]`.
        b: `[..., K, M]`.
    """
    return _diag_matmul_forward(*alike(tensor(a, "a"), tensor(b, "b")), False)


def trace_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`[...]`: the trace of `a @ b`, without the product.

    Args:
        a: `[..., M, K]`.
        b: `[..., K, M]`.
    """
    a, b = alike(tensor(a, "a"), tensor(b, "b"))
    diagonal: Tensor = _diag_matmul_forward(a, b, True)
    return diagonal.sum(-1).to(a.dtype)


publish("diag_matmul(Tensor a, Tensor b) -> Tensor", diag_matmul)
publish("trace_matmul(Tensor a, Tensor b) -> Tensor", trace_matmul)
