"""Tells a file's kind from its first bytes."""

import codecs
import enum
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

#: How much of a file is looked at.
HEAD_BYTES = 1 << 16
_MOST_LINES = 1000


class Kind(enum.Enum):
    """The values are what the summaries print. `--kind` takes the names, in lower case and with hyphens."""

    LATTICES = "Kaldi lattices"
    ALIGNMENTS = "Kaldi alignments"
    MATRICES = "Kaldi matrices"
    GRAPHS = "Kaldi graphs"
    FST = "an OpenFst graph"
    MODEL = "a Kaldi transition model"
    SLF = "HTK lattices in SLF"
    MLF = "HTK labels in an MLF"
    MMF = "HTK models in an MMF"
    TIED_LIST = "an HTK tied list"
    NAMES = "a list of names, such as a state list"
    TYING = "a CNTK tying file"
    TRANSPROB = "a CNTK transprob file"
    LEXICON = "a lexicon"
    SYMBOLS = "a symbol table"
    TRANSCRIPTS = "transcripts"

    @property
    def option(self) -> str:
        return self.name.lower().replace("_", "-")


#: Those that an scp can list.
TABLES = (Kind.LATTICES, Kind.ALIGNMENTS, Kind.MATRICES, Kind.GRAPHS)


class Content(NamedTuple):
    #: None for an scp, whose kind is that of what it lists.
    kind: Kind | None
    encoding: str = "text"
    #: Whether it is one object of the kind, without a key.
    bare: bool = False


class Unknown(Exception):
    """Says what a file that torchext does not read seems to be."""


Lines = Sequence[Sequence[bytes]]

_FST_MAGIC = b"\xd6\xfd\xb2\x7e"
_FST_HEADER = re.compile(_FST_MAGIC + rb".\0\0\0(\w+).\0\0\0([A-Za-z0-9_]+)", re.DOTALL)
_OBJECTS = {
    b"\0BFM ": Content(Kind.MATRICES, "binary"),
    b"\0BDM ": Content(Kind.MATRICES, "binary, float64"),
    b"\0BCM": Content(Kind.MATRICES, "binary, compressed"),
    b"\0B\4": Content(Kind.ALIGNMENTS, "binary"),
}
_FOREIGN = {
    b"\x93NUMPY": "a NumPy array",
    b"PK\3\4": "a zip archive, such as a PyTorch checkpoint",
    b"BZh9": "compressed with bzip2: unpack it first",
    b"\xfd7zXZ": "compressed with xz: unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it first",
    b"\x1f\x8b": "gzipped twice: unpack it first",
    b"RIFF": "audio",
    b"version https://git-lfs": "a Git LFS pointer: fetch the file first",
}
_KEY = re.compile(rb"[^\0- ]+[ \t]")
_SLF_FIELD = re.compile(rb"(?:^|\s)(?:V|VERSION|UTTERANCE|N|NODES|LINKS|I|J)=")
_REAL = rb"[-+]?(?:[0-9.]+(?:e[-+]?[0-9]+)?|inf(?:inity)?|nan)"
_FST_LINE = re.compile(rb"[0-9]+(?: [0-9]+){0,3}(?: %s(?:,[^ ]*)?)?" % _REAL, re.IGNORECASE)
_MATRIX = re.compile(rb"(?:(?P<key>[^\s\[]\S*)\s+)?\[\s*(?:%s(?![^\s\];])|\]|$)" % _REAL, re.IGNORECASE)
_TARGET = re.compile(rb"(?:.+:[0-9]+|.*/.+|[^ ]+\.[A-Za-z]\w*)(?:\[[0-9:, ]+\])?|.+\|")
_NAME = re.compile(rb"[\w\x80-\xff+\-\[\].@^:\"'\\!]+")
_NUMBER = re.compile(rb"-?[0-9.]+")
_DIGIT = re.compile(rb"[0-9]")


