"""Where each key's object lies in a source of Kaldi's."""

import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import torch

from torchext.data._cache import Cache
from torchext.data._kinds import Kind, Size
from torchext.data._part import UNREAD, Access, Lines, Part
from torchext.io._sources import Table
from torchext.io._streams import Command, File, Origin
from torchext.io._tables import Location, Visitor, parsing, read_location, tolerating

# An scp is cut between files into parts of at least so many lines, for threads and ranks to share.
_PART_LINES = 1000
# Preparing a lattice takes about as long as parsing it, so more would wait for the parser.
_MOST_HELPERS = 2


def _classify(origin: Origin) -> tuple[Origin, Access]:
    if not (isinstance(origin, File) and os.path.isfile(path := os.path.realpath(origin.name))):
        return origin, Access.ONCE
    with origin.open() as stream:
        return File(path), Access.SEQUENTIAL if stream.gzipped else Access.DIRECT


def _script_parts(table: Table, allow_commands: bool) -> Iterator[tuple[list[int], Lines, Access]]:
    """Each part's line numbers, lines and access. A part reads each of its files from front to back."""
    classify: Callable[[Any], tuple[Origin, Access]] = cache(_classify)
    found: dict[Access, list[tuple[str, int, int, str, Location]]] = defaultdict(list)
    number = 0
    with tolerating(table.permissive), parsing(table.origin) as script:
        while (key := script.next_key()) is not None:
            number += 1
            with tolerating(table.permissive):
                origin, offset, part = read_location(script, table.origin, allow_commands)
                origin, access = (origin, Access.COMMAND) if isinstance(origin, Command) else classify(origin)
                if access == Access.SEQUENTIAL and offset == 0:
                    access = Access.DIRECT
                found[access].append((origin.name, offset, number, key, Location(origin, offset, part)))
    for access, lines in found.items():
        parts: list[list[Any]] = [[]]
        for _, of_file in groupby(sorted(lines), lambda line: line[0]):
            if len(parts[-1]) >= _PART_LINES:
                parts.append([])
            parts[-1] += of_file
        for *_, numbers, keys, locations in (map(list, zip(*part, strict=True)) for part in parts):
            yield numbers, Lines(keys, locations), access


def _load(parts: list[Part]) -> None:
    # Pipes are read in order, since one writer may feed them in turn.
    for part in parts:
        if not part.rereadable:
            part.load()
    # Ranks that start together take the files in different orders, and so share the work.
    files = [part for part in parts if part.rereadable]
    random.Random().shuffle(files)
    threads = min(torch.get_num_threads(), len(files))
    helpers = min(torch.get_num_threads() // max(threads, 1) - 1, _MOST_HELPERS)
    pool = ThreadPoolExecutor(max(threads, 1))
    try:
        list((pool.map if threads > 1 else map)(lambda part: part.load(helpers), files))
    finally:
        pool.shutdown(cancel_futures=True)
    for part in parts:
        part.report()


class Index:
    """A `Column` of archives and scps."""

    def __init__(self, tables: list[Table], kind: Kind, cache: Cache, allow_commands: bool) -> None:
        self._parts: list[Part] = []
        # For each table: its parts, with the line numbers of their rows if it is an scp.
        members: list[list[tuple[int, list[int] | None]]] = []
        for table in tables:
            origin, access = _classify(table.origin)
            script = origin.name if table.script and access != Access.ONCE else None
            members.append([])
            pieces: Any = _script_parts(table, allow_commands) if table.script else [(None, origin, access)]
            for numbers, source, access in pieces:
                members[-1].append((len(self._parts), numbers))
                self._parts.append(Part(kind, cache, source, access, table.permissive, script))
        _load(self._parts)

        self.sizes: dict[str, Size] = {}
        self._places: dict[str, tuple[int, int]] = {}
        for of_table in members:
            for _, key, size, place in sorted(row for member in of_table for row in self._rows(*member)):
                if self._places.setdefault(key, place) != place:
                    (name, offset), first = self._where(*place), self._where(*self._places[key])
                    raise ValueError(
                        f"{name}, key {key!r}, byte {offset}: the key occurs twice; its first object is in "
                        f"{first[0]} at byte {first[1]}"
                    )
                self.sizes[key] = size

    def _rows(self, number: int, lines: list[int] | None) -> Iterator[tuple[int, str, Size, tuple[int, int]]]:
        part = self._parts[number]
        sizes = map(Size, part.rows["frames"].tolist(), part.rows["width"].tolist())
        for row, (key, size) in enumerate(zip(part.keys(), sizes, strict=True)):
            if size.frames != UNREAD:
                yield row if lines is None else lines[row], key, size, (number, row)

    def _where(self, number: int, row: int) -> tuple[str, int]:
        return self._parts[number].name(row), int(self._parts[number].rows["offset"][row])

    def select(self, keys: list[str]) -> None:
        self._selected = np.array([self._places[key] for key in keys], np.int32)
        self.sizes, self._places = {}, {}

    def read(self, positions: list[int], keys: list[str]) -> list[Any]:
        places = zip(self._selected[positions].tolist(), keys, strict=True)
        with Visitor() as visitor:
            return [self._parts[number].read(row, key, visitor) for (number, row), key in places]
