"""Transcripts and symbol tables."""

from collections.abc import Iterator

from torchext.io._lines import blocks, decode, lines, shown, where, words
from torchext.io._sources import Path, Source, single, tables
from torchext.io._streams import Origin, Readable
from torchext.structures import FormatError

_MOST_DIGITS = 10
_MOST_SYMBOLS = 1 << 24
# They cost memory that no byte of the file pays for.
_MOST_UNUSED_IDS = 1 << 20


def _transcripts(origins: list[Origin], encoding: str | None) -> Iterator[tuple[str, list[str]]]:
    keys: set[str] = set()
    for origin in origins:
        for number, line in lines(origin, encoding):
            key, *transcript = words(line)
            if key in keys:
                place = where(origin.name, number)
                raise FormatError(f"{place}: expected each key once, got {shown(key)} again")
            keys.add(key)
            yield key, transcript


def read_text(
    source: Source, *, encoding: str | None = None, allow_commands: bool = False
) -> Iterator[tuple[str, list[str]]]:
    """Yields `(key, list of words)` from lines `key word word ...`, such as Kaldi's `text`.

    Args:
        source: A path, a pattern, a specifier such as `"ark:text"`, a binary file, or a list of them.
            A key may occur only once in all of them.
        encoding: The files' encoding, in which they must then be valid. By default words are UTF-8, and
            other bytes are kept as `surrogateescape` keeps them.
        allow_commands: Whether a specifier may run a shell command.
    """
    found = tables(source, allow_commands)
    for table in found:
        if table.script:
            raise ValueError(f"{table.origin.name}: expected transcripts, got an scp")
    return _transcripts([table.origin for table in found], encoding)


def symbol_table(origin: Origin, encoding: str | None = None) -> dict[int, str]:
    """Each id's symbol. The first line says whether lines have ids. Quotes and backslashes are letters."""
    symbols: dict[int, str] = {}
    numbered = blank = None
    spaced = False
    for first, block in blocks(origin, encoding):
        for number, line in enumerate(block.split(b"\n")[:-1], first):
            fields = line.split()
            # Models that spell by letters have the space as a token.
            if line == b" " and numbered is False:
                fields = [b" "]
            elif line.startswith(b" ") and len(fields) == 1 and fields[0].isdigit() and numbered is not False:
                fields.insert(0, b" ")
            if not fields:
                spaced = line == b" "
                blank = blank or (number if symbols else None)
                continue
            if numbered is None:
                numbered = len(fields) > 1
                symbols = {0: " "} if spaced and not numbered else {}
            if blank and not numbered and fields != [b" "]:
                raise FormatError(
                    f"{where(origin.name, blank)}: expected a symbol, since the lines' places are the ids, "
                    "got a blank line"
                )
            digits = fields[-1] if numbered else b"%d" % len(symbols)
            symbol = decode(fields[0])
            if len(fields) != 1 + numbered or not digits.isdigit() or len(digits) > _MOST_DIGITS:
                expected = "a symbol and its id" if numbered else "one symbol, as on the first line"
                problem = f"expected {expected}, got {shown(decode(line))}"
            elif symbols.setdefault(int(digits), symbol) != symbol:
                problem = (
                    f"id {int(digits)} is given to both {shown(symbols[int(digits)])} and {shown(symbol)}"
                )
            elif len(symbols) > _MOST_SYMBOLS:
                problem = f"more than {_MOST_SYMBOLS} symbols"
            else:
                continue
            raise FormatError(f"{where(origin.name, number)}: {problem}")
    return symbols


def read_symbols(
    path: Path | Readable, *, encoding: str | None = None, allow_commands: bool = False
) -> list[str]:
    """Reads a symbol table, such as `words.txt` or `tokens.txt`, as a list that is indexed by id.

    Args:
        path: A file of lines `symbol id` in any order, or of one symbol a line, numbered from 0. An id that
            it leaves out gets `""`.
        encoding: As for `read_text`.
        allow_commands: Whether `path` may be a shell command.
    """
    origin = single(path, allow_commands)
    symbols = symbol_table(origin, encoding)
    size = max(symbols, default=-1) + 1
    if size > len(symbols) + _MOST_UNUSED_IDS:
        raise FormatError(
            f"{origin.name}: {len(symbols)} symbols have ids up to {size - 1}: "
            f"more than {_MOST_UNUSED_IDS} ids are unused"
        )
    return [symbols.get(index, "") for index in range(size)]
