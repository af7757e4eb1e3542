"""libFuzzer targets, through atheris, for the parsers that are written in Python.

TORCHEXT_FUZZ_TARGET names the one to run, or several joined by +.
Any exception but the documented ones is a fault.
"""

import gc
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from types import FunctionType

import atheris

from tests.fuzz.seeds import BESIDE
from tests.io.htk_files import STATES, TRANSPROB, TYING, file
from tests.io.htk_files import hmms as read_hmms
from torchext import FormatError, io
from torchext.cli import transcripts
from torchext.io._streams import FileObject
from torchext.io._substitution_matrix import read_scores

HMMS = read_hmms()
# One model, so that reading it again beside each list costs little.
SHORT_MMF = (
    "~h a <BEGINHMM> <NUMSTATES> 3 <STATE> 2 ~s quiet <TRANSP> 3 0 1 0 0 0.5 0.5 0 0 0 <ENDHMM> ~s quiet"
)


def attempt(*readers):
    for read in readers:
        try:
            read()
        except FormatError as error:
            assert str(error).startswith("test"), "messages name the file"


def mlf(data):
    def read_alignments():
        for _, item in io.read_mlf(file(data), HMMS):
            assert len(item) == 0 or 0 <= item.pdfs.min() <= item.pdfs.max() < HMMS.num_pdfs

    attempt(read_alignments, lambda: list(io.read_mlf_lattices(file(data), HMMS)))


def hmms(data):
    attempt(
        lambda: io.read_hmms(file(data)),
        lambda: io.read_hmms(file(SHORT_MMF), tied_list=file(data)),
        lambda: io.read_cntk_hmms(file(data), file(TRANSPROB), file(STATES)),
        lambda: io.read_cntk_hmms(file(TYING), file(data), file(STATES)),
        lambda: io.read_cntk_hmms(file(TYING), file(TRANSPROB), file(data)),
    )


def lines(data):
    attempt(
        lambda: io.read_lexicon(file(data)),
        lambda: list(io.read_text(file(data))),
        lambda: list(io.read_text(file(data), encoding="utf-8")),
        lambda: io.read_symbols(file(data)),
        lambda: read_scores(FileObject(file(data))),
        lambda: transcripts.parse("test", transcripts.read_lines(file(data), "utf-8"), None, True, ["text"]),
    )


def sources(data):
    attempt(lambda: list(io.read_matrices(file(data))), lambda: list(io.read_slf(file(data))))
    attempt(lambda: list(io.read_lattices(file(data))))
    # Names stay within the working directory. Gzip could hide a slash.
    if any(part in data for part in (b"/", b"~", b"..")) or data.startswith(b"\x1f"):
        return
    for source in (file(data, "test.scp"), os.fsdecode(data)):
        try:
            with suppress(FormatError, OSError):
                list(io.read_matrices(source))
        except ValueError as error:
            refusals = "is a shell command", "unknown option", "either ark or scp"
            assert any(refusal in str(error) for refusal in refusals), error


def instrument(*prefixes):
    """Traces the functions of these modules alone. Atheris's import hook would take the whole package."""
    for item in gc.get_objects():
        # Inner functions come with their outer ones.
        inner = type(item) is not FunctionType or "<locals>" in item.__qualname__
        if not inner and item.__globals__.get("__name__", "").startswith(prefixes):
            atheris.instrument_func(item)


def main():
    instrument("torchext.io", "torchext.cli.transcripts", "torchext.structures.hmm_set")
    known = {target.__name__: target for target in (mlf, hmms, lines, sources)}
    targets = [known[name] for name in os.environ["TORCHEXT_FUZZ_TARGET"].split("+")]

    def run(data):
        for target in targets:
            target(data)

    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "skipped, as the option 'p' asks")
    # libFuzzer ends the process without unwinding, so the folder lies with the corpus and is not removed.
    folder = Path(sys.argv[1]).parents[1] / "beside"
    folder.mkdir(exist_ok=True)
    for name, content in BESIDE.items():
        (folder / name).write_bytes(content)
    os.chdir(folder)
    atheris.Setup(sys.argv, run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
