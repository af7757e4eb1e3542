"""Registers operators with PyTorch, and calls them."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled

# docs/internals/operators.md says why each private name is needed.
from torch._C import _are_functorch_transforms_active, _AutoDispatchBelowAutograd
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting

from torchext._ops.autograd import Derivative
from torchext._ops.errors import native_error
from torchext._ops.library import BUILD, CUDA_PROBLEM, LIBRARY
from torchext._ops.schema import Schema

Result = TypeVar("Result", covariant=True)
Formula = TypeVar("Formula", bound=Callable[..., Any])
#: The dispatch key ahead of torch.func's own. An autograd.Function works there, and not behind it.
_BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


class Operator(Protocol[Result]):
    """A private operator. Differentiating its results raises, unless `gradient` gave it a formula."""

    def __call__(self, *args: Any, **keywords: Any) -> Result:
        """Takes the arguments of its schema, by position or by name."""

    def gradient(self, *inputs: str, results: tuple[str, ...] = ...) -> Callable[[Formula], Formula]:
        """Decorates the formula that returns the gradients of `inputs`, as `Derivative` describes it."""


def _operator(schema: Schema, kernel: Callable[..., Any]) -> Operator[Any]:
    """`kernel` computes it with no autograd. These are closures, since in a small call attributes count."""
    traceable, tensors, lists = schema.operator, schema.tensors, schema.lists

    def run(args: tuple[Any, ...]) -> Any:
        try:
            if not is_exporting():
                return kernel(*args)
            with _AutoDispatchBelowAutograd():  # the program keeps the overload that has autograd
                return traceable(*args)
        except (RuntimeError, ValueError) as raised:
            if error := native_error(raised) or schema.wrong_type(args):
                raise error from None
            raise

    derivative = Derivative(schema, run)

    def entry(from_python: bool) -> Any:
        def call(*args: Any, **keywords: Any) -> Any:
            if keywords:
                args = schema.in_order(args, keywords)
            if from_python and is_compiling():
                return traceable(*args)
            # Under these, a tensor may have a derivative without requiring a gradient.
            if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
                return derivative.apply_to_all(args, transformed=True)
            if is_grad_enabled():
                for at in lists:
                    for value in args[at]:
                        if getattr(value, "requires_grad", False):
                            return derivative.apply_to_all(args)
                for at in tensors:
                    if args[at] is not None and getattr(args[at], "requires_grad", False):
                        return derivative.apply(*args)
            return run(args)

        return call

    # Python calls the operator's autograd kernel itself, and saves a round trip through the dispatcher.
    for key in ("Autograd", _BEFORE_TRANSFORMS):
        LIBRARY.impl(schema.name, entry(from_python=False), key)
    operator = entry(from_python=True)
    operator.gradient = derivative.formula_of
    return cast(Operator[Any], operator)


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [found for entry in value for found in _tensors_in(entry)]
    return [value] if isinstance(value, Tensor) else []


def _mark_compiled_code() -> None:
    """torch.compile keeps graphs on disk, with the private operators and formulas of the build that traced
    them. The tag is set while tracing, since newer versions of PyTorch have one for each thread.
    """
    if BUILD["source"] not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += f" torchext {BUILD['source']}"


def _register_fake(schema: Schema, fake: Callable[..., Any], *names: str) -> None:
    wanted = tuple(inspect.signature(fake).parameters)
    if unknown := set(wanted) - set(schema.names):
        raise TypeError(f"{schema.name}: expected a fake kernel of {schema.names}, got {sorted(unknown)}")

    def abstract(*args: Any) -> Any:
        _mark_compiled_code()
        named = dict(zip(schema.names, args, strict=True))
        given = [(name, found) for name, value in named.items() for found in _tensors_in(value)]
        # One meta tensor among real ones is enough to get here, and real results would be uninitialised.
        for name, found in given:
            if found.is_meta != given[0][1].is_meta:
                first, device = given[0][0], given[0][1].device
                raise ValueError(f"{name}: expected device {device}, where {first} is, got {found.device}")
        return fake(**{name: named[name] for name in wanted})

    for name in names:
        torch.library.register_fake(f"torchext::{name}", abstract, lib=LIBRARY)


def _refuse_cuda(*args: object) -> NoReturn:
    raise RuntimeError(CUDA_PROBLEM)


def _from_cpp(name: str, fake: Callable[..., Any] | None) -> tuple[Schema, Callable[..., Any]]:
    """An operator's schema, and its second overload of csrc/core/registration.h."""
    schema, names = Schema(name), (name, f"{name}.plain")
    LIBRARY.impl(names[1], torch.library.fallthrough_kernel, "Autograd")
    if fake is not None:
        _register_fake(schema, fake, *names)
    for overload in names if CUDA_PROBLEM is not None else ():
        LIBRARY.impl(overload, _refuse_cuda, "CUDA")
    return schema, schema.overloads.plain.op


def native(fake: Callable[..., Result]) -> Operator[Result]:
    """Decorates the fake kernel of the C++ operator of the same name, and returns that operator.

    The fake kernel's parameters are those of the schema that it needs, in any order.
    """
    return _operator(*_from_cpp(fake.__name__, fake))


def host_operator(name: str) -> Operator[Any]:
    """A C++ operator that is never traced, and so has no fake kernel."""
    return _operator(*_from_cpp(name, None))


def composite(signature: str) -> Callable[[Callable[..., Result]], Operator[Result]]:
    """Makes one operator, which can have a formula of its own, of a function that calls others.

    `signature` is its schema less the name. The function is its own fake kernel, and returns new tensors.
    """

    def define(function: Callable[..., Result]) -> Operator[Result]:
        LIBRARY.define(function.__name__ + signature)
        LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")
        schema = Schema(function.__name__)
        _register_fake(schema, function, schema.name)
        return _operator(schema, function)

    return define


def publish(schema: str, function: Callable[..., Any]) -> None:
    """Defines a public operator, `torch.ops.torchext.<name>`, as a wrapper over a Python function."""
    LIBRARY.define(schema)
    for key in ("CompositeImplicitAutograd", _BEFORE_TRANSFORMS):
        LIBRARY.impl(schema[: schema.index("(")], function, key)
