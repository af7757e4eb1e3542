"""The CTC loss, with PyTorch's arguments."""

import torch
from torch import Tensor

from torchext._ops import native, needs_gradient, publish
from torchext._ops.arguments import REDUCTIONS, choice, integer, tensor, wide
from torchext.graph._ctc_arguments import Lengths, lengths_of, on_device


@native
def _graph_ctc_loss(
    log_probs: Tensor, targets: Tensor, logits: bool, reduction: int, with_values: bool
) -> tuple[Tensor, ...]:
    frames, items, _ = log_probs.shape
    dtype = wide(log_probs.dtype)
    # A value takes twice the bytes of the accumulation type.
    words = targets.numel() * (2 * dtype.itemsize // torch.int64.itemsize)
    return (
        log_probs.new_empty((items,) if REDUCTIONS[reduction] == "none" else (), dtype=dtype),
        log_probs.new_empty(items, frames if logits else 0, 2, dtype=dtype),
        log_probs.new_empty(2 if with_values else 0, frames, words, dtype=torch.int64),
        log_probs.new_empty(items, 2, dtype=torch.float64),
        log_probs.new_empty(items + 1, dtype=torch.float64),
    )


@native
def _graph_ctc_loss_backward(log_probs: Tensor, batch_first: bool) -> Tensor:
    frames, items, classes = log_probs.shape
    return log_probs.new_empty((items, frames, classes) if batch_first else log_probs.shape)


@_graph_ctc_loss.gradient("log_probs", results=("loss", "normalisers", "values", "totals", "weights"))
def _ctc_loss_gradient(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    logits: bool,
    normalisers: Tensor,
    values: Tensor,
    totals: Tensor,
    weights: Tensor,
) -> Tensor:
    # Most networks give [B, T, V], and would otherwise have to copy the gradient.
    batch_first = bool(log_probs.stride(0) < log_probs.stride(1))
    inputs = log_probs, targets, input_lengths, target_lengths, blank, logits
    rows = _graph_ctc_loss_backward(grad, *inputs, normalisers, values, totals, weights, batch_first)
    return rows.transpose(0, 1) if batch_first else rows


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    logits: bool = False,
) -> Tensor:
    """The CTC loss, in place of `torch.nn.functional.ctc_loss`, with the true gradient for any scores.

    Args:
        log_probs: `[T, B, V]`, or `[T, V]` for a single item. They need not be normalised.
        targets: `[B, U]` with any padding, or all B transcripts one after another, on any device. No label is
            the blank.
        input_lengths: `[B]`, each item's frames: a tensor on any device, or a sequence.
        target_lengths: `[B]`, each item's labels, likewise.
        blank: the blank's class, from 0 to V - 1.
        reduction: "none" gives `[B]`, and "sum" their sum. "mean" divides each by its labels, or by 1 if it
            has none, and then takes the mean over the batch.
        zero_infinity: gives 0 and not +inf for an item with too few frames. Its gradient is 0 either way.
        logits: applies a log-softmax over V to `log_probs`, which saves that step's time and memory.
    """
    single = tensor(log_probs, "log_probs").dim() == 2
    targets = on_device(targets, log_probs, "targets")
    # PyTorch's loss keeps its own lengths for the backward pass, so callers may go on to change theirs.
    keeps = needs_gradient(log_probs)
    loss = _graph_ctc_loss(
        log_probs.unsqueeze(1) if single else log_probs,
        targets.unsqueeze(0) if single and targets.dim() == 1 else targets,
        lengths_of(input_lengths, log_probs, "input_lengths", copy=keeps),
        lengths_of(target_lengths, log_probs, "target_lengths", copy=keeps),
        integer(blank, "blank"),
        logits,
        choice(reduction, REDUCTIONS, "reduction"),
        zero_infinity,
        keeps,
    )[0]
    return loss.squeeze(0) if single and reduction == "none" else loss


publish(
    "graph_ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    'int blank=0, str reduction="mean", bool zero_infinity=False, *, bool logits=False) -> Tensor',
    ctc_loss,
)
