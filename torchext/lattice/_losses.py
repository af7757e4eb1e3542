"""MMI, sMBR and MPFE. docs/lattice.md defines them and their options."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torchext._ops import naming_items
from torchext._ops.arguments import REDUCTIONS, choice, number, optional_tensor
from torchext.lattice._arguments import (
    SCORING_SCHEMA,
    Lattices,
    Scores,
    Scoring,
    explained,
    make_scoring,
    publish_scored,
    required_scores,
    tensors_of,
)
from torchext.lattice._projection import Projection, cell_scores, logits
from torchext.lattice._reference import (
    FRAME_TARGETS,
    NOTHING,
    PDF,
    PHONE,
    REFERENCE_SCHEMA,
    Reference,
    make_reference,
    taking_phones,
)
from torchext.lattice._total import EXPECTED_ERRORS, MMI, LossStats, Objective, _lattice_loss_forward
from torchext.structures import Alignment, LatticeBatch


def _objective(
    criterion: int,
    drop_frames: bool,
    drop_threshold: float,
    ce_weight: float,
    reduction: str,
    zero_infinity: bool,
) -> Objective:
    code = choice(reduction, REDUCTIONS, "reduction")
    return Objective(
        criterion, drop_frames, drop_threshold, number(ce_weight, "ce_weight"), code, zero_infinity
    )


def _loss(
    scores: Scores,
    lattices: Lattices,
    scoring: Scoring,
    reference: Reference,
    objective: Objective,
    return_stats: bool,
    numerators: Lattices | None = None,
    numerator_edge_scores: Tensor | None = None,
) -> Any:
    """`scoring` lacks the scores, since which entries of a projection are needed depends on the rest."""
    scores = required_scores(scores)
    others = [] if numerators is None else tensors_of(numerators, "targets")
    batches = lattices, numerators
    if isinstance(scores, Projection) and objective.ce_weight != 0:
        scores = logits(scores, scoring.lattices)
    elif isinstance(scores, Projection):
        scored = reference.pdfs if objective.criterion == MMI else None
        scores = naming_items(
            batches, cell_scores, scores, scoring.lattices, scoring.log_prior, others, scored
        )
    loss, table, _ = naming_items(
        batches,
        _lattice_loss_forward,
        scores,
        *scoring[1:],
        others,
        numerator_edge_scores,
        *reference,
        *objective,
    )
    if not return_stats:
        return loss
    frames, correct, dropped, no_path, gap = table.unbind()
    return loss, LossStats(
        frames.long(),
        correct.to(loss.dtype, copy=True),
        dropped.long(),
        no_path.bool(),
        gap.to(loss.dtype, copy=True),
    )


def _check_numerators(lattices: object, numerators: object) -> None:
    if torch.compiler.is_compiling() or not (
        isinstance(lattices, LatticeBatch) and isinstance(numerators, LatticeBatch)
    ):
        return
    if len(numerators) != len(lattices):
        raise ValueError(
            f"targets: expected {len(lattices)} numerators, one for each lattice, got {len(numerators)}"
        )
    for index, (expected, got) in enumerate(
        zip(lattices._labels.frames, numerators._labels.frames, strict=False)
    ):
        if expected and got and expected != got:
            raise ValueError(
                f"targets: expected a numerator of {expected} frames, like the denominator, got {got} in "
                f"{lattices._labels.name(index)}"
            )


@explained(targets="the reference: an `Alignment`, its `[B, T]` pdfs, or a `LatticeBatch` of B numerators.")
def mmi_loss(
    scores: Scores,
    lattices: Lattices,
    targets: Alignment | Tensor | Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
    numerator_edge_scores: Tensor | None = None,
    silence_phones: Iterable[int] = (),
    pdf_classes: Tensor | Sequence[int] | None = None,
    boost: float = 0.0,
    boost_unit: str = "phone",
    max_silence: float = 0.0,
    drop_frames: bool = False,
    drop_threshold: float = 1e-20,
    ce_weight: float = 0.0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    return_stats: bool = False,
) -> Any:
    """Maximum mutual information: the log partition minus the reference's scaled acoustic score.

    With numerator lattices, their log partition is subtracted instead.
    """
    objective = _objective(MMI, drop_frames, drop_threshold, ce_weight, reduction, zero_infinity)
    scoring = make_scoring(None, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores)
    if isinstance(targets, FRAME_TARGETS):
        if numerator_edge_scores is not None:
            raise ValueError("numerator_edge_scores: needs numerator lattices as targets, got an alignment")
        unit = PDF if return_stats else NOTHING
        reference = make_reference(
            scores,
            lattices,
            cast(Alignment, targets),
            unit,
            False,
            silence_phones,
            pdf_classes,
            boost,
            boost_unit,
            max_silence,
        )
        return _loss(scores, lattices, scoring, reference, objective, return_stats)

    if not isinstance(targets, (LatticeBatch, list, tuple)):
        raise TypeError(
            f"targets: expected an Alignment, a tensor or a LatticeBatch, got {type(targets).__name__}"
        )
    for name, value in (("boost", boost), ("drop_frames", drop_frames), ("ce_weight", ce_weight)):
        if value:
            raise ValueError(f"{name}: needs an alignment as targets, got numerator lattices")
    _check_numerators(lattices, targets)
    return _loss(
        scores,
        lattices,
        scoring,
        Reference(),
        objective,
        return_stats,
        targets,
        optional_tensor(numerator_edge_scores, "numerator_edge_scores"),
    )


@explained()
def smbr_loss(
    scores: Scores,
    lattices: Lattices,
    targets: Alignment | Tensor,
    *,
    one_silence_class: bool = False,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
    silence_phones: Iterable[int] = (),
    pdf_classes: Tensor | Sequence[int] | None = None,
    boost: float = 0.0,
    boost_unit: str = "phone",
    max_silence: float = 0.0,
    drop_frames: bool = False,
    drop_threshold: float = 1e-20,
    ce_weight: float = 0.0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    return_stats: bool = False,
) -> Any:
    """State-level minimum Bayes risk: frames minus the expected number whose pdf is the reference's."""
    reference = make_reference(
        scores,
        lattices,
        targets,
        PDF,
        one_silence_class,
        silence_phones,
        pdf_classes,
        boost,
        boost_unit,
        max_silence,
    )
    objective = _objective(EXPECTED_ERRORS, drop_frames, drop_threshold, ce_weight, reduction, zero_infinity)
    scoring = make_scoring(None, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores)
    return _loss(scores, lattices, scoring, reference, objective, return_stats)


