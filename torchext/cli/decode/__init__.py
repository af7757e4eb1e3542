"""`torchext decode`: transcripts, lattices and alignments from scores, or transcripts from lattices."""

import argparse

from torchext.cli.decode.ctc import from_language_model
from torchext.cli.decode.graphs import from_graph, from_lattices
from torchext.cli.decode.options import add_arguments, check
from torchext.cli.decode.output import write
from torchext.io import read_transition_model

__all__ = ["add_arguments", "run"]


def run(arguments: argparse.Namespace) -> None:
    check(arguments)
    commands = arguments.allow_commands
    model = (
        None if arguments.model is None else read_transition_model(arguments.model, allow_commands=commands)
    )
    if arguments.lm is not None:
        results = from_language_model(arguments)
    else:
        results = (from_lattices if arguments.scores is None else from_graph)(arguments, model)
    write(results, model, arguments)
