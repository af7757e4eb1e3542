"""Features, lattices and alignments: how each is parsed, and turned into a record of bytes and back."""

import hashlib
import struct
from collections import defaultdict
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from torchext.data._entry import Bytes
from torchext.io._model import TransitionModel
from torchext.io._parser import Parser
from torchext.io._readers import parse_alignment, parse_lattice, parse_matrix
from torchext.structures import Alignment, Lattice
from torchext.structures._record import LAYOUT_VERSION


class Size(NamedTuple):
    """An object's rows and columns. An object that is of no use has no frames."""

    frames: int
    width: int = 0


class Kind(Protocol):
    #: Names all that a record depends on, other than its source.
    purpose: str
    #: Whether a record is worth keeping even where the source can be read at any byte.
    prepared: bool
    #: Whether `decode` may get the cache's own memory. Users change features in place, and so must not.
    mapped: bool

    def parse(self, parser: Parser, part: str | None) -> Any: ...

    def encode(self, value: Any) -> tuple[Size, Bytes]: ...

    def decode(self, size: Size, record: Bytes) -> Any: ...


def plain_matrix(path: str, offset: int, size: Size) -> Tensor | None:
    """The matrix at `offset`, if it is whole, binary, float32 and of this size: then it needs no parser."""
    head = struct.pack("<5sbibi", b"\0BFM ", 4, size.frames, 4, size.width)
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        if file.read(len(head)) != head:
            return None
        values = np.empty(size, np.float32)
        return torch.from_numpy(values) if file.readinto(values.data) == values.nbytes else None


def _bytes(tensor: Tensor) -> Bytes:
    return tensor.numpy().reshape(-1).view(np.uint8)


class Matrices:
    purpose, prepared, mapped = "features", False, False

    def parse(self, parser: Parser, part: str | None) -> Tensor:
        return parse_matrix(parser, part).float()

    def encode(self, value: Tensor) -> tuple[Size, Bytes]:
        return Size(*value.shape), _bytes(value)

    def decode(self, size: Size, record: Bytes) -> Tensor:
        return torch.from_numpy(record.view(np.float32).reshape(size))


class _Labelled:
    prepared, mapped = True, False

    def __init__(self, model: TransitionModel | None) -> None:
        self._model = model
        tables = b"".join(table.numpy().tobytes() for table in (model._vectors.values() if model else ()))
        self.purpose = f"{type(self).__name__} {LAYOUT_VERSION} {hashlib.sha256(tables).hexdigest()}"


def encode_alignment(value: Alignment) -> tuple[Size, Bytes]:
    rows = [row.numpy(force=True) for row in (value.pdfs, value.phones) if row is not None]
    return Size(len(value), len(rows)), np.concatenate(rows).astype(np.int32).view(np.uint8)


def decode_alignment(size: Size, record: Bytes) -> Alignment:
    rows = record.view(np.int32).reshape(size.width, size.frames)
    return Alignment(*(torch.from_numpy(row.astype(np.int64)) for row in rows))


class Alignments(_Labelled):
    encode, decode = staticmethod(encode_alignment), staticmethod(decode_alignment)

    def parse(self, parser: Parser, part: str | None) -> Alignment:
        return parse_alignment(self._model, parser, part)


def has_finite_path(arrays: Any) -> bool:
    """Whether a lattice that has a path also has one without a graph score of -inf."""
    passable = arrays.graph_scores.numpy() > -np.inf
    if passable.all():
        return True
    following = defaultdict(list)
    for source, target in zip(
        arrays.sources.numpy()[passable], arrays.targets.numpy()[passable], strict=True
    ):
        following[source].append(target)
    reached = [0]
    for state in reached:
        reached.extend(following.pop(state, ()))
    return arrays.num_states - 1 in reached


class Lattices(_Labelled):
    mapped = True

    def parse(self, parser: Parser, part: str | None) -> Lattice:
        return parse_lattice(self._model, parser, part)

    def encode(self, value: Lattice) -> tuple[Size, Bytes]:
        return Size(value.num_frames if has_finite_path(value._arrays) else 0), _bytes(value._record())

    def decode(self, size: Size, record: Bytes) -> Lattice:
        return Lattice._from_record(torch.from_numpy(record))
