"""What the options of `inspect` and `draw` share."""

import argparse
import math
from collections.abc import Iterable
from typing import NamedTuple

from torchext.cli.inspect.kinds import Kind
from torchext.cli.options import whole


class HtkOptions(NamedTuple):
    """The keywords of the readers of SLF and MLF."""

    frame_shift: float
    folders: int


def seconds(text: str) -> float:
    if not 1e-7 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected seconds above 0, such as 0.01, got {text!r}")
    return float(text)


def add_reading_options(parser: argparse.ArgumentParser, kinds: Iterable[Kind]) -> None:
    names = [kind.option for kind in kinds]
    parser.add_argument(
        "--kind", choices=names, metavar="KIND", help=f"read FILE as one of: {', '.join(names)}"
    )
    parser.add_argument("--frame-shift", type=seconds, default=0.01, metavar="SECONDS", help="of HTK's times")
    parser.add_argument(
        "--folders", type=whole, default=0, metavar="N", help="how many folders of HTK's paths stay in a key"
    )
    parser.add_argument("--allow-commands", action="store_true", help="run the commands that sources name")


def chosen_kind(arguments: argparse.Namespace) -> Kind | None:
    return next((kind for kind in Kind if kind.option == arguments.kind), None)


def htk_options(arguments: argparse.Namespace) -> HtkOptions:
    return HtkOptions(arguments.frame_shift, arguments.folders)
