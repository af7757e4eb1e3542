"""Checks of arguments that native operators cannot make. Shapes, dtypes and devices are mostly theirs."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

#: In the order of Reduction in csrc/math/loss_reduction.h.
REDUCTIONS = ("none", "sum", "mean")
_NUMBERS = (float, int, torch.SymInt, torch.SymFloat)
_NARROW = (torch.float16, torch.bfloat16, torch.float32)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the kernels accumulate, and losses are returned."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def tensor(value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    return value


def optional_tensor(value: object, name: str) -> Tensor | None:
    return None if value is None else tensor(value, name)


def ranked(value: object, name: str, rank: int, layout: str) -> Tensor:
    """A tensor of `rank` dimensions, which `layout` spells, as in "[B, T, V]"."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a {layout} tensor, got {type(value).__name__}")
    if value.dim() != rank:
        raise ValueError(f"{name}: expected shape {layout}, got {list(value.shape)}")
    return value


def same_device(value: Tensor | None, name: str, first: Tensor, first_name: str) -> None:
    if value is not None and tensor(value, name).device != first.device:
        raise ValueError(f"{name}: expected device {first.device}, where {first_name} is, got {value.device}")


def constant(value: Tensor, name: str) -> Tensor:
    """A tensor that is about to be copied or kept, where its gradient would be lost."""
    if tensor(value, name).requires_grad:
        raise ValueError(f"{name}: expected a tensor that requires no gradient, as it gets none; detach() it")
    return value


def number(value: float, name: str) -> float:
    """No tensor passes for a number: reading it waits for the GPU, and a learned one gets no gradient."""
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(
            f"{name}: expected a number; its gradient is not supported, so scale the tensors instead"
        )
    if isinstance(value, Tensor) or not hasattr(value, "__float__"):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    return float(value)


def integer(value: int, name: str) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {value!r}") from None


def integers(values: Iterable[Any], name: str) -> list[int]:
    try:
        return [integer(x, name) for x in values]
    except TypeError:
        raise TypeError(f"{name}: expected a list of integers, got {values!r}") from None


def listed(values: Iterable[Any], name: str) -> list[Any]:
    """So that a generator, which can be read only once, serves as well as a list."""
    try:
        items = iter(values)
    except TypeError:
        raise TypeError(f"{name}: expected a list, got {type(values).__name__}") from None
    return list(items)


def choice(value: str, options: tuple[str, ...], name: str) -> int:
    """The position of an option, which is how native operators take it."""
    if value not in options:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, options))}, got {value!r}")
    return options.index(value)


def alike(*operands: Tensor) -> Sequence[Tensor]:
    """Under autocast, half-precision activations meet float32 parameters. All then become float32."""
    dtype = operands[0].dtype
    for operand in operands:
        if operand.dtype != dtype and torch.is_autocast_enabled(operands[0].device.type):
            return [x.float() if x.dtype in _NARROW else x for x in operands]
    return operands
