"""What marks a text file as one kind, and no other ordinary file of a speech corpus or recipe.

Where a kind has a syntax, some lines may break it: a damaged file is still known, and its reader names
the fault.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

from torchext.cli.inspect.kinds import Content, Kind, Unknown

T = TypeVar("T")
#: Each line's fields.
Lines = Sequence[Sequence[bytes]]

_REAL = rb"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf(?:inity)?|nan)"
_NUMBER = re.compile(_REAL, re.IGNORECASE)
_DIGIT = re.compile(rb"[0-9]")
_SLF_LINE = re.compile(
    rb"(?=.*\bN(?:ODES)?=[0-9])(?=.*\bL(?:INKS)?=[0-9])|(?=.*\bJ=[0-9])(?=.*\bS(?:TART)?=[0-9])(?=.*\bE(?:ND)?=)"
    rb"|I=[0-9]+ (?:t|time|W|WORD)="
)
_FST_LINE = re.compile(rb"[0-9]{1,10}(?: [0-9]{1,10}){0,3}(?: %s(?:,[^ ]*)?)?" % _REAL, re.IGNORECASE)
_LATTICE_WEIGHT = re.compile(rb"%s,%s(?:,[0-9_]*)?" % (_REAL, _REAL), re.IGNORECASE)
_MATRIX_START = re.compile(rb"(?:(?P<key>[^\s\[]\S*) )?\[(?P<rest>.*)")
_TARGET = re.compile(rb"(?:.+:[0-9]+|.*/.+|[^ ]+\.[A-Za-z]\w*)(?:\[[0-9:, ]+\])?|[a-z./~$\"'(][^ ].*\|")
_NAME = re.compile(rb"(?=.*[A-Za-z])[\w\x80-\xff+\-\[\].@^:\"'\\!]+|[\x80-\xff@]{1,4}")
_SENONE = re.compile(rb"_s[0-9]|\[[0-9]+\]")
_SPECIAL = re.compile(rb"<\S+>")
# An utterance's key has a digit, and is not a number, a date or the label of a list's item.
_UTTERANCE = re.compile(rb"(?=.*[0-9])(?![0-9.]+$|[0-9]{4}-[01][0-9]-[0-3][0-9]$)[\w\x80-\xff*/.\-]*\w")
_WORD = re.compile(rb"(?=.*[A-Za-z\x80-\xff])[^0-9_/=|]+")
# Up to four letters, of one or two bytes, and a tone or stress, and a place in the word.
_PHONE = re.compile(
    rb"(?:[\xc0-\xff][\x80-\xbf]+|[^0-9=,\x80-\xff]){1,4}_?[0-9]?(?:_[BEIS])?|[<+\[]\S+[>+\]]"
)
_VARIANT = re.compile(rb"\([0-9]+\)$")


def _share(test: Callable[[T], object], items: Iterable[T]) -> float:
    passed = [bool(test(item)) for item in items]
    return sum(passed) / max(len(passed), 1)


def _mostly(test: Callable[[T], object], items: Iterable[T]) -> bool:
    return _share(test, items) > 0.5


def _distinct(items: Sequence[bytes]) -> bool:
    return len(set(items)) == len(items)


def has_runs(vectors: Sequence[Sequence[object]]) -> bool:
    """Self-loops make an alignment's ids repeat. Word ids, which Kaldi stores in the same way, seldom do."""
    pairs = [pair for vector in vectors for pair in pairwise(vector)]
    return not vectors or _share(lambda pair: pair[0] == pair[1], pairs) >= 0.2


def _matrices(lines: Lines) -> Content | None:
    start = _MATRIX_START.fullmatch(b" ".join(lines[0]))
    if start is None:
        return None
    rest = start["rest"].replace(b";", b" ")
    if re.fullmatch(rb"[-+0-9.e ]*(?:\] \[[-+0-9.e ]*)+\]?", rest):
        # Kaldi's show-alignments prints such brackets too, but not of pairs.
        if any(len(frame.split()) % 2 for frame in rest.replace(b"[", b"").split(b"]")[:-1]):
            return None
        raise Unknown("it holds Kaldi posteriors, which torchext does not read")
    closed = rest.endswith(b"]")
    if not closed and len(lines) > 1:
        rest += b" " + b" ".join(lines[1]).replace(b";", b" ")
    # Brackets that hold no space are JSON's, or the output symbol in a dictionary of HTK's.
    if not all(map(_NUMBER.fullmatch, rest.removesuffix(b"]").split())) or b" " not in rest:
        return None
    if start["key"] and all(line[-1] == b"]" for line in lines) and any(len(line) > 3 for line in lines):
        raise Unknown("it holds Kaldi vectors, or matrices of one row, which --kind matrices reads")
    return Content(Kind.MATRICES, bare=start["key"] is None)


