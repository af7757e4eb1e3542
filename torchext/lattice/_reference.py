"""The arguments that say which frames are correct."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops.reduction import choice
from torchext._ops.scoring import constant
from torchext.structures import Alignment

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
    pdf_classes: Tensor | None = None
    silence_phones: tuple[int, ...] = ()
    accuracy_unit: int = NOTHING
    one_silence_class: bool = False
    boost_unit: int = NOTHING
    boost: float = 0.0
    max_silence: float = 0.0


def make_reference(
    targets: Alignment | Tensor,
    accuracy_unit: int,
    one_silence_class: bool,
    silence_phones: Iterable[int],
    pdf_classes: Tensor | Sequence[int] | None,
    boost: float,
    boost_unit: str,
    max_silence: float,
) -> Reference:
    if isinstance(targets, Alignment):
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
        pdf_classes,
        phone_ids(silence_phones),
        accuracy_unit,
        one_silence_class,
        PDF + choice(boost_unit, UNITS, "boost_unit"),
        constant(boost, "boost"),
        constant(max_silence, "max_silence"),
    )


def phone_ids(silence_phones: Iterable[int]) -> tuple[int, ...]:
    if isinstance(silence_phones, (str, int)):
        raise TypeError(f"silence_phones: expected a list of phone ids, got {silence_phones!r}")
    return tuple(int(phone) for phone in silence_phones)


def taking_phones(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function as its operator takes it, with an Alignment as two tensors."""

    def operator(
        scores: Tensor, lattices: Any, targets: Any, *, target_phones: Any = None, **keywords: Any
    ) -> Any:
        if target_phones is not None and isinstance(targets, Tensor):
            targets = Alignment(targets, target_phones)
        return function(scores, lattices, targets, **keywords)

    return operator
