"""Pronunciation dictionaries: Kaldi's, CMUdict and HTK's."""

import re
from itertools import dropwhile, takewhile
from typing import NamedTuple

from torchext.io._htk_text import strings
from torchext.io._lines import encode, lines, shown, where, words
from torchext.io._sources import Path, single
from torchext.io._streams import Readable
from torchext.structures import FormatError

_VARIANT = re.compile(r"(?<=.)\([0-9]+\)$")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[0-9]+,[0-9]+")
_COMMENT = re.compile(r";;.*|#+")
# Not a phone such as #1 or #h.
_REMARK = re.compile(r"#(?:[^\W\d]{2}.*)?")
_ESCAPED_QUOTE = re.compile(r"""\\['"].""")
# A pronunciation's probability, and Kaldi's three for the silence around it.
_MOST_PROBABILITIES = 4


class _Entry(NamedTuple):
    word: str
    #: The phones, perhaps after probabilities.
    fields: list[str]


def _output_symbol(fields: list[str]) -> int:
    """How many fields HTK's `[what to print]` takes. A phone in brackets, such as `[noise]`, stands alone."""
    if not fields or not fields[0].startswith("["):
        return 0
    size = next((index + 1 for index, field in enumerate(fields) if field.endswith("]")), 0)
    return size if size < len(fields) or fields == ["[]"] else 0


def _phones(fields: list[str], numeric_phones: set[str]) -> list[str]:
    numbers = list(takewhile(_NUMBER.fullmatch, fields))
    if len(numbers) == len(fields):
        return fields
    if len(numbers) < _MOST_PROBABILITIES or numbers[0] in numeric_phones:
        return fields[len(list(takewhile(lambda number: number not in numeric_phones, numbers))) :]
    return fields[_MOST_PROBABILITIES:]


def read_lexicon(
    path: Path | Readable, *, encoding: str | None = None, allow_commands: bool = False
) -> dict[str, list[list[str]]]:
    """Reads `word phone phone ...` lines, and gives each word's pronunciations, in the file's order.

    Comments, probabilities before the phones and HTK's output symbols are left out. As in CMUdict, `word(2)`
    is another pronunciation of `word`.

    Args:
        path: A file such as `lexicon.txt`, `lexiconp.txt`, CMUdict or an HTK dictionary.
        encoding: As for `read_text`.
        allow_commands: Whether `path` may be a shell command.
    """
    origin = single(path, allow_commands)
    entries, is_htk = [], False
    for number, line in lines(origin, encoding):
        word, *fields = words(line)
        if _COMMENT.fullmatch(word):
            continue
        fields = list(takewhile(lambda field: not _REMARK.fullmatch(field), fields))
        size = _output_symbol(fields)
        is_htk = is_htk or size > 0 or _ESCAPED_QUOTE.match(word) is not None
        del fields[:size]
        if not fields or _DECIMAL_COMMA.fullmatch(fields[0]):
            got = f"{shown(fields[0])}, a number with a decimal comma" if fields else "none"
            raise FormatError(f"{where(origin.name, number)}: expected phones after {shown(word)}, got {got}")
        entries.append(_Entry(word, fields))

    # CMUdict has the word #SHARP-SIGN. A comment such as `#my words` shows by having none of the phones.
    used = {field for word, fields in entries if word[0] != "#" for field in fields}
    if used:
        entries = [x for x in entries if x.word[0] != "#" or len(x.fields) == 1 or used & set(x.fields)]
    # SAMPA has phones such as 2 and 9. They show by also coming after other phones.
    later = {field for _, fields in entries for field in dropwhile(_NUMBER.fullmatch, fields)}
    numeric_phones = {field for field in later if field.isdecimal()} - {"0", "1"}
    lexicon: dict[str, list[list[str]]] = {}
    for word, fields in entries:
        spelling = strings(encode(word))[0] if is_htk else word
        lexicon.setdefault(_VARIANT.sub("", spelling), []).append(_phones(fields, numeric_phones))
    return lexicon
