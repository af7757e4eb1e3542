"""The way from Python to a native operator. docs/internals/operators.md explains it."""

from torchext._ops.autograd import needs_gradient, unsupported_gradient
from torchext._ops.errors import InputError, naming_items
from torchext._ops.operators import composite, host_operator, native, publish

__all__ = [
    "InputError",
    "composite",
    "host_operator",
    "naming_items",
    "native",
    "needs_gradient",
    "publish",
    "unsupported_gradient",
]
