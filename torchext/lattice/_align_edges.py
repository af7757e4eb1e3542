"""Aligns the edges of word lattices to the network's scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext._ops.library import native, publish
from torchext._ops.scoring import call_naming_items, require_scores
from torchext.lattice._arguments import HOLDERS, PIECE_SCORES, PIECES, SLOTS, TENSOR_COUNT
from torchext.structures import LatticeBatch, WordLatticeBatch


@native
def _lattice_align_edges(scores: Tensor, words: list[Tensor], *others: Any) -> tuple[Tensor, ...]:
    return (
        words[SLOTS].new_empty(1, words[SLOTS].shape[1]),
        words[HOLDERS].new_empty(1, words[HOLDERS].shape[1]),
        scores.new_empty(words[PIECES].shape[1], dtype=torch.float64),
    )


def _aligned_tensors(
    scores: Tensor, words: Sequence[Tensor], log_prior: Tensor | None = None
) -> list[Tensor]:
    prior = None if log_prior is None else log_prior.detach()
    made = _lattice_align_edges(scores.detach(), words, prior)
    tensors = list(words[:TENSOR_COUNT])
    tensors[SLOTS], tensors[HOLDERS], tensors[PIECE_SCORES] = made
    return tensors


def align_edges(scores: Tensor, words: WordLatticeBatch, log_prior: Tensor | None = None) -> LatticeBatch:
    """Gives each edge the pdfs of the best state sequence through each of its units.

    The search maximises `scores - log_prior` plus the HMMs' transition scores, and the edge carries those
    transition scores as part of its acoustic score. An edge that no state sequence realises scores -inf.
    The alignment is piecewise constant in `scores`, so gradients treat it as fixed.
    """
    require_scores(scores)
    if not isinstance(words, WordLatticeBatch):
        raise TypeError(f"words: expected a WordLatticeBatch, got {type(words).__name__}")
    tensors = call_naming_items((words,), _aligned_tensors, scores, words._tensors, log_prior)
    return LatticeBatch(tensors, words._labels)


publish(
    "lattice_align_edges(Tensor scores, Tensor[] words, Tensor? log_prior=None) -> Tensor[]", _aligned_tensors
)