def _is_scp_line(line: Sequence[bytes]) -> bool:
    # A path may have a space or two, and a command any number.
    plausible = line[0] != b"|" and (len(line) < 6 or line[-1].endswith(b"|") or b":" in line[-1])
    target = b" ".join(line[1:])
    return plausible and _TARGET.fullmatch(target[:128] + target[128:][-128:]) is not None


def _is_graph(lines: Lines, whole: bool) -> bool:
    """Whether lines of numbers are arcs that join up and, if these are all, reach a final state."""
    arcs = [(int(line[0]), int(line[1])) for line in lines if len(line) > 2 and line[1].isdigit()]
    if not arcs:
        return False
    reached = {arcs[0][0], *(target for _, target in arcs)}
    if not _mostly(lambda arc: arc[0] in reached, arcs):
        return False
    if any(len(line) < 3 and int(line[0]) in reached for line in lines):
        return True
    # OpenFst prints state after state, from 0 up.
    return not whole and _share(lambda pair: 0 <= pair[1][0] - pair[0][0] < 3, pairwise(arcs)) > 0.9


def _fsts(lines: Lines, whole: bool, has_gaps: bool) -> Kind | None:
    numeric = [line for line in lines if _FST_LINE.fullmatch(b" ".join(line))]
    weighted = any(_LATTICE_WEIGHT.fullmatch(line[-1]) for line in numeric)
    if 2 * (len(numeric) + sum(len(line) == 1 and not line[0].isdigit() for line in lines)) <= len(lines):
        return None
    # A lone number may be a key or a final state. Kaldi leaves a gap after an entry.
    if len(lines[0]) == 1 and (has_gaps or weighted or not lines[0][0].isdigit() or lines[0][0] != b"0"):
        if weighted:
            return Kind.LATTICES
        if not _is_graph(numeric, whole):
            return None
        # Only a compact lattice has three fields on an arc.
        return Kind.LATTICES if any(len(line) == 3 for line in numeric) else Kind.GRAPHS
    return Kind.FST if not weighted and _is_graph(numeric, whole) else None


def _is_transprob(line: Sequence[bytes]) -> bool:
    """A name, a count of states, and square rows of probabilities."""
    size = int(line[1][:9]) + 1 if len(line) > 2 and line[1].isdigit() else 0
    if size < 2 or len(line) != 2 + size * size or not all(map(_NUMBER.fullmatch, line[2:])):
        return False
    entry = [float(field) for field in line[2 : 2 + size]]
    return not b"".join(line[1:]).isdigit() and min(entry) >= 0 and math.isclose(sum(entry), 1, abs_tol=0.01)


def _is_symbol_table(lines: Lines) -> bool:
    """Counts and lengths by name have the same columns, but do not number their lines."""
    pairs = [line for line in lines if len(line) == 2 and line[1].isdigit() and len(line[1]) < 11]
    ids = [int(line[1]) for line in pairs]
    if 2 * len(pairs) <= len(lines) or len(set(ids)) < len(ids):
        return False
    if 0 in ids and _SPECIAL.fullmatch(pairs[ids.index(0)][0]):
        return True
    numbered = len(ids) > 2 and ids[0] < 2 and ids == list(range(ids[0], ids[0] + len(ids)))
    return numbered and not all(_DIGIT.search(line[0]) for line in pairs)


def _integers(lines: Lines) -> Kind | None:
    filled = [line[1:] for line in lines if len(line) > 1]
    whole_numbers = [line for line in filled if all(map(bytes.isdigit, line))]
    if 2 * len(whole_numbers) <= max(len(filled), len(lines) - 1) or all(
        len(line) < 2 for line in whole_numbers
    ):
        return None
    sizes = set(map(len, filled))
    runs = has_runs(whole_numbers) and (len(sizes) > 1 or len(lines) == 1 or max(sizes) > 8)
    keys = [line[0] for line in lines]
    if not _mostly(_NUMBER.fullmatch, keys):
        return Kind.ALIGNMENTS if runs else Kind.INTEGERS
    # The first column of a table of numbers need not be a key.
    return Kind.ALIGNMENTS if runs and len(sizes) > 1 and max(sizes) > 8 and _distinct(keys) else None


