from typing import NamedTuple

import torch
from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import REDUCTIONS, choice, tensor, wide

_NONE, _MEAN = REDUCTIONS.index("none"), REDUCTIONS.index("mean")


class FrameCrossEntropy(NamedTuple):
    """The `loss`, and each row's `argmax`."""

    loss: Tensor
    #: int64, with the shape of the targets, and -100 where they are.
    argmax: Tensor


class SparseLogLikelihood(NamedTuple):
    """The weighted `sum` of log probabilities, and the `total_weight`, each `[]`."""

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
def _frame_cross_entropy_backward(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


@native
def _sparse_log_likelihood_forward(probs: Tensor) -> tuple[Tensor, Tensor]:
    return probs.new_empty((), dtype=wide(probs.dtype)), probs.new_empty((), dtype=wide(probs.dtype))


@native
def _sparse_log_likelihood_backward(probs: Tensor, weights: Tensor, dense: bool) -> tuple[Tensor, Tensor]:
    return probs.new_empty(probs.shape if dense else (0,)), weights.new_empty(weights.shape)


@_frame_cross_entropy_forward.gradient("logits", results=("loss", "argmax", "normalisers", "frames"))
def _frame_cross_entropy_gradient(
    grad: Tensor, logits: Tensor, targets: Tensor, reduction: int, normalisers: Tensor, frames: Tensor
) -> Tensor:
    divisor = frames if reduction == _MEAN else None
    return _frame_cross_entropy_backward(grad, logits, targets, normalisers, divisor)


@_sparse_log_likelihood_forward.gradient("probs", "weights", results=("sum", "total"))
def _sparse_log_likelihood_gradient(
    grad_sum: Tensor | None,
    grad_total: Tensor | None,
    probs: Tensor,
    rows: Tensor,
    columns: Tensor,
    weights: Tensor,
    want_probs: bool,
) -> tuple[Tensor, Tensor]:
    return _sparse_log_likelihood_backward(grad_sum, grad_total, probs, rows, columns, weights, want_probs)


def frame_cross_entropy(logits: Tensor, targets: Tensor, *, reduction: str = "mean") -> FrameCrossEntropy:
    """The softmax cross-entropy of logits and each row's first argmax, from one read of them.

    Args:
        logits: `[..., V]`.
        targets: `[...]`, integers: each row's class. -100 marks padding, whose loss is 0, whose argmax is
            -100, and which the mean leaves out.
        reduction: "mean" or "sum" for a loss `[]`, or "none" for `[...]`.
    """
    mode = choice(reduction, REDUCTIONS, "reduction")
    loss, argmax, _, _ = _frame_cross_entropy_forward(
        tensor(logits, "logits"), tensor(targets, "targets"), mode
    )
    return FrameCrossEntropy(loss, argmax)


def sparse_log_likelihood(
    probs: Tensor, rows: Tensor, columns: Tensor, weights: Tensor
) -> SparseLogLikelihood:
    """The sum of `weights[n] * log(probs[rows[n], columns[n]])`, and the sum of the weights.

    Args:
        probs: `[R, C]`: probabilities, not their logarithms.
        rows: `[N]`, integers: each entry's row.
        columns: `[N]`, integers: each entry's column. Entries may share a cell.
        weights: `[N]`. An entry of weight 0 adds 0, even where its probability is 0.
    """
    entries = tensor(rows, "rows"), tensor(columns, "columns"), tensor(weights, "weights")
    return SparseLogLikelihood(*_sparse_log_likelihood_forward(tensor(probs, "probs"), *entries))


publish(
    'frame_cross_entropy(Tensor logits, Tensor targets, *, str reduction="mean") -> (Tensor, Tensor)',
    frame_cross_entropy,
)
publish(
    "sparse_log_likelihood(Tensor probs, Tensor rows, Tensor columns, Tensor weights) -> (Tensor, Tensor)",
    sparse_log_likelihood,
)
