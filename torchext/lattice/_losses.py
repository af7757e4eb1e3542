"""MMI, sMBR and MPFE. docs/lattice.md defines them and their options."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops.autograd import apply
from torchext._ops.library import publish
from torchext._ops.reduction import REDUCTIONS, choice
from torchext._ops.scoring import call_naming_items, constant, require_scores
from torchext.lattice._arguments import (
    SCORING_SCHEMA,
    Lattices,
    ScoringInputs,
    scoring_inputs,
    tensors_of,
)
from torchext.lattice._gradient import EXPECTED_ERRORS, MMI
from torchext.lattice._reference import (
    NOTHING,
    PDF,
    PHONE,
    REFERENCE_SCHEMA,
    Reference,
    make_reference,
    taking_phones,
)
from torchext.lattice._total import Objective, Total
from torchext.structures import Alignment, LatticeBatch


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
        criterion, drop_frames, drop_threshold, constant(ce_weight, "ce_weight"), code, zero_infinity
    )


def _loss(
    lattices: Lattices,
    inputs: ScoringInputs,
    numerators: Lattices | None,
    reference: Reference,
    objective: Objective,
    return_stats: bool,
) -> Any:
    require_scores(inputs[0])
    others = [] if numerators is None else tensors_of(numerators, "targets")
    loss, table, _ = call_naming_items(
        (lattices, numerators), apply, Total, *inputs, others, reference, objective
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


def mmi_loss(
    scores: Tensor,
    lattices: Lattices,
    targets: Alignment | Tensor | Lattices,
    *,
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
    """Maximum mutual information: the log partition minus the reference's scaled acoustic score.

    `targets` is an alignment, or a `LatticeBatch` of numerators whose log partition is subtracted instead.
    Returns the loss, or with `return_stats` a tuple of it and `LossStats`.
    """
    objective = _objective(MMI, drop_frames, drop_threshold, ce_weight, reduction, zero_infinity)
    inputs = scoring_inputs(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    if isinstance(targets, (Alignment, Tensor)):
        unit = PDF if return_stats else NOTHING
        reference = make_reference(
            targets, unit, False, silence_phones, pdf_classes, boost, boost_unit, max_silence
        )
        return _loss(lattices, inputs, None, reference, objective, return_stats)

    if not isinstance(targets, (LatticeBatch, list, tuple)):
        raise TypeError(
            f"targets: expected an Alignment, a tensor or a LatticeBatch, got {type(targets).__name__}"
        )
    for name, value in (("boost", boost), ("drop_frames", drop_frames), ("ce_weight", ce_weight)):
        if value:
            raise ValueError(f"{name}: needs an alignment as targets, got numerator lattices")
    _check_numerators(lattices, targets)
    return _loss(lattices, inputs, targets, Reference(), objective, return_stats)


def smbr_loss(
    scores: Tensor,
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
    """State-level minimum Bayes risk: frames minus the expected number whose pdf is the reference's.

    Returns the loss, or with `return_stats` a tuple of it and `LossStats`.
    """
    reference = make_reference(
        targets, PDF, one_silence_class, silence_phones, pdf_classes, boost, boost_unit, max_silence
    )
    objective = _objective(EXPECTED_ERRORS, drop_frames, drop_threshold, ce_weight, reduction, zero_infinity)
    inputs = scoring_inputs(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    return _loss(lattices, inputs, None, reference, objective, return_stats)


def mpfe_loss(
    scores: Tensor,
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
    """Minimum phone frame error: frames minus the expected number whose phone is the reference's.

    Returns the loss, or with `return_stats` a tuple of it and `LossStats`.
    """
    reference = make_reference(
        targets, PHONE, one_silence_class, silence_phones, pdf_classes, boost, boost_unit, max_silence
    )
    objective = _objective(EXPECTED_ERRORS, drop_frames, drop_threshold, ce_weight, reduction, zero_infinity)
    inputs = scoring_inputs(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    return _loss(lattices, inputs, None, reference, objective, return_stats)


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
    publish(f"lattice_{name}{arguments}, bool return_stats=False) -> Tensor", alone)
    publish(f"lattice_{name}_with_stats{arguments}) -> ({fields})", with_stats)


_publish_loss("mmi_loss", mmi_loss, "Tensor")
_publish_loss("mmi_loss", mmi_loss, "Tensor[]", overload=".numerators")
_publish_loss("smbr_loss", smbr_loss, "Tensor", "bool one_silence_class=False, ")
_publish_loss("mpfe_loss", mpfe_loss, "Tensor", "bool one_silence_class=False, ")
