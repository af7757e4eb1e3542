"""Cheap calls of autograd functions, and errors for derivatives that would otherwise come out as zeros."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchext._ops.library import LIBRARY


def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply(*args)`. That inspects `forward`'s signature on every call, which doubles the cost."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return function.apply(*args)
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(operator: Callable[..., Any], *args: Any) -> Any:
        return operator(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError("torchext: second derivatives of this operator are not supported")


def call_backward(operator: Callable[..., Any], *args: Any) -> Any:
    """Calls a backward operator so that differentiating its result raises.

    `args` must hold every differentiable input of the forward operator, even those that the kernel ignores.
    """
    if torch.compiler.is_compiling():  # compiled graphs refuse second derivatives themselves
        return operator(*args)
    if torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0:
        return _Final.apply(operator, *args)
    return operator(*args)


def _raise_unsupported(grad: Tensor, like: Tensor, what: str) -> NoReturn:
    raise RuntimeError(f"torchext: {what} is not supported; detach() what needs no gradient")


LIBRARY.define("_unsupported_gradient(Tensor grad, Tensor like, str what) -> Tensor")
LIBRARY.impl("_unsupported_gradient", _raise_unsupported, "CompositeExplicitAutograd")
torch.library.register_fake(
    "torchext::_unsupported_gradient", lambda grad, like, what: torch.empty_like(like), lib=LIBRARY
)


def unsupported_gradient(grad: Tensor, like: Tensor, what: str) -> Tensor:
    """Stands for the gradient of `like` in a backward formula. It raises when it is run, not when traced."""
    result: Tensor = torch.ops.torchext._unsupported_gradient(grad, like, what)
    return result
