"""Runs the native parsers (csrc/io/exports.cpp) over a stream."""

import ctypes
import enum
from collections.abc import Iterator
from ctypes import c_char_p, c_int64, c_void_p
from functools import cache
from typing import Any

from torch import Tensor

from torchext._ops.library import _FOLDER
from torchext.io._lines import decode
from torchext.io._streams import GZIP_ERRORS, Stream, gzip_problem
from torchext.structures import FormatError

# Reads start small, as an index wants one object, and double up to a size that stays in the cache.
_FIRST_READ = 1 << 13
_LARGEST_READ = 1 << 16
_MALFORMED, _STREAM_FAILED = 1, 2


class Extent(enum.IntEnum):
    """How much of an object to read."""

    VALUES = 0
    #: To its end, perhaps without the values.
    SIZES = 1
    #: Perhaps only its header.
    HEAD = 2


class _Exchange(ctypes.Structure):
    _fields_ = (
        ("piece", c_char_p),
        ("piece_size", c_int64),
        ("pdfs", c_void_p),
        ("phones", c_void_p),
        ("table_size", c_int64),
        ("text", c_void_p),
        ("text_size", c_int64),
        ("byte", c_int64),
        ("line", c_int64),
        ("sizes", c_int64 * 6),
    )


_Pull = ctypes.CFUNCTYPE(None)
_NATIVE = ctypes.CDLL(str(_FOLDER / "cpu.so"))


@cache
def _function(name: str, result: Any = ctypes.c_int, arguments: tuple[Any, ...] = (c_void_p, c_int64)) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"torchext_io_{name}", _NATIVE))


_open = _function("open", c_void_p, (c_void_p, _Pull))
_close = _function("close", None, (c_void_p,))
_take = _function("take", None, (c_void_p, c_void_p))


class _Feeder:
    """Hands the native side a stream's next piece when it asks."""

    def __init__(self, stream: Stream, exchange: _Exchange) -> None:
        self.stream, self.exchange = stream, exchange
        self.size = _FIRST_READ
        self.failure: BaseException | None = None

    def pieces(self) -> Iterator[None]:
        # ctypes swallows what a callback raises. A generator resumes inside its `try`, so even a Ctrl-C
        # that arrived while native code ran is kept, to be raised once that has returned.
        try:
            while True:
                yield
                self.exchange.piece = piece = self.stream.read(self.size)
                self.exchange.piece_size = len(piece)
                self.size = min(2 * self.size, _LARGEST_READ)
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = error
        while True:
            self.exchange.piece_size = -1
            yield


class Parser:
    """A position in a stream, from which objects are parsed. Use it in a `with` statement."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        #: Named in errors.
        self.key: str | None = None
        self._exchange = _Exchange(line=1)
        self._feeder = _Feeder(stream, self._exchange)
        pieces = self._feeder.pieces()
        next(pieces)
        self._pull = _Pull(pieces.__next__)
        self._start = (0, 1)
        self._handle = _open(ctypes.byref(self._exchange), self._pull)
        if not self._handle:
            raise MemoryError

    def __enter__(self) -> "Parser":
        return self

    def __exit__(self, *details: object) -> None:
        _close(self._handle)
        self._handle = None

    @property
    def position(self) -> int:
        """The next byte, counted after unzipping."""
        return int(self._exchange.byte)

    def reaches(self, byte: int) -> bool:
        return self.stream.seek is not None or byte >= self.position

    def seek(self, byte: int) -> None:
        """Goes to a byte that it `reaches`."""
        ahead = byte - self.position
        if self.stream.seek is not None and not 0 <= ahead <= _FIRST_READ:
            self.stream.seek(byte)
            self._feeder.size = _FIRST_READ
            self._call("restart", byte)
        elif ahead:
            self._call("skip", ahead)

    def next_key(self) -> str | None:
        """Reads a key, or gives None at the end."""
        previous, self.key = self.key, None
        self._call("key", 0, previous)
        self.key = decode(self._text()) or None
        return self.key

    def rest_of_line(self) -> bytes:
        self._call("rest_of_line", 0)
        return self._text()

    def parse(
        self,
        kind: str,
        extent: Extent = Extent.VALUES,
        tables: tuple[Tensor, Tensor] | None = None,
        count: int = 4,
    ) -> list[int]:
        """Parses an object and gives `count` sizes. `tables` are a model's, and must last until `take`."""
        exchange = self._exchange
        exchange.table_size = 0 if tables is None else tables[0].numel()
        if tables is not None:
            exchange.pdfs, exchange.phones = tables[0].data_ptr(), tables[1].data_ptr()
        self._call(kind, extent)
        sizes: list[int] = exchange.sizes[:count]
        return sizes

    def take(self, *arrays: Tensor | None) -> None:
        """Fills new tensors, of the sizes that `parse` gave, with the object."""
        addresses = [None if array is None else array.data_ptr() for array in arrays]
        _take(self._handle, (c_void_p * len(arrays))(*addresses))

    def finish(self) -> None:
        """Looks past a file's only object, where a gzip checksum or a command's status is checked."""
        self._call("finish", 0)

    def where(self) -> str:
        """The file, the key and the start of what was read last."""
        return self._describe(*self._start)

    def error(self, problem: object) -> FormatError:
        """For a fault in what was read last, as a whole."""
        return FormatError(f"{self.where()}: {problem}")

    def _describe(self, byte: int, line: int, previous: str | None = None) -> str:
        parts = [self.stream.name]
        if self.key is not None:
            parts.append(f"key {self.key!r}")
        elif previous is not None:
            parts.append(f"after key {previous!r}")
        unzipped = " once unzipped" if self.stream.gzipped else ""
        return ", ".join([*parts, f"line {line}" if line else f"byte {byte}{unzipped}"])

    def _text(self) -> bytes:
        return ctypes.string_at(self._exchange.text, self._exchange.text_size)

    def _call(self, name: str, argument: int, previous: str | None = None) -> None:
        exchange = self._exchange
        byte, line = exchange.byte, exchange.line
        status = _function(name)(self._handle, argument)
        # A binary object has no lines, even where text precedes it.
        self._start = (byte, line if exchange.line else 0)
        failure = self._feeder.failure
        # A fault of gzip's that lay past the object comes up again at the next read.
        if not status and (failure is None or isinstance(failure, GZIP_ERRORS)):
            return
        where = self._describe(exchange.byte, exchange.line, previous)
        if isinstance(failure, GZIP_ERRORS):
            raise FormatError(f"{where}: {gzip_problem(failure)}") from None
        if failure is not None:
            raise failure
        if status == _MALFORMED:
            raise FormatError(f"{where}: {decode(self._text())}")
        raise OSError(f"{where}: reading failed") if status == _STREAM_FAILED else MemoryError(where)
