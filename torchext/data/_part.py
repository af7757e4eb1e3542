"""An archive, or some lines of an scp: the unit in which sources are read through, checked and cached."""

import copy
import enum
import hashlib
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import starmap
from typing import Any, BinaryIO

import numpy as np

from torchext.data._cache import Cache
from torchext.data._entry import ALIGNMENT, Bytes, CannotWrite, Entry, write_temporary
from torchext.data._kinds import Kind, Size, plain_matrix
from torchext.data._stamps import Stamp, changed, require_unchanged, settled_stamps, stamp
from torchext.io._lines import decode, encode
from torchext.io._streams import File, Origin
from torchext.io._tables import Location, Visitor, parsing, tolerating
from torchext.structures import FormatError

#: An object's place in its source, its `Size`, and its record's place and checksum.
_ROW = np.dtype(
    [
        ("offset", "<i8"),
        ("frames", "<i4"),
        ("width", "<i4"),
        ("start", "<i8"),
        ("size", "<i8"),
        ("crc", "<u4"),
    ]
)
#: The frames of an scp's line that could not be read.
UNREAD = -1


class Access(enum.Enum):
    """How an object can be read again."""

    #: From its file, at any time.
    DIRECT = enum.auto()
    #: Only by unzipping all that precedes it.
    SEQUENTIAL = enum.auto()
    #: Not at all: a pipe, a file object, or a command that gives an archive.
    ONCE = enum.auto()
    #: By running the command of its scp line, which may give something new.
    COMMAND = enum.auto()


def _mapped_ahead(function: Callable[..., Any], items: Iterator[Any], threads: int) -> Iterator[Any]:
    """`itertools.starmap` on other threads. Unlike an executor's `map`, it holds only a few items at once."""
    if not threads:
        yield from starmap(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[Any]] = deque()
        for item in items:
            waiting.append(pool.submit(function, *item))
            if len(waiting) > 4 * threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


class Lines:
    """An scp's locations in flat arrays, which forked workers share without copying."""

    def __init__(self, keys: list[str], locations: list[Location]) -> None:
        numbers: dict[Origin, int] = {}
        self.keys = encode("\n".join(keys))
        self.files = np.array(
            [numbers.setdefault(origin, len(numbers)) for origin, _, _ in locations], np.int32
        )
        self.offsets = np.array([location.offset for location in locations], np.int64)
        self.parts = {row: location.part for row, location in enumerate(locations) if location.part}
        self.origins = list(numbers)

    def __getitem__(self, row: int) -> Location:
        return Location(self.origins[self.files[row]], int(self.offsets[row]), self.parts.get(row))

    def digest(self) -> str:
        arrays = self.files.tobytes(), self.offsets.tobytes(), ascii(self.parts).encode()
        return hashlib.sha256(b"".join([self.keys, *arrays])).hexdigest()


