"""The arguments that say which frames are correct."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops.arguments import choice, number
from torchext.lattice._projection import Projection
from torchext.structures import Alignment, LatticeBatch

UNITS = ("pdf", "phone")
NOTHING, PDF, PHONE = range(3)

REFERENCE_SCHEMA = (
    "Tensor? target_phones=None, int[] silence_phones=[], Tensor? pdf_classes=None, float boost=0.0, "
    'str boost_unit="phone", float max_silence=0.0'
)


class Reference(NamedTuple):
    """In the order that the native operators take them."""

    pdfs: Tensor | None = None
    phones: Tensor | None = None
    #: Whether only padding may follow a lattice's last frame.
    whole: bool = False
    pdf_classes: Tensor | None = None
    silence_phones: tuple[int, ...] = ()
    accuracy_unit: int = NOTHING
    one_silence_class: bool = False
    boost_unit: int = NOTHING
    boost: float = 0.0
    max_silence: float = 0.0
    #: V, where the scores are a projection's.
    num_pdfs: int = 0


class _Padded(NamedTuple):
    """The targets of a published operator: bare tensors, whose extra frames are padding."""

    pdfs: Tensor
    phones: Tensor


#: What stands for an alignment.
FRAME_TARGETS = (Alignment, Tensor, _Padded)


def _check_lengths(lattices: object, targets: Alignment) -> None:
    """The kernels find a long alignment too, but on the GPU they cannot raise."""
    if not isinstance(lattices, LatticeBatch) or len(lattices) != len(targets._lengths):
        return
    for index, (frames, length) in enumerate(zip(lattices._labels.frames, targets._lengths, strict=False)):
        # The pdfs may have been cut since, so they are looked at before anyone is blamed.
        if 0 < frames < length and (targets.pdfs[index : index + 1, frames : frames + 1] >= 0).any():
            raise ValueError(
                f"targets: expected an alignment of {frames} frames, like the lattice, got a longer one in "
                f"{lattices._labels.name(index)}"
            )


def make_reference(
    scores: object,
    lattices: object,
    targets: Alignment | Tensor,
    accuracy_unit: int,
    one_silence_class: bool,
    silence_phones: Iterable[int],
    pdf_classes: Tensor | Sequence[int] | None,
    boost: float,
    boost_unit: str,
    max_silence: float,
) -> Reference:
    whole = isinstance(targets, Alignment)
    if isinstance(targets, Alignment) and not torch.compiler.is_compiling() and not targets.pdfs.is_cpu:
        _check_lengths(lattices, targets)
    if isinstance(targets, (Alignment, _Padded)):
        pdfs, phones = targets.pdfs, targets.phones
    elif isinstance(targets, Tensor):
        pdfs, phones = targets, None
    else:
        raise TypeError(f"targets: expected an Alignment or a tensor of pdfs, got {type(targets).__name__}")
    if pdf_classes is not None and not isinstance(pdf_classes, Tensor):
        pdf_classes = torch.tensor(pdf_classes, device=pdfs.device)
    return Reference(
        pdfs,
        phones,
        whole,
        pdf_classes,
        phone_ids(silence_phones),
        accuracy_unit,
        one_silence_class,
        PDF + choice(boost_unit, UNITS, "boost_unit"),
        number(boost, "boost"),
        number(max_silence, "max_silence"),
        scores.shape[2] if isinstance(scores, Projection) else 0,
    )


def phone_ids(silence_phones: Iterable[int]) -> tuple[int, ...]:
    if isinstance(silence_phones, (str, int)):
        raise TypeError(f"silence_phones: expected a list of phone ids, got {silence_phones!r}")
    return tuple(int(phone) for phone in silence_phones)


def taking_phones(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function as its operator takes it, with an Alignment as two tensors."""

    def operator(
        scores: Any, lattices: Any, targets: Any, *, target_phones: Any = None, **keywords: Any
    ) -> Any:
        if target_phones is not None and isinstance(targets, Tensor):
            targets = _Padded(targets, target_phones)
        return function(scores, lattices, targets, **keywords)

    return operator
