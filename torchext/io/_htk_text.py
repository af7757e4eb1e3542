"""What HTK's text files share: quoted strings and keys."""

import math
import re
from collections.abc import Iterator

from torchext.io._lines import decode, lines, words
from torchext.io._sources import Source, tables
from torchext.io._streams import Origin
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

    def __init__(self, spellings: list[str]) -> None:
        if not isinstance(spellings, list):
            raise TypeError(f"symbols: expected a list of str to extend, got {type(spellings).__name__}")
        if not spellings:
            spellings.append(NULL_WORD)
        self.spellings = spellings
        # Whatever the list calls word 0, such as Kaldi's <eps>, a file calls it this.
        self._ids = {NULL_WORD: 0}
        self._known = 0

    def id(self, word: str) -> int:
        # Another reader may have extended the list.
        for index in range(self._known, len(self.spellings)):
            self._ids.setdefault(self.spellings[index], index)
        self._known = len(self.spellings)
        if word not in self._ids:
            self._ids[word] = self._known
            self.spellings.append(word)
        return self._ids[word]
