"""`torchext wer REF HYP`: the word or character error rate, as Kaldi's compute-wer prints it."""

import argparse
import sys
import unicodedata
from collections.abc import Callable
from functools import cache

from torchext._text import aligned_rows, printable
from torchext.align import error_counts, traceback
from torchext.cli import transcripts
from torchext.cli.transcripts import Line
from torchext.io._lines import Undecodable
from torchext.structures import FormatError

_MARKS = {"=": " ", "X": "S", "I": "I", "D": "D"}
_KEYS_SHOWN = 20
_SPACE = "\N{OPEN BOX}"
#: How Unicode's names begin in the scripts that put no spaces between words.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "THAI", "LAO", "KHMER", "MYANMAR")


def _encodings(text: str) -> list[str]:
    names = text.split(",")
    try:
        for name in names:
            "".encode(name)
    except LookupError:
        names = []
    if len(names) not in (1, 2):
        raise argparse.ArgumentTypeError(
            f"expected a name such as cp1252, or two as in gbk,utf-8, got {text!r}"
        )
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    files = (
        add(
            "reference", metavar="REF", help="Kaldi's text, sclite's trn or JSON lines: a path, ark:PATH or -"
        ),
        add("hypothesis", metavar="HYP", help="the recognised words, in any of these forms"),
    )
    for file in files:
        # --ignore may have taken it.
        file.required = False
    add(
        "--mode",
        choices=["all", "present", "strict"],
        default="all",
        help="for a key that HYP lacks: count its words as deleted, leave it out, or stop",
    )
    add("--alignments", action="store_true", help="print each sentence's alignment first")
    add("--characters", action="store_true", help="count errors in characters, not in words")
    add(
        "--spaces",
        choices=["count", "drop"],
        help="whether spaces are characters (default: yes, but not in Chinese, Japanese, Thai and so on)",
    )
    add("--ignore-case", action="store_true", help="take upper and lower case as equal")
    add(
        "--ignore",
        nargs="+",
        action="extend",
        default=[],
        metavar="WORD",
        help="leave these out of both files",
    )
    add("--no-keys", action="store_true", help="read plain lines, and pair them in order")
    add("--format", choices=transcripts.FORMS, help="the form of both files (default: what each shows)")
    add("--encoding", type=_encodings, default="utf-8", metavar="NAME", help="of both files, or as REF,HYP")
    add("--reference-field", default="text", metavar="NAME", help="the JSON field with REF's words")
    add("--hypothesis-field", metavar="NAME", help="and with HYP's (default: pred_text, or else text)")


def _read(sources: list[str], encodings: list[str]) -> list[list[Line]]:
    if sources == ["-", "-"]:
        raise ValueError("expected standard input for only one of REF and HYP")
    found = []
    for side, (source, encoding) in enumerate(zip(sources, encodings * 2, strict=False)):
        try:
            found.append(transcripts.read_lines(source, encoding))
        except Undecodable as error:
            example = "utf-8,cp1252" if side else "cp1252,utf-8"
            raise FormatError(
                f"{error}. Name each file's encoding, as in --encoding {example}, or one that both have, as "
                "in --encoding gbk"
            ) from None
    return found


@cache
def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED)


def _splitter(arguments: argparse.Namespace) -> Callable[[str], list[str]]:
    """From a sentence to the words or characters that are compared."""

    def words_of(text: str) -> list[str]:
        if arguments.ignore_case:
            text = unicodedata.normalize("NFD", text).casefold()
        return unicodedata.normalize("NFC", text).split()

    ignored = set(words_of(" ".join(arguments.ignore)))

    def split(text: str) -> list[str]:
        words = [word for word in words_of(text) if word not in ignored]
        if not arguments.characters:
            return words
        characters: list[str] = []
        for word in words:
            if characters and arguments.spaces != "drop":
                unspaced = _is_unspaced(characters[-1]) or _is_unspaced(word[0])
                characters += " " * (arguments.spaces == "count" or not unspaced)
            characters += word
        return characters

    return split


