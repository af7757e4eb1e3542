"""A file of the cache: a line of JSON that names its sources, records, an index, and where that begins.

It gets its name only once it is whole, and is never written again. The index has a checksum here, and holds
those of the records.
"""

import json
import os
import struct
import tempfile
import weakref
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import get_worker_info

from torchext._files import replacing, temporary

Bytes = npt.NDArray[np.uint8]
#: Writes the records, and gives the index.
Build = Callable[[BinaryIO], bytes]

#: Records start at multiples of this.
ALIGNMENT = 16
_TRAILER = struct.Struct("<QI")
# By path and inode. A mapping lasts while a record of it is in use, and holds no descriptor.
_mappings: "weakref.WeakValueDictionary[tuple[str, int], Bytes]" = weakref.WeakValueDictionary()


class CannotWrite(OSError):
    """A fault of the folder, and not of the source."""


def cannot_write(folder: object, error: OSError, remedy: str = "cache_dir or TORCHEXT_CACHE") -> CannotWrite:
    problem = f"cannot write the dataset's cache in {folder} ({error.strerror})"
    return CannotWrite(error.errno, f"{problem}: choose another folder with {remedy}")


class Entry:
    """Holds no open file, so that any process can use it."""

    def __init__(self, path: str, begin: int) -> None:
        self._path, self._begin = path, begin

    def __deepcopy__(self, memo: object) -> "Entry":
        return self  # a temporary file lasts as long as this very object

    def record(self, start: int, size: int, checksum: int, mapped: bool) -> Bytes | None:
        """A record, mapped into memory or else a copy. None if it is missing or damaged."""
        # Touching a mapping whose file was cut, or lost by a network, ends the process. A worker lets go of
        # its items at once, but other callers may keep theirs for good.
        mapped = mapped and get_worker_info() is not None
        try:
            record = (self._map if mapped else self._read)(self._begin + start, size)
        except OSError:
            return None
        return record if len(record) == size and zlib.crc32(record.data) == checksum else None

    def discard(self) -> None:
        """Removes a damaged entry, so that the next dataset makes it again."""
        with suppress(OSError):
            os.unlink(self._path)

    def _read(self, start: int, size: int) -> Bytes:
        record = np.empty(size, np.uint8)
        with open(self._path, "rb") as file:
            file.seek(start)
            return record[: file.readinto(record.data)]

    def _map(self, start: int, size: int) -> Bytes:
        status = os.stat(self._path)
        # Touching a mapping past the end of its file would end the process.
        if start + size > status.st_size:
            return np.empty(0, np.uint8)
        whole = _mappings.get((self._path, status.st_ino))
        if whole is None:
            try:
                mapped = torch.from_file(self._path, False, status.st_size, dtype=torch.uint8, device="cpu")
            except RuntimeError:  # Linux refuses a private mapping that is larger than its memory.
                return self._read(start, size)
            whole = _mappings[self._path, status.st_ino] = mapped.numpy()
        return whole[start : start + size]


def read_header(path: Path) -> Any:
    with open(path, "rb") as file:
        return json.loads(file.readline())


def load(path: Path) -> tuple[Entry, bytes] | None:
    """An entry and its index. None if it is missing or damaged."""
    with suppress(OSError, struct.error), open(path, "rb") as file:
        header = file.readline()
        end = file.seek(-_TRAILER.size, os.SEEK_END)
        start, checksum = _TRAILER.unpack(file.read())
        if start <= end:
            file.seek(start)
            index = file.read(end - start)
            if zlib.crc32(index, zlib.crc32(header)) == checksum:
                return Entry(str(path), len(header)), index
    return None


def write(path: Path, about: object, build: Build, **remedy: str) -> tuple[Entry, bytes]:
    line = json.dumps(about).encode()
    header = line + b" " * (-(len(line) + 1) % ALIGNMENT) + b"\n"
    try:
        # For its owner alone: a source may be private through any of the folders above it.
        with replacing(path, 0o600, durable=False) as file:
            file.write(header)
            index = build(file)
            trailer = _TRAILER.pack(file.tell(), zlib.crc32(index, zlib.crc32(header)))
            file.writelines([index, trailer])
    except OSError as error:
        if error.filename == str(path):
            raise cannot_write(path.parent, error, **remedy) from None
        raise
    return Entry(str(path), len(header)), index


def write_temporary(build: Build) -> tuple[Entry, bytes]:
    """An entry outside the cache, which lasts as long as its object does in this process."""
    with ExitStack() as stack:
        try:
            path = stack.enter_context(temporary(Path(tempfile.gettempdir())))
        except OSError as error:
            raise cannot_write(tempfile.tempdir or "a temporary folder", error, "TMPDIR") from None
        entry, index = write(path, None, build, remedy="TMPDIR")
        weakref.finalize(entry, stack.pop_all().close)
    return entry, index
