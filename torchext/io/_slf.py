"""Word lattices from SLF files, through the native parser (csrc/io/htk)."""

import os
import re
from collections.abc import Iterator
from typing import Literal

from torchext.io._htk_text import Keys, Symbols, base_name, check_frame_shift, origins, stem
from torchext.io._lines import Text, decode, where
from torchext.io._parser import Arguments, Parser, Results
from torchext.io._sources import Source
from torchext.io._streams import File, Origin
from torchext.structures import FormatError, WordLattice
from torchext.structures._arrays import ids
from torchext.structures.word_lattice import Header, Provenance, WordLatticeArrays

_HEADER_TYPES = dict.fromkeys(("NODES", "LINKS", "start", "end"), int) | dict.fromkeys(
    ("base", "tscale", "lmscale", "wdpenalty", "acscale", "prscale"), float
)
# UTTERANCE= is a feature file's name or a plain id, and ids such as a_0.98-11.56 have dots of their own.
_EXTENSION = re.compile(r"(?<=.)\.[A-Za-z]\w*$")


def _names(text: bytes) -> list[str]:
    return decode(text).split("\0")[:-1]


class _SlfParser(Parser):
    """One file's lattices."""

    def __init__(self, text: Text, origin: Origin, keys: Keys) -> None:
        super().__init__(text)
        self._path = os.path.abspath(origin.name) if isinstance(origin, File) else origin.name
        self._keys = keys
        self._nameless = 0

    def _key(self, utterance: str) -> tuple[str, str]:
        """A lattice's key, and the path that gave its folders."""
        name = _EXTENSION.sub("", base_name(utterance))
        path = utterance if name and re.search(r"[/\\]", utterance) else self._path
        if not name:
            name = stem(self._path) + (f"-{self._nameless + 1}" if self._nameless else "")
        return self._keys.make(path, name), path

    def _describe(self, byte: int, line: int) -> str:
        return where(self.stream.name, line, self._key(decode(self.results.get("utterance", b"")))[0])

    def entry(self, found: Results, shared: Symbols | None) -> tuple[str, WordLattice]:
        spellings, fields, lines = (
            _names(found.pop("symbols")),
            _names(found.pop("header")),
            found.pop("lines"),
        )
        header: Header = {
            name: _HEADER_TYPES.get(name, str)(value)
            for name, value in zip(fields[::2], fields[1::2], strict=True)
        }
        utterance = str(header.get("UTTERANCE", ""))
        key, path = self._key(utterance)
        self._nameless += not base_name(utterance)
        self._keys.claim(key, path, where(self.stream.name, found.pop("first_line")))
        if shared is not None:
            found["words"] = ids([shared.id(word) for word in spellings], "symbols")[found["words"]]
            spellings = shared.spellings
        found["model_names"] = tuple(_names(found["model_names"]))
        if not found["pronunciation_scores"].numpy().any():
            found["pronunciation_scores"] = None
        provenance = Provenance(f"{self.stream.name}, key {key!r}", lines, True)
        return key, WordLattice(WordLatticeArrays(**found), spellings, header, provenance)


def _entries(
    origin: Origin, arguments: Arguments, keys: Keys, shared: Symbols | None
) -> Iterator[tuple[str, WordLattice]]:
    with Text(origin) as text, _SlfParser(text, origin, keys) as parser:
        if not (found := parser.read("slf", arguments)):
            raise FormatError(f"{where(origin.name, 1)}: expected an SLF lattice, and the file is empty")
        while found:
            yield parser.entry(found, shared)
            found = parser.read("slf", arguments)


def read_slf(
    source: Source,
    *,
    words_on: Literal["end", "start"] | None = None,
    frame_shift: float = 0.01,
    symbols: list[str] | None = None,
    folders: int = 0,
    allow_commands: bool = False,
) -> Iterator[tuple[str, WordLattice]]:
    """Yields `(key, WordLattice)` from files in HTK's standard lattice format.

    Args:
        source: A path, a pattern, a binary file, or a list of them.
        words_on: The node whose word a link takes if it has none: "end" as in HTK, or "start" as in Sphinx.
            By default it is "start" only where PocketSphinx names itself as the writer.
        frame_shift: A frame's length in seconds.
        symbols: A list of spellings, perhaps empty, that all lattices share and that gains their new words.
            Without it each lattice numbers its own.
        folders: How many folders a key keeps, of `UTTERANCE=` if that has any and otherwise of the file:
            with 1, `fcjf0/sa1.lat` gives `fcjf0_sa1`. A key that occurs twice is an error.
        allow_commands: Whether a source may be a shell command.
    """
    if words_on not in ("end", "start", None):
        raise ValueError(f"words_on: expected 'end', 'start' or None, got {words_on!r}")
    on_start = None if words_on is None else words_on == "start"
    arguments = Arguments(frame_shift=check_frame_shift(frame_shift), words_on_start=on_start)
    keys, shared, found = Keys(folders), Symbols.shared(symbols), origins(source, allow_commands)
    return (entry for origin in found for entry in _entries(origin, arguments, keys, shared))
