"""What Python needs to know of an operator's schema."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch.compiler import is_compiling

from torchext._ops.arguments import integer, listed, number, optional_tensor, tensor

_CHECKS: dict[str, Callable[[Any, str], object]] = {
    "Tensor": tensor,
    "Optional[Tensor]": optional_tensor,
    "List[Tensor]": lambda values, name: [tensor(value, name) for value in listed(values, name)],
    "float": number,
    "int": integer,
    "Optional[int]": lambda value, name: value is None or integer(value, name),
}


def picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """An itemgetter that gives a tuple of any length."""
    if len(keys) > 1:
        return itemgetter(*keys)
    if keys and isinstance(keys[0], str):
        return lambda named: (named[keys[0]],)
    return itemgetter(slice(keys[0], keys[0] + 1) if keys else slice(0))


class Schema:
    def __init__(self, name: str) -> None:
        self.name = name
        self.overloads = getattr(torch.ops.torchext, name)
        self.operator = self.overloads.default
        schema = self.operator._schema
        self.names = tuple(argument.name for argument in schema.arguments)
        self.types = tuple(str(argument.type) for argument in schema.arguments)
        self.returns = tuple(str(result.type) for result in schema.returns)
        #: The positions of tensors, and of lists of them.
        self.tensors = [at for at, kind in enumerate(self.types) if kind in ("Tensor", "Optional[Tensor]")]
        self.lists = [at for at, kind in enumerate(self.types) if kind == "List[Tensor]"]
        self._pick_from = [picker(self.names[first:]) for first in range(len(self.names))]

    def in_order(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        if len(args) + len(keywords) != len(self.names):
            raise TypeError(
                f"{self.name}: expected keywords {self.names[len(args) :]}, got {tuple(keywords)}"
            )
        if is_compiling():  # which cannot trace an itemgetter under every version
            return (*args, *[keywords[name] for name in self.names[len(args) :]])
        return args + self._pick_from[len(args)](keywords)

    def wrong_type(self, args: tuple[Any, ...]) -> TypeError | None:
        """Looked for only once a call has failed, so that good calls do not pay for it."""
        try:
            for value, name, kind in zip(args, self.names, self.types, strict=False):
                if kind in _CHECKS:
                    _CHECKS[kind](value, name)
        except TypeError as error:
            return error
        return None
