"""Registers operators with PyTorch, and calls them."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor

# Each saves an eager call several microseconds; docs/internals/operators.md has the reasons.
from torch._C import _are_functorch_transforms_active, _AutoDispatchBelowAutograd
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from torchext._ops.arguments import integer, listed, number, optional_tensor, tensor
from torchext._ops.autograd import Derivative
from torchext._ops.errors import native_error
from torchext._ops.library import CUDA_PROBLEM, LIBRARY

Result = TypeVar("Result")
Formula = TypeVar("Formula", bound=Callable[..., Any])
#: The dispatch key ahead of torch.func's own. An autograd.Function works there, and not behind it.
_BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"
_CHECKS: dict[str, Callable[[Any, str], object]] = {
    "Tensor": tensor,
    "Optional[Tensor]": optional_tensor,
    "List[Tensor]": lambda values, name: [tensor(value, name) for value in listed(values, name)],
    "float": number,
    "int": integer,
    "Optional[int]": lambda value, name: value is None or integer(value, name),
}


class Operator(Generic[Result]):
    """A private operator. It takes the arguments of its schema, by position or by name.

    Differentiating its results raises, unless `gradient` gave it a formula.
    """

    def __init__(self, name: str) -> None:
        self._operator = getattr(torch.ops.torchext, name).default
        schema = self._operator._schema
        self.name = name
        self.names = tuple(argument.name for argument in schema.arguments)
        self.types = tuple(str(argument.type) for argument in schema.arguments)
        self.returns = tuple(str(result.type) for result in schema.returns)
        self._tensors = [at for at, kind in enumerate(self.types) if kind in ("Tensor", "Optional[Tensor]")]
        self._lists = [at for at, kind in enumerate(self.types) if kind == "List[Tensor]"]
        self._derivative = Derivative(self, self._tensors, self._lists)
        LIBRARY.impl(name, self._with_autograd, "Autograd")
        LIBRARY.impl(name, self._with_autograd, _BEFORE_TRANSFORMS)

    def gradient(self, *inputs: str, results: tuple[str, ...] = ("result",)) -> Callable[[Formula], Formula]:
        """Decorates the formula that returns the gradients of `inputs`. See `Derivative`."""

        def register(formula: Formula) -> Formula:
            self._derivative = Derivative(self, self._tensors, self._lists, formula, inputs, results)
            return formula

        return register

    def __call__(self, *args: Any, **keywords: Any) -> Result:
        if keywords:
            rest = self.names[len(args) :]
            if len(keywords) != len(rest):
                raise TypeError(f"{self.name}: expected the keywords {rest}, got {tuple(keywords)}")
            args = (*args, *[keywords[name] for name in rest])
        result: Result = self._operator(*args) if is_compiling() else self._with_autograd(*args)
        return result

    def _with_autograd(self, *args: Any) -> Any:
        """The operator's autograd kernel. An eager call comes here directly, and not by the dispatcher."""
        # Under these, a tensor may have a derivative without requiring a gradient.
        if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return self._derivative.transformed(args)
        if torch.is_grad_enabled():
            for at in self._tensors:
                if getattr(args[at], "requires_grad", False):
                    return self._derivative.recorded(args)
            for at in self._lists:
                for entry in args[at]:
                    if getattr(entry, "requires_grad", False):
                        return self._derivative.recorded(args)
        return self.run(args)

    def run(self, args: tuple[Any, ...]) -> Any:
        """The kernel alone."""
        try:
            with _AutoDispatchBelowAutograd():
                return self._operator(*args)
        except (RuntimeError, ValueError) as raised:
            error = native_error(raised) or self._wrong_type(args)
            if error is None:
                raise
        raise error

    def _wrong_type(self, args: tuple[Any, ...]) -> TypeError | None:
        """Looked for only once a call has failed, so that good calls do not pay for it."""
        try:
            for value, name, kind in zip(args, self.names, self.types, strict=False):
                if kind in _CHECKS:
                    _CHECKS[kind](value, name)
        except TypeError as error:
            return error
        return None


class _Composite(Operator[Result]):
    def __init__(self, function: Callable[..., Result]) -> None:
        super().__init__(function.__name__)
        self._function = function

    def run(self, args: tuple[Any, ...]) -> Any:
        # Only a tracer needs to see it as one operator.
        return super().run(args) if is_compiling() else self._function(*args)


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [found for entry in value for found in _tensors_in(entry)]
    return [value] if isinstance(value, Tensor) else []


def _register_fake(operator: Operator[Any], fake: Callable[..., Any]) -> None:
    wanted = tuple(inspect.signature(fake).parameters)
    if unknown := set(wanted) - set(operator.names):
        raise TypeError(f"{operator.name}: expected a fake kernel of {operator.names}, got {sorted(unknown)}")

    def abstract(*args: Any) -> Any:
        named = dict(zip(operator.names, args, strict=True))
        given = [(name, found) for name, value in named.items() for found in _tensors_in(value)]
        # One meta tensor among real ones is enough to get here, and real results would be uninitialised.
        for name, found in given:
            if found.is_meta != given[0][1].is_meta:
                first, device = given[0][0], given[0][1].device
                raise ValueError(f"{name}: expected device {device}, where {first} is, got {found.device}")
        return fake(**{name: named[name] for name in wanted})

    torch.library.register_fake(f"torchext::{operator.name}", abstract, lib=LIBRARY)


def _refuse_cuda(*args: object) -> NoReturn:
    raise RuntimeError(CUDA_PROBLEM)


def native(fake: Callable[..., Result]) -> Operator[Result]:
    """Decorates the fake kernel of the C++ operator of the same name, and returns that operator.

    The fake kernel's parameters are those of the schema that it needs, in any order.
    """
    operator: Operator[Result] = Operator(fake.__name__)
    _register_fake(operator, fake)
    if CUDA_PROBLEM is not None:
        LIBRARY.impl(operator.name, _refuse_cuda, "CUDA")
    return operator


def host_operator(name: str) -> Operator[Any]:
    """A C++ operator that is never traced, and so has no fake kernel."""
    return Operator(name)


def composite(signature: str) -> Callable[[Callable[..., Result]], Operator[Result]]:
    """Makes one operator, which can have a formula of its own, of a function that calls others.

    `signature` is its schema less the name. The function is its own fake kernel, and returns new tensors.
    """

    def define(function: Callable[..., Result]) -> Operator[Result]:
        LIBRARY.define(function.__name__ + signature)
        LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")
        operator = _Composite(function)
        _register_fake(operator, function)
        return operator

    return define


def publish(schema: str, function: Callable[..., Any]) -> None:
    """Defines a public operator, `torch.ops.torchext.<name>`, as a wrapper over a Python function."""
    LIBRARY.define(schema)
    for key in ("CompositeImplicitAutograd", _BEFORE_TRANSFORMS):
        LIBRARY.impl(schema[: schema.index("(")], function, key)
