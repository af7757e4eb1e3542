"""`torchext COMMAND`, or `python -m torchext COMMAND`.

A command is a module with `add_arguments(parser)` and `run(arguments)`, listed in COMMANDS. A name of two
words, such as "demo translate", is a subcommand of its first word.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from torchext import __version__
from torchext._text import printable

COMMANDS = {
    "info": ("torchext.cli.info", "print what was built, and whether a GPU can be used"),
    "demo": ("torchext.demo.lattice", "train a small network with cross-entropy, then on lattices"),
    "demo translate": ("torchext.demo.translate", "train a small translator, then decode by beam search"),
    "demo lattice-free": ("torchext.demo.lattice_free", "train from transcripts alone: LF-MMI, then sMBR"),
    "inspect": ("torchext.cli.inspect", "tell what a file is, summarise it, and check it"),
    "draw": ("torchext.cli.draw", "draw a lattice or a graph with Graphviz"),
    "wer": ("torchext.cli.wer", "score transcripts, and print the word or character error rate"),
    "decode": ("torchext.cli.decode", "decode an archive of scores or lattices, and print the transcripts"),
}


class _Help(argparse.ArgumentDefaultsHelpFormatter):
    """Shows each default that is a value, and not the mere absence of an option."""

    def _get_help_string(self, action: argparse.Action) -> str | None:
        absent = action.default is None or action.default is False or action.default == []
        return action.help if absent else super()._get_help_string(action)


def _add_commands(parser: argparse.ArgumentParser, parent: str) -> None:
    names = [name for name in COMMANDS if name.rpartition(" ")[0] == parent]
    if not names:
        return
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=not parent)
    for name in names:
        module_name, summary = COMMANDS[name]
        module = importlib.import_module(module_name)
        command = commands.add_parser(
            name.split()[-1], help=summary, description=summary, formatter_class=_Help
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, command=name)
        _add_commands(command, name)


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="torchext")
    parser.add_argument("--version", action="version", version=f"torchext {__version__}")
    parser.set_defaults(output_encoding=None)
    _add_commands(parser, "")
    arguments = parser.parse_args(words)
    name = arguments.command.split()
    if words[: len(name)] != name:
        # In `demo --seed 1 translate`, the subcommand's default would silently replace the option.
        parser.error(f"expected the options after `{arguments.command}`")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command `argv` (by default the program's arguments), and gives its exit status."""
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale's encoding, unless the command prints a format that has its own. A word need not fit it.
        sys.stdout.reconfigure(encoding=arguments.output_encoding, errors="backslashreplace")
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, RuntimeError, ValueError) as error:
        message = "\n".join(map(printable, str(error).split("\n")))
        print(f"torchext {arguments.command}: {message}", file=sys.stderr)
        return 1
    return 0
