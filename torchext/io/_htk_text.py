"""What HTK's text files share: quoted strings and keys."""

import math
import os
import re
import threading
from collections.abc import Iterator

from torchext.io._lines import decode, lines, shown, words
from torchext.io._sources import Source, tables
from torchext.io._streams import Origin
from torchext.structures import FormatError
from torchext.structures.word_lattice import NULL_WORD

#: A string in quotes. A quote that is not closed at the end of a word is a letter, as in 'EM.
QUOTED = rb""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_STRING = re.compile(rb"(%s)(?!\S)|((?:\\.|\S)+)" % QUOTED)
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))")
_SPECIAL = re.compile(rb"""["'\\]""")


def origins(source: Source, allow_commands: bool) -> list[Origin]:
    found = tables(source, allow_commands)
    for table in found:
        if table.script:
            raise ValueError(f"{table.origin.name}: expected HTK files or a list of them, got an scp")
    return [table.origin for table in found]


def check_frame_shift(frame_shift: float) -> float:
    if not (math.isfinite(frame_shift) and frame_shift > 0):
        raise ValueError(f"frame_shift: expected seconds above 0, such as 0.01, got {frame_shift}")
    return float(frame_shift)


def base_name(path: str) -> str:
    """A path less its folder and `.gz`."""
    name = re.split(r"[/\\]", path)[-1]
    return name[:-3] if name.lower().endswith(".gz") else name


def stem(path: str) -> str:
    """A path less its folder, `.gz` and extension."""
    name = base_name(path)
    return name.rpartition(".")[0] or name


class Keys:
    """Makes the keys of one source's entries, and sees that they differ."""

    def __init__(self, folders: int) -> None:
        if not isinstance(folders, int) or folders < 0:
            raise ValueError(f"folders: expected a count of 0 or more, got {folders!r}")
        self._folders = folders
        self._paths: dict[str, str] = {}

    def make(self, path: str, name: str) -> str:
        """`name` after the last folders of `path`. A pattern's `*` is no folder."""
        parents = [part for part in re.split(r"[/\\]", path)[:-1] if part not in ("", ".", "*")]
        return "_".join([*parents[max(len(parents) - self._folders, 0) :], name])

    def claim(self, key: str, path: str, place: str) -> None:
        if key in self._paths:
            first = self._paths[key]
            apart = os.path.dirname(first) != os.path.dirname(path)
            advice = f": folders={self._folders + 1} keeps another folder in each key" if apart else ""
            raise FormatError(
                f"{place}: the key {shown(key)} occurs twice, first for {first[-200:]!r}{advice}"
            )
        self._paths[key] = path


def unescape(text: bytes) -> str:
    return decode(_ESCAPE.sub(lambda match: match[2] or bytes([int(match[1], 8)]), text))


def strings(line: bytes) -> list[str]:
    """The strings of a line, without their quotes and escapes."""
    if _SPECIAL.search(line) is None:
        return words(line)
    return [unescape(plain or quoted[1:-1]) for quoted, plain in _STRING.findall(line)]


def rows(origin: Origin) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the strings of each line that is not blank."""
    return ((number, found) for number, line in lines(origin) if (found := strings(line)))


class Symbols:
    """Gives words their ids in a list of spellings, which it extends."""

    # A vocabulary is often passed to one call for each file, so each thread keeps its latest index.
    _latest = threading.local()

    def __init__(self, spellings: list[str]) -> None:
        if not spellings:
            spellings.append(NULL_WORD)
        self.spellings = spellings
        # Whatever the list calls word 0, such as Kaldi's <eps>, a file calls it this.
        self._ids = {NULL_WORD: 0}
        self._indexed: list[str] = []

    @classmethod
    def shared(cls, spellings: list[str] | None) -> "Symbols | None":
        """For a reader's `symbols`."""
        if spellings is None:
            return None
        if not isinstance(spellings, list):
            raise TypeError(f"symbols: expected a list of str to extend, got {type(spellings).__name__}")
        latest: Symbols | None = getattr(cls._latest, "symbols", None)
        if latest is None or latest.spellings is not spellings or not latest._is_current():
            latest = cls._latest.symbols = cls(spellings)
        latest._catch_up()
        return latest

    def _is_current(self) -> bool:
        """False if the caller has changed the list, other than by extending it."""
        self._catch_up()
        return self._indexed == self.spellings

    def _catch_up(self) -> None:
        for word in self.spellings[len(self._indexed) :]:
            self._ids.setdefault(word, len(self._indexed))
            self._indexed.append(word)

    def id(self, word: str) -> int:
        # Another reader may have extended the list.
        self._catch_up()
        if word not in self._ids:
            self.spellings.append(word)
            self._catch_up()
        return self._ids[word]
