"""Features that are not in Kaldi's tables: a NumPy or HTK file for each utterance, or arrays in memory."""

import os
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchext.data._cache import Cache
from torchext.data._index import Index
from torchext.data._join import Column
from torchext.data._kinds import Matrices, Size
from torchext.data._stamps import changed, stamp
from torchext.io._htk_text import Keys, stem
from torchext.io._sources import Path, Source, Table, tables
from torchext.io._streams import File
from torchext.structures import FormatError

Array = npt.NDArray[Any]
Features = Source | Mapping[str, Tensor | Array | Path]

# Frames, their period, a frame's bytes and the parameter kind, whose low six bits are its base.
_HTK_HEADER = struct.Struct(">iiHH")
_HTK_COMPRESSED, _HTK_CHECKSUM = 0o2000, 0o10000
# WAVEFORM, IREFC and DISCRETE hold integers that are not features.
_HTK_INTEGER_BASES = (0, 5, 10)


def _htk_file(path: str, values: bool) -> Array:
    """Without `values`, only the shape means anything."""
    with open(path, "rb") as file:
        frames, _, frame_bytes, kind = _HTK_HEADER.unpack(file.read(_HTK_HEADER.size).ljust(_HTK_HEADER.size))
        size = _HTK_HEADER.size + frames * frame_bytes + 2 * bool(kind & _HTK_CHECKSUM)
        # A compressed file starts with a scale and an offset for each column, which count as four frames.
        dtype, extra = (np.dtype(">i2"), 4) if kind & _HTK_COMPRESSED else (np.dtype(">f4"), 0)
        width, odd = divmod(frame_bytes, dtype.itemsize)
        if size != os.path.getsize(path) or frames < extra or odd or kind & 0o77 in _HTK_INTEGER_BASES:
            raise FormatError(
                f"{path}: expected an HTK parameter file, big-endian and whole, got {os.path.getsize(path)} "
                f"bytes whose header has {frames} frames of {frame_bytes} bytes, of kind {kind & 0o77}"
            )
        if not values:
            return np.broadcast_to(np.float32(0), (frames - extra, width))
        scale, offset = np.fromfile(file, ">f4", 2 * width).reshape(2, width) if extra else (None, None)
        rows: Array = np.fromfile(file, dtype, (frames - extra) * width).reshape(frames - extra, width)
    return rows if scale is None else (rows + offset) / scale


def _matrix(value: Any, key: str, values: bool) -> Array:
    if isinstance(value, Tensor):
        array = value.detach().float().numpy(force=True)
    elif isinstance(value, np.ndarray):
        array = value
    elif not isinstance(value, str):
        raise TypeError(
            f"features[{key!r}]: expected a tensor, an array or a path, got {type(value).__name__}"
        )
    elif not value.lower().endswith(".npy"):
        array = _htk_file(value, values)
    else:
        try:
            # Mapping checks the file's size against its header before anything is allocated.
            array = np.lib.format.open_memmap(value, mode="r")
        except ValueError as error:
            raise FormatError(f"{value}: expected a NumPy array: {error}") from None
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        name = value if isinstance(value, str) else f"features[{key!r}]"
        raise FormatError(f"{name}: expected numbers of shape [T, D], got {array.dtype} {list(array.shape)}")
    return array


class _Separate:
    """A `Column` of single matrices."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = {
            key: os.path.abspath(os.path.expanduser(item)) if isinstance(item, str | os.PathLike) else item
            for key, item in items.items()
        }
        self._stamps = {key: stamp(item)[:2] for key, item in self._items.items() if isinstance(item, str)}
        self.sizes = {key: Size(*_matrix(item, key, False).shape) for key, item in self._items.items()}

    def select(self, keys: list[str]) -> None:
        self.sizes = {}

    def read(self, positions: list[int], keys: list[str]) -> list[Tensor]:
        return list(map(self._read, keys))

    def _read(self, key: str) -> Tensor:
        if key in self._stamps and stamp(self._items[key])[:2] != self._stamps[key]:
            raise changed(self._items[key])
        return torch.from_numpy(np.array(_matrix(self._items[key], key, True), np.float32, order="C"))


def _is_separate(table: Table) -> bool:
    name = table.origin.name
    if table.script or not (isinstance(table.origin, File) and os.path.isfile(name)):
        return False
    # A Kaldi archive starts with a key, and an HTK file with the high byte of its frames, which is 0.
    with open(name, "rb") as file:
        head = file.read(2)
    return name.lower().endswith(".npy") or (head[:1] == b"\0" and head != b"\0B")


def feature_files(features: Features, allow_commands: bool) -> list[Table] | Mapping[str, Any]:
    return features if isinstance(features, Mapping) else tables(features, allow_commands)


def feature_column(
    found: list[Table] | Mapping[str, Any],
    others: dict[str, Column],
    cache: Cache,
    allow_commands: bool,
    folders: int = 0,
) -> Column:
    """A file's key is its name less the ending, or less two endings where only that is a key of `others`."""
    if isinstance(found, Mapping):
        return _Separate(found)
    names = [table.origin.name for table in found]
    if not all(map(_is_separate, found)):
        return Index(found, Matrices(), cache, allow_commands)
    paths: dict[str, str] = {}
    for name in names:
        keys = [Keys(folders).make(os.path.abspath(name), base) for base in (stem(name), stem(stem(name)))]
        key = next((key for key in keys if any(key in column.sizes for column in others.values())), keys[0])
        if paths.setdefault(key, name) != name:
            raise ValueError(
                f"features: expected one file for {key!r}, got {paths[key]} and {name}; a dict can name keys"
            )
    return _Separate(paths)
