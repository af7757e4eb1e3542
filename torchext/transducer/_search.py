"""Greedy search, a label at a time for the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops.arguments import integer, ranked, same_device
from torchext.structures.alignment import PADDING
from torchext.transducer._arguments import duration_list


class Hypotheses(NamedTuple):
    """What `greedy_search` found. L is the largest of `lengths`."""

    #: `[B, L]` int64 labels, padded with -100.
    tokens: Tensor
    #: `[B, L]` int64: the frame at which each label was emitted, padded with -100.
    frames: Tensor
    #: `[B]` int64: each item's number of labels.
    lengths: Tensor


def _checked_lengths(lengths: Tensor, encoded: Tensor) -> Tensor:
    items, frames, _ = encoded.shape
    same_device(ranked(lengths, "lengths", 1, "[B]"), "lengths", encoded, "encoded")
    if lengths.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"lengths: expected dtype int32 or int64, got {lengths.dtype}")
    if len(lengths) != items:
        raise ValueError(f"lengths: expected shape [{items}], got {list(lengths.shape)}")
    for item, length in enumerate(lengths.tolist()):
        if not 0 <= length <= frames:
            raise ValueError(f"lengths: expected 0 to {frames} frames, got {length} for item {item}")
    return lengths.long()


def _token_count(logits: Tensor, items: int, durations: list[int], blank: int) -> int:
    if ranked(logits, "joint's result", 2, "[B, V]").shape[0] != items:
        raise ValueError(f"joint's result: expected shape [{items}, V], got {list(logits.shape)}")
    tokens = logits.shape[1] - len(durations)
    if not -tokens <= blank < tokens:
        raise ValueError(f"blank: expected one of the {max(tokens, 0)} token classes of joint, got {blank}")
    return tokens


def _logits_of_zeros(joint: Callable[[Tensor, Tensor], Tensor], zeros: Tensor) -> Tensor:
    try:
        return joint(zeros, zeros)
    except RuntimeError as error:
        raise ValueError(
            f"blank: expected a class from 0 up, as joint fails on two {list(zeros.shape)} tensors, and so "
            f"cannot say which class is the last: {error}"
        ) from error


@torch.no_grad()
def greedy_search(
    encoded: Tensor,
    lengths: Tensor,
    predict: Callable[[Tensor, Any], tuple[Tensor, Any]],
    joint: Callable[[Tensor, Tensor], Tensor],
    *,
    blank: int = -1,
    durations: Sequence[int] | None = None,
    max_symbols: int = 10,
) -> Hypotheses:
    """Recognises a batch by taking the best class at every step.

    Each item skips its blanks until it has a label, and then `predict` runs once for the whole batch. So the
    state is never looked into, and may be anything. The search waits for the GPU at every step. A logit
    of NaN raises `ValueError`.

    Args:
        encoded: `[B, T, J]`: the encoder's output.
        lengths: `[B]`: each item's number of frames.
        predict: `predict(tokens, state)` returns `[B, J]` and the next state, for `[B]` int64 tokens. The
            first call has blanks and None. An item that has ended gets blanks.
        joint: `joint(encoded, predicted)` maps two `[B, J]` to `[B, V]` logits, or `[B, V + D]` with
            durations. A `torchext.nn.TransducerJoint` in eval mode is one.
        blank: The blank's class. A negative one counts from the end of the V tokens, and `joint` is then
            first called on zeros, to find V. With any other, `predict` may return another size than J.
        durations: None for RNN-T, or the D durations of TDT. A blank moves on by at least one frame.
        max_symbols: After this many labels at one frame, the search moves on by at least one.
    """
    items, _, size = ranked(encoded, "encoded", 3, "[B, T, J]").shape
    lengths = _checked_lengths(lengths, encoded)
    durations, blank = duration_list(durations), integer(blank, "blank")
    if integer(max_symbols, "max_symbols") < 1:
        raise ValueError(f"max_symbols: expected 1 or more, got {max_symbols}")
    if not lengths.any():
        return Hypotheses(lengths.new_empty(items, 0), lengths.new_empty(items, 0), torch.zeros_like(lengths))
    if blank < 0:
        blank += _token_count(
            _logits_of_zeros(joint, encoded.new_zeros(items, size)), items, durations, blank
        )

    rows, steps = torch.arange(items, device=encoded.device), lengths.new_tensor(durations)
    frame, at_frame = torch.zeros_like(lengths), torch.zeros_like(lengths)
    labels, state = torch.full_like(lengths, blank), None
    tokens, frames = [lengths.new_empty(items, 0)], [lengths.new_empty(items, 0)]
    peaks = encoded.new_zeros(items)  # NaN once an item has met one
    while (looking := frame < lengths).any():
        if isinstance(pair := predict(labels, state), Tensor):
            raise TypeError("predict's result: expected (predicted, state), got a tensor")
        predicted, state = pair
        labels, emitted_at = torch.full_like(lengths, blank), torch.full_like(lengths, PADDING)
        while True:
            current = encoded[rows, frame * looking].where(looking[:, None], 0)
            logits = joint(current, predicted)
            count = _token_count(logits, items, durations, blank)
            peaks = peaks.maximum(logits.amax(1).where(looking, 0))
            best = logits[:, :count].argmax(1)
            emits = looking & (best != blank)
            labels, emitted_at = best.where(emits, labels), frame.where(emits, emitted_at)
            at_frame += emits
            must_move = ~emits | (at_frame >= max_symbols)
            step = steps[logits[:, count:].argmax(1)].maximum(must_move) if durations else must_move
            step = step * looking
            frame, at_frame = frame + step, at_frame * (step == 0)
            looking = looking & ~emits & (frame < lengths)
            if not looking.any():
                break
        tokens.append(labels.where(labels != blank, PADDING)[:, None])
        frames.append(emitted_at[:, None])
    if spoilt := peaks.isnan().nonzero().tolist():
        raise ValueError(f"joint's result: expected logits, got NaN for item {spoilt[0][0]}")
    found = torch.cat(tokens, 1)
    counts = (found != PADDING).sum(1)
    longest = int(counts.max())
    return Hypotheses(found[:, :longest].contiguous(), torch.cat(frames, 1)[:, :longest].contiguous(), counts)
