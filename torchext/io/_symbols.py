"""Kaldi's and OpenFst's symbol tables."""

from torchext.io._lines import decode, lines, shown, where
from torchext.io._sources import Path, single
from torchext.io._streams import Readable
from torchext.structures import FormatError

_MOST_DIGITS = 10


def read_symbols(path: Path | Readable) -> dict[int, str]:
    """Reads `symbol id` lines, such as those of `words.txt`. Quotes and backslashes are letters there."""
    origin = single(path, allow_commands=False)
    symbols: dict[int, str] = {}
    for number, line in lines(origin):
        fields = line.split()
        if len(fields) != 2 or not fields[1].isdigit() or len(fields[1]) > _MOST_DIGITS:
            raise FormatError(
                f"{where(origin.name, number)}: expected a symbol and its id, got {shown(decode(line))}"
            )
        symbols.setdefault(int(fields[1]), decode(fields[0]))
    return symbols
