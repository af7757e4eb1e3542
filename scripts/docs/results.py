"""Reads benchmarks/results, and pairs each of our figures with the best of its rivals'."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]

#: The families in the order of the page, with their headings. Others follow.
FAMILIES = {
    "lattice": "Lattice losses",
    "graph": "Lattice-free losses",
    "decode": "Beam search",
    "ctc_decoder": "The CTC decoder",
    "ctc": "CTC",
    "transducer": "Transducers",
    "attention": "Attention",
    "align": "Sequence alignment",
    "matrix": "Matrix operators",
    "loader": "Loading data",
}
#: Ends the name of a time from Python, in a row whose other times are replays of a CUDA graph.
FROM_PYTHON = "_python_us"
_NOT_RIVALS = re.compile(r"(ours_|(floor|product|target|single_call|latency|kernels)_us$)")


class Run(NamedTuple):
    """One family's results on one machine."""

    family: str
    hardware: str
    on_gpu: bool
    record: dict[str, Any]

    @property
    def rows(self) -> list[Row]:
        rows: list[Row] = self.record["rows"]
        return rows


class Comparison(NamedTuple):
    rival: str
    theirs: float
    #: How many times as fast we are; below 1 is a loss.
    speedup: float

    @property
    def lost(self) -> bool:
        return round(self.speedup, 2) < 1


def load(folder: Path) -> list[Run]:
    runs = []
    for path in sorted(folder.glob("*.json")):
        results = json.loads(path.read_text(encoding="utf-8"))
        hardware = results["hardware"]
        runs += [Run(name, hardware, "NVIDIA" in hardware, run) for name, run in results["families"].items()]
    order = [*FAMILIES, *sorted({run.family for run in runs} - FAMILIES.keys())]
    return sorted(runs, key=lambda run: (order.index(run.family), not run.on_gpu))


def compare(row: Row, unit: str | None = None) -> Comparison | None:
    """A rival is any other figure in the unit of ours: a time in µs, or a rate in GCUPS."""
    unit = unit or ("_us" if "ours_us" in row else "_gcups")
    if f"ours{unit}" not in row:
        return None
    ours, found = row[f"ours{unit}"], []
    for key, value in row.items():
        alike = key.endswith(unit) and key.endswith(FROM_PYTHON) == (unit == FROM_PYTHON)
        if alike and not _NOT_RIVALS.match(key) and value is not None:
            speedup = ours / value if unit == "_gcups" else value / ours
            found.append(Comparison(key.removesuffix(unit).replace("_", " "), value, speedup))
    return min(found, key=lambda comparison: comparison.speedup, default=None)


def worse(row: Row) -> Comparison | None:
    """Of the row's comparisons, replayed and from Python, the one that is worse for us."""
    found = filter(None, (compare(row), compare(row, FROM_PYTHON)))
    return min(found, key=lambda comparison: comparison.speedup, default=None)


def times(speedup: float) -> str:
    return f"{speedup:.2f}" if speedup < 10 else f"{speedup:.0f}"
