"""Utterances, and the batches that they are collated into."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchext.data._transport import send_in_one_piece
from torchext.structures import Alignment, HmmSet, Lattice, LatticeBatch, WordLattice, WordLatticeBatch


@dataclass(eq=False)
class Utterance:
    """An item of a dataset. What the dataset lacks is None.

    Attributes:
        key: its name.
        features: `[T, D]`.
        lattice, alignment: its competing paths and its reference.
        frame_subsampling_factor: feature frames to a frame of those two.
        hmms, silence_models: with a `WordLattice`, the arguments of `WordLatticeBatch.from_lattices`.
    """

    key: str
    features: Tensor | None
    lattice: Lattice | WordLattice | None
    alignment: Alignment | None
    frame_subsampling_factor: int = 1
    hmms: HmmSet | None = None
    silence_models: tuple[str, ...] = ("sil",)


@dataclass(eq=False)
class Batch:
    """What `collate` makes. What the utterances lack is None.

    Attributes:
        keys: the B utterances' names. B is 0 on a rank that has no utterance for a step.
        features: `[B, T, D]`, padded with zeros.
        lengths: `[B]`, in feature frames if there are features. `lattices.lengths` is after subsampling.
        lattices: the B lattices, as the losses take them.
        targets: the references, `[B, T]` padded with -100.
    """

    keys: list[str]
    features: Tensor | None
    lengths: Tensor
    lattices: LatticeBatch | WordLatticeBatch | None
    targets: Alignment | None

    def __len__(self) -> int:
        return len(self.keys)

    def _map(self, function: Callable[[Any], Any]) -> "Batch":
        values = self.features, self.lengths, self.lattices, self.targets
        moved: list[Any] = [None if value is None else function(value) for value in values]
        return Batch(self.keys, *moved)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """The batch on `device`."""
        return self._map(lambda value: value.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """The batch in pinned memory, as `DataLoader(pin_memory=True)` asks for it."""
        return self._map(lambda value: value.pin_memory())

    def as_dict(self) -> dict[str, Any]:
        """The fields by name, for trainers, and "labels": the targets' pdfs `[B, T]`, padded with -100."""
        # Trainers take the batch's size from the first value.
        named = {"lengths": self.lengths} | {field.name: getattr(self, field.name) for field in fields(self)}
        return named | {"labels": None if self.targets is None else self.targets.pdfs}


send_in_one_piece(Batch)


class NoUtterances(list[Utterance]):
    """An empty list that knows what an utterance is like, so that its batch still fits the network."""

    def __init__(self, like: Utterance) -> None:
        super().__init__()
        self.like = like


def subsampled(frames: int, factor: int) -> int:
    return -(-frames // factor)


def _checked_length(item: Utterance, first: Utterance) -> int:
    for name in ("features", "lattice", "alignment"):
        if (getattr(item, name) is None) != (getattr(first, name) is None):
            plural = f"{name.removesuffix('s')}s"
            raise ValueError(f"expected {plural} for both {first.key!r} and {item.key!r} or for neither")
    found = {}
    # A lattice without a path fits anything.
    if item.lattice is not None and item.lattice.num_frames:
        found["lattice"] = item.lattice.num_frames
    if item.alignment is not None:
        found["alignment"] = len(item.alignment)
    factor = 1 if item.features is None else item.frame_subsampling_factor
    if item.features is None or first.features is None:
        rows, origin = next(iter(found.values()), 0), "as the lattice has"
    elif item.features.dim() != 2 or item.features.shape[1:] != first.features.shape[1:]:
        like = "" if item is first else f" with the D of {first.key!r}, {first.features.shape[1]}"
        raise ValueError(f"{item.key!r}: expected features [T, D]{like}, got {list(item.features.shape)}")
    else:
        rows = item.features.shape[0]
        origin = "as the features have" if factor == 1 else f"the features' {rows} subsampled by {factor}"
    for kind, length in found.items():
        if length != (frames := subsampled(rows, factor)):
            chain = factor == 1 and length == subsampled(rows, 3)
            hint = "; for a chain model, use LatticeDataset(frame_subsampling_factor=3)" * chain
            raise ValueError(
                f"{item.key!r}: expected the {kind} to have {frames} frames, {origin}, got {length}{hint}"
            )
    return rows


def collate(items: Iterable[Utterance]) -> Batch:
    """Pads utterances into a `Batch`, on the CPU.

    Raises `ValueError`, with the key, where an utterance's lengths disagree.

    Args:
        items: utterances of a `LatticeDataset` or of a `WordLatticeDataset`; perhaps none.
    """
    listed: list[Any] = list(items)
    for index, item in enumerate(listed):
        if not isinstance(item, Utterance):
            raise TypeError(f"items[{index}]: expected an Utterance, got {type(item).__name__}")
    keys = [item.key for item in listed]
    lengths = torch.tensor(
        [_checked_length(item, listed[0]) for item in listed], dtype=torch.int64, device="cpu"
    )
    if not listed and not isinstance(items, NoUtterances):
        nothing = torch.empty(0, 0, 0, device="cpu")
        return Batch(keys, nothing, lengths, LatticeBatch.from_lattices([], keys), Alignment.stack([]))

    like = items.like if isinstance(items, NoUtterances) and not listed else listed[0]
    batch = Batch(keys, None, lengths, None, None)
    if like.features is not None:
        rows = [item.features for item in listed]
        batch.features = pad_sequence(rows, batch_first=True) if rows else like.features[None][:0].clone()
    lattices = [item.lattice for item in listed]
    if isinstance(like.lattice, WordLattice):
        if like.hmms is None:
            raise ValueError(f"{like.key!r}: expected hmms beside a WordLattice, got None")
        batch.lattices = WordLatticeBatch.from_lattices(lattices, like.hmms, like.silence_models, keys)
    elif like.lattice is not None:
        batch.lattices = LatticeBatch.from_lattices(lattices, keys)
    if like.alignment is not None:
        batch.targets = Alignment.stack(item.alignment for item in listed)
    return batch
