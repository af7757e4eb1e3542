"""The DOT language, and Graphviz's `dot`."""

import os
import shutil
import subprocess
import warnings
from collections.abc import Iterable
from pathlib import Path

from torchext._files import replacing
from torchext._text import printable

_FORMATS = {".dot": None, ".gv": None, ".svg": "svg", ".png": "png", ".pdf": "pdf"}
_NOTEBOOK_SECONDS = 10
# Beyond this many statements, the search for a tidy layout is cut short. It could take minutes.
_MOST_FOR_FULL_SEARCH = 300


def quoted(*lines: str) -> str:
    """A DOT string that shows these lines. Graphviz would expand `\\N` and `&amp;`, so they are escaped."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'


def statement(subject: object, **attributes: object) -> str:
    return f"  {subject} [{', '.join(f'{name}={value}' for name, value in attributes.items())}];"


def digraph(statements: list[str], caption: Iterable[str]) -> str:
    font = {"fontname": "Helvetica", "fontsize": 11}
    effort = {"nslimit": 2, "mclimit": 0.2} if len(statements) > _MOST_FOR_FULL_SEARCH else {}
    layout = {"rankdir": "LR", "nodesep": 0.15, "ranksep": 0.4, "labelloc": "t", "labeljust": "l"}
    head = [
        statement("graph", label=quoted(*caption), **layout, **font, **effort),
        statement("node", shape="circle", margin=0.02, width=0.35, fontname="Helvetica", fontsize=9),
        statement("edge", arrowsize=0.6, **font),
    ]
    return "\n".join(["digraph {", *head, *statements, "}", ""])


def format_of(path: str | os.PathLike[str]) -> str | None:
    """Graphviz's name for a file's format, or None for DOT itself."""
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise ValueError(f"expected a name that ends in {', '.join(_FORMATS)}, got {os.fspath(path)!r}")
    return _FORMATS[suffix]


class Picture:
    """What `draw` gives. A notebook shows it, and `dot` is its source in Graphviz's language."""

    def __init__(self, dot: str, summary: str = "") -> None:
        self._dot = dot
        self._summary = summary

    @property
    def dot(self) -> str:
        return self._dot

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.dot` or `.gv` file or, with Graphviz installed, a `.svg`, `.png` or `.pdf` one."""
        kind = format_of(path)
        content = self._dot.encode() if kind is None else self._render(kind)
        with replacing(path) as file:
            file.write(content)

    def _render(self, kind: str, seconds: float | None = None) -> bytes:
        program = shutil.which("dot")
        if program is None:
            raise RuntimeError(
                f"making {kind.upper()} needs Graphviz's `dot`, which is not on PATH. Install it "
                "(apt install graphviz, or conda install graphviz), or save a .dot file."
            )
        try:
            done = subprocess.run(
                [program, f"-T{kind}"], input=self._dot.encode(), capture_output=True, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            raise RuntimeError(
                f"Graphviz took more than {seconds} seconds. Draw it with a lower max_edges, or save() it, "
                "which has no time limit."
            ) from None
        if done.returncode or not done.stdout:
            reason = printable(done.stderr.decode(errors="replace").strip(), 500)
            raise RuntimeError(f"Graphviz's `dot` failed with status {done.returncode}: {reason}")
        return done.stdout

    def _repr_svg_(self) -> str | None:
        try:
            return self._render("svg", _NOTEBOOK_SECONDS).decode()
        except (OSError, RuntimeError) as error:
            # The notebook falls back on repr().
            warnings.warn(f"no picture: {error}", stacklevel=2)
            return None

    def __repr__(self) -> str:
        return f"Picture({self._summary})"
