import math

from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import number, wide
from torchext._ops.library import constants

(_MOMENTS,) = constants("moment_fields")


@native
def _layer_norm_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((math.prod(x.shape[:-1]), _MOMENTS), dtype=wide(x.dtype))


@native
def _layer_norm_backward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, moments: Tensor, with_parameters: bool
) -> tuple[Tensor, Tensor]:
    dtype = (
        weight.dtype if weight is not None and (bias is None or bias.dtype == weight.dtype) else moments.dtype
    )
    return x.new_empty(x.shape), x.new_empty((2 if with_parameters else 0, x.shape[-1]), dtype=dtype)


@_layer_norm_forward.gradient("x", "weight", "bias", results=("normalised", "moments"))
def _layer_norm_gradient(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor,
    want_weight: bool,
    want_bias: bool,
) -> tuple[Tensor | None, ...]:
    grad_x, parameters = _layer_norm_backward(grad, x, weight, bias, moments, want_weight or want_bias)
    return grad_x, parameters[0] if want_weight else None, parameters[1] if want_bias else None


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension.

    Args:
        x: `[..., D]`. The result has its shape and dtype.
        weight: `[D]`, or None for ones.
        bias: `[D]`, or None for zeros.
        eps: Added to the variance, which is divided by D and not by D - 1.
    """
    return _layer_norm_forward(x, weight, bias, number(eps, "eps"))[0]


publish("layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-05) -> Tensor", layer_norm)
