"""Reference alignments."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchext.structures._arrays import Integers
from torchext.structures._state import check_version

#: Pads pdf and phone tensors. PyTorch's cross-entropy ignores it.
PADDING = -100
_FORMAT_VERSION = 1


def _labels(values: Integers, name: str) -> Tensor:
    if isinstance(values, Tensor) and values.dtype == torch.int64 and values.dim() in (1, 2):
        return values
    labels = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    if labels.dim() not in (1, 2):
        raise ValueError(f"{name}: expected shape [T] or [B, T], got {list(labels.shape)}")
    if (labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool) and labels.numel():
        raise ValueError(f"{name}: expected integers, got {labels.dtype}")
    return labels.long()


class Alignment:
    """A pdf, and perhaps a phone, for each frame: int64 tensors `[T]`, or `[B, T]` padded with -100.

    Args:
        pdfs: integers `[T]` or `[B, T]`. A tensor stays on its device.
        phones: None, or integers of the same shape.
    """

    #: Each row's frames as they were on the host, for checks that must not wait for the GPU.
    _lengths: tuple[int, ...] = ()

    def __init__(self, pdfs: Integers, phones: Integers | None = None) -> None:
        self.pdfs = _labels(pdfs, "pdfs")
        self.phones = None if phones is None else _labels(phones, "phones")
        if self.phones is not None and self.phones.shape != self.pdfs.shape:
            raise ValueError(f"phones: expected shape {list(self.pdfs.shape)}, got {list(self.phones.shape)}")

    @classmethod
    def stack(cls, items: Iterable["Alignment"]) -> "Alignment":
        """Pads single alignments into one `[B, T]`. It has phones if all that have frames do."""
        items = list(items)
        for index, item in enumerate(items):
            if not isinstance(item, Alignment):
                raise TypeError(f"items[{index}]: expected an Alignment, got {type(item).__name__}")
            if item.pdfs.dim() != 1:
                raise ValueError(f"items[{index}]: expected shape [T], got {list(item.pdfs.shape)}")
        lengths = tuple(item.pdfs.shape[0] for item in items)
        listed = (item.phones if length else item.pdfs for item, length in zip(items, lengths, strict=True))
        phones = [row for row in listed if row is not None]
        stacked = cls(
            _pad([item.pdfs for item in items]), _pad(phones) if len(phones) == len(items) else None
        )
        stacked._lengths = lengths
        return stacked

    def __len__(self) -> int:
        """The frames of a single alignment; the items of a stacked one."""
        return self.pdfs.shape[0]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Alignment":
        device = torch.device(device)
        phones = None if self.phones is None else self.phones.to(device, non_blocking=non_blocking)
        moved = Alignment(self.pdfs.to(device, non_blocking=non_blocking), phones)
        if not torch.compiler.is_compiling():
            leaves = self.pdfs.is_cpu and device.type != "cpu" and self.pdfs.dim() == 2
            moved._lengths = tuple((self.pdfs >= 0).sum(1).tolist()) if leaves else self._lengths
        return moved

    def pin_memory(self) -> "Alignment":
        return Alignment(self.pdfs.pin_memory(), None if self.phones is None else self.phones.pin_memory())

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION, "pdfs": self.pdfs, "phones": self.phones}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state, "Alignment", _FORMAT_VERSION)
        self.pdfs, self.phones = state["pdfs"], state["phones"]

    def __repr__(self) -> str:
        return f"Alignment(shape={list(self.pdfs.shape)}, phones={self.phones is not None})"


def _pad(rows: list[Tensor]) -> Tensor:
    if not rows:
        return torch.empty(0, 0, dtype=torch.int64, device="cpu")
    return pad_sequence(rows, batch_first=True, padding_value=PADDING)


# Stored files name the class, so it goes by its public name, which never moves.
Alignment.__module__ = "torchext"
torch.serialization.add_safe_globals([Alignment])
