"""What Python needs to know of an operator's schema."""

from collections.abc import Callable
from typing import Any

import torch

from torchext._ops.arguments import integer, listed, number, optional_tensor, tensor

_CHECKS: dict[str, Callable[[Any, str], object]] = {
    "Tensor": tensor,
    "Optional[Tensor]": optional_tensor,
    "List[Tensor]": lambda values, name: [tensor(value, name) for value in listed(values, name)],
    "float": number,
    "int": integer,
    "Optional[int]": lambda value, name: value is None or integer(value, name),
}


class Schema:
    def __init__(self, name: str) -> None:
        self.name = name
        self.operator = getattr(torch.ops.torchext, name).default
        schema = self.operator._schema
        self.names = tuple(argument.name for argument in schema.arguments)
        self.types = tuple(str(argument.type) for argument in schema.arguments)
        self.returns = tuple(str(result.type) for result in schema.returns)
        #: The positions of tensors, and of lists of them.
        self.tensors = [at for at, kind in enumerate(self.types) if kind in ("Tensor", "Optional[Tensor]")]
        self.lists = [at for at, kind in enumerate(self.types) if kind == "List[Tensor]"]

    def in_order(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        rest = self.names[len(args) :]
        if len(keywords) != len(rest):
            raise TypeError(f"{self.name}: expected the keywords {rest}, got {tuple(keywords)}")
        return (*args, *[keywords[name] for name in rest])

    def wrong_type(self, args: tuple[Any, ...]) -> TypeError | None:
        """Looked for only once a call has failed, so that good calls do not pay for it."""
        try:
            for value, name, kind in zip(args, self.names, self.types, strict=False):
                if kind in _CHECKS:
                    _CHECKS[kind](value, name)
        except TypeError as error:
            return error
        return None
