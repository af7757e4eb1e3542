"""An operator's autograd, generated from its schema and the parameters of its backward formula."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from torchext._ops.library import LIBRARY

if TYPE_CHECKING:
    from torchext._ops.operators import Operator


class Derivative:
    """The backward pass of an operator. The names of its formula's parameters say what is kept for it:

    - an argument of the schema, or one of `results`, which names the operator's results in order;
    - `grad_<result>`, or `grad` for the first. Only these results are differentiable. If there are several,
      an unused one's is None;
    - `want_<argument>`: whether that gradient is needed;
    - `<argument>_shape` and `<argument>_dtype`, which keep no tensor alive.

    The formula returns the gradient of each of `inputs`: bare if there is one, and a list for a list. What it
    returns for an unwanted one is dropped. Any other gradient raises, as does a forward-mode derivative.
    """

    def __init__(
        self,
        operator: "Operator[Any]",
        tensors: list[int],
        lists: list[int],
        formula: Callable[..., Any] | None = None,
        inputs: tuple[str, ...] = (),
        results: tuple[str, ...] = (),
    ) -> None:
        self.operator, self.formula, self.lists = operator, formula, lists
        self.count = len(operator.names)
        self.inputs = [operator.names.index(name) for name in inputs]
        self.refused = [at for at in tensors if at not in self.inputs]
        self.listed_results = operator.returns == ("List[Tensor]",)
        # Pairs of a parameter's position, and of an argument's or a result's.
        self.grads: list[tuple[int, int]] = []
        self.wants: list[tuple[int, int]] = []
        self.tensors: list[tuple[int, int]] = []
        self.results: list[tuple[int, int]] = []
        self.values: list[tuple[int, int]] = []
        self.attributes: list[tuple[int, int, str]] = []
        parameters = list(inspect.signature(formula).parameters) if formula else []
        for slot, name in enumerate(parameters):
            self._bind(slot, name, tensors, results)
        self.slots = len(parameters)
        self.saved_slots = [slot for slot, _ in self.tensors + self.results]
        differentiable = [at for _, at in self.grads]
        self.constant_results = [at for at in range(len(operator.returns)) if at not in differentiable]
        self.plain, self.transformable = self._functions()

    def _bind(self, slot: int, name: str, tensors: list[int], results: tuple[str, ...]) -> None:
        names = self.operator.names
        prefix, _, rest = name.partition("_")
        stem, _, suffix = name.rpartition("_")
        if name == "grad" or (prefix == "grad" and rest in results):
            self.grads.append((slot, results.index(rest) if rest else 0))
        elif name in names:
            at = names.index(name)
            (self.tensors if at in tensors else self.values).append((slot, at))
        elif name in results:
            self.results.append((slot, results.index(name)))
        elif prefix == "want" and rest in names:
            self.wants.append((slot, names.index(rest)))
        elif suffix in ("shape", "dtype") and stem in names:
            self.attributes.append((slot, names.index(stem), suffix))
        else:
            raise TypeError(f"{self.operator.name}: its formula's {name} is not in {names} or {results}")

    def _functions(self) -> tuple[Any, Any]:
        """Two spellings of one Function. torch.func needs the second, which costs twice as much to call.

        Each takes the operator's arguments, then the entries of those lists that autograd must see.
        """

        def forward(*inputs: Any) -> Any:
            output = self.operator.run(inputs[: self.count])
            return tuple(output) if self.listed_results else output

        def forward_and_save(ctx: Any, *inputs: Any) -> Any:
            output = forward(*inputs)
            self._save(ctx, inputs, output)
            return output

        def function(**methods: Callable[..., Any]) -> Any:
            body = {name: staticmethod(method) for name, method in methods.items()}
            return type(self.operator.name, (torch.autograd.Function,), body)

        return (
            function(forward=forward_and_save, backward=self._backward),
            function(forward=forward, setup_context=self._save, backward=self._backward),
        )

    def recorded(self, args: tuple[Any, ...]) -> Any:
        """Calls the operator, and records it for a backward pass."""
        return self._apply(self.plain, args, self._spread(args) if self.lists else [])

    def transformed(self, args: tuple[Any, ...]) -> Any:
        """The same under torch.func or forward-mode differentiation."""
        return self._apply(self.transformable, args, self.lists)

    def _spread(self, args: tuple[Any, ...]) -> list[int]:
        """The lists to show to autograd. A batch's tables need not be, which spares each call their cost."""
        for at in self.lists:
            if at in self.inputs:
                return self.lists
            for entry in args[at]:
                if getattr(entry, "requires_grad", False):
                    return self.lists
        return []

    def _apply(self, function: Any, args: tuple[Any, ...], spread: list[int]) -> Any:
        for at in spread:
            args = (*args, *args[at])
        output = function.apply(*args)
        return list(output) if self.listed_results else output

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        values: list[Any] = [None] * self.slots
        for slot, at in self.values:
            values[slot] = inputs[at]
        for slot, at, attribute in self.attributes:
            values[slot] = getattr(inputs[at], attribute, None)
        saved = [inputs[at] for _, at in self.tensors]
        for _, at in self.results:
            saved.append(outputs[at])
        needs = ctx.needs_input_grad
        # Each is a position among the inputs, and the argument that it belongs to.
        ctx.refused = [(at, at) for at in self.refused if needs[at]] if needs else []
        ctx.spans = self._save_lists(ctx, inputs, values, saved) if len(inputs) > self.count else {}
        for position, _ in ctx.refused:
            saved.append(inputs[position])
        ctx.values = values
        ctx.save_for_backward(*saved)
        if self.formula is not None and self.constant_results:
            ctx.mark_non_differentiable(*[outputs[at] for at in self.constant_results])
        ctx.set_materialize_grads(False)

    def _save_lists(
        self, ctx: Any, inputs: tuple[Any, ...], values: list[Any], saved: list[Any]
    ) -> dict[int, slice]:
        """Returns where each list's entries are among the inputs."""
        spans, start = {}, self.count
        for at in self.lists:
            spans[at] = slice(start, start + len(inputs[at]))
            start = spans[at].stop
            if at not in self.inputs:
                ctx.refused += [(n, at) for n in range(spans[at].start, start) if ctx.needs_input_grad[n]]
        for slot, at in self.values:
            if at in spans:
                values[slot] = slice(len(saved), len(saved) + len(inputs[at]))
                saved += inputs[spans[at]]
        return spans

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, spans, saved = ctx.needs_input_grad, ctx.spans, ctx.saved_tensors
        gradients: list[Tensor | None] = [None] * len(needs)
        for given in grads:
            if given is not None:
                break
        else:
            return tuple(gradients)
        if ctx.refused:
            for (position, at), like in zip(ctx.refused, saved[-len(ctx.refused) :], strict=True):
                gradients[position] = unsupported_gradient(given, like, self._unsupported(at))
        if self.formula is None:
            return tuple(gradients)

        values = ctx.values.copy()
        for slot, value in zip(self.saved_slots, saved, strict=False):
            values[slot] = value
        for slot, at in self.grads:
            values[slot] = grads[at]
        for slot, at in self.wants:
            values[slot] = True in needs[spans[at]] if at in spans else needs[at]
        for slot, at in self.values if spans else ():
            if at in spans:
                values[slot] = list(saved[values[slot]])
        found = self.formula(*values)
        for at, gradient in zip(self.inputs, (found,) if len(self.inputs) == 1 else found, strict=True):
            if at in spans:
                if True in needs[spans[at]]:
                    gradients[spans[at]] = gradient
            elif needs[at]:
                gradients[at] = gradient
        return tuple(gradients)

    def _unsupported(self, at: int) -> str:
        if self.operator.name.endswith("_backward"):
            return "a second derivative of this operator"
        return f"the gradient of {self.operator.names[at]}"


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether a forward pass must prepare for a backward one. An exported program may always be asked."""
    if torch.compiler.is_exporting():
        return True
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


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
