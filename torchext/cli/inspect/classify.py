"""Tells a file's kind from its first bytes."""

import re
import struct
from contextlib import suppress
from io import BytesIO

from torchext.cli.inspect.evidence import Lines, has_runs, text_content
from torchext.cli.inspect.kinds import TABLES, Content, Kind, Unclear, Unknown
from torchext.io import read_alignments
from torchext.io._lines import Undecodable, blocks
from torchext.io._streams import FileObject
from torchext.structures import FormatError

#: How much of a file is looked at.
HEAD_BYTES = 1 << 16

_FST_MAGIC = b"\xd6\xfd\xb2\x7e"
_FST_HEADER = re.compile(_FST_MAGIC + rb".\0\0\0(\w+).\0\0\0([A-Za-z0-9_]+)", re.DOTALL)
_MATRICES = {b"\0BFM ": "binary", b"\0BDM ": "binary, float64", b"\0BCM": "binary, compressed"}
# Kaldi writes each number of a list after its size.
_NUMBERS = re.compile(rb"\0B((?:\x04.{4})+)", re.DOTALL)
_FOREIGN = {
    b"\x93NUMPY": "a NumPy array",
    b"PK\3\4": "a zip archive, such as a PyTorch checkpoint",
    b"BZh9": "compressed with bzip2: unpack it first",
    b"\xfd7zXZ": "compressed with xz: unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it first",
    b"\x1f\x8b": "gzipped twice: unpack it first",
    b"RIFF": "audio",
    b"fLaC": "audio",
    b"NIST_1A": "audio",
    b"version https://git-lfs": "a Git LFS pointer: fetch the file first",
}
_WITH_SYNTAX = (Kind.LATTICES, Kind.ALIGNMENTS, Kind.MATRICES, Kind.GRAPHS, Kind.FST, Kind.SLF, Kind.MLF)
_KEY = re.compile(rb"\s*[^\0- ]+[ \t]")
_MODEL = re.compile(rb"\s*(?:\0B)?<TransitionModel>")
_MMF = re.compile(rb"\s*(?:~[a-z]\s*[\"<:]|~[a-z] \S+\s+[<~]|<BEGINHMM>)", re.IGNORECASE)


def _require_vector(head: bytes) -> None:
    """Kaldi's posteriors, nested lists and single numbers all begin as a list of integers does."""
    found = _NUMBERS.match(head)
    if found is None:
        return
    size, *numbers = (number for (number,) in struct.iter_unpack("<xi", found[1]))
    if len(numbers) > size >= 0:
        # A frame of posteriors is a count, and that many pairs of an id and a float.
        place = frames = 0
        while place < len(numbers) and numbers[place] >= 0:
            place, frames = place + 1 + 2 * numbers[place], frames + 1
        floats = any(abs(number) >= 1 << 23 for number in numbers)
        if floats and (frames == size or found.end() + 5 > len(head)):
            raise Unknown("it holds Kaldi posteriors, which torchext does not read")
        raise Unknown("it holds nested lists of numbers, which torchext does not read")
    if size and not numbers and _KEY.match(head, found.end()):
        raise Unknown("it holds a number for each key, which torchext does not read")


def _binary_object(head: bytes) -> Content | None:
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
    for start, encoding in _MATRICES.items():
        if head.startswith(start):
            return Content(Kind.MATRICES, encoding)
    if head.startswith(b"\0B\4"):
        _require_vector(head)
        vectors = []
        with suppress(FormatError):
            for _, item in read_alignments(BytesIO(b"key " + head)):
                vectors.append(item.pdfs.tolist())
        return Content(Kind.ALIGNMENTS if has_runs(vectors) else Kind.INTEGERS, "binary")
    if head.startswith((b"\0BFV ", b"\0BDV ")):
        raise Unknown("it holds Kaldi vectors, which torchext does not read")
    raise Unknown("it is cut off, or holds a kind of binary Kaldi object that torchext does not read")


def _as_text(head: bytes) -> tuple[bytes, bool]:
    """The lines as the readers see them, and whether binary data follows them."""
    text = bytearray()
    try:
        for _, block in blocks(FileObject(BytesIO(head))):
            text += block
    except FormatError as error:
        # The head may end inside a character.
        return bytes(text), not (isinstance(error, Undecodable) and text)
    return bytes(text), False


def _split(text: bytes, whole: bool) -> Lines:
    lines = [line.split() for line in text.splitlines()]
    return lines if whole or len(lines) < 2 else lines[:-1]


def classify(head: bytes) -> Content:
    """`head` is a file's first HEAD_BYTES, or all of it."""
    if not head:
        raise Unknown("it is empty")
    for start, what in _FOREIGN.items():
        if head.startswith(start):
            raise Unknown(f"it is {what}")
    text, binary = _as_text(head)
    for pattern, kind in ((_MODEL, Kind.MODEL), (_MMF, Kind.MMF)):
        if pattern.match(head if binary else text):
            return Content(kind, "binary" if binary else "text")
    if content := _binary_object(head):
        return content._replace(kind=Kind.FST) if content.kind is Kind.GRAPHS else content._replace(bare=True)
    if (key := _KEY.match(head)) and (content := _binary_object(head[key.end() :])):
        return content
    if not (binary or text.strip()):
        raise Unclear("it holds only white space")
    whole = len(head) < HEAD_BYTES
    content = text_content(_split(text, whole), whole)
    # Text that turns into binary data is a damaged file only if it has a syntax.
    if content and (not binary or content.kind in _WITH_SYNTAX):
        return content
    if binary:
        raise Unknown("cannot tell what it is: it is binary, and in no format that torchext reads")
    raise Unclear(
        "cannot tell what it is: it is text, and in no format that torchext knows by its content; "
        "--kind can name one"
    )


def classify_object(head: bytes, at_start: bool) -> Content:
    """What an scp's line points to. `at_start` says that the line has no offset."""
    if content := _binary_object(head):
        return content
    if at_start:
        with suppress(Unclear):
            # If it is an archive, the reader will say that the line lacks an offset.
            content = classify(head)
            if content.kind in TABLES:
                return content
    lines = _split(_as_text(head)[0], whole=False) or [[]]
    # A lattice starts on the line after its key. So does a graph in an archive, but not in a file of its own.
    for keyed in ([[b"key", *lines[0]], *lines[1:]], [[b"key"], *lines]):
        content = text_content(keyed, whole=False)
        if content is not None and content.kind in TABLES:
            return content
    raise Unknown("what it lists is not a lattice, an alignment, a matrix or a graph")
