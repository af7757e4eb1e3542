"""Runs the native parsers over a stream. csrc/io/exports.h has the protocol, and call.h how to add one."""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from torchext._ops.library import _FOLDER, constants
from torchext.io._lines import decode
from torchext.io._streams import GZIP_ERRORS, gzip_problem
from torchext.structures import FormatError

# Reads start small, as an index wants one object, and double up to a size that stays in the cache.
_FIRST_READ = 1 << 13
_LARGEST_READ = 1 << 16
_MALFORMED, _STREAM_FAILED = constants("malformed", "stream_failed")
_NUMBER, _TEXT = b"ns"
_DTYPES = dict(zip(b"iqfd", (torch.int32, torch.int64, torch.float32, torch.float64), strict=True))
_TYPES = {dtype: letter for letter, dtype in _DTYPES.items()}
# Quicker than torch.empty with its keywords.
_MAKERS = {letter: torch.empty(0, dtype=dtype, device="cpu").new_empty for letter, dtype in _DTYPES.items()}

_Self = TypeVar("_Self")
#: A reader's results by name: ints, bytes, and new tensors on the CPU.
Results = dict[str, Any]


class Pieces(Protocol):
    """What a parser reads: a `Stream`, or a `Text`."""

    name: str
    gzipped: bool
    seek: Callable[[int], object] | None

    @property
    def read(self) -> Callable[[int], bytes]: ...


class _Value(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int64),
        ("number", c_double),
        ("data", c_void_p),
        ("count", c_int64),
    )


class _Exchange(ctypes.Structure):
    _fields_ = (
        ("piece", c_char_p),
        ("piece_size", c_int64),
        ("results", POINTER(_Value)),
        ("num_results", c_int64),
        ("message", c_char_p),
        ("byte", c_int64),
        ("line", c_int64),
    )


_Pull = ctypes.CFUNCTYPE(None)
_NATIVE = ctypes.CDLL(str(_FOLDER / "cpu.so"))


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"torchext_io_{name}", _NATIVE))


_open = _function("open", c_void_p, c_void_p, _Pull)
_close = _function("close", None, c_void_p)
_call = _function("call", c_int, c_void_p, c_char_p, c_int64, c_void_p, c_int64)
_take = _function("take", None, c_void_p, c_void_p)


class Arguments:
    """A reader's arguments by name: numbers, and contiguous vectors on the CPU. None leaves one out."""

    def __init__(self, **values: Tensor | float | None) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.native = (_Value * len(self.values))()
        for slot, (name, value) in zip(self.native, self.values.items(), strict=True):
            slot.name = name.encode()
            if isinstance(value, Tensor):
                slot.type, slot.data, slot.count = _TYPES[value.dtype], value.data_ptr(), len(value)
            else:
                slot.type, slot.number = _NUMBER, value


NO_ARGUMENTS = Arguments()


class _Feeder:
    """Hands the native side a stream's next piece when it asks."""

    def __init__(self, stream: Pieces, exchange: _Exchange) -> None:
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

    def __init__(self, stream: Pieces) -> None:
        self.stream = stream
        #: Named in errors.
        self.key: str | None = None
        self._previous: str | None = None
        #: Those of the last call, even if it failed.
        self.results: Results = {}
        self._exchange = _Exchange(line=1)
        self._feeder = _Feeder(stream, self._exchange)
        pieces = self._feeder.pieces()
        next(pieces)
        self._pull = _Pull(pieces.__next__)
        self._start = (0, 1)
        self._handle = _open(ctypes.byref(self._exchange), self._pull)
        if not self._handle:
            raise MemoryError

    def __enter__(self: _Self) -> _Self:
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
            self.read("restart", amount=byte)
        elif ahead:
            self.read("skip", amount=ahead)

    def next_key(self) -> str | None:
        """Reads a key, or gives None at the end."""
        self._previous, self.key = self.key, None
        self.key = decode(self.read("key")["text"]) or None
        self._previous = None
        return self.key

    def rest_of_line(self) -> bytes:
        text: bytes = self.read("rest_of_line")["text"]
        return text

    def finish(self) -> None:
        """Looks past a file's only object, where a gzip checksum or a command's status is checked."""
        self.read("finish")

    def read(self, reader: str, arguments: Arguments = NO_ARGUMENTS, amount: int = 0) -> Results:
        """Runs the reader that an `Offer` of csrc/io names."""
        exchange = self._exchange
        byte, line = exchange.byte, exchange.line
        status = _call(self._handle, reader.encode(), amount, arguments.native, len(arguments.native))
        # A binary object has no lines, even where text precedes it.
        self._start = (byte, line if exchange.line else 0)
        self.results = self._collect()
        failure = self._feeder.failure
        # A fault in the file that lay past the object comes up again at the next read.
        if not status and (failure is None or isinstance(failure, (*GZIP_ERRORS, FormatError))):
            return self.results
        where = self._describe(exchange.byte, exchange.line)
        if isinstance(failure, GZIP_ERRORS):
            raise FormatError(f"{where}: {gzip_problem(failure)}") from None
        if failure is not None:
            raise failure
        if status == _MALFORMED:
            raise FormatError(f"{where}: {decode(exchange.message)}")
        raise OSError(f"{where}: reading failed") if status == _STREAM_FAILED else MemoryError(where)

    def _collect(self) -> Results:
        results: Results = {}
        addresses = []
        for value in self._exchange.results[: self._exchange.num_results]:
            name, kind = value.name.decode(), value.type
            if kind == _NUMBER:
                results[name] = int(value.number)
            elif kind == _TEXT:
                results[name] = ctypes.string_at(value.data, value.count)
            else:
                results[name] = array = _MAKERS[kind](value.count)
                addresses.append(array.data_ptr())
        if addresses:
            _take(self._handle, (c_void_p * len(addresses))(*addresses))
        return results

    def where(self) -> str:
        """The file, the key and the start of what was read last."""
        return self._describe(*self._start)

    def error(self, problem: object) -> FormatError:
        """For a fault in what was read last, as a whole."""
        return FormatError(f"{self.where()}: {problem}")

    def _describe(self, byte: int, line: int) -> str:
        parts = [self.stream.name]
        if self.key is not None:
            parts.append(f"key {self.key!r}")
        elif self._previous is not None:
            parts.append(f"after key {self._previous!r}")
        unzipped = " once unzipped" if self.stream.gzipped else ""
        return ", ".join([*parts, f"line {line}" if line else f"byte {byte}{unzipped}"])
