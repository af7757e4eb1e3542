"""Sums over all paths: the log partition, posteriors, and the lattice-free losses."""

from torch import Tensor

from torchext._ops.autograd import apply
from torchext._ops.library import publish
from torchext._ops.reduction import REDUCTIONS, choice
from torchext._ops.scoring import call_naming_items, constant
from torchext.graph._arguments import SCORING_SCHEMA, Graphs, frame_inputs, tensors_of
from torchext.graph._total import Options, Posteriors, Total, needs_gradient
from torchext.structures import Alignment


def _options(
    acoustic_scale: float,
    leaky_hmm: float,
    want_signal: bool,
    reduction: str = "none",
    zero_infinity: bool = False,
) -> Options:
    scalars = (constant(acoustic_scale, "acoustic_scale"), constant(leaky_hmm, "leaky_hmm"))
    return Options(*scalars, want_signal, choice(reduction, REDUCTIONS, "reduction"), zero_infinity)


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
    for each frame. With `leaky_hmm=c` it may also restart between frames, at c times the initial probability.
    """
    inputs = frame_inputs(scores, graphs, lengths, log_prior)
    options = _options(acoustic_scale, leaky_hmm, needs_gradient(scores))
    total: Tensor = call_naming_items((graphs,), apply, Total, *inputs, [], None, options)[0]
    return total


def posteriors(
    scores: Tensor,
    graphs: Graphs,
    lengths: Tensor,
    *,
    leaky_hmm: float = 0.0,
    acoustic_scale: float = 1.0,
    log_prior: Tensor | None = None,
) -> Tensor:
    """`[B, T, V]`: the probability that the path uses each pdf at each frame; 0 where there is no path."""
    inputs = frame_inputs(scores, graphs, lengths, log_prior)
    rows: Tensor = call_naming_items(
        (graphs,), apply, Posteriors, *inputs, _options(acoustic_scale, leaky_hmm, True)
    )
    return rows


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
    inputs = frame_inputs(scores, denominator, lengths, log_prior, "denominator")
    options = _options(acoustic_scale, leaky_hmm, needs_gradient(scores), reduction, zero_infinity)
    subtracted = tensors_of(numerators, scores, "numerators")
    loss: Tensor = call_naming_items(
        (numerators, denominator), apply, Total, *inputs, subtracted, None, options
    )[0]
    return loss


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
    inputs = frame_inputs(scores, denominator, lengths, log_prior, "denominator")
    options = _options(acoustic_scale, 0.0, needs_gradient(scores), reduction, zero_infinity)
    if not isinstance(targets, (Alignment, Tensor)):
        raise TypeError(f"targets: expected an Alignment or a tensor of pdfs, got {type(targets).__name__}")
    pdfs = targets.pdfs if isinstance(targets, Alignment) else targets
    loss: Tensor = call_naming_items((denominator,), apply, Total, *inputs, [], pdfs, options)[0]
    return loss


_SUM = f"(Tensor scores, Tensor[] graphs, Tensor lengths, *, float leaky_hmm=0.0, {SCORING_SCHEMA}) -> Tensor"
_LOSS = f'{SCORING_SCHEMA}, str reduction="mean", bool zero_infinity=False) -> Tensor'
publish(f"graph_log_partition{_SUM}", log_partition)
publish(f"graph_posteriors{_SUM}", posteriors)
publish(
    "graph_mmi_loss(Tensor scores, Tensor[] denominator, Tensor[] numerators, Tensor lengths, *, "
    f"float leaky_hmm=0.0, {_LOSS}",
    mmi_loss,
)
publish(
    f"graph_smbr_loss(Tensor scores, Tensor[] denominator, Tensor targets, Tensor lengths, *, {_LOSS}",
    smbr_loss,
)
