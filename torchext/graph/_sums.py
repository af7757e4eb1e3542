"""Sums over all paths: the log partition, and the lattice-free losses."""

from typing import Any

import torch
from torch import Tensor

from torchext._ops import naming_items, native, needs_gradient, publish
from torchext._ops.arguments import REDUCTIONS, choice, number, wide
from torchext.graph._arguments import SCORING_SCHEMA, Graphs, frame_inputs, tensors_of, with_arguments
from torchext.structures import Alignment


@native
def _graph_total(scores: Tensor, with_signal: bool, reduction: int) -> tuple[Tensor, ...]:
    items, frames, width = scores.shape
    return (
        scores.new_empty((items,) if REDUCTIONS[reduction] == "none" else (), dtype=wide(scores.dtype)),
        scores.new_empty(items, frames if with_signal else 0, width, dtype=wide(scores.dtype)),
        scores.new_empty(items + 1, dtype=torch.float64),
    )


@native
def _graph_total_backward(scores: Tensor) -> Tensor:
    return scores.new_empty(scores.shape)


@_graph_total.gradient("scores", results=("total", "signal", "weights"))
def _total_gradient(
    grad: Tensor, scores: Tensor, signal: Tensor, weights: Tensor, acoustic_scale: float, want_scores: bool
) -> Any:
    return _graph_total_backward(grad, scores, signal, weights, acoustic_scale) if want_scores else None


def _total(
    graphs: Graphs,
    inputs: tuple[Any, ...],
    *,
    leaky_hmm: float = 0.0,
    numerators: tuple[Graphs, ...] = (),
    targets: Alignment | Tensor | None = None,
    reduction: str = "none",
    zero_infinity: bool = False,
) -> Tensor:
    scores = inputs[0]
    total: Tensor = naming_items(
        (*numerators, graphs),
        _graph_total,
        *inputs,
        leaky_hmm=number(leaky_hmm, "leaky_hmm"),
        numerators=tensors_of(numerators[0], scores, "numerators") if numerators else [],
        targets=targets.pdfs if isinstance(targets, Alignment) else targets,
        targets_must_end=isinstance(targets, Alignment),
        # The derivative by the scaled scores takes two thirds of the time.
        with_signal=needs_gradient(scores),
        reduction=choice(reduction, REDUCTIONS, "reduction"),
        zero_infinity=zero_infinity,
    )[0]
    return total


@with_arguments
def log_partition(
    scores: Tensor,
    graphs: Graphs,
    lengths: Tensor,
    *,
    leaky_hmm: float = 0.0,
    acoustic_scale: float = 1.0,
    log_prior: Tensor | None = None,
) -> Tensor:
    """`[B]`: the log of the sum of exp(score) over the paths of `lengths[b]` arcs; -inf if there is none.

    A path scores its initial, arc and final scores, plus `acoustic_scale * (scores[t, pdf] - log_prior[pdf])`
    for each frame.
    """
    inputs = frame_inputs(scores, graphs, lengths, log_prior, acoustic_scale)
    return _total(graphs, inputs, leaky_hmm=leaky_hmm)


@with_arguments
def mmi_loss(
    scores: Tensor,
    denominator: Graphs,
    numerators: Graphs,
    lengths: Tensor,
    *,
    leaky_hmm: float = 0.0,
    acoustic_scale: float = 1.0,
    log_prior: Tensor | None = None,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Lattice-free MMI: the denominator's log partition minus the numerator's. Only the denominator leaks."""
    return _total(
        denominator,
        frame_inputs(scores, denominator, lengths, log_prior, acoustic_scale, "denominator"),
        leaky_hmm=leaky_hmm,
        numerators=(numerators,),
        reduction=reduction,
        zero_infinity=zero_infinity,
    )


@with_arguments
def smbr_loss(
    scores: Tensor,
    denominator: Graphs,
    targets: Alignment | Tensor,
    lengths: Tensor,
    *,
    acoustic_scale: float = 1.0,
    log_prior: Tensor | None = None,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Lattice-free sMBR: frames minus the expected number whose pdf is the target's, silence too."""
    inputs = frame_inputs(scores, denominator, lengths, log_prior, acoustic_scale, "denominator")
    if not isinstance(targets, (Alignment, Tensor)):
        raise TypeError(f"targets: expected an Alignment or a tensor of pdfs, got {type(targets).__name__}")
    return _total(denominator, inputs, targets=targets, reduction=reduction, zero_infinity=zero_infinity)


_LOSS = f'{SCORING_SCHEMA}, str reduction="mean", bool zero_infinity=False) -> Tensor'
publish(
    "graph_log_partition(Tensor scores, Tensor[] graphs, Tensor lengths, *, float leaky_hmm=0.0, "
    f"{SCORING_SCHEMA}) -> Tensor",
    log_partition,
)
publish(
    "graph_mmi_loss(Tensor scores, Tensor[] denominator, Tensor[] numerators, Tensor lengths, *, "
    f"float leaky_hmm=0.0, {_LOSS}",
    mmi_loss,
)
publish(
    f"graph_smbr_loss(Tensor scores, Tensor[] denominator, Tensor targets, Tensor lengths, *, {_LOSS}",
    smbr_loss,
)
