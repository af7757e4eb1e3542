"""Aligns the edges of word lattices to the network's scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchext._ops import naming_items, native
from torchext._ops.arguments import optional_tensor
from torchext.lattice._arguments import Scores, explained, native_scores, publish_scored
from torchext.structures import LatticeBatch, WordLatticeBatch
from torchext.structures._tables import TENSOR_COUNT, WordTensors, named, size


@native
def _lattice_align_edges(scores: Tensor, words: list[Tensor]) -> tuple[Tensor, ...]:
    own = WordTensors(*words[TENSOR_COUNT:])
    return (
        own.slots.new_empty(own.slots.shape[0]),
        own.holders.new_empty(own.holders.shape[0]),
        scores.new_empty(size(named(words).pieces), dtype=torch.float64),
    )


def _aligned_tensors(
    scores: Scores, words: Sequence[Tensor], log_prior: Tensor | None = None
) -> list[Tensor]:
    prior = None if log_prior is None else log_prior.detach()
    found = native_scores(scores, None, words[:TENSOR_COUNT], prior).detach()
    cells, pieces, transitions = _lattice_align_edges(found, words, prior)
    return list(named(words)._replace(slot_cells=cells, holder_pieces=pieces, piece_scores=transitions))


@explained(words="a `WordLatticeBatch` of B lattices, on the device of `scores`.")
def align_edges(scores: Scores, words: WordLatticeBatch, log_prior: Tensor | None = None) -> LatticeBatch:
    """Gives each edge the pdfs of the best state sequence through each of its units.

    The search maximises `scores - log_prior` plus the HMMs' transition scores, and the edge carries those
    transition scores as part of its acoustic score. An edge that no state sequence realises scores -inf.
    The alignment is piecewise constant in `scores`, so gradients treat it as fixed.
    """
    log_prior = optional_tensor(log_prior, "log_prior")
    if not isinstance(words, WordLatticeBatch):
        raise TypeError(f"words: expected a WordLatticeBatch, got {type(words).__name__}")
    tensors = naming_items((words,), _aligned_tensors, scores, words._tensors, log_prior)
    return LatticeBatch(tensors, words._labels)


publish_scored(
    "lattice_align_edges(Tensor scores, Tensor[] words, Tensor? log_prior=None) -> Tensor[]", _aligned_tensors
)
