from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply, call_backward
from torchext._ops.library import native, publish
from torchext.matrix._arguments import alike, integer, number, tensor


@native
def _group_pnorm_forward(x: Tensor, group_size: int, p: float) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // (group_size if group_size > 0 else 1))


@native
def _group_pnorm_backward(grad: Tensor, x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@native
def _scale_groups_forward(x: Tensor, scales: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@native
def _scale_groups_backward(grad: Tensor, x: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), scales.new_empty(scales.shape)


class _GroupPNorm(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, group_size: int, p: float) -> Any:
        return _group_pnorm_forward(x, group_size, p)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, ctx.group_size, ctx.p = inputs
        ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (
            call_backward(_group_pnorm_backward, grad, *ctx.saved_tensors, ctx.group_size, ctx.p),
            None,
            None,
        )


class _ScaleGroups(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, scales: Tensor) -> Any:
        return _scale_groups_forward(x, scales)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, scales = ctx.saved_tensors
        if not ctx.needs_input_grad[1]:
            return call_backward(_scale_groups_forward, grad, scales), None
        return call_backward(_scale_groups_backward, grad, x, scales)


def group_pnorm(x: Tensor, group_size: int, p: float = 2.0) -> Tensor:
    """[..., G * group_size] -> [..., G]: the p-norm of each run of columns, for 1 <= p <= inf."""
    result: Tensor = apply(_GroupPNorm, tensor(x, "x"), integer(group_size, "group_size"), number(p, "p"))
    return result


def scale_groups(x: Tensor, scales: Tensor) -> Tensor:
    """Each run of columns of x, [..., G * size], times its own entry of `scales`, [..., G]."""
    result: Tensor = apply(_ScaleGroups, *alike(tensor(x, "x"), tensor(scales, "scales")))
    return result


publish("group_pnorm(Tensor x, int group_size, float p=2.0) -> Tensor", group_pnorm)
publish("scale_groups(Tensor x, Tensor scales) -> Tensor", scale_groups)
