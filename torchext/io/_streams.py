"""Bytes from files, file objects and commands, with gzip undone. Nothing here knows a format."""

import gzip
import io
import os
import subprocess
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

#: What reading a damaged or cut-off gzip stream raises.
GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)
# The first byte of gzip's magic number, which starts no text and no Kaldi object.
_GZIP_START = b"\x1f"


def gzip_problem(error: BaseException) -> str:
    """One of GZIP_ERRORS, in words."""
    if isinstance(error, EOFError):
        return "the gzip stream is cut off"
    return f"the gzip stream is damaged or cut off ({error})"


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class _Raw(io.RawIOBase):
    """A `read` function as a file, for `io.BufferedReader`. Closing it closes nothing else."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._read(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)


class Stream:
    """One file's content. `read(size)` gives at most that many bytes, and none only at the end."""

    def __init__(
        self, name: str, read: Callable[[int], bytes], seek: Callable[[int], object] | None = None
    ) -> None:
        file = io.BufferedReader(_Raw(read))
        self.name = name
        self.gzipped = file.peek(1).startswith(_GZIP_START)
        #: Goes to a byte; None where only reading on is possible.
        self.seek = None if self.gzipped else seek
        self.read = read
        if self.seek is not None:
            self.seek(0)
        else:
            # read1 hands over all that has arrived, or that precedes a fault.
            self.read = gzip.GzipFile(fileobj=file, mode="rb").read1 if self.gzipped else file.read1

    def look_ahead(self, size: int) -> tuple[bytes, Exception | None]:
        """The next `size` bytes, and any gzip fault that kept them fewer. `read` then gives both again."""
        head, fault, read = io.BytesIO(), None, self.read
        try:
            while head.tell() < size and (piece := read(size - head.tell())):
                head.write(piece)
        except GZIP_ERRORS as error:
            fault = error

        def again(size: int) -> bytes:
            if not (piece := head.read(size)) and fault is not None:
                raise fault
            return piece or read(size)

        head.seek(0)
        self.read, self.seek = again, None
        return head.getvalue(), fault


class Origin(Protocol):
    """Where a stream comes from."""

    @property
    def name(self) -> str: ...

    def open(self) -> AbstractContextManager[Stream]: ...


def file_stream(name: str, file: BinaryIO) -> Stream:
    """The stream of a file that was just opened, unbuffered."""
    return Stream(name, file.read, file.seek if file.seekable() else None)


@dataclass(frozen=True)
class File:
    name: str

    @contextmanager
    def open(self) -> Iterator[Stream]:
        with open(self.name, "rb", buffering=0) as file:
            yield file_stream(self.name, file)


@dataclass(frozen=True)
class FileObject:
    """A caller's file, which is read from where it stands and left open."""

    file: Readable

    @property
    def name(self) -> str:
        name = getattr(self.file, "name", None)
        return os.fsdecode(name) if name and isinstance(name, str | bytes | os.PathLike) else "<file object>"

    @contextmanager
    def open(self) -> Iterator[Stream]:
        yield Stream(self.name, self._read)

    def _read(self, size: int) -> bytes:
        # Their `read` would wait for a pipe to fill it, or drop what precedes a fault.
        file = self.file
        piece = file.read1(size) if isinstance(file, io.BufferedReader | gzip.GzipFile) else file.read(size)
        if not isinstance(piece, bytes | bytearray | memoryview):
            raise TypeError(f"{self.name}: expected a binary file, got one that gives {type(piece).__name__}")
        return bytes(piece)


@dataclass(frozen=True)
class Command:
    """A shell command's output."""

    line: str

    @property
    def name(self) -> str:
        return f"{self.line} |"

    @contextmanager
    def open(self) -> Iterator[Stream]:
        with subprocess.Popen(self.line, shell=True, stdout=subprocess.PIPE, bufsize=0) as process:

            def read(size: int) -> bytes:
                assert process.stdout is not None
                piece = process.stdout.read(size)
                if not piece:
                    check_exit(process, self.line)
                return piece

            try:
                yield Stream(self.name, read)
            finally:
                # The reader may have stopped early. The shell's children end when the pipe closes.
                process.kill()


def check_exit(process: "subprocess.Popen[bytes]", line: str) -> None:
    if process.wait() != 0:
        raise OSError(f"the command {line!r} failed with status {process.returncode}")