def _absent(keys: list[str], source: str) -> str:
    listed = " ".join(keys[:_KEYS_SHOWN]) + (" ..." if len(keys) > _KEYS_SHOWN else "")
    return printable(f"{source} lacks {len(keys)} {'key' if len(keys) == 1 else 'keys'}: {listed}")


def _sentences(arguments: argparse.Namespace) -> tuple[dict[str, str], dict[str, str]]:
    """The references to score, and the hypotheses."""
    sources = [name for name in (arguments.reference, arguments.hypothesis) if name is not None]
    if lacking := 2 - len(sources):
        if len(arguments.ignore) <= lacking:
            raise ValueError("expected two files, REF and HYP")
        arguments.ignore, sources = arguments.ignore[:-lacking], sources + arguments.ignore[-lacking:]
    # NeMo writes its result beside a copy of the reference.
    fields = (
        [arguments.reference_field],
        [arguments.hypothesis_field] if arguments.hypothesis_field else ["pred_text", "text"],
    )
    files = [
        transcripts.parse(source, lines, arguments.format, not arguments.no_keys, names)
        for source, lines, names in zip(sources, _read(sources, arguments.encoding), fields, strict=True)
    ]
    if not files[0].sentences:
        raise ValueError(f"{sources[0]}: expected a transcript, got an empty file")
    references, hypotheses = transcripts.pair(*files)
    if missing := [key for key in references if key not in hypotheses]:
        if arguments.mode == "strict" or (arguments.mode == "present" and not hypotheses):
            raise ValueError(_absent(missing, sources[1]))
        fate = "counted as deleted" if arguments.mode == "all" else "not scored"
        print(f"{_absent(missing, sources[1])} ({fate})", file=sys.stderr)
    if extra := [key for key in hypotheses if key not in references]:
        print(f"{_absent(extra, sources[0])} (not scored)", file=sys.stderr)
    return references, hypotheses


def _show(key: str, hypothesis: list[str], reference: list[str], operations: str) -> None:
    a, b = ([_SPACE if word == " " else word for word in side] for side in (hypothesis, reference))
    upper, marks, lower = aligned_rows(a, b, operations, _MARKS, "*", " ")
    rows = (printable(key), f"REF: {lower}", f"HYP: {upper}", f"     {marks}", "")
    print("\n".join(row.rstrip() for row in rows))


def _percent(count: int, total: int) -> str:
    return f"{100 * count / max(total, 1):.2f}"


def run(arguments: argparse.Namespace) -> None:
    if arguments.spaces and not arguments.characters:
        raise ValueError("--spaces needs --characters")
    references, hypotheses = _sentences(arguments)
    keys = [key for key in references if arguments.mode == "all" or key in hypotheses]
    split = _splitter(arguments)
    guessed, wanted = ([split(side.get(key, "")) for key in keys] for side in (hypotheses, references))
    if arguments.alignments:
        paths = traceback(guessed, wanted, device="cpu")
        for key, hypothesis, reference, path in zip(keys, guessed, wanted, paths, strict=True):
            _show(key, hypothesis, reference, path.operations)

    counts = error_counts(guessed, wanted, device="cpu")
    substitutions, insertions, deletions = (int(kind.sum()) for kind in counts)
    errors, total = substitutions + insertions + deletions, sum(map(len, wanted))
    wrong = sum(a != b for a, b in zip(guessed, wanted, strict=True))
    missing = sum(key not in hypotheses for key in references)
    rate = f"%{'CER' if arguments.characters else 'WER'} {_percent(errors, total)}"
    kinds = f"{insertions} ins, {deletions} del, {substitutions} sub"
    print(f"{rate} [ {errors} / {total}, {kinds} ]" + " [PARTIAL]" * bool(missing))
    print(f"%SER {_percent(wrong, len(keys))} [ {wrong} / {len(keys)} ]")
    print(f"Scored {len(keys)} sentences, {missing} not present in hyp.")
