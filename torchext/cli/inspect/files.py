"""Opens the files of a source, and finds out what each is."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from torchext.cli.inspect.kinds import HEAD_BYTES, TABLES, Content, Kind, Unknown, classify, classify_object
from torchext.io._htk_text import stem
from torchext.io._sources import Table, tables
from torchext.io._streams import GZIP_ERRORS, File, FileObject, Origin, Readable, Stream, gzip_problem
from torchext.io._tables import parsing, read_location
from torchext.structures import FormatError

_SCP_LINES_TRIED = 20


class _Replay:
    """A stream that can be read only once, with the bytes that were looked at put back."""

    def __init__(self, name: str, head: bytes, rest: Stream | None = None, fault: Exception | None = None):
        self.name = name
        self._head, self._rest, self._fault = io.BytesIO(head), rest, fault

    def read(self, size: int, /) -> bytes:
        if piece := self._head.read(size):
            return piece
        if self._fault is not None:
            raise self._fault
        return b"" if self._rest is None else self._rest.read(size)


@dataclass(frozen=True)
class Found:
    """One file, to be read before the next is asked for."""

    name: str
    kind: Kind
    #: Such as "binary, gzipped".
    encoding: str
    #: What the kind's reader takes.
    source: str | Path | Readable
    script: bool = False

    def lasting(self) -> str | Path | Readable:
        """A source that can still be read once the next file is open."""
        source = self.source
        if not isinstance(source, _Replay):
            return source
        return _Replay(source.name, b"".join(iter(lambda: source.read(HEAD_BYTES), b"")))


def _head(stream: Stream) -> tuple[bytes, Exception | None]:
    """The first bytes, and what kept more from being read."""
    head = bytearray()
    try:
        while len(head) < HEAD_BYTES and (piece := stream.read(HEAD_BYTES - len(head))):
            head += piece
    except GZIP_ERRORS as error:
        return bytes(head), error
    return bytes(head), None


def _object_head(origin: Origin, offset: int) -> bytes:
    with origin.open() as stream:
        if stream.seek is not None:
            stream.seek(offset)
        else:
            with suppress(*GZIP_ERRORS):
                while offset and (piece := stream.read(min(offset, HEAD_BYTES))):
                    offset -= len(piece)
        return _head(stream)[0]


def _listed(origin: Origin, head: bytes, allow_commands: bool) -> Content:
    """What an scp lists, from the first of its lines that leads to something."""
    faults: list[Exception] = []
    with parsing(FileObject(_Replay(origin.name, head))) as parser:
        while len(faults) < _SCP_LINES_TRIED and parser.next_key() is not None:
            try:
                location = read_location(parser, origin, allow_commands)
                if start := _object_head(location.origin, location.offset):
                    return classify_object(start)
                raise Unknown(f"its offset {location.offset} is past the end of {location.origin.name}")
            except (Unknown, OSError) as fault:
                faults.append(fault)
    raise faults[0] if faults else Unknown("it is empty")


def _content(table: Table, head: bytes, kind: Kind | None, allow_commands: bool) -> tuple[Content, bool]:
    """A file's content, and whether an scp leads to it."""
    try:
        content = classify(head, whole=len(head) < HEAD_BYTES)
    except Unknown:
        if kind is None and not table.script:
            raise
        content = Content(None if table.script else kind, "binary" if b"\0" in head else "text")
    script = content.kind is None or (table.script and content.kind not in TABLES)
    if kind is not None:
        return content._replace(
            kind=kind, bare=content.bare and kind is content.kind
        ), script and kind in TABLES
    return _listed(table.origin, head, allow_commands) if script else content, script


def _identify(table: Table, stack: ExitStack, kind: Kind | None, allow_commands: bool) -> Found:
    origin = table.origin
    stream = stack.enter_context(origin.open())
    head, fault = _head(stream)
    try:
        content, script = _content(table, head, kind, allow_commands)
    except Unknown as unknown:
        problem = f"cannot tell what it is: {unknown}" if fault is None else gzip_problem(fault)
        raise FormatError(f"{origin.name}: {problem}") from None
    assert content.kind is not None

    source: str | Path | Readable
    if not (isinstance(origin, File) and os.path.isfile(origin.name)):
        if content.bare:
            raise FormatError(f"{origin.name}: an object without a key is read only from a file")
        # The readers know an scp by its name.
        source = _Replay(f"{origin.name} as .scp" if script else origin.name, head, stream, fault)
    elif content.bare:
        line = f"{'_'.join(stem(origin.name).split())} {os.path.abspath(origin.name)}\n"
        source = _Replay(f"{origin.name}.scp", os.fsencode(line))
    elif script:
        source = f"scp:{origin.name}"
    else:
        source = f"ark:{origin.name}" if table.script else Path(origin.name)
    notes = {"gzipped": stream.gzipped and not script, "listed by an scp": script, "no key": content.bare}
    encoding = ", ".join([content.encoding, *(note for note, holds in notes.items() if holds)])
    return Found(origin.name, content.kind, encoding, source, script)


def find(
    sources: list[str], kind: Kind | None = None, allow_commands: bool = False
) -> Iterator[Found | OSError | ValueError]:
    """Each file of the sources, or why it cannot be read. `kind` overrides what the content says."""
    for source in sources:
        try:
            listed = tables(source, allow_commands)
        except (OSError, ValueError) as error:
            yield error
            continue
        for table in listed:
            with ExitStack() as stack:
                found: Found | OSError | ValueError
                try:
                    found = _identify(table, stack, kind, allow_commands)
                except (OSError, ValueError) as error:
                    found = error
                yield found


def explain(error: BaseException | Warning) -> str:
    """An error's message, with the option in place of the readers' keyword."""
    text = str(error)
    if isinstance(error, OSError) and error.filename is not None:
        text = f"{error.filename}: {error.strerror}"
    return text.replace("allow_commands=True", "--allow-commands")


def require(sources: list[str], kind: Kind | None, allow_commands: bool) -> Iterator[Found]:
    """As `find`, but raises what that yields."""
    for found in find(sources, kind, allow_commands):
        if not isinstance(found, Found):
            raise ValueError(explain(found))
        yield found
