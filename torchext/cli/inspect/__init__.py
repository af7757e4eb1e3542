"""`torchext inspect FILE...`."""

import argparse
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

import torch

from torchext.cli.inspect.files import Finder, Found, explain
from torchext.cli.inspect.kinds import Kind
from torchext.cli.inspect.models import SUMMARIES
from torchext.cli.inspect.options import add_reading_options, chosen_kind, htk_options
from torchext.cli.inspect.references import References, read_model
from torchext.cli.inspect.report import Problems, Summary
from torchext.cli.inspect.tables import MISFIT, Settings, Survey
from torchext.cli.options import count
from torchext.io import TransitionModel

_UNREADABLE = "cannot be read"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help="a path, a pattern, a Kaldi specifier, or - for standard input",
    )
    add(
        "--model",
        action="append",
        metavar="FILE",
        help="check against a Kaldi model or HMMs; repeat it for several MMF files, or for CNTK's two",
    )
    add("--tied-list", metavar="FILE", help="HTK's tied list, for --model")
    add("--state-list", metavar="FILE", help="the senones in order, for --model")
    add("--alignments", nargs="+", metavar="FILE", help="check keys and lengths against alignments or MLFs")
    add(
        "--frame-subsampling-factor",
        type=count,
        default=1,
        metavar="N",
        help="rows of a matrix to one frame of the alignments",
    )
    add("--list", action="store_true", help="first print a line for each key")
    add_reading_options(parser, Kind)


@contextmanager
def _noting_faults(problems: Problems) -> Iterator[None]:
    """Makes problems of an error, and of the warnings with which an scp's bad entries are passed over."""

    def note(message: Warning | str, *details: object, **more: object) -> None:
        problems.add(
            _UNREADABLE, explain(Warning(str(message).removeprefix("skipped, as the option 'p' asks: ")))
        )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "skipped")
        warnings.showwarning = note
        try:
            yield
        except BrokenPipeError:
            raise
        except (OSError, ValueError) as error:
            problems.add(_UNREADABLE, explain(error))


def _unchecked(kind: Kind, settings: Settings) -> Iterator[str]:
    """The options that do not apply to a kind of file."""
    if settings.model is not None:
        kaldi = isinstance(settings.model, TransitionModel)
        if kind in SUMMARIES or (kind is not Kind.MATRICES and kaldi == (kind in (Kind.SLF, Kind.MLF))):
            yield "a Kaldi model" if kaldi else "HMMs"
    if settings.references is not None and (kind in SUMMARIES or kind is Kind.FST):
        yield "alignments"


def _summarise(files: Iterable[Found], settings: Settings, listing: bool, problems: Problems) -> None:
    summary, survey, names = Summary(listing), None, []
    encodings: dict[str, None] = {}
    for found in files:
        names.append(found.name)
        encodings[found.encoding] = None
        with _noting_faults(problems):
            if found.kind in SUMMARIES:
                SUMMARIES[found.kind](found, summary)
            else:
                survey = survey or Survey(found.kind, settings, summary, problems)
                # Under Kaldi's option `p`, the reader goes on after a bad entry.
                lenient = found.script and isinstance(found.source, str)
                survey.read(found, f"p,{found.source}" if lenient else found.source)
    if survey is not None:
        survey.finish()
    name = names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
    for what in _unchecked(found.kind, settings):
        problems.add(
            "cannot be checked", f"{name} holds {found.kind.value}, to which {what} cannot be applied"
        )
    summary.print(f"{name}: {found.kind.value} ({'; '.join(encodings)})")


def _group(found: Found) -> object:
    """Neighbouring tables of one kind are summarised together."""
    return object() if found.kind in SUMMARIES or found.kind is Kind.FST else found.kind


def run(arguments: argparse.Namespace) -> None:
    allow, problems = arguments.allow_commands, Problems()
    if not arguments.files:
        # In `--alignments ali.*.gz lat.1.gz`, the option has taken the file too.
        if len(arguments.alignments or []) < 2:
            raise ValueError("expected a FILE to inspect")
        arguments.files = [arguments.alignments.pop()]
    if not arguments.model and (arguments.tied_list or arguments.state_list):
        raise ValueError("--tied-list and --state-list need --model")
    model = read_model(arguments.model or [], arguments.tied_list, arguments.state_list, allow)

    def readable() -> Iterator[Found]:
        for found in Finder(allow, chosen_kind(arguments)).find(arguments.files):
            if isinstance(found, Found):
                yield found
            else:
                problems.add(_UNREADABLE, explain(found))

    with References() as references:
        # Entries are small, and threads that wait for each of them cost more than they save.
        references.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        for found in Finder(allow, expected=Kind.ALIGNMENTS).require(arguments.alignments or []):
            for misfit in references.load(found, model, htk_options(arguments), allow):
                problems.add(MISFIT, misfit)
        settings = Settings(
            model,
            references if arguments.alignments else None,
            htk_options(arguments),
            arguments.frame_subsampling_factor,
            allow,
        )
        for _, files in groupby(readable(), _group):
            _summarise(files, settings, arguments.list, problems)
    sys.stdout.flush()
    problems.raise_any()
