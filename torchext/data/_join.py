"""What both datasets do: join features, lattices and alignments by key, and leave out what cannot be used."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

from torch.utils.data import Dataset

from torchext.data._batch import NoUtterances, Utterance, subsampled
from torchext.data._kinds import Size

_KEYS_SHOWN = 3
_MISMATCHED = "lengths differ"


class Column(Protocol):
    """One source, indexed."""

    #: By key, in the source's order. `select` may empty it.
    sizes: dict[str, Size]

    def select(self, keys: list[str]) -> None:
        """Keeps these keys, for `read`."""

    def read(self, positions: list[int], keys: list[str]) -> list[Any]:
        """The objects at these positions of the selection, whose keys these are."""


def checked_factor(factor: int) -> int:
    if operator.index(factor) < 1:
        raise ValueError(f"frame_subsampling_factor: expected at least 1, got {factor}")
    return operator.index(factor)


def _summary(skipped: dict[str, list[str]]) -> str:
    return "; ".join(
        f"{reason}: {len(keys)} ({', '.join(keys[:_KEYS_SHOWN])}{', ...' * (len(keys) > _KEYS_SHOWN)})"
        for reason, keys in skipped.items()
    )


def _mismatch(key: str, columns: dict[str, Column], factor: int) -> str:
    frames = {kind: column.sizes[key].frames for kind, column in columns.items()}
    found = f". The frames of {key} are: {', '.join(f'{kind} {count}' for kind, count in frames.items())}"
    if factor == 1 and subsampled(frames.pop("features", 0), 3) in frames.values():
        found += ". A chain model needs frame_subsampling_factor=3, and alignments at its own rate"
    return found


class Joined(Dataset[Utterance]):
    """`columns` has some of "features", "lattice" and "alignment", in that order."""

    def __init__(self, columns: dict[str, Column], factor: int, skip_mismatched: bool, **extras: Any) -> None:
        if not columns:
            raise ValueError("expected features, lattices or alignments, got None for all three")
        self._columns, self._factor, self._extras = columns, factor, extras
        self.keys: list[str] = []
        self.skipped: dict[str, list[str]] = {}
        every_key = dict.fromkeys(key for column in columns.values() for key in column.sizes)
        for key in every_key:
            reason = self._reason_to_skip(key, skip_mismatched)
            (self.keys if reason is None else self.skipped.setdefault(reason, [])).append(key)
        if self.skipped:
            summary = _summary(self.skipped)
            if _MISMATCHED in self.skipped:
                summary += _mismatch(self.skipped[_MISMATCHED][0], columns, factor)
            if not self.keys:
                raise ValueError(f"none of the {len(every_key)} keys can be used: {summary}")
            count = len(every_key) - len(self.keys)
            warnings.warn(f"skipped {count} of {len(every_key)} keys: {summary}", stacklevel=3)

        first = next(iter(columns.values())).sizes
        self.lengths: list[int] = [first[key].frames for key in self.keys]
        for key in self.keys if "features" in columns else ():
            if first[key].width != first[self.keys[0]].width:
                raise ValueError(
                    f"features: expected {first[self.keys[0]].width} columns for {key!r}, as "
                    f"{self.keys[0]!r} has, got {first[key].width}"
                )
        for column in columns.values():
            column.select(self.keys)

    def _reason_to_skip(self, key: str, skip_mismatched: bool) -> str | None:
        frames = {}
        for kind, column in self._columns.items():
            if key not in column.sizes:
                return f"no {kind}"
            frames[kind] = column.sizes[key].frames
        for kind in ("lattice", "features"):
            if frames.get(kind) == 0:
                return f"empty {kind}"
        if "features" in frames:
            frames["features"] = subsampled(frames["features"], self._factor)
        return _MISMATCHED if skip_mismatched and len(set(frames.values())) > 1 else None

    def __len__(self) -> int:
        return len(self.keys)

    def _read(self, indices: Sequence[int]) -> list[Utterance]:
        count = len(self.keys)
        for index in indices:
            if not -count <= operator.index(index) < count:
                raise IndexError(f"index: expected one of the {count} utterances, got {index}")
        positions = [operator.index(index) % count for index in indices]
        keys = [self.keys[position] for position in positions]
        read = {kind: column.read(positions, keys) for kind, column in self._columns.items()}
        fields = (read.get(kind, [None] * len(keys)) for kind in ("features", "lattice", "alignment"))
        return [
            Utterance(key, features, lattice, alignment, self._factor, **self._extras)
            for key, features, lattice, alignment in zip(keys, *fields, strict=True)
        ]

    def __getitem__(self, index: int) -> Utterance:
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Utterance]:
        """What `DataLoader` calls for a batch."""
        if not len(indices):
            return NoUtterances(self[0]) if len(self) else []
        if type(self).__getitem__ is not Joined.__getitem__:
            return [self[index] for index in indices]
        return self._read(indices)

    def __repr__(self) -> str:
        skipped = sum(map(len, self.skipped.values()))
        return f"{type(self).__name__}(utterances={len(self)}, frames={sum(self.lengths)}, skipped={skipped})"