def _names(lines: Lines) -> Kind | None:
    if len(lines) < 3 or not all(len(line) <= 2 and all(map(_NAME.fullmatch, line)) for line in lines):
        return None
    pairs = [line for line in lines if len(line) == 2]
    if not pairs:
        return Kind.NAMES
    physical = {line[0] for line in lines if len(line) == 1}
    triphones = _mostly(lambda line: re.fullmatch(rb"[^-+]+-[^-+]+\+[^-+]+", line[0]), pairs)
    return Kind.TIED_LIST if triphones or all(line[1] in physical for line in pairs) else None


def _is_tying(lines: Lines) -> bool:
    """A model, its transition matrix and its senones, with the names that HTK's recipes give them."""
    if any(len(line) < 3 for line in lines):
        return False
    matrices, senones = [line[1] for line in lines], [field for line in lines for field in line[2:]]
    if _mostly(_SENONE.search, senones):
        return not any(map(_SENONE.search, matrices))
    numbered = _mostly(lambda name: _DIGIT.search(name) and not _NUMBER.fullmatch(name), senones)
    return numbered and _mostly(lambda name: name.startswith(b"T_"), matrices)


def _is_text(lines: Lines) -> bool:
    """Keys with sentences of several lengths. Tables by utterance have fixed columns, or ids for words."""
    return (
        all(_UTTERANCE.fullmatch(line[0]) for line in lines)
        and len({len(line) for line in lines if len(line) > 1}) > 1
        and _share(_WORD.fullmatch, (field for line in lines for field in line[1:])) >= 0.8
    )


def _is_lexicon(lines: Lines) -> bool:
    """Words that are spelt with a small set of short symbols, and are not themselves among them."""
    words = [_VARIANT.sub(b"", line[0]) for line in lines]
    spellings, marked = [], 0
    for _, *fields in lines:
        # HTK's output symbol, then probabilities.
        start = int(bool(fields) and fields[0][:1] + fields[0][-1:] == b"[]" and len(fields) > 1)
        while start < len(fields) and _NUMBER.fullmatch(fields[start]) and float(fields[start]) <= 1:
            start += 1
        marked += start > 0
        spellings.append(fields[start : fields.index(b"#") if b"#" in fields else None])
    phones = [phone for spelling in spellings for phone in spelling]
    inventory = set(phones)
    return (
        len(set(words)) > 1
        and _share(len, spellings) >= 0.9
        and _share(lambda spelling: len(spelling) > 1, spellings) >= 0.5
        and _share(_PHONE.fullmatch, phones) >= 0.95
        and (4 * len(inventory) <= 3 * len(phones) or marked == len(lines))
        and len(inventory) <= 500
        and 3 * len(set(words)) > len(words)
        and _share(lambda word: word in inventory or _DIGIT.search(word), words) < 0.4
        and not _mostly(lambda line: line[:1] == line[1:2], lines)
    )


def _word_lists(lines: Lines) -> Kind | None:
    """Files that have no syntax to know them by."""
    if _distinct([line[0] for line in lines]):
        if kind := _names(lines):
            return kind
        if _is_tying(lines):
            return Kind.TYING
        if _is_text(lines):
            return Kind.TRANSCRIPTS
    return Kind.LEXICON if _is_lexicon(lines) else None


def text_content(every_line: Lines, whole: bool) -> Content | None:
    """`whole` says that these are all of the file's lines."""
    lines = [line for line in every_line if line]
    if not lines:
        return None
    if lines[0][0] == b"#!MLF!#":
        return Content(Kind.MLF)
    statements = [line for line in lines if not line[0].startswith((b"#", b";;;"))] or lines
    if b"=" in statements[0][0] and any(_SLF_LINE.match(b" ".join(line)) for line in statements):
        return Content(Kind.SLF)
    if content := _matrices(lines):
        return content
    if _mostly(_is_scp_line, lines):
        return Content(None)
    kind = _fsts(lines, whole, has_gaps=len(lines) < len(every_line))
    if kind is None and _mostly(_is_transprob, lines):
        kind = Kind.TRANSPROB
    if kind is None and _is_symbol_table(lines):
        kind = Kind.SYMBOLS
    kind = kind or _integers(lines) or _word_lists(statements)
    return None if kind is None else Content(kind)
