from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops.autograd import apply, call_backward
from torchext._ops.library import native, publish
from torchext._ops.reduction import REDUCTIONS, choice
from torchext.matrix._arguments import tensor, wide

_NONE, _MEAN = REDUCTIONS.index("none"), REDUCTIONS.index("mean")


class FrameCrossEntropy(NamedTuple):
    loss: Tensor
    #: int64, with the shape of the targets, and -100 where they are.
    argmax: Tensor


class SparseLogLikelihood(NamedTuple):
    sum: Tensor
    total_weight: Tensor


@native
def _frame_cross_entropy_forward(logits: Tensor, targets: Tensor, reduction: int) -> tuple[Tensor, ...]:
    dtype = wide(logits.dtype)
    return (
        logits.new_empty(targets.shape if reduction == _NONE else (), dtype=dtype),
        logits.new_empty(targets.shape, dtype=torch.int64),
        logits.new_empty(targets.numel(), 2, dtype=dtype),
        logits.new_empty((0,) if reduction == _NONE else (), dtype=dtype),
    )


@native
def _frame_cross_entropy_backward(grad: Tensor, logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


@native
def _sparse_log_likelihood_forward(probs: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return probs.new_empty((), dtype=wide(probs.dtype)), probs.new_empty((), dtype=wide(probs.dtype))


@native
def _sparse_log_likelihood_backward(
    grad_sum: Tensor | None,
    grad_total: Tensor | None,
    probs: Tensor,
    rows: Tensor,
    columns: Tensor,
    weights: Tensor,
    dense: bool,
) -> tuple[Tensor, Tensor]:
    return probs.new_empty(probs.shape if dense else (0,)), weights.new_empty(weights.shape)


class _FrameCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(logits: Tensor, targets: Tensor, reduction: int) -> Any:
        return _frame_cross_entropy_forward(logits, targets, reduction)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        logits, targets, reduction = inputs
        _, argmax, normalisers, frames = output
        ctx.mark_non_differentiable(argmax, normalisers, frames)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, targets, normalisers, frames if reduction == _MEAN else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: object) -> Any:
        if grad is None:
            return None, None, None
        return call_backward(_frame_cross_entropy_backward, grad, *ctx.saved_tensors), None, None


class _SparseLogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(probs: Tensor, rows: Tensor, columns: Tensor, weights: Tensor) -> Any:
        return _sparse_log_likelihood_forward(probs, rows, columns, weights)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_sum: Tensor | None, grad_total: Tensor | None) -> Any:
        dense = ctx.needs_input_grad[0]
        probs, weights = call_backward(
            _sparse_log_likelihood_backward, grad_sum, grad_total, *ctx.saved_tensors, dense
        )
        return probs if dense else None, None, None, weights


def frame_cross_entropy(logits: Tensor, targets: Tensor, *, reduction: str = "mean") -> FrameCrossEntropy:
    """The softmax cross-entropy of logits, [..., V], and each row's argmax, from one read of them.

    Rows whose target is -100 are padding: they are left out of the mean, and their argmax is -100.
    """
    mode = choice(reduction, REDUCTIONS, "reduction")
    loss, argmax, _, _ = apply(_FrameCrossEntropy, tensor(logits, "logits"), tensor(targets, "targets"), mode)
    return FrameCrossEntropy(loss, argmax)


def sparse_log_likelihood(
    probs: Tensor, rows: Tensor, columns: Tensor, weights: Tensor
) -> SparseLogLikelihood:
    """The sum of weights[n] * log(probs[rows[n], columns[n]]), and the sum of the weights."""
    entries = tensor(rows, "rows"), tensor(columns, "columns"), tensor(weights, "weights")
    return SparseLogLikelihood(*apply(_SparseLogLikelihood, tensor(probs, "probs"), *entries))


publish(
    'frame_cross_entropy(Tensor logits, Tensor targets, *, str reduction="mean") -> (Tensor, Tensor)',
    frame_cross_entropy,
)
publish(
    "sparse_log_likelihood(Tensor probs, Tensor rows, Tensor columns, Tensor weights) -> (Tensor, Tensor)",
    sparse_log_likelihood,
)