def binary_object(head: bytes) -> Content | None:
    """What a binary Kaldi object is; None if it is text."""
    if head.startswith(_FST_MAGIC):
        header = _FST_HEADER.match(head)
        if header is None:
            raise Unknown("the header of its FST is cut off or damaged")
        if b"lattice" in header[2]:
            return Content(Kind.LATTICES, "binary, compact" if b"compact" in header[2] else "binary")
        return Content(Kind.GRAPHS, f"binary, {header[1].decode()}, {header[2].decode()} arcs")
    if not head.startswith(b"\0B"):
        return None
    for start, content in _OBJECTS.items():
        if head.startswith(start):
            return content
    if head.startswith((b"\0BFV ", b"\0BDV ")):
        raise Unknown("it holds Kaldi vectors, which torchext does not read")
    raise Unknown("it is cut off, or holds a kind of binary Kaldi object that torchext does not read")


def _mostly(test: Callable[[Sequence[bytes]], object], lines: Lines) -> bool:
    """Some lines may fail, so that a damaged file is still known and its reader can name the fault."""
    return 2 * sum(bool(test(line)) for line in lines) > len(lines)


def _is_fst_line(line: Sequence[bytes]) -> bool:
    return _FST_LINE.fullmatch(b" ".join(line)) is not None


def _is_scp_line(line: Sequence[bytes]) -> bool:
    # A path may have a space or two, and a command any number.
    plausible = line[0] != b"|" and (len(line) < 6 or line[-1].endswith(b"|") or b":" in line[-1])
    return plausible and _TARGET.fullmatch(b" ".join(line[1:])[-256:]) is not None


def _fst_table(lines: Lines) -> Kind:
    """Only a lattice has commas in its weights or three fields on an arc, and only a graph a lone cost."""
    if any(b"," in line[-1] or len(line) == 3 for line in lines):
        return Kind.LATTICES
    return Kind.GRAPHS if any(len(line) in (2, 5) for line in lines) else Kind.LATTICES


def _is_transprob(line: Sequence[bytes]) -> bool:
    return len(line) > 2 and line[1].isdigit() and len(line) - 2 == (int(line[1][:9]) + 1) ** 2


def _numeric_text(lines: Lines, raw: list[bytes]) -> Content | None:
    """Text FSTs, transition matrices, symbol tables and alignments."""
    numeric = [line for line in lines if _is_fst_line(line)]
    has_arcs = any(len(line) > 2 for line in numeric)
    has_gaps = any(not line.strip() for line in raw)
    # A lone number may be a key or a final state. Kaldi puts a space after a key, and a gap after an entry.
    keyed = len(lines[0]) == 1 and (has_gaps or raw[0].endswith(b" ") or not lines[0][0].isdigit())
    if keyed and has_gaps and not numeric and all(len(line) == 1 for line in lines):
        return Content(Kind.LATTICES)
    if numeric and keyed and _mostly(lambda line: len(line) == 1 or _is_fst_line(line), lines):
        return Content(_fst_table(numeric))
    if has_arcs and _mostly(lambda line: len(line) != 3 and _is_fst_line(line), lines):
        return Content(Kind.FST)
    if _mostly(lambda line: _is_transprob(line) and not b"".join(line[1:]).isdigit(), lines):
        return Content(Kind.TRANSPROB)
    if _mostly(lambda line: len(line) == 2 and line[1].isdigit(), lines):
        ids = [line[-1] for line in lines]
        if len(set(ids)) == len(ids) and (ids[0] == b"0" or not _DIGIT.search(lines[0][0])):
            return Content(Kind.SYMBOLS)
    filled = [line for line in lines if len(line) > 1]
    if _mostly(lambda line: _mostly(lambda field: field[0].isdigit(), [[x] for x in line[1:33]]), filled):
        return Content(Kind.ALIGNMENTS)
    return None


