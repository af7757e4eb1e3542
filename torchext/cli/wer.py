"""`python -m torchext wer REF HYP`: the word error rate of Kaldi `text` files, as compute-wer prints it."""

import argparse
import sys
from collections import Counter

from torchext._text import printable
from torchext.align import traceback
from torchext.align._error_counts import numbered_batches
from torchext.align._traceback import aligned_rows
from torchext.io._lines import lines, shown, where, words
from torchext.io._sources import tables
from torchext.structures import FormatError

Transcripts = dict[str, list[str]]

_MARKS = {"=": " ", "X": "S", "I": "I", "D": "D"}
_KEYS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reference", metavar="REF", help="lines of a key and its words: a path, ark:PATH or -"
    )
    parser.add_argument("hypothesis", metavar="HYP", help="the recognised words, in the same form")
    parser.add_argument(
        "--mode",
        choices=["all", "present", "strict"],
        default="all",
        help="for a key that HYP lacks: count its words as deleted (all), leave it out, or stop",
    )
    parser.add_argument("--alignments", action="store_true", help="print each sentence's alignment first")


def _read(source: str) -> Transcripts:
    transcripts: Transcripts = {}
    for table in tables(source, allow_commands=False):
        name = table.origin.name
        if table.script:
            raise ValueError(f"{name}: expected transcripts, got an scp")
        for number, line in lines(table.origin):
            key, *transcript = words(line)
            if key in transcripts:
                raise FormatError(f"{where(name, number)}: expected each key once, got {shown(key)} again")
            transcripts[key] = transcript
    return transcripts


def _absent(keys: list[str], source: str) -> str:
    listed = printable(" ".join(keys[:_KEYS_SHOWN])) + (" ..." if len(keys) > _KEYS_SHOWN else "")
    return f"{source} lacks {len(keys)} {'key' if len(keys) == 1 else 'keys'}: {listed}"


def _percent(count: int, total: int) -> str:
    return f"{100 * count / max(total, 1):.2f}"


def run(arguments: argparse.Namespace) -> None:
    references, hypotheses = _read(arguments.reference), _read(arguments.hypothesis)
    if not references:
        raise ValueError(f"{arguments.reference}: expected a transcript, got an empty file")
    missing = [key for key in references if key not in hypotheses]
    if missing and arguments.mode == "strict":
        raise ValueError(_absent(missing, arguments.hypothesis))
    if missing:
        fate = "counted as deleted" if arguments.mode == "all" else "not scored"
        print(f"{_absent(missing, arguments.hypothesis)} ({fate})", file=sys.stderr)
    if extra := [key for key in hypotheses if key not in references]:
        print(f"{_absent(extra, arguments.reference)} (not scored)", file=sys.stderr)
    keys = [key for key in references if arguments.mode == "all" or key in hypotheses]
    if not keys:
        raise ValueError(f"{arguments.reference} and {arguments.hypothesis} have no key in common")

    guessed, wanted = [hypotheses.get(key, []) for key in keys], [references[key] for key in keys]
    paths = [""] * len(keys)
    for places, a, b in numbered_batches(guessed, wanted):
        for place, found in zip(places, traceback(a, b), strict=True):
            paths[place] = found.operations
    if arguments.alignments:
        for key, hypothesis, reference, path in zip(keys, guessed, wanted, paths, strict=True):
            sides = (list(map(printable, side)) for side in (hypothesis, reference))
            upper, marks, lower = aligned_rows(next(sides), next(sides), path, _MARKS, "*")
            rows = (printable(key), f"REF: {lower}", f"HYP: {upper}", f"     {marks}", "")
            print("\n".join(row.rstrip() for row in rows))

    counts = Counter("".join(paths))
    errors, total = counts["I"] + counts["D"] + counts["X"], sum(map(len, wanted))
    wrong = sum(bool(path.strip("=")) for path in paths)
    kinds = f"{counts['I']} ins, {counts['D']} del, {counts['X']} sub"
    print(f"%WER {_percent(errors, total)} [ {errors} / {total}, {kinds} ]" + " [PARTIAL]" * bool(missing))
    print(f"%SER {_percent(wrong, len(keys))} [ {wrong} / {len(keys)} ]")
    print(f"Scored {len(keys)} sentences, {len(missing)} not present in hyp.")
