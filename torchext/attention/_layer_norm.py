import math
from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import call_backward
from torchext._ops.library import native, publish
from torchext.attention._calls import entry, wide

_MOMENTS = 3


@native
def _layer_norm_forward(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((math.prod(x.shape[:-1]), _MOMENTS), dtype=wide(x.dtype))


@native
def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor,
    with_parameters: bool,
) -> tuple[Tensor, Tensor]:
    dtype = (
        weight.dtype if weight is not None and (bias is None or bias.dtype == weight.dtype) else moments.dtype
    )
    return x.new_empty(x.shape), x.new_empty((2 if with_parameters else 0, x.shape[-1]), dtype=dtype)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
        return _layer_norm_forward(x, weight, bias, eps)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:3], output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        of_weight, of_bias = ctx.needs_input_grad[1:3]
        grad_x, parameters = call_backward(
            _layer_norm_backward, grad, *ctx.saved_tensors, of_weight or of_bias
        )
        return grad_x, parameters[0] if of_weight else None, parameters[1] if of_bias else None, None


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension, in the dtype of `x`."""
    result: Tensor = entry(_LayerNorm, x, weight, bias)(x, weight, bias, eps)[0]
    return result


publish("layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-05) -> Tensor", layer_norm)
