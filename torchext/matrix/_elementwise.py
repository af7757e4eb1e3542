import torch
from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import alike, number, tensor, wide


@native
def _mul_div_forward(a: Tensor) -> Tensor:
    return a.new_empty(a.shape)


@native
def _mul_div_backward(a: Tensor) -> list[Tensor]:
    return [a.new_empty(a.shape) for _ in range(3)]


@native
def _rescale_bias_forward(bias: Tensor) -> Tensor:
    return bias.new_empty(bias.shape)


@native
def _rescale_bias_backward(bias: Tensor) -> list[Tensor]:
    return [bias.new_empty(bias.shape) for _ in range(2)]


@native
def _l1_step() -> None:
    return None


@_mul_div_forward.gradient("a", "b", "c")
def _mul_div_gradient(grad: Tensor, a: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
    return _mul_div_backward(grad, a, b, c)


@_rescale_bias_forward.gradient("bias", "activity")
def _rescale_bias_gradient(
    grad: Tensor, bias: Tensor, activity: Tensor, target: float, max_factor: float, total: float
) -> list[Tensor]:
    return _rescale_bias_backward(grad, bias, activity, target, max_factor, total)


def _varies(value: float | Tensor, name: str, device: torch.device) -> bool:
    """Whether a number is a tensor, or one that changes between calls of compiled code.

    A native operator takes its numbers as constants, so each new value would compile again.
    """
    if not isinstance(value, Tensor):
        number(value, name)
        return torch.compiler.is_compiling() and not torch.fx.experimental.symbolic_shapes.has_static_value(
            value
        )
    if value.dim() != 0 or value.is_complex() or (value.device != device and value.device.type != "cpu"):
        raise ValueError(
            f"{name}: expected a number, or a real tensor of shape [] on {device}, "
            f"got {value.dtype} {list(value.shape)} on {value.device}"
        )
    return True


def mul_div(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a * b / c`, even where `a * b` is out of range. Where c is 0 it is a, and only a has a gradient.

    Args:
        a: Of any shape, which the result has too.
        b: Of the same shape.
        c: Of the same shape.
    """
    return _mul_div_forward(*alike(tensor(a, "a"), tensor(b, "b"), tensor(c, "c")))


def rescale_bias(
    bias: Tensor, activity: Tensor, target: float, max_factor: float, total: float | Tensor
) -> Tensor:
    """The bias times `r / target`, where `r = activity / total`, but by no more than `max_factor` either way.

    Args:
        bias: Of any shape, which the result has too.
        activity: Of the same shape: each unit's summed activations. r must be in [0, 1.01).
        target: The r at which the bias stays as it is.
        max_factor: The factor is held between `1 / max_factor` and this.
        total: How many frames `activity` sums: a number, or a tensor `[]`.
    """
    bias, activity = alike(tensor(bias, "bias"), tensor(activity, "activity"))
    rule = number(target, "target"), number(max_factor, "max_factor")
    dtype = bias.dtype
    if _varies(total, "total", bias.device):
        if bias.is_floating_point() and activity.dtype == dtype:  # or else the operator says what is wrong
            bias, activity = bias.to(wide(dtype)), activity.to(wide(dtype)) / total
        total = 1.0
    result = _rescale_bias_forward(bias, activity, *rule, total)
    return result if result.dtype == dtype else result.to(dtype)


def l1_step_(weight: Tensor, grad: Tensor, l1: float | Tensor, lr: float | Tensor) -> None:
    """Kaldi's L1 step, in place, before the optimiser's own. A zero weight is left alone.

    With s = l1 * sign(w): if w - lr * g - s would cross zero, w and g become 0, and otherwise w -= s.

    Args:
        weight: w, of any shape. It is overwritten.
        grad: g, of the same shape. It is overwritten.
        l1: The step towards zero: a number, or a tensor `[]`.
        lr: The optimiser's learning rate: a number, or a tensor `[]`.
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
    l1_varies, lr_varies = _varies(l1, "l1", weight.device), _varies(lr, "lr", weight.device)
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
