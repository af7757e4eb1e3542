"""The tables of docs/performance.md."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from scripts.docs.results import FAMILIES, FROM_PYTHON, Row, Run, compare, times, worse

# The figures that a table of comparisons shows beside them, where a row has any.
_EXTRAS = {
    "eager_us": "Eager",
    "floor_us": "Floor",
    "product_us": "One product",
    "peak_mb": "Our memory",
    "ours_peak_mb": "Our memory",
    "fastest_rival_peak_mb": "Its memory",
    "peak_over_gradient": "Memory / gradient",
    "same_sentences": "Equal sentences",
    "errors_percent": "Our word errors",
    "riva_errors_percent": "Its word errors",
    "flashlight_errors_percent": "Its word errors",
}
# Other figures' headings are their own words.
_HEADINGS = _EXTRAS | {
    "ours_us": "Time",
    "ours_gcups": "Rate",
    "ours_python_us": "From Python",
    "ours_stored_lattices_us": "With stored lattices",
    "latency_us": "One call alone",
    "peak_bytes": "Memory",
    "megabytes": "Batch (MB)",
    "collate_us": "Collating",
    "first_collate_us": "The first time",
    "pinned_copy_us": "Copying to the GPU",
    "batches_per_s": "Batches a second",
    "a_workers_batch_us": "A worker's time for one",
    "tensor_by_tensor_per_s": "Batches a second, tensor by tensor",
    "dense_busy": "Busy share, dense",
    "transformer_busy": "Busy share, transformer",
    "first_us": "First opening",
    "again_us": "A later one",
    "again_with_scp_us": "With feats.scp",
    "held_bytes": "Memory held",
    "speedup": "Speed-up",
    "forward_1_us": "Forward, one thread",
    "both_1_us": "With the gradient",
    "forward_2_us": "Forward, two threads",
    "both_2_us": "With the gradient",
}
_HIDDEN = {"name", "kernels_us", "target_us", "floors", "products"}
_UNITS = {"_mb": " MB", "_gcups": " GCUPS", "_bytes": " bytes", "_percent": "%"}
_STEPS = {
    "align units": "align_units|Memset",
    "read cells (twice with alignment)": "gather_cells",
    "sum pieces and edges": "gather_pieces|sweep_batch",
    "sweep": "sweep_kernel",
    "write the gradient": "write_rows|write_sparse",
    "edge values, back to cells, and the loss": "",
}
_PROFILED = ("smbr utterances float32", "smbr frames float32", "align+smbr cards float32")
_LENGTH = re.compile(r", length (\d+)")


def number(value: float) -> str:
    """Three digits, or all of them before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:#.3g}"


def figure(key: str, value: object) -> str:
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    if key.endswith("_us"):
        scale, unit = (1e6, "s") if value >= 999_500 else (1e3, "ms") if value >= 9995 else (1, "µs")
        return f"{number(value / scale)} {unit}"
    return number(value) + next((unit for ending, unit in _UNITS.items() if key.endswith(ending)), "")


def table(heads: list[str], rows: Iterable[list[str]], left: Iterable[int] = (0,)) -> str:
    rule = ["---" if column in left else "---:" for column in range(len(heads))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heads, rule, *rows])


def _heading(key: str) -> str:
    return _HEADINGS.get(key) or re.sub(r"_(us|mb|bytes)$", "", key).replace("_", " ").capitalize()


def _comparisons(rows: list[Row]) -> str:
    eager = ([value for key, value in row.items() if key.endswith("_eager_us") and value] for row in rows)
    rows = [row | ({"eager_us": min(found)} if found else {}) for row, found in zip(rows, eager, strict=True)]
    extras = [key for key in _EXTRAS if any(key in row for row in rows)]
    called = any(compare(row, FROM_PYTHON) for row in rows)
    lines = []
    for row in rows:
        found, key = compare(row), "ours_us" if "ours_us" in row else "ours_gcups"
        assert found is not None
        mark = "**" * found.lost
        rival = [
            f"{mark}{figure(key, found.theirs)}{mark}",
            found.rival,
            f"{mark}{times(found.speedup)}{mark}",
        ]
        others = [*(_from_python(row) if called else []), *(figure(x, row.get(x)) for x in extras)]
        lines.append([row["name"], figure(key, row[key]), *rival, *others])
    heads = ["Work", "torchext", "Best rival", "Which", "Speed-up"]
    heads += ["From Python", "Speed-up from Python"] * called + [_EXTRAS[key] for key in extras]
    return table(heads, lines, left=(0, 3))


