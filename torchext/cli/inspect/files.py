"""Opens the files of a source, and finds out what each is."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path

from torchext.cli.inspect.classify import HEAD_BYTES, classify, classify_object
from torchext.cli.inspect.kinds import TABLES, Content, Kind, Unclear, Unknown
from torchext.io._htk_text import stem
from torchext.io._sources import Table, tables
from torchext.io._streams import GZIP_ERRORS, File, FileObject, Origin, Stream, gzip_problem
from torchext.io._tables import parsing, read_location
from torchext.structures import FormatError

_SCP_LINES_TRIED = 20


def _in_memory(name: str, content: bytes) -> Stream:
    return Stream(name, BytesIO(content).read)


@dataclass(frozen=True)
class Found:
    """One file, to be read before the next is asked for."""

    name: str
    kind: Kind
    #: Such as "binary, gzipped".
    encoding: str
    #: What the kind's reader takes.
    source: str | Path | Stream
    script: bool = False

    def lasting(self) -> str | Path | Stream:
        """A source that can still be read once the next file is open."""
        source = self.source
        if not isinstance(source, Stream):
            return source
        return _in_memory(source.name, b"".join(iter(partial(source.read, HEAD_BYTES), b"")))


def _object_head(origin: Origin, offset: int) -> bytes:
    with origin.open() as stream:
        if stream.seek is not None:
            stream.seek(offset)
        else:
            with suppress(*GZIP_ERRORS):
                while offset and (piece := stream.read(min(offset, HEAD_BYTES))):
                    offset -= len(piece)
        return stream.look_ahead(HEAD_BYTES)[0]


def _listed(origin: Origin, head: bytes, allow_commands: bool) -> Content:
    """What an scp lists, from the first of its lines that leads to something."""
    faults: list[Exception] = []
    with parsing(FileObject(_in_memory(origin.name, head))) as parser:
        while len(faults) < _SCP_LINES_TRIED and parser.next_key() is not None:
            try:
                location = read_location(parser, origin, allow_commands)
                if start := _object_head(location.origin, location.offset):
                    return classify_object(start, at_start=not location.offset)
                raise Unknown(f"the offset {location.offset} is past its end")
            except Unknown as fault:
                faults.append(Unknown(f"it lists {location.origin.name}, and {fault}"))
            except (OSError, FormatError) as fault:
                faults.append(Unknown(f"cannot tell what it is. If it is an scp: {explain(fault)}"))
                if isinstance(fault, FormatError):
                    break
    raise faults[0] if faults else Unknown("it is empty")


@dataclass(frozen=True)
class Finder:
    allow_commands: bool
    #: Overrides what the content says.
    kind: Kind | None = None
    #: Stands in where the content says nothing, and an option says what the file should be.
    expected: Kind | None = None

    def _content(self, table: Table, head: bytes) -> tuple[Content, bool]:
        """A file's content, and whether an scp leads to it."""
        try:
            content = classify(head)
        except Unknown as unknown:
            assumed = self.kind or (self.expected if isinstance(unknown, Unclear) else None)
            if assumed is None and not table.script:
                raise
            content = Content(None if table.script else assumed, unknown.encoding)
        script = content.kind is None or (table.script and content.kind not in TABLES)
        if self.kind is not None:
            bare = content.bare and (self.kind is content.kind or content.kind is Kind.INTEGERS)
            return Content(self.kind, content.encoding, bare), script and self.kind in TABLES
        return _listed(table.origin, head, self.allow_commands) if script else content, script

    def _identify(self, table: Table, stack: ExitStack) -> Found:
        origin = table.origin
        stream = stack.enter_context(origin.open())
        head, fault = stream.look_ahead(HEAD_BYTES)
        try:
            content, script = self._content(table, head)
        except Unknown as unknown:
            raise FormatError(f"{origin.name}: {unknown if fault is None else gzip_problem(fault)}") from None
        assert content.kind is not None

        source: str | Path | Stream
        bare = content.bare and not script
        if not (isinstance(origin, File) and os.path.isfile(origin.name)):
            if bare:
                raise FormatError(f"{origin.name}: an object without a key is read only from a file")
            source = stream
            if script:
                # The readers know an scp by its name.
                stream.name = f"{origin.name} as .scp"
        elif bare:
            line = f"{'_'.join(stem(origin.name).split())} {os.path.abspath(origin.name)}\n"
            source = _in_memory(f"{origin.name}.scp", os.fsencode(line))
        elif script:
            source = f"scp:{origin.name}"
        else:
            source = f"ark:{origin.name}" if table.script else Path(origin.name)
        notes = {"gzipped": stream.gzipped and not script, "listed by an scp": script, "no key": bare}
        encoding = ", ".join([content.encoding, *(note for note, holds in notes.items() if holds)])
        return Found(origin.name, content.kind, encoding, source, script)

    def find(self, sources: list[str]) -> Iterator[Found | OSError | ValueError]:
        """Each file of the sources, or why it cannot be read."""
        for source in sources:
            try:
                listed = tables(source, self.allow_commands)
            except (OSError, ValueError) as error:
                yield error
                continue
            for table in listed:
                with ExitStack() as stack:
                    found: Found | OSError | ValueError
                    try:
                        found = self._identify(table, stack)
                    except (OSError, ValueError) as error:
                        found = error
                    yield found

    def require(self, sources: list[str]) -> Iterator[Found]:
        """As `find`, but raises what that yields."""
        for found in self.find(sources):
            if not isinstance(found, Found):
                raise ValueError(explain(found))
            yield found


def explain(error: BaseException | Warning) -> str:
    """An error's message, with the options in place of the readers' keywords."""
    text = str(error)
    if isinstance(error, OSError) and error.filename is not None:
        text = f"{error.filename}: {error.strerror}"
    return text.replace("allow_commands=True", "--allow-commands").replace(": folders=", ": --folders ")
