"""Walks Kaldi's archives and scp files, whatever objects they hold."""

import errno
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

from torchext.io._parser import Parser
from torchext.io._sources import Source, Table, gunzipped_names, require_commands, tables
from torchext.io._streams import Command, File, Origin
from torchext.structures import FormatError

T = TypeVar("T")

_TARGET = re.compile(r"(?P<name>.+?)(?::(?P<offset>[0-9]+))?(?:\[(?P<part>[0-9, ]*:[0-9:, ]*)\])?")
_LARGEST_OFFSET_DIGITS = 15


class Location(NamedTuple):
    """Where an scp says that an object is."""

    origin: Origin
    offset: int = 0
    #: The rows and columns of a matrix, such as "0:9,0:12".
    part: str | None = None


@contextmanager
def parsing(origin: Origin) -> Iterator[Parser]:
    with origin.open() as stream, Parser(stream) as parser:
        yield parser


@contextmanager
def tolerating(permissive: bool) -> Iterator[None]:
    """Turns unreadable input into a warning, under Kaldi's `p` option."""
    try:
        yield
    except (FormatError, OSError) as error:
        if not permissive:
            raise
        warnings.warn(f"skipped, as the option 'p' asks: {error}", stacklevel=2)


def _find(name: str, script: Parser, origin: Origin) -> File:
    beside = os.path.join(os.path.dirname(origin.name), name)
    for candidate in (name, beside):
        if os.path.exists(candidate):
            return File(candidate)
    places = "" if os.path.isabs(name) else " in the working directory or beside the scp"
    raise FileNotFoundError(errno.ENOENT, f"{script.where()}: no such file{places}", name)


def read_location(script: Parser, origin: Origin, allow_commands: bool) -> Location:
    """Reads what follows a key in an scp."""
    text = os.fsdecode(script.rest_of_line())
    if re.search(r"[\x00-\x08\x0b-\x1f]", text):
        raise script.error("expected a path, got binary data: is this an archive and not an scp?")
    match = _TARGET.fullmatch(text)
    if match is None:
        raise script.error("expected a path after the key, got nothing")
    name, offset, part = match.group("name", "offset", "part")
    if len(offset or "") > _LARGEST_OFFSET_DIGITS:
        raise script.error(f"expected an offset of at most {_LARGEST_OFFSET_DIGITS} digits")
    if name.endswith("|"):
        line = name[:-1].strip()
        names = gunzipped_names(line)
        if len(names) != 1:
            try:
                require_commands(line, allow_commands)
            except ValueError as error:
                raise ValueError(f"{script.where()}: {error}") from None
            return Location(Command(line), int(offset or 0), part)
        name = names[0]
    return Location(_find(name, script, origin), int(offset or 0), part)


def refuse_part(parser: Parser, part: str | None) -> None:
    if part is not None:
        raise parser.error(f"the scp gives the range [{part}], and only matrices have ranges")


class Visitor(ExitStack):
    """Goes to one location after another, and keeps the last file open."""

    def __init__(self) -> None:
        super().__init__()
        self._current: tuple[Origin, Parser] | None = None

    def read(self, key: str, location: Location, read: Callable[[Parser, str | None], T]) -> T:
        # A parser that raised is not used again.
        current, self._current = self._current, None
        if current is None or current[0] != location.origin or not current[1].reaches(location.offset):
            self.close()
            current = location.origin, self.enter_context(parsing(location.origin))
        parser = current[1]
        parser.key = key
        parser.seek(location.offset)
        if location.offset == 0:
            parser.read("lone_object")
        value = read(parser, location.part)
        if isinstance(location.origin, Command) or (parser.stream.gzipped and location.offset == 0):
            parser.finish()
        else:
            self._current = current
        return value


def _entries(
    table: Table, read: Callable[[Parser, str | None], T], allow_commands: bool
) -> Iterator[tuple[str, T]]:
    with tolerating(table.permissive), parsing(table.origin) as parser, Visitor() as visitor:
        while (key := parser.next_key()) is not None:
            if not table.script:
                yield key, read(parser, None)
                continue
            with tolerating(table.permissive):
                yield key, visitor.read(key, read_location(parser, table.origin, allow_commands), read)


def read_table(
    source: Source, read: Callable[[Parser, str | None], T], allow_commands: bool
) -> Iterator[tuple[str, T]]:
    """Yields each key with `read(parser, part)`, where `part` is the range that an scp gives, if any."""
    found = tables(source, allow_commands)
    return (entry for table in found for entry in _entries(table, read, allow_commands))
