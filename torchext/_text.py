"""Text from files, made fit to show."""

import re
from collections.abc import Mapping, Sequence

# What a terminal would obey or XML forbids: controls, changes of direction, and bytes that were not decoded.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str, most: int | None = None) -> str:
    """One line, with escapes such as `\\x1b` for control characters, cut after `most` characters."""
    if most is not None and len(text) > most:
        text = text[:most] + "..."
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def aligned_rows(
    a: Sequence[str], b: Sequence[str], operations: str, marks: Mapping[str, str], gap: str, between: str
) -> list[str]:
    """Three lines in the columns of a terminal: a's symbols, each operation's mark, and b's symbols."""
    from wcwidth import wcswidth  # its tables take long to load, and few programs come here

    rest_of_a, rest_of_b = map(printable, a), map(printable, b)
    columns = []
    for operation in operations:
        upper = "" if operation == "D" else next(rest_of_a)
        lower = "" if operation == "I" else next(rest_of_b)
        # A mark that is a column of its own would otherwise join the one before.
        upper, lower = (f" {cell}" if cell and not wcswidth(cell) else cell for cell in (upper, lower))
        width = max(wcswidth(upper), wcswidth(lower), 1)
        cells = (upper or gap * width, marks[operation], lower or gap * width)
        columns.append([cell + " " * (width - wcswidth(cell)) for cell in cells])
    return [between.join(column[line] for column in columns) for line in range(3)]
