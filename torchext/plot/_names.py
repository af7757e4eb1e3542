"""The spellings of words, phones and pdfs."""

import os
from collections.abc import Callable, Mapping, Sequence

from torchext._text import printable
from torchext.io._sources import Path, single
from torchext.io._words import symbol_table

Symbols = Sequence[str] | Mapping[int, str] | Path | None
Speller = Callable[[int], str]

MOST_LETTERS = 60


def speller(symbols: Symbols) -> Speller:
    """Spells ids as printable text. One that has no symbol keeps its number."""
    table = symbol_table(single(symbols, False)) if isinstance(symbols, str | os.PathLike) else symbols
    if isinstance(table, Mapping) and isinstance(first := next(iter(table), 0), str):
        raise TypeError(f"symbols: expected a mapping from ids to spellings, got the key {first!r}")

    def spell(number: int) -> str:
        try:
            return printable(
                str(number if table is None or number < 0 else table[number]), MOST_LETTERS
            ) or str(number)
        except LookupError:
            return str(number)

    return spell
