"""An operator's autograd, generated from its schema and the parameters of its backward formula."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchext._ops.library import LIBRARY
from torchext._ops.schema import Schema, picker

_SOURCES = ("tensor", "result", "value", "shape", "dtype", "grad", "want")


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

    def __init__(self, schema: Schema, run: Callable[[tuple[Any, ...]], Any]) -> None:
        self._schema, self._run = schema, run
        self._generate(None, (), ())

    def formula_of(self, *inputs: str, results: tuple[str, ...] = ("result",)) -> Callable[[Any], Any]:
        def register(formula: Callable[..., Any]) -> Callable[..., Any]:
            self._generate(formula, inputs, results)
            return formula

        return register

    def apply_to_all(self, args: tuple[Any, ...], transformed: bool = False) -> Any:
        """As `apply`, with the lists' entries too. A batch's tables are spared this, which costs time."""
        for at in self._schema.lists:
            args += tuple(args[at])
        return self._transformable.apply(*args) if transformed else self.apply(*args)

    def _generate(
        self, formula: Callable[..., Any] | None, inputs: tuple[str, ...], results: tuple[str, ...]
    ) -> None:
        """A Function that takes the operator's arguments, and then perhaps the entries of its lists."""
        run, count, listed = self._run, len(self._schema.names), self._schema.returns == ("List[Tensor]",)
        plan = _Plan(self._schema, formula, inputs, results)
        save = plan.save

        def forward(*given: Any) -> Any:
            output = run(given[:count])
            return tuple(output) if listed else output  # autograd does not look into a list

        def forward_and_save(ctx: Any, *given: Any) -> Any:
            output = run(given[:count])
            save(ctx, given, output)
            return tuple(output) if listed else output

        def backward(ctx: Any, *grads: Tensor | None) -> Any:
            return plan.backward(ctx.saved_tensors, ctx, grads)

        def backward_after_transform(ctx: Any, *grads: Tensor | None) -> Any:
            # torch.func.vjp's tensors outlive it. A view finds what they wrapped, and that tensor's history.
            return plan.backward(
                tuple(x if x is None else x.view_as(x) for x in ctx.saved_tensors), ctx, grads
            )

        def function(**methods: Callable[..., Any]) -> Any:
            body = {name: staticmethod(method) for name, method in methods.items()}
            return type(self._schema.name, (torch.autograd.Function,), body)

        # torch.func needs this spelling, whose signature PyTorch inspects on every call.
        self._transformable = function(forward=forward, setup_context=save, backward=backward_after_transform)
        if formula is not None and plan.is_linear:
            plain = function(**_linear_passes(run, formula, plan))
        else:
            plain = function(forward=forward_and_save, backward=backward)
        #: Calls the operator, and records it for a backward pass. `Function.apply` adds only what
        #: torch.func needs, at a third of a small call's cost under PyTorch 2.11.
        self.apply: Callable[..., Any] = super(torch.autograd.Function, plain).apply  # type: ignore[misc]


