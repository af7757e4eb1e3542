"""What `inspect` gathers. Apart from the keys, its size does not depend on the file's."""

import math
from collections import defaultdict

from torchext._text import counted, printable

_EXAMPLES = 5
_MOST_LETTERS = 80


def show(line: str) -> None:
    print(printable(line))


class Spread:
    """The total and the extremes of a number that each entry has."""

    def __init__(self) -> None:
        self.count, self.total, self.least, self.most = 0, 0, math.inf, -math.inf

    def add(self, value: int) -> None:
        self.count += 1
        self.total += value
        self.least, self.most = min(self.least, value), max(self.most, value)

    def __str__(self) -> str:
        if self.count == 1:
            return f"{self.total:,}"
        if self.least == self.most:
            return f"{self.total:,} ({self.least:,} each)"
        return f"{self.total:,} ({self.least:,} to {self.most:,}, mean {self.total / self.count:,.1f})"


class Tally:
    """A count, with its first few cases."""

    def __init__(self) -> None:
        self.count = 0
        self.examples: list[str] = []

    def add(self, example: str) -> None:
        self.count += 1
        if len(self.examples) < _EXAMPLES:
            self.examples.append(example)

    def __str__(self) -> str:
        shown = [printable(example, _MOST_LETTERS) for example in self.examples]
        more = ["..."] if self.count > len(shown) else []
        return f"{self.count:,} ({', '.join([*shown, *more])})" if self.count else "0"


class Problems:
    """Faults and mismatches, by their sort."""

    def __init__(self) -> None:
        self._sorts: dict[str, Tally] = defaultdict(Tally)

    def add(self, sort: str, detail: str) -> None:
        self._sorts[sort].add(detail)

    def raise_any(self) -> None:
        if not self._sorts:
            return
        lines = [counted(sum(tally.count for tally in self._sorts.values()), "problem")]
        for sort, tally in self._sorts.items():
            lines.append(f"  {sort}: {tally.count:,}")
            lines += [f"    {printable(example)}" for example in tally.examples]
            lines += ["    ..."] * (tally.count > len(tally.examples))
        raise ValueError("\n".join(lines))


class Summary:
    """Rows of a name and a value, about one file or several of a kind."""

    def __init__(self, listing: bool) -> None:
        self._listing = listing
        self.keys: set[str] = set()
        self.sizes: dict[str, Spread] = defaultdict(Spread)
        self.rows: dict[str, object] = {}
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self._entries = Tally()

    def entry(self, key: str, depth: float | None = None, **sizes: int) -> None:
        """Counts an entry of a table."""
        self._entries.add(key)
        if key in self.keys:
            self.tallies["repeated keys"].add(key)
        self.keys.add(key)
        for name, size in sizes.items():
            self.sizes[name].add(size)
        if self._listing:
            fields = [f"{name}={size}" for name, size in sizes.items()]
            show(" ".join([key, *fields, *([] if depth is None else [f"depth={depth:.1f}"])]))

    def print(self, heading: str) -> None:
        show(heading)
        keys = {"keys": self._entries} if self._entries.count else {}
        rows = {**keys, **self.sizes, **self.rows, **self.tallies}
        width = max(map(len, rows), default=0) + 2
        for name, value in rows.items():
            show(f"  {name + ':':{width}}{value}")
