"""Forced alignment with a CTC model."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchext._ops import native, publish
from torchext._ops.arguments import integer, tensor, wide
from torchext.graph._ctc_arguments import Lengths, lengths_of, on_device


class CTCAlignment(NamedTuple):
    """Each item's best timing of its labels. Without one, the score is -inf and the rest is padding."""

    #: `[B]`: the sum of the path's log probabilities.
    score: Tensor
    #: `[B, T]`: each frame's label or blank, padded with -100.
    path: Tensor
    #: `[B, U]`, padded with 0, like the next two: each label's first frame.
    starts: Tensor
    #: The frame after its last.
    ends: Tensor
    #: The mean of its log probability over those frames.
    token_scores: Tensor


@native
def _graph_ctc_align(log_probs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    return (
        log_probs.new_empty(log_probs.shape[:1], dtype=wide(log_probs.dtype)),
        *(
            log_probs.new_empty(x, dtype=torch.int64)
            for x in (log_probs.shape[:2], targets.shape, targets.shape)
        ),
        log_probs.new_empty(targets.shape, dtype=wide(log_probs.dtype)),
    )


@_graph_ctc_align.gradient("log_probs", results=CTCAlignment._fields)
def _ctc_align_gradient(
    grad: Tensor | None,
    grad_token_scores: Tensor | None,
    path: Tensor,
    starts: Tensor,
    ends: Tensor,
    blank: int,
    log_probs_shape: torch.Size,
    log_probs_dtype: torch.dtype,
) -> Tensor:
    by_frame = path.new_zeros((), dtype=wide(log_probs_dtype)) if grad is None else grad[:, None]
    if grad_token_scores is not None:
        in_label = (path != blank) & (path >= 0)
        begins = in_label & (path != pad(path, (1, 0), value=blank)[:, :-1])
        by_token = pad(grad_token_scores / (ends - starts), (1, 0))
        by_frame = by_frame + by_token.gather(1, begins.cumsum(1) * in_label)
    on_path = path[:, :, None] == torch.arange(log_probs_shape[2], device=path.device)
    return torch.where(on_path, by_frame.to(log_probs_dtype)[..., None], 0)


def ctc_align(
    log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths, blank: int = 0
) -> CTCAlignment:
    """Each transcript's best path through its frames, and each label's span. It is exact, even for hours.

    Both scores of the result have a gradient.

    Args:
        log_probs: `[B, T, V]`, batch first.
        targets: `[B, U]`, labels other than the blank, with any padding, on any device.
        input_lengths: `[B]`, each item's frames: a tensor on any device, or a sequence.
        target_lengths: `[B]`, each item's labels, likewise.
        blank: the blank's class, from 0 to V - 1.
    """
    return CTCAlignment(
        *_graph_ctc_align(
            tensor(log_probs, "log_probs"),
            on_device(targets, log_probs, "targets"),
            lengths_of(input_lengths, log_probs, "input_lengths"),
            lengths_of(target_lengths, log_probs, "target_lengths"),
            integer(blank, "blank"),
        )
    )


publish(
    "graph_ctc_align(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    "int blank=0) -> (Tensor score, Tensor path, Tensor starts, Tensor ends, Tensor token_scores)",
    lambda *args, **keywords: tuple(ctc_align(*args, **keywords)),
)
