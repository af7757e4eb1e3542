"""What batches share: a few flat tensors on one device, and labels that stay on the host."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Self = TypeVar("Self", bound="Batch")

#: A batch carries a size n as a tensor [n + SIZE_BIAS, 0], because torch.compile specialises on 0 and 1.
SIZE_BIAS = 2
# Changes whenever the tensors of any batch do.
_LAYOUT = 1


class Labels:
    """What error messages need of each item. Compiled code never looks inside, so never guards on it.

    That holds for a plain class only: torch.compile takes tuples and frozen dataclasses apart.
    """

    def __init__(
        self,
        keys: Iterable[str] | None,
        frames: Sequence[int],
        pdf_counts: Sequence[int],
        notes: Sequence[dict[str, Any]] = (),
    ) -> None:
        self.keys = None if keys is None else tuple(map(str, keys))
        self.frames = tuple(frames)
        self.pdf_counts = tuple(pdf_counts)
        #: What the tensors do not hold of each item, if anything.
        self.notes = tuple(notes)
        if self.keys is not None and len(self.keys) != len(frames):
            raise ValueError(f"keys: expected {len(frames)}, one for each item, got {len(self.keys)}")

    def name(self, index: int) -> str:
        return f"item {index}" if self.keys is None else f"item {index} ({self.keys[index]!r})"


#: For a batch that was made on the device.
UNLABELLED = Labels(None, (), ())


def _mark_varying(tensor: Tensor) -> Tensor:
    """Asks torch.compile to treat the tensor's size as symbolic from the first batch on.

    Otherwise it compiles again for each size that it first sees change. torch._dynamo.maybe_mark_dynamic
    sets this attribute too, but importing it takes a second, in every loader's worker.
    """
    size_only = tensor.dim() == 2 and tensor.shape[1] == 0
    tensor._dynamo_weak_dynamic_indices = {0 if size_only else tensor.dim() - 1}  # type: ignore[attr-defined]
    return tensor


class Batch:
    """Tensors whose first has a column for each item."""

    def __init__(self, tensors: Sequence[Tensor], labels: Labels) -> None:
        self._tensors = list(tensors if torch.compiler.is_compiling() else map(_mark_varying, tensors))
        self._labels = labels

    def tensors(self) -> list[Tensor]:
        """The batch as `torch.ops.torchext` takes it. The list is opaque: pass it on unchanged."""
        return list(self._tensors)

    def __len__(self) -> int:
        return self._tensors[0].shape[1]

    @property
    def keys(self) -> tuple[str, ...] | None:
        return self._labels.keys

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    def to(self: Self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """The same on `device`. With `non_blocking`, a copy from pinned memory does not wait."""
        target = torch.device(device)
        return self._map(lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def pin_memory(self: Self) -> Self:
        """The same in pinned memory, as `DataLoader(pin_memory=True)` asks for it."""
        return self._map(lambda tensor: tensor.pin_memory() if tensor.numel() else tensor)

    def _map(self: Self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)([function(tensor) for tensor in self._tensors], self._labels)

    def __getstate__(self) -> dict[str, Any]:
        # detach() leaves the marks for torch.compile behind.
        tensors = [tensor.detach() for tensor in self._tensors]
        return {"layout": _LAYOUT, "tensors": tensors, "labels": vars(self._labels)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("layout") != _LAYOUT:
            raise ValueError(
                f"this {type(self).__name__} was pickled by another version of torchext. Batches are for "
                "transport: store the items, and batch them again"
            )
        Batch.__init__(self, state["tensors"], Labels(**state["labels"]))
