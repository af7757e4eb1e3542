"""The log partition, whose operator also gives the losses, and the backward pass of them all."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchext._ops import naming_items, native
from torchext.lattice._arguments import (
    OPTIONAL_SCORES,
    SCORING_SCHEMA,
    Lattices,
    Scores,
    explained,
    make_scoring,
    publish_scored,
    result_dtype,
)
from torchext.lattice._reference import Reference
from torchext.structures._tables import named, size

# The order of Criterion in csrc/lattice/loss/loss.h.
CRITERIA = LOG_PARTITION, MMI, EXPECTED_ERRORS = range(3)
# FrameNote of csrc/lattice/rows/rows.h.
_FRAME_NOTE = ("peak", "log_sum", "dropped")


class LossStats(NamedTuple):
    """What `return_stats=True` adds. Each is `[B]` and has no gradient."""

    #: The lattice's length.
    frames: Tensor
    #: Expected correct frames: by phone for MPFE, otherwise by pdf. 0 against numerator lattices.
    correct: Tensor
    #: Frames whose gradient was dropped.
    dropped: Tensor
    #: True where the loss is infinite.
    no_path: Tensor
    #: The distance between the forward and the backward log partition: a measure of rounding.
    gap: Tensor


class Objective(NamedTuple):
    """The last arguments of `_lattice_loss_forward`."""

    criterion: int = LOG_PARTITION
    drop_frames: bool = False
    drop_threshold: float = 0.0
    ce_weight: float = 0.0
    reduction: int = 0
    zero_infinity: bool = False


def saved_like(lattices: list[Tensor], numerators: list[Tensor]) -> Tensor:
    """The fake of what forward operators keep; see Saved in csrc/lattice/arguments.h."""
    batch = named(lattices)
    count = batch.items + 1 + len(_FRAME_NOTE) * size(batch.frames)
    for part in [batch, named(numerators)] if numerators else [batch]:
        count += size(part.edges) + size(part.cells) + (size(part.cells) + size(part.frames) + 1) // 2
    return batch.ends.new_empty(count, dtype=torch.float64)


@native
def _lattice_loss_forward(
    scores: Tensor | None, lattices: list[Tensor], numerators: list[Tensor], reduction: int
) -> tuple[Tensor, ...]:
    batch = named(lattices)
    items = batch.items if scores is None or scores.dim() == 1 else scores.shape[0]
    return (
        batch.ends.new_empty(() if reduction else (items,), dtype=result_dtype(scores)),
        batch.ends.new_empty(len(LossStats._fields), items, dtype=torch.float64),
        saved_like(lattices, numerators),
    )


@native
def _lattice_backward(
    grad: Tensor,
    scores: Tensor | None,
    edge_scores: Tensor | None,
    numerator_edge_scores: Tensor | None,
    want_scores: bool,
    want_edges: bool,
    want_numerator_edges: bool,
) -> tuple[Tensor, ...]:
    wanted = (scores, want_scores), (edge_scores, want_edges), (numerator_edge_scores, want_numerator_edges)
    return tuple(
        of.new_empty(of.shape) if of is not None and want else grad.new_empty(0, dtype=torch.float32)
        for of, want in wanted
    )


@_lattice_loss_forward.gradient(
    "scores", "edge_scores", "numerator_edge_scores", results=("loss", "stats", "saved")
)
def _loss_gradient(
    grad: Tensor,
    scores: Tensor | None,
    edge_scores: Tensor | None,
    numerator_edge_scores: Tensor | None,
    lattices: list[Tensor],
    numerators: list[Tensor],
    target_pdfs: Tensor | None,
    saved: Tensor,
    criterion: int,
    acoustic_scale: float,
    ce_weight: float,
    want_scores: bool,
    want_edge_scores: bool,
    want_numerator_edge_scores: bool,
) -> tuple[Tensor, ...]:
    tensors = grad, scores, edge_scores, numerator_edge_scores, lattices, numerators, target_pdfs, saved
    wants = want_scores, want_edge_scores, want_numerator_edge_scores
    return tuple(_lattice_backward(*tensors, criterion, acoustic_scale, ce_weight, *wants))


@explained(scores=OPTIONAL_SCORES)
def log_partition(
    scores: Scores | None,
    lattices: Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> Tensor:
    """`[B]`: the log of the sum over each lattice's paths of exp(score); -inf where there is no path.

    A path scores

        sum over edges (graph_scale * graph score + word_penalty * [has a word] + edge_scores[edge])
          + acoustic_scale * sum over frames (scores[t, pdf] - log_prior[pdf])
    """
    scoring = make_scoring(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    total: Tensor = naming_items(
        (lattices,), _lattice_loss_forward, *scoring, [], None, *Reference(), *Objective()
    )[0]
    return total


publish_scored(
    f"lattice_log_partition(Tensor? scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> Tensor", log_partition
)