class _Plan:
    """Where each parameter of a formula comes from."""

    def __init__(
        self,
        schema: Schema,
        formula: Callable[..., Any] | None,
        inputs: tuple[str, ...],
        results: tuple[str, ...],
    ) -> None:
        self.schema, self.formula, self.count = schema, formula, len(schema.names)
        self.inputs = [schema.names.index(name) for name in inputs]
        self.others = [at for at in schema.tensors if at not in self.inputs]
        self.pick_others = picker(self.others)
        parameters = inspect.signature(formula).parameters if formula else ()
        sources = [self._source(name, results) for name in parameters]
        found = {kind: [at for its, at in sources if its == kind] for kind in _SOURCES}
        self.pick_tensors, self.pick_values = picker(found["tensor"]), picker(found["value"])
        self.results, self.shapes, self.dtypes = found["result"], found["shape"], found["dtype"]
        self.kept_lists = [at for at in found["value"] if at in schema.lists]
        constants = [at for at in range(len(schema.returns)) if formula and at not in found["grad"]]
        self.pick_constants = picker(constants)
        self.several = len(schema.returns) > 1
        # What `backward` puts in a row, for the formula to pick from.
        found |= {"grad": list(range(len(schema.returns))), "want": list(range(self.count))}
        self.row = [(kind, at) for kind in _SOURCES for at in found[kind]]
        self.pick_parameters = picker([self.row.index(source) for source in sources])
        self.saved = len(found["tensor"]) + len(self.results)
        #: One tensor gives one, and the formula takes `grad` and then only arguments that are no tensors.
        self.is_linear = (schema.tensors, schema.lists, schema.returns) == ([0], [], ("Tensor",)) and [
            kind for kind, _ in sources
        ] == ["grad"] + ["value"] * (len(sources) - 1)

    def _source(self, name: str, results: tuple[str, ...]) -> tuple[str, int]:
        names = self.schema.names
        prefix, _, rest = name.partition("_")
        stem, _, suffix = name.rpartition("_")
        if name == "grad" or (prefix == "grad" and rest in results):
            return "grad", results.index(rest) if rest else 0
        if name in names:
            return "tensor" if names.index(name) in self.schema.tensors else "value", names.index(name)
        if name in results:
            return "result", results.index(name)
        if prefix == "want" and rest in names:
            return "want", names.index(rest)
        if suffix in ("shape", "dtype") and stem in names:
            return suffix, names.index(stem)
        raise TypeError(f"{self.schema.name}: its formula's {name} is not in {names} or {results}")

    def save(self, ctx: Any, given: tuple[Any, ...], output: Any) -> None:
        saved, values = self.pick_tensors(given), self.pick_values(given)
        for at in self.results:
            saved += (output[at] if self.several else output,)
        for at in self.shapes:
            values += (getattr(given[at], "shape", None),)
        for at in self.dtypes:
            values += (getattr(given[at], "dtype", None),)
        spans = refused = None
        if len(given) > self.count or (self.others and True in self.pick_others(ctx.needs_input_grad)):
            spans, refused = self._survey(ctx.needs_input_grad, given)
            for at in self.kept_lists if spans else ():
                saved += given[spans[at]]
            saved += tuple(given[position] for position, _ in refused)
        ctx.kept = values, spans, refused
        ctx.save_for_backward(*saved)
        if self.several:
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*self.pick_constants(output))

    def _survey(
        self, needs: tuple[bool, ...], given: tuple[Any, ...]
    ) -> tuple[dict[int, slice], list[tuple[int, int]]]:
        """Where each list's entries are, and (position, argument) of each gradient that has no formula."""
        spans, start = {}, self.count
        refused = [(at, at) for at in self.others if needs[at]]
        for at in self.schema.lists if len(given) > self.count else ():
            spans[at] = slice(start, start + len(given[at]))
            if at not in self.inputs:
                refused += [(n, at) for n in range(start, spans[at].stop) if needs[n]]
            start = spans[at].stop
        return spans, refused

    def backward(self, saved: tuple[Any, ...], ctx: Any, grads: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
        (values, spans, refused), needs = ctx.kept, ctx.needs_input_grad
        gradients: list[Tensor | None] = [None] * len(needs)
        for grad in grads:
            if grad is not None:
                break
        else:
            return tuple(gradients)
        if refused:
            for (position, at), like in zip(refused, saved[-len(refused) :], strict=True):
                gradients[position] = unsupported_gradient(grad, like, self._describe(at))
        if self.formula is None:
            return tuple(gradients)

        row = saved[: self.saved] + values + grads + needs
        if spans:
            row = self._with_lists(row, spans, saved[self.saved :], needs)
        found = self.formula(*self.pick_parameters(row))
        for at, gradient in zip(self.inputs, (found,) if len(self.inputs) == 1 else found, strict=True):
            if needs[at]:
                gradients[at] = gradient
            elif spans and at in spans and True in needs[spans[at]]:
                gradients[spans[at]] = gradient
        return tuple(gradients)

    def _with_lists(
        self, row: tuple[Any, ...], spans: dict[int, slice], entries: tuple[Any, ...], needs: tuple[bool, ...]
    ) -> tuple[Any, ...]:
        """The row, with the lists as autograd saved them, and each wanted if any of its entries is."""
        changed = list(row)
        for at in self.kept_lists:
            size = spans[at].stop - spans[at].start
            changed[self.row.index(("value", at))], entries = list(entries[:size]), entries[size:]
        for at, span in spans.items():
            changed[self.row.index(("want", at))] = True in needs[span]
        return tuple(changed)

    def _describe(self, at: int) -> str:
        if self.schema.name.endswith("_backward"):
            return "a second derivative of this operator"
        return f"the gradient of {self.schema.names[at]}"


def _linear_passes(
    run: Callable[[tuple[Any, ...]], Any], formula: Callable[..., Any], plan: _Plan
) -> dict[str, Callable[..., Any]]:
    """What `plan` would do, without its tests. These are the shortest calls, where Python's share shows."""
    pick_values, others = plan.pick_values, (None,) * (plan.count - 1)

    def forward(ctx: Any, *given: Any) -> Any:
        ctx.kept = pick_values(given)
        return run(given)

    def backward(ctx: Any, grad: Tensor) -> Any:
        return formula(grad, *ctx.kept), *others

    return {"forward": forward, "backward": backward}


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether a forward pass must prepare for a backward one. An exported program may always be asked."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return torch.compiler.is_exporting()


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
