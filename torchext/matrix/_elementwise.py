from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply, call_backward
from torchext._ops.library import native, publish
from torchext.matrix._arguments import alike, number, tensor, varies, wide


@native
def _mul_div_forward(a: Tensor, *_: object) -> Tensor:
    return a.new_empty(a.shape)


@native
def _mul_div_backward(grad: Tensor, a: Tensor, *_: object) -> list[Tensor]:
    return [a.new_empty(a.shape) for _ in range(3)]


@native
def _rescale_bias_forward(bias: Tensor, *_: object) -> Tensor:
    return bias.new_empty(bias.shape)


@native
def _rescale_bias_backward(grad: Tensor, bias: Tensor, *_: object) -> list[Tensor]:
    return [bias.new_empty(bias.shape) for _ in range(2)]


@native
def _l1_step(*_: object) -> None:
    return None


def _as_tuple(operator: Any, *args: Any) -> tuple[Tensor, ...]:
    """Autograd does not look into a list of results."""
    return tuple(operator(*args))


class _MulDiv(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor, c: Tensor) -> Any:
        return _mul_div_forward(a, b, c)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return call_backward(_as_tuple, _mul_div_backward, grad, *ctx.saved_tensors)


class _RescaleBias(torch.autograd.Function):
    @staticmethod
    def forward(bias: Tensor, activity: Tensor, target: float, max_factor: float, total: float) -> Any:
        return _rescale_bias_forward(bias, activity, target, max_factor, total)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.rule = inputs[2:]
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads = call_backward(_as_tuple, _rescale_bias_backward, grad, *ctx.saved_tensors, *ctx.rule)
        return *grads, None, None, None


def mul_div(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a * b / c for tensors of one shape. Where c is 0 the result is a, and only a has a gradient."""
    result: Tensor = apply(_MulDiv, *alike(tensor(a, "a"), tensor(b, "b"), tensor(c, "c")))
    return result


def rescale_bias(
    bias: Tensor, activity: Tensor, target: float, max_factor: float, total: float | Tensor
) -> Tensor:
    """The bias times r / target, where r = activity / total, but by no more than `max_factor` either way.

    r must be in [0, 1.01). `total` may be a tensor of shape [].
    """
    bias, activity = alike(tensor(bias, "bias"), tensor(activity, "activity"))
    rule = number(target, "target"), number(max_factor, "max_factor")
    dtype = bias.dtype
    if varies(total, "total", bias.device):
        if bias.is_floating_point() and activity.dtype == dtype:  # or else the operator says what is wrong
            bias, activity = bias.to(wide(dtype)), activity.to(wide(dtype)) / total
        total = 1.0
    result: Tensor = apply(_RescaleBias, bias, activity, *rule, total)
    return result if result.dtype == dtype else result.to(dtype)


def l1_step_(weight: Tensor, grad: Tensor, l1: float | Tensor, lr: float | Tensor) -> None:
    """Kaldi's L1 step, in place, before the optimiser's own. A zero weight is left alone.

    With s = l1 * sign(w): if w - lr * g - s would cross zero, w and g become 0, and otherwise w -= s.
    `l1` and `lr` may be tensors of shape [].
    """
    written = tensor(weight, "weight"), tensor(grad, "grad")
    for name, value in (("weight", weight), ("grad", grad), ("l1", l1), ("lr", lr)):
        if not isinstance(value, Tensor):
            continue
        if value.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"torchext: a gradient for {name} of l1_step_ is not supported; use torch.no_grad()"
            )
        if (
            not torch.compiler.is_compiling()
            and torch.autograd.forward_ad.unpack_dual(value).tangent is not None
        ):
            raise RuntimeError("torchext: forward-mode derivatives of l1_step_ are not supported")
    l1_varies, lr_varies = varies(l1, "l1", weight.device), varies(lr, "lr", weight.device)
    rates = None
    if l1_varies or lr_varies:
        one = weight.new_ones((), dtype=torch.float64)
        rates = torch.stack([one * l1, one * lr])
    _l1_step(*written, 0.0 if l1_varies else l1, 0.0 if lr_varies else lr, rates)
    if not torch.compiler.is_compiling():
        # So that autograd notices if a graph had saved the old values.
        torch.autograd.graph.increment_version(written)


publish("mul_div(Tensor a, Tensor b, Tensor c) -> Tensor", mul_div)
publish(
    "rescale_bias(Tensor bias, Tensor activity, float target, float max_factor, float total) -> Tensor",
    rescale_bias,
)
publish("l1_step_(Tensor(a!) weight, Tensor(b!) grad, float l1, float lr) -> ()", l1_step_)
