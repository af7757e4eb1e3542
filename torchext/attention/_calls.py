"""What the attention operators share on the Python side."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from torchext._ops.autograd import apply

#: How the public schemas end.
POSITIONS = "Tensor? lengths=None, *, Tensor? mask=None"
INDEXED_POSITIONS = f"{POSITIONS}, Tensor? index=None"


def entry(function: type[torch.autograd.Function], *differentiable: Tensor | None) -> Any:
    """`function.apply`, or just its forward pass where nothing can ask for a derivative.

    A decoder's steps are so small that `apply` would cost more than their kernels.
    """
    if is_compiling():
        return function.apply
    # Forward-mode derivatives go through `apply` to be refused: past it they would come out as zeros.
    if forward_ad._current_level >= 0 or _are_functorch_transforms_active():
        return function.apply
    for tensor in differentiable:
        if getattr(tensor, "requires_grad", False) and torch.is_grad_enabled():
            return partial(apply, function)
    return function.forward


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the kernels accumulate."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def require_states(tensor: Tensor, name: str, layout: str) -> None:
    if tensor.dim() != 3:
        raise ValueError(f"{name}: expected shape {layout}, got {list(tensor.shape)}")


def require_rows(x: Tensor) -> None:
    if not x.is_floating_point():
        raise ValueError(f"x: expected dtype float16, bfloat16, float32 or float64, got {x.dtype}")
    if x.dim() == 0:
        raise ValueError("x: expected at least one dimension, got shape []")
