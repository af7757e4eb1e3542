"""The generated parts of the manual are true. `python -m scripts.docs` rewrites them."""

import json
import re

import pytest
import torch

from scripts import interface
from scripts.docs import pages
from scripts.docs.results import compare, worse

API = (pages.DOCS / "api.md").read_text(encoding="utf-8")
PERFORMANCE = (pages.DOCS / "performance.md").read_text(encoding="utf-8")
ROWS = [
    row
    for path in (pages.ROOT / "benchmarks" / "results").glob("*.json")
    for family in json.loads(path.read_text(encoding="utf-8"))["families"].values()
    for row in family["rows"]
]


def test_nothing_is_stale():
    stale = [
        path.name for path, text in pages.generated().items() if path.read_text(encoding="utf-8") != text
    ]
    assert not stale, "run `python -m scripts.docs`"


def test_the_reference_has_each_schema_as_pytorch_reads_it():
    block = API.partition("generated: operators")[2].split("```")[1].removeprefix("text\n")
    listed = [torch._C.parse_schema(f"torchext::{line}") for line in block.replace("\n   ", "").splitlines()]
    assert list(map(str, listed)) == list(map(str, interface.schemas().values()))
    assert len(listed) > 50


def test_the_reference_has_each_name():
    for _, _, home in interface.exports():
        assert f"\n### `{home.removeprefix('torchext.')}`\n" in API


def test_the_best_rival_is_the_one_compared():
    assert compare({"ours_us": 10, "a_us": 40, "b_eager_us": 5, "floor_us": 1}) == ("b eager", 5, 0.5)
    assert compare({"ours_gcups": 10, "a_gcups": 5, "b_gcups": 2}) == ("a", 5, 2)
    assert compare({"ours_us": 10, "ours_gcups": 3, "latency_us": 20, "target_us": 1}) is None
    both = {"ours_us": 10, "ours_python_us": 40, "a_us": 30, "b_us": 50, "a_python_us": 80, "b_python_us": 20}
    assert (compare(both), worse(both)) == (("a", 30, 3), ("b", 20, 0.5))


def test_the_page_gives_each_measured_speed_up():
    compared = [(row["name"], found.speedup) for row in ROWS if (found := compare(row))]
    assert len(compared) > 50
    for name, speedup in compared:
        row = rf"^\| {re.escape(name)}(?:[: ][^|]*)? \|(?:[^|]*\|){{3}} (\**)([\d.]+)\** \|"
        assert any(
            float(shown) == pytest.approx(speedup, rel=0.05 if speedup >= 10 else 0, abs=0.0051)
            and bool(bold) == (speedup < 0.995)
            for bold, shown in re.findall(row, PERFORMANCE, re.M)
        ), name