@explained()
def mpfe_loss(
    scores: Scores,
    lattices: Lattices,
    targets: Alignment | Tensor,
    *,
    one_silence_class: bool = False,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
    silence_phones: Iterable[int] = (),
    pdf_classes: Tensor | Sequence[int] | None = None,
    boost: float = 0.0,
    boost_unit: str = "phone",
    max_silence: float = 0.0,
    drop_frames: bool = False,
    drop_threshold: float = 1e-20,
    ce_weight: float = 0.0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    return_stats: bool = False,
) -> Any:
    """Minimum phone frame error: frames minus the expected number whose phone is the reference's."""
    reference = make_reference(
        scores,
        lattices,
        targets,
        PHONE,
        one_silence_class,
        silence_phones,
        pdf_classes,
        boost,
        boost_unit,
        max_silence,
    )
    objective = _objective(EXPECTED_ERRORS, drop_frames, drop_threshold, ce_weight, reduction, zero_infinity)
    scoring = make_scoring(None, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores)
    return _loss(scores, lattices, scoring, reference, objective, return_stats)


def _publish_loss(
    name: str, function: Callable[..., Any], targets: str, extra: str = "", overload: str = ""
) -> None:
    """An operator has one return type, so `return_stats=True` is a second operator."""
    arguments = (
        f"{overload}(Tensor scores, Tensor[] lattices, {targets} targets, *, {extra}{SCORING_SCHEMA}, "
        f"{REFERENCE_SCHEMA}, bool drop_frames=False, float drop_threshold=1e-20, float ce_weight=0.0, "
        'str reduction="mean", bool zero_infinity=False'
    )
    operator = taking_phones(function)

    def alone(*args: Any, return_stats: bool = False, **keywords: Any) -> Any:
        if return_stats:
            raise ValueError(
                f"return_stats: expected False; lattice_{name}_with_stats returns the statistics"
            )
        return operator(*args, **keywords)

    def with_stats(*args: Any, **keywords: Any) -> tuple[Tensor, ...]:
        loss, stats = operator(*args, **keywords, return_stats=True)
        return (loss, *stats)

    fields = ", ".join(f"Tensor {field}" for field in ("loss", *LossStats._fields))
    publish_scored(f"lattice_{name}{arguments}, bool return_stats=False) -> Tensor", alone)
    publish_scored(f"lattice_{name}_with_stats{arguments}) -> ({fields})", with_stats)


_publish_loss("mmi_loss", mmi_loss, "Tensor")
_publish_loss("mmi_loss", mmi_loss, "Tensor[]", "Tensor? numerator_edge_scores=None, ", ".numerators")
_publish_loss("smbr_loss", smbr_loss, "Tensor", "bool one_silence_class=False, ")
_publish_loss("mpfe_loss", mpfe_loss, "Tensor", "bool one_silence_class=False, ")
