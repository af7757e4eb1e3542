"""The errors of native operators, rebuilt in Python with their fields."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from torchext._ops.library import LOADED

Result = TypeVar("Result")


class InputError(ValueError):
    """Bad input that a native operator found. A field is None where the message says nothing of it."""

    #: The position in its batch of the item at fault, and where the message says "item <position>".
    item: int | None = None
    item_at: int | None = None
    #: The frames or pdfs that some item needs, and an argument lacks.
    frames: int | None = None
    pdfs: int | None = None

    def about(self, item: int, name: str | None = None) -> "InputError":
        """The same error about another position, which the message calls `name` if that is given."""
        message = str(self)
        before, after = message[: self.item_at], message[self.item_at :].removeprefix(f"item {self.item}")
        error = InputError(before + (name or f"item {item}") + after)
        error.item, error.item_at = item, self.item_at
        return error


class _Note(ctypes.Structure):
    """ErrorNote of csrc/core/registration.cpp."""

    _fields_ = (
        ("message", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("out_of_memory", "item", "item_at", "frames", "pdfs")),
    )


def native_error(raised: Exception) -> Exception | None:
    """What a native operator threw, if that is what PyTorch has just raised on this thread."""
    for library in LOADED:
        note = _Note()
        library.torchext_take_error(ctypes.byref(note))
        # A note outlives its error if nobody asks for it, as after a raw call in inference mode.
        if note.message is None or (message := note.message.decode()) not in str(raised):
            continue
        if note.out_of_memory:
            return torch.OutOfMemoryError(message)
        error = InputError(message)
        for field in ("item", "item_at", "frames", "pdfs"):
            if getattr(note, field) >= 0:
                setattr(error, field, getattr(note, field))
        return error
    return None


def naming_items(
    batches: Iterable[object], function: Callable[..., Result], *args: Any, **keywords: Any
) -> Result:
    """Calls a function, and adds to its InputError the key of the item at fault.

    The first of `batches` that knows the item names it. A bare list of tensors knows none.
    """
    if torch.compiler.is_compiling():
        return function(*args, **keywords)
    try:
        return function(*args, **keywords)
    except InputError as error:
        for batch in batches:
            if hasattr(batch, "_labels") and (named := _with_key(error, batch)):
                raise named from None
        raise


def _with_key(error: InputError, batch: Any) -> InputError | None:
    labels = batch._labels
    if error.item is not None:
        # One graph may serve every item.
        known = labels.keys is not None and error.item < len(labels.keys)
        return error.about(error.item, labels.name(error.item)) if known else None
    for needed, needs in ((error.frames, labels.frames), (error.pdfs, labels.pdf_counts)):
        if needed in needs:
            lead = f"{error}. That {getattr(batch, '_noun', 'lattice')} is "
            named = InputError(lead + labels.name(needs.index(needed)))
            named.item, named.item_at = needs.index(needed), len(lead)
            return named
    return None
