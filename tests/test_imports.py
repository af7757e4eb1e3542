"""Imports point one way, in Python and in C++. docs/architecture.md has the order."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A part may import those of earlier lines, and none of its own line.
PYTHON = [
    ["_text", "_files"],
    ["_ops"],
    ["structures"],
    ["align", "attention", "decode", "graph", "io", "lattice", "matrix", "transducer"],
    ["data", "nn", "plot", "training"],
    ["cli"],
    ["demo"],
]
NATIVE = [
    ["core"],
    ["math"],
    ["parallel"],
    ["structures"],
    ["align", "attention", "decode", "graph", "io", "lattice", "matrix", "transducer"],
]


def python_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                package, part, *_ = [
                    *filter(None, f"{getattr(node, 'module', '')}.{alias.name}".split(".")),
                    "",
                ]
                if package == "torchext":
                    yield part


def native_imports(path):
    return re.findall(r'^#include "(\w+)/', path.read_text("utf-8"), re.M)


@pytest.mark.parametrize(
    ("folder", "pattern", "order", "imports"),
    [("torchext", "*.py", PYTHON, python_imports), ("csrc", "*.[ch]*", NATIVE, native_imports)],
    ids=["Python", "C++"],
)
def test_imports_point_one_way(folder, pattern, order, imports):
    level = {part: number for number, parts in enumerate(order) for part in parts}
    # A name of the package itself, such as torchext.Graph, needs all of it that `import torchext` loads.
    whole = level.get("cli", len(order)) - 0.5
    edges = set()
    for path in (ROOT / folder).rglob(pattern):
        part = path.relative_to(ROOT / folder).parts[0].removesuffix(".py")
        if not part.startswith("__"):
            edges |= {(part, other, path.name) for other in imports(path) if other != part}
    assert {part for part, *_ in edges} <= level.keys() and len(edges) > 50
    assert not sorted(edge for edge in edges if level.get(edge[1], whole) >= level[edge[0]])
