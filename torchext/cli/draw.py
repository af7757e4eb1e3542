"""`torchext draw FILE`."""

import argparse
import sys
from collections.abc import Iterator

from torchext import io
from torchext._text import printable
from torchext.cli.inspect.files import Finder, Found
from torchext.cli.inspect.kinds import Kind
from torchext.cli.inspect.options import add_reading_options, chosen_kind, htk_options
from torchext.cli.inspect.report import Tally
from torchext.cli.options import count
from torchext.plot._draw import MOST_EDGES, draw
from torchext.plot._graphviz import format_of
from torchext.structures import Graph, Lattice, WordLattice

Item = Lattice | WordLattice | Graph


def _limit(text: str) -> int | None:
    return None if text == "all" else count(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file", metavar="FILE", help="Kaldi lattices or graphs, an FST, or SLF: any source that inspect takes"
    )
    add("--key", help="the entry to draw (default: the first)")
    add("-o", "--output", metavar="PATH", help="a .dot, .gv, .svg, .png or .pdf file (default: print DOT)")
    add("--words", metavar="FILE", help="a symbol table, such as words.txt")
    add("--model", metavar="FILE", help="a Kaldi model, which turns transition-ids into pdfs")
    add(
        "--max-edges",
        type=_limit,
        default=MOST_EDGES,
        metavar="N",
        help="the most lines to draw, or 'all'",
    )
    add("--min-posterior", type=float, default=0.0, metavar="P", help="leave out less likely edges")
    add("--acoustic-scale", type=float, metavar="X", help="default: 0.1, or for SLF acscale / lmscale")
    add("--graph-scale", type=float, metavar="X", help="default: 1")
    add("--word-penalty", type=float, metavar="X", help="default: 0, or for SLF wdpenalty / lmscale")
    add(
        "--words-on",
        choices=["end", "start"],
        help="the SLF node with a link's word (default: as its writer has it)",
    )
    add_reading_options(parser, [Kind.LATTICES, Kind.GRAPHS, Kind.FST, Kind.SLF])
    parser.set_defaults(output_encoding="utf-8")  # as DOT is


def _entries(found: Found, arguments: argparse.Namespace) -> Iterator[tuple[str, Item]]:
    allow = arguments.allow_commands
    if found.kind is Kind.LATTICES:
        return io.read_lattices(found.source, arguments.model, allow_commands=allow)
    if found.kind is Kind.GRAPHS:
        return io.read_graphs(found.source, arguments.model, allow_commands=allow)
    if found.kind is Kind.FST:
        return iter([(found.name, io.read_graph(found.source, arguments.model, allow_commands=allow))])
    if found.kind is not Kind.SLF:
        raise ValueError(f"{found.name} holds {found.kind.value}, and only lattices and graphs can be drawn")
    if arguments.words:
        raise ValueError(f"--words: {found.name} is an SLF file, which spells its own words")
    return io.read_slf(found.source, words_on=arguments.words_on, **htk_options(arguments)._asdict())


def _choose(arguments: argparse.Namespace) -> tuple[str, Item]:
    others = Tally()
    for found in Finder(arguments.allow_commands, chosen_kind(arguments), Kind.FST).require([arguments.file]):
        for key, item in _entries(found, arguments):
            if arguments.key in (None, key):
                return key, item
            others.add(key)
    if not others.count:
        raise ValueError(f"{arguments.file} has no entry")
    raise ValueError(f"{arguments.file} has no key {arguments.key!r} among its {others}")


def run(arguments: argparse.Namespace) -> None:
    printing = arguments.output in (None, "-")
    if not printing:
        format_of(arguments.output)
    key, item = _choose(arguments)
    names = ("max_edges", "min_posterior", "acoustic_scale", "graph_scale", "word_penalty")
    picture = draw(item, arguments.words, title=key, **{name: getattr(arguments, name) for name in names})
    if printing:
        sys.stdout.write(picture.dot)
    else:
        picture.save(arguments.output)
    print(f"{printable(key)}: drew {picture._summary}", file=sys.stderr)
