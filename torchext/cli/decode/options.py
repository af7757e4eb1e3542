"""The options of `torchext decode`, under Kaldi's spellings."""

import argparse
import math
import os
import re
import sys
from typing import Any

from torchext.cli.options import add_device, count, positive, whole

KALDI_FRAME = 0.01


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"expected a finite number, got {text!r}")
    return float(text)


def _width(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"expected a number, 0 or more, got {text!r}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(output_encoding="utf-8", allow_partial=True)
    add = parser.add_argument
    add(
        "graph",
        metavar="GRAPH",
        help="an OpenFst file, such as HCLG.fst. Alone: an archive of lattices, or with --lm of scores",
    )
    # With nargs="?", an option between the two names would hide the second.
    add(
        "scores",
        metavar="[SCORES]",
        help="Kaldi matrices of log scores, [frames, pdfs]: a path, ark:, scp: or -",
    ).required = False
    add("--model", metavar="FILE", help="Kaldi's final.mdl, if the graph's labels are its transition-ids")
    add("--words", "--word-symbol-table", metavar="FILE", help="words.txt, to print words and not their ids")
    add_device(parser)
    add("--allow-commands", action="store_true", help="let specifiers run shell commands")

    add = parser.add_argument_group("a CTC model, in place of GRAPH").add_argument
    add("--lm", metavar="FILE", help="an ARPA language model")
    add("--tokens", metavar="FILE", help="the model's symbols: a symbol table, or a tokenizer's vocab.json")
    add("--blank", type=int, metavar="ID", help="the blank's id, or -1 for the last (default: 0)")
    add("--lexicon", metavar="FILE", help="lines `word token token ...`, if words are not spelt in letters")

    group = parser.add_argument_group("the words")
    add = group.add_mutually_exclusive_group().add_argument
    add("--mbr", action="store_true", help="those with the fewest expected errors, not the best path's")
    add("--n-best", type=count, metavar="N", help="up to N distinct sentences, as KEY-1, KEY-2 and so on")
    add = group.add_argument
    add("--ctm", metavar="FILE", help="also write them with times and confidences")
    add(
        "--seconds-per-frame",
        type=positive,
        metavar="X",
        help=f"for --ctm (default: {KALDI_FRAME}; --lm needs it)",
    )

    add = parser.add_argument_group("the search").add_argument
    add("--beam", type=_width, default=16.0, metavar="X", help="how far behind the best a state may be")
    add("--max-active", type=count, default=7000, metavar="N", help="the most states that a frame keeps")
    add("--min-active", type=whole, default=200, metavar="N", help="and the fewest")
    add(
        "--lattice-beam",
        type=_width,
        default=8.0,
        metavar="X",
        help="how far behind a lattice's paths may be",
    )
    add(
        "--acoustic-scale",
        type=_finite,
        metavar="X",
        help="of the scores (default: 0.1 with --model, else 1)",
    )
    add(
        "--lm-scale",
        "--graph-scale",
        type=_finite,
        metavar="X",
        help="of the graph's scores (default: 0.5 with --lm, else 1)",
    )
    add("--word-ins-penalty", type=_finite, default=0.0, metavar="X", help="is subtracted for each word")
    # Kaldi's form is one word, which leaves no doubt about whether the next one is a value or GRAPH.
    add(
        "--allow-partial",
        "--allow-partial=true",
        action="store_true",
        help="take a path to any state, if need be",
    )
    add(
        "--allow-partial=false",
        action="store_const",
        const=False,
        dest="allow_partial",
        default=argparse.SUPPRESS,
        help="only to a final state",
    )

    add = parser.add_argument_group("archives to write").add_argument
    add("--lattices", metavar="TARGET", help="the lattices: a path, or a specifier such as ark,t:lat.txt")
    add(
        "--alignments", metavar="TARGET", help="the best paths' transition-ids, or without --model their pdfs"
    )


def outputs_of(arguments: argparse.Namespace) -> list[str]:
    """What each archive and the CTM are written to, without a specifier's options. "-" is standard output."""
    targets = filter(None, (arguments.lattices, arguments.alignments, arguments.ctm))
    names = (re.sub(r"^(\w+,)*ark(,\w+)*:", "", target).strip() for target in targets)
    return ["-" if name == "/dev/stdout" else os.path.normpath(name) for name in names]


def check(arguments: argparse.Namespace) -> None:
    """Refuses what the kind of input would ignore, and outputs that would overwrite each other."""
    for name in (outputs := outputs_of(arguments)):
        if outputs.count(name) > 1 and name != os.devnull:
            raise ValueError(f"expected {name!r} for only one of --lattices, --alignments and --ctm")
    if arguments.lm is not None:
        if arguments.tokens is None or arguments.scores is not None:
            raise ValueError("with --lm, expected --tokens and SCORES, and no GRAPH")
        if arguments.ctm is not None and arguments.seconds_per_frame is None:
            raise ValueError("with --lm, --ctm needs --seconds-per-frame, such as 0.02 for wav2vec 2.0")
        if not arguments.allow_partial:
            raise ValueError("--allow-partial=false does not go with --lm")
        unused, why = ["model", "words", "lattices", "alignments"], "does not go with --lm"
    else:
        unused, why = ["tokens", "blank", "lexicon"], "needs --lm"
        if arguments.scores is None and (arguments.lattices or arguments.alignments):
            raise ValueError("--lattices and --alignments need GRAPH and SCORES")
    for name in unused:
        if getattr(arguments, name) is not None:
            raise ValueError(f"--{name} {why}")


def scales_of(arguments: argparse.Namespace) -> dict[str, Any]:
    usual_scale = 1.0 if arguments.model is None else 0.1
    return {
        "acoustic_scale": usual_scale if arguments.acoustic_scale is None else arguments.acoustic_scale,
        "graph_scale": 1.0 if arguments.lm_scale is None else arguments.lm_scale,
        "word_penalty": 0 - arguments.word_ins_penalty,
    }


def limits_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "beam": arguments.beam,
        "max_active": min(arguments.max_active, sys.maxsize),
        "min_active": min(arguments.min_active, sys.maxsize),
    }