def _from_python(row: Row) -> list[str]:
    found = compare(row, FROM_PYTHON)
    speedup = "" if found is None else "**" * found.lost + times(found.speedup) + "**" * found.lost
    return [figure("_us", row.get(f"ours{FROM_PYTHON}")), speedup]


def _by_length(rows: list[Row]) -> str:
    rates: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        rates[_LENGTH.sub("", row["name"])][int(_LENGTH.findall(row["name"])[0])] = row["ours_gcups"]
    lengths = sorted({length for found in rates.values() for length in found})
    lines = ([name, *(figure("", found.get(length)) for length in lengths)] for name, found in rates.items())
    return table(["GCUPS", *(f"length {length:,}" for length in lengths)], lines)


def _plain(rows: list[Row]) -> str:
    """A column for each figure."""
    keys = list(dict.fromkeys(key for row in rows for key in row if key not in _HIDDEN))
    lines = ([row["name"], *(figure(key, row.get(key)) for key in keys)] for row in rows)
    return table(["Work", *map(_heading, keys)], lines)


def _steps(run: Run) -> list[str]:
    rows = [row for row in run.rows if row["name"] in _PROFILED and "kernels_us" in row]
    spent = {step: [0.0] * len(rows) for step in _STEPS}
    for column, row in enumerate(rows):
        for kernel, time in row["kernels_us"].items():
            spent[next(step for step, names in _STEPS.items() if re.search(names, kernel))][column] += time
    lines = ([step, *(figure("_us", time or None) for time in found)] for step, found in spent.items())
    return [table(["Kernels' time", *(row["name"] for row in rows)], lines)] if rows else []


def _tables(run: Run) -> str:
    groups: dict[tuple[Callable[[list[Row]], str], str], list[Row]] = defaultdict(list)
    for row in run.rows:
        keys = [key for key in row if key not in _HIDDEN]
        if compare(row):
            groups[_comparisons, ""].append(row)
        elif "ours_gcups" in row and _LENGTH.search(row["name"]):
            groups[_by_length, ""].append(row)
        elif keys:
            groups[_plain, keys[0]].append(row)
    record = run.record
    source = f"{run.hardware}, PyTorch {record['torch']}, at `{record['commit']}`:"
    return "\n\n".join([source, *(make(rows) for (make, _), rows in groups.items()), *_steps(run)])


def _losses(runs: list[Run]) -> str:
    pairs = [(run, row, found) for run in runs for row in run.rows if (found := worse(row))]
    lost = sorted((pair for pair in pairs if pair[2].speedup < 0.95), key=lambda pair: pair[2].speedup)
    ahead = sum(found.speedup > 1.05 for _, _, found in pairs)
    count = (
        f"Of {len(pairs)} comparisons, torchext is more than 5% faster in {ahead}, within 5% in "
        f"{len(pairs) - ahead - len(lost)}, and more than 5% slower in {len(lost) or 'none'}"
    )
    if not lost:
        return f"{count}."
    lines = (
        [
            FAMILIES.get(run.family, run.family),
            row["name"],
            ("GPU" if found == compare(row) else "GPU, from Python") if run.on_gpu else "CPU",
            found.rival,
            times(found.speedup),
        ]
        for run, row, found in lost
    )
    return f"{count}:\n\n{table(['Family', 'Work', 'On', 'Faster', 'Speed-up'], lines, left=range(4))}"


def blocks(runs: list[Run]) -> dict[str, str]:
    texts: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        texts[run.family].append(_tables(run))
    return {"losses": _losses(runs)} | {family: "\n\n".join(parts) for family, parts in texts.items()}
