from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply, call_backward
from torchext._ops.library import native, publish
from torchext.matrix._arguments import alike, tensor, wide


@native
def _diag_matmul_forward(a: Tensor, b: Tensor, widened: bool) -> Tensor:
    return a.new_empty(a.shape[:-1], dtype=wide(a.dtype) if widened else a.dtype)


@native
def _diag_matmul_backward(grad: Tensor, like: Tensor, other: Tensor) -> Tensor:
    if like.stride(-2) == 1 and like.stride(-1) != 1:
        return other.new_empty(other.mT.shape).mT
    return other.new_empty(other.shape)


class _DiagMatmul(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor, widened: bool) -> Any:
        return _diag_matmul_forward(a, b, widened)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b = ctx.saved_tensors
        grad = grad.to(a.dtype)
        return (
            call_backward(_diag_matmul_backward, grad, a, b.mT) if ctx.needs_input_grad[0] else None,
            call_backward(_diag_matmul_backward, grad, b.mT, a).mT if ctx.needs_input_grad[1] else None,
            None,
        )


def diag_matmul(a: Tensor, b: Tensor) -> Tensor:
    """[..., M, K] and [..., K, M] -> [..., M]: the diagonal of a @ b, without the product."""
    result: Tensor = apply(_DiagMatmul, *alike(tensor(a, "a"), tensor(b, "b")), False)
    return result


def trace_matmul(a: Tensor, b: Tensor) -> Tensor:
    """[..., M, K] and [..., K, M] -> [...]: the trace of a @ b, without the product."""
    a, b = alike(tensor(a, "a"), tensor(b, "b"))
    diagonal: Tensor = apply(_DiagMatmul, a, b, True)
    return diagonal.sum(-1).to(a.dtype)


publish("diag_matmul(Tensor a, Tensor b) -> Tensor", diag_matmul)
publish("trace_matmul(Tensor a, Tensor b) -> Tensor", trace_matmul)
