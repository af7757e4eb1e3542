"""The topology in HTK's master macro files. Gaussians are passed over without being parsed."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from torchext.io._htk_text import QUOTED, base_name, unescape
from torchext.io._lines import blocks, decode, shown, where
from torchext.io._streams import Origin
from torchext.structures import FormatError
from torchext.structures.hmm_set import MOST_STATES

Probabilities = npt.NDArray[np.float64]

_MARK = re.compile(rb"[~<](?:(?<=~)[a-z]|(?<=<)(?:BEGINHMM|ENDHMM|NUMSTATES|STATE|TRANSP)>)", re.IGNORECASE)
_NAME = re.compile(rb"(%s)(?![^\s<~])|(?!<\w+>|~[a-z]\s)(?:\\.|\S)(?:\\.|[^\s<])*" % QUOTED)
_NUMBERS = re.compile(rb"[^<~]*")
_NOT_SPACE = re.compile(rb"\S")
_COUNT = re.compile(rb"[0-9]{1,9}(?![^\s<~])")
# Files round to a few digits.
_LARGEST_PROBABILITY = 1.001


def probabilities(words: list[Any], place: str) -> Probabilities:
    values = []
    for word in words:
        try:
            values.append(float(word))
        except ValueError:
            values.append(np.nan)
        if not 0 <= values[-1] <= _LARGEST_PROBABILITY:
            text = shown(decode(word) if isinstance(word, bytes) else word)
            raise FormatError(f"{place}: expected a transition probability from 0 to 1, got {text}")
    return np.array(values)


@dataclass(slots=True)
class Model:
    """An HMM as a file gives it."""

    name: str
    #: The file and the line, for messages.
    place: str
    #: Each state's senone by the state's number, which starts from 2; None where it is defined in place.
    states: dict[int, str | None] = field(default_factory=dict)
    #: The transition probabilities, or their macro's name.
    matrix: Probabilities | str | None = None

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{self.place}: model {shown(self.name)} {problem}")


@dataclass
class Definitions:
    models: dict[str, Model] = field(default_factory=dict)
    matrices: dict[str, Probabilities] = field(default_factory=dict)
    senones: set[str] = field(default_factory=set)

    def add(self, model: Model) -> None:
        if model.name in self.models:
            raise model.error(f"is defined twice, first in {self.models[model.name].place}")
        self.models[model.name] = model


class _Scanner:
    """A position in a file. No token spans lines, so none spans blocks."""

    def __init__(self, origin: Origin) -> None:
        self._name = origin.name
        self._blocks = blocks(origin)
        self._block, self._at = b"", 0
        # The line of the byte `_counted`.
        self._line, self._counted = 1, 0

    def place(self) -> str:
        self._line += self._block.count(b"\n", self._counted, self._at)
        self._counted = self._at
        return where(self._name, self._line)

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{self.place()}: {problem}")

    def _search(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        while (match := pattern.search(self._block, self._at)) is None:
            following = next(self._blocks, None)
            if following is None:
                self._at = max(len(self._block) - 1, self._at)
                return None
            (self._line, self._block), self._at, self._counted = following, 0, 0
        self._at = match.start()
        return match

    def _take(self, pattern: re.Pattern[bytes], what: str) -> re.Match[bytes]:
        if self._search(_NOT_SPACE) is None:
            raise self.error(f"expected {what}, but the file ends: it is cut off")
        match = pattern.match(self._block, self._at)
        if match is None:
            raise self.error(f"expected {what}, got {shown(decode(self._block[self._at :].split()[0]))}")
        self._at = match.end()
        return match

    def mark(self) -> tuple[str, str]:
        """The next keyword of the topology, or macro with its name. Both are empty at the end."""
        match = self._search(_MARK)
        if match is None:
            return "", ""
        self._at = match.end()
        if match[0].startswith(b"<"):
            return match[0].decode().upper(), ""
        kind = match[0].decode().lower()
        if kind == "~o":
            return kind, ""
        name = self._take(_NAME, f"a name after {kind}")
        return kind, unescape(name[1][1:-1] if name[1] else name[0])

    def count(self, what: str, least: int, most: int) -> int:
        value = int(self._take(_COUNT, what)[0])
        if not least <= value <= most:
            raise self.error(f"expected {what} from {least} to {most}, got {value}")
        return value

    def matrix(self) -> Probabilities:
        size, place = self.count("a matrix's size", 3, MOST_STATES + 2), self.place()
        words: list[bytes] = []
        while len(words) <= size * size and self._search(_NOT_SPACE):
            if not (more := self._take(_NUMBERS, "a number")[0].split()):
                break
            words += more
        if len(words) != size * size:
            raise FormatError(
                f"{place}: expected {size * size} numbers after <TRANSP> {size}, got {len(words)}"
            )
        return probabilities(words, place).reshape(size, size)


def _read_model(scanner: _Scanner, name: str) -> Model:
    """Reads what follows <BEGINHMM>."""
    model, size, state = Model(name, scanner.place()), 0, 0
    while True:
        kind, macro = scanner.mark()
        if kind in ("", "~h", "<BEGINHMM>"):
            raise model.error("has no <ENDHMM>" + ("" if kind else ": the file is cut off"))
        if kind == "<ENDHMM>":
            break
        if kind == "<NUMSTATES>" and not size:
            size = scanner.count("a number of states", 3, MOST_STATES + 2)
        elif kind == "<STATE>" and size:
            state = scanner.count("a state's number", 2, size - 1)
            if state in model.states:
                raise scanner.error(f"model {shown(name)} has state {state} twice")
            model.states[state] = None
        elif kind == "~s" and state and model.states[state] is None:
            model.states[state] = macro
        elif kind in ("~t", "<TRANSP>") and model.matrix is None:
            model.matrix = macro if kind == "~t" else scanner.matrix()
        elif kind in ("<NUMSTATES>", "<STATE>", "~s", "~t", "<TRANSP>"):
            raise scanner.error(f"{kind} is out of place in model {shown(name)}")
    if not size:
        raise model.error("has no <NUMSTATES>")
    for state in range(2, size):
        if state not in model.states:
            raise model.error(f"has no <STATE> {state}")
    return model


def read_mmf(origin: Origin, found: Definitions) -> None:
    """Adds a file's definitions to `found`."""
    scanner = _Scanner(origin)
    while (mark := scanner.mark())[0]:
        kind, name = mark
        if kind in ("~h", "~t"):
            wanted = "<BEGINHMM>" if kind == "~h" else "<TRANSP>"
            if scanner.mark()[0] != wanted:
                raise scanner.error(f"expected {wanted} after {kind} {shown(name)}")
        if kind in ("~h", "<BEGINHMM>"):
            # A model without a name has its file's.
            found.add(_read_model(scanner, name or base_name(origin.name)))
        elif kind == "~t":
            if name in found.matrices:
                raise scanner.error(f"~t {shown(name)} is defined twice")
            found.matrices[name] = scanner.matrix()
        elif kind == "~s":
            found.senones.add(name)
        elif kind.startswith("<"):
            raise scanner.error(f"{kind} is outside any model")
