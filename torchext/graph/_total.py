"""The one operator behind the log partition, the posteriors and both losses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops.autograd import call_backward
from torchext._ops.library import native
from torchext._ops.scoring import prior_gradient, result_dtype


class Options(NamedTuple):
    """In the order that the native operator takes them."""

    acoustic_scale: float
    leaky_hmm: float
    #: The derivative by the scaled scores takes two thirds of the time, so it is computed only on demand.
    want_signal: bool
    reduction: int = 0
    zero_infinity: bool = False


@native
def _graph_forward(scores: Tensor, *others: Any) -> tuple[Tensor, ...]:
    options = Options(*others[-5:])
    items, frames, width = scores.shape
    return (
        scores.new_empty(() if options.reduction else (items,), dtype=result_dtype(scores)),
        scores.new_empty(items, frames if options.want_signal else 0, width, dtype=result_dtype(scores)),
        scores.new_empty(items + 1, dtype=torch.float64),
    )


@native
def _graph_backward(grad: Tensor, scores: Tensor, *others: Any) -> Tensor:
    return scores.new_empty(scores.shape)


def needs_gradient(scores: Tensor) -> bool:
    return torch.is_grad_enabled() and scores.requires_grad


class Total(torch.autograd.Function):
    """Returns the result, then what the backward pass needs."""

    @staticmethod
    def forward(
        scores: Tensor,
        graphs: list[Tensor],
        lengths: Tensor,
        log_prior: Tensor | None,
        numerators: list[Tensor],
        targets: Tensor | None,
        options: Options,
    ) -> Any:
        return _graph_forward(scores, graphs, lengths, log_prior, numerators, targets, None, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[0], inputs[3], *output[1:])
        ctx.acoustic_scale = inputs[-1].acoustic_scale
        ctx.mark_non_differentiable(*output[1:])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *unused: Tensor) -> Any:
        scores, log_prior, signal, weights = ctx.saved_tensors
        grad_scores = grad_prior = None
        if grad is not None and ctx.needs_input_grad[0]:
            grad_scores = call_backward(_graph_backward, grad, scores, signal, weights, ctx.acoustic_scale)
        if grad is not None and ctx.needs_input_grad[3]:
            grad_prior = prior_gradient(grad, log_prior)
        return grad_scores, None, None, grad_prior, None, None, None


class Posteriors(torch.autograd.Function):
    @staticmethod
    def forward(
        scores: Tensor, graphs: list[Tensor], lengths: Tensor, log_prior: Tensor | None, options: Options
    ) -> Any:
        return _graph_forward(scores, graphs, lengths, log_prior, [], None, None, *options)[1]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        scores, ctx.graphs, lengths, log_prior, options = inputs
        ctx.save_for_backward(scores, lengths, log_prior)
        ctx.options = tuple(options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # The sum of grad * posteriors is the expected cost of a path whose pdfs cost `grad`.
        scores, lengths, log_prior = ctx.saved_tensors
        inputs: tuple[Any, ...] = (scores, ctx.graphs, lengths, log_prior, [], None, grad)
        covariances = call_backward(_graph_forward, *inputs, *ctx.options)[1]
        grad_prior = prior_gradient(grad, log_prior) if ctx.needs_input_grad[3] else None
        return (covariances * ctx.options[0]).to(scores.dtype), None, None, grad_prior, None