class Part:
    """Reads its objects from their records in the cache or, where those would gain nothing, from the source.

    Args:
        source: an archive, or lines. Files go by their real paths.
        script: the file that the lines are from, if any. Their entry in the cache goes when that changes.
    """

    def __init__(
        self,
        kind: Kind,
        cache: Cache,
        source: Origin | Lines,
        access: Access,
        permissive: bool,
        script: str | None = None,
    ) -> None:
        self._kind, self._cache, self._source = kind, cache, source
        self._access, self._permissive, self._script = access, permissive, script
        self._recorded = access != Access.COMMAND and (kind.prepared or access != Access.DIRECT)
        origins = source.origins if isinstance(source, Lines) else [source]
        self._names = [origin.name for origin in origins]
        self.rereadable = access in (Access.DIRECT, Access.SEQUENTIAL)
        self._files = self._names if self.rereadable else []
        # Until a matrix turns out to need the parser.
        self._plain = self.rereadable and not kind.prepared
        self._helpers = 0
        self._entry: Entry | None = None
        self._problems: list[Exception] = []

    def load(self, helpers: int = 0) -> None:
        """Finds its entry in the cache, or reads the source through. Any thread may call it.

        So many more threads prepare lattices while this one parses.
        """
        self._helpers = helpers if self._kind.mapped else 0
        index = self._fetch(lambda _, index: index[0] == 1)
        self._helpers = 0
        count = int.from_bytes(index[1:8], "little")
        self.rows = np.frombuffer(index, _ROW, count, 8).copy()
        self._keys = self._source.keys if isinstance(self._source, Lines) else index[8 + self.rows.nbytes :]
        self._digest = hashlib.sha256(index).digest()
        if self._access == Access.ONCE and not isinstance(self._source, Lines):
            self._source = File(self._names[0])  # a file object cannot be pickled

    def report(self) -> None:
        """Gives the warnings of `load`."""
        problems, self._problems = self._problems, []
        for problem in problems:
            if isinstance(problem, CannotWrite):
                warnings.warn(f"{problem.strerror}. Until then, every epoch parses its files", stacklevel=2)
                continue
            with tolerating(True):
                raise problem

    def keys(self) -> list[str]:
        return decode(self._keys).split("\n") if len(self.rows) else []

    def name(self, row: int) -> str:
        """The file of an object."""
        return self._names[self._source.files[row] if isinstance(self._source, Lines) else 0]

    def _fetch(self, accept: Callable[[Entry, bytes], bool], kept: bool = True) -> bytes:
        if not self._files:
            if not self._recorded:
                return self._scan({}, None)
            self._entry, index = write_temporary(partial(self._scan, {}))
            return index
        stamps = settled_stamps(self._files)
        scan, sources = partial(self._scan, stamps), dict(stamps)
        purpose = f"{self._kind.purpose} {self._source.digest() if isinstance(self._source, Lines) else ''}"
        with suppress(OSError):
            sources |= {self._script: stamp(self._script)} if self._script else {}
        try:
            self._entry, index = (
                self._cache.entry(purpose, sources, scan, accept) if kept else write_temporary(scan)
            )
        except CannotWrite as error:
            if self._access != Access.DIRECT:
                raise
            recorded, self._recorded = self._recorded, False
            index = scan(None)
            self._problems += [error] * recorded
        self._stamps = stamps
        return index

    def _objects(self) -> Generator[tuple[str, int, Any], None, None]:
        """Each key with its offset and its object, which is None for a line that could not be read."""
        source = self._source
        if not isinstance(source, Lines):
            with self._noting(), parsing(source) as parser:
                while (key := parser.next_key()) is not None:
                    yield key, parser.position, self._kind.parse(parser, None)
            return
        with Visitor() as visitor:
            for row, key in enumerate(decode(source.keys).split("\n")):
                value = None
                with self._noting():
                    value = visitor.read(key, source[row], self._kind.parse)
                yield "", source[row].offset, value

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except (FormatError, OSError) as error:
            if not self._permissive:
                raise
            self._problems.append(error)

    def _encoded(self, key: str, offset: int, value: Any) -> tuple[str, int, Size, Bytes]:
        if value is None:
            return key, offset, Size(UNREAD), np.empty(0, np.uint8)
        return key, offset, *self._kind.encode(value)

    def _scan(self, stamps: dict[str, Stamp], file: BinaryIO | None) -> bytes:
        """Writes the records, and gives the index: a byte for "all was read", the count, rows and keys."""
        self._problems, rows, keys, start = [], [], [], 0
        with closing(self._objects()) as objects:
            for key, offset, size, record in _mapped_ahead(self._encoded, objects, self._helpers):
                padding = bytes(-len(record) % ALIGNMENT)
                if file is not None and self._recorded:
                    file.writelines([record.data, padding])
                rows.append((offset, *size, start, len(record), zlib.crc32(record.data)))
                keys.append(key)
                start += len(record) + len(padding)
        require_unchanged(stamps)
        head = bytes([not self._problems]) + len(rows).to_bytes(7, "little")
        return head + np.array(rows, _ROW).tobytes() + encode("\n".join(keys))

    def read(self, row: int, key: str, visitor: Visitor) -> Any:
        offset, frames, width, *place = self.rows[row].item()
        if self._recorded:
            record = self._record(row, (*place, self._kind.mapped))
            if record is not None:
                return self._kind.decode(Size(frames, width), record)
        location = self._source[row] if isinstance(self._source, Lines) else Location(self._source, offset)
        value = None
        if self._plain:
            value = plain_matrix(location.origin.name, offset, Size(frames, width))
            self._plain = value is not None
        try:
            if value is None:
                value = visitor.read(key, location, self._kind.parse)
        except FormatError:
            if self._is_touched(row):
                raise changed(self.name(row)) from None
            raise
        if self._is_touched(row) and zlib.crc32(self._kind.encode(value)[1].data) != place[-1]:
            raise changed(self.name(row))
        return value

    def _is_touched(self, row: int) -> bool:
        """Raises if an object's file has changed. True if only reading it can tell, as after a chmod."""
        if not self._files:
            return False
        name = self.name(row)
        try:
            now, old = stamp(name), self._stamps[name]
        except FileNotFoundError:
            return False
        if now[:2] != old[:2]:
            raise changed(name)
        return now != old

    def _record(self, row: int, place: tuple[Any, ...]) -> Bytes | None:
        """None if the cache has since become unusable, and the source serves."""
        assert self._entry is not None
        if not self._is_touched(row) and (record := self._entry.record(*place)) is not None:
            return record
        # The cache may be deleted again before the new entry is read. A temporary one then serves.
        for kept in (True, False) if self._files else ():
            again = copy.copy(self)
            index = again._fetch(lambda entry, _: entry.record(*place) is not None, kept)
            if hashlib.sha256(index).digest() != self._digest:
                moved = [name for name in self._files if again._stamps[name] != self._stamps[name]]
                raise changed((moved or self._files)[0])
            self._entry, self._stamps, self._recorded = again._entry, again._stamps, again._recorded
            assert self._entry is not None
            if not self._recorded or (record := self._entry.record(*place)) is not None:
                return record if self._recorded else None
        raise RuntimeError(
            f"the temporary file that held {self._names[0]} is gone or damaged: make the dataset again"
        )