def _word_lists(lines: Lines) -> Kind | None:
    """Files of names, which have no syntax to know them by. Prose must fail every rule."""
    firsts, rest = [line[0] for line in lines], [field for line in lines for field in line[1:]]
    unique = len(set(firsts)) == len(firsts)
    if (
        unique
        and len(lines) > 2
        and all(len(line) <= 2 and all(map(_NAME.fullmatch, line)) for line in lines)
    ):
        if not rest:
            return Kind.NAMES
        if len(rest) < len(lines) or all(re.search(rb"[-+]", name) for name in rest):
            return Kind.TIED_LIST
    if unique and all(len(line) > 2 for line in lines):
        senones = [[field] for line in lines for field in line[2:]]
        numbered = _mostly(lambda field: _DIGIT.search(field[0]), senones)
        if numbered and len(lines) > 1 and not {line[1] for line in lines} & {field for [field] in senones}:
            return Kind.TYING
    if rest and unique and all(_DIGIT.search(key) for key in firsts):
        return Kind.TRANSCRIPTS
    short = _mostly(
        lambda line: (
            len(line) > 1 and all(len(phone) <= 4 and not _NUMBER.fullmatch(phone) for phone in line[1:])
        ),
        lines,
    )
    if (
        short
        and len(lines) > 1
        and 2 * len(set(firsts)) > len(firsts)
        and 4 * len(set(rest)) <= 3 * len(rest)
    ):
        return Kind.LEXICON
    return None


def _text(head: bytes, whole: bool) -> Content:
    raw = head.replace(b"\r\r\n", b"\n").splitlines()[:_MOST_LINES]
    if not whole and len(raw) > 1:
        raw.pop()
    lines = [fields for line in raw if (fields := line.removeprefix(codecs.BOM_UTF8).split())]
    if not lines:
        raise Unknown("it holds only white space")
    if lines[0][0] == b"#!MLF!#":
        return Content(Kind.MLF)
    statements = [line for line in lines if not line[0].startswith((b"#", b";;;"))] or lines
    if b"=" in statements[0][0] and any(_SLF_FIELD.search(b" ".join(line)) for line in statements):
        return Content(Kind.SLF)
    if matrix := _MATRIX.match(head):
        if b"] [" in b" ".join(lines[0]):
            raise Unknown("it holds Kaldi posteriors, which torchext does not read")
        return Content(Kind.MATRICES, bare=matrix["key"] is None)
    if b"\0" in head:
        raise Unknown("it is binary, and in no format that torchext reads")
    if _mostly(_is_scp_line, lines):
        return Content(None)
    if content := _numeric_text(lines, raw):
        return content
    if kind := _word_lists(statements):
        return Content(kind)
    raise Unknown("it is text, and in no format that torchext knows by its content; --kind can name one")


def classify(head: bytes, whole: bool) -> Content:
    """`whole` says that `head` is all of the file."""
    if not head:
        raise Unknown("it is empty")
    for start, what in _FOREIGN.items():
        if head.startswith(start):
            raise Unknown(f"it is {what}")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _plain(head.decode("utf-16", "ignore").encode(), whole)._replace(encoding="UTF-16 text")
    return _plain(head, whole)


def _plain(head: bytes, whole: bool) -> Content:
    head = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if head.removeprefix(b"\0B").startswith(b"<TransitionModel>"):
        return Content(Kind.MODEL, "binary" if head.startswith(b"\0") else "text")
    if re.match(rb"~[a-z][\s\"<]|<BEGINHMM>", head, re.IGNORECASE):
        return Content(Kind.MMF, "binary" if b"\0" in head else "text")
    if content := binary_object(head):
        return content._replace(kind=Kind.FST) if content.kind is Kind.GRAPHS else content._replace(bare=True)
    if (key := _KEY.match(head)) and (content := binary_object(head[key.end() :])):
        return content
    return _text(head, whole)


def classify_object(head: bytes) -> Content:
    """What an scp's line points to."""
    if content := binary_object(head):
        return content
    first = head.splitlines()[0].split() if head else []
    if first and (b"\t" in head.splitlines()[0] or len(first) in (4, 5)) and _is_fst_line(first):
        return Content(Kind.GRAPHS)
    content = classify(b"key " + head, whole=False)
    if content.kind is Kind.SYMBOLS:
        return Content(Kind.ALIGNMENTS)
    if content.kind not in TABLES:
        raise Unknown("what it lists is not a lattice, an alignment, a matrix or a graph")
    return content
