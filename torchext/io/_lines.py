"""The one reader of text: a file's lines, however it was saved, with limits that hold before memory is spent.

Without an `encoding`, words are bytes, as in Kaldi: what is not UTF-8 passes through as lone surrogates. With
one, the file must be valid in it. A byte order mark overrides both.
"""

import codecs
from collections.abc import Callable, Generator, Iterator
from functools import partial

import webencodings

from torchext.io._streams import GZIP_ERRORS, Origin, Stream, gzip_problem
from torchext.structures import FormatError

_READ_BYTES = 1 << 18
_MOST_LINE_BYTES = 1 << 20
# Plain text may hold a whole book on one line.
_MOST_TEXT_LINE_BYTES = 1 << 24
_MOST_BLANK_BYTES = 1 << 20


class Undecodable(FormatError):
    """A line that is not valid in the file's encoding."""


def decode(text: bytes) -> str:
    """A key or a word, from which `encode` gives the same bytes back."""
    return text.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def words(line: bytes) -> list[str]:
    """Splits at ASCII white space alone, as Kaldi does."""
    return [word.decode("utf-8", "surrogateescape") for word in line.split()]


def where(name: str, line: int, key: str | None = None) -> str:
    return f"{name}, line {line}" if key is None else f"{name}, key {key!r}, line {line}"


def shown(text: str) -> str:
    """Text from a file, short enough for a message."""
    return repr(text if len(text) <= 64 else text[:64] + "...")


def _codec(encoding: str) -> webencodings.Encoding:
    try:
        # Unlike `lookup`, this also refuses codecs such as base64, which give no text.
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"encoding: expected a name such as utf-8 or cp1252, got {encoding!r}") from None
    return webencodings.Encoding(encoding, codecs.lookup(encoding))


def _pieces(stream: Stream, encoding: str | None) -> Iterator[bytes]:
    """The stream's text in UTF-8, up to any fault in it."""
    raw = iter(partial(stream.read, _READ_BYTES), b"")
    errors = "surrogateescape" if encoding is None else "strict"
    try:
        yield from map(encode, webencodings.iter_decode(raw, _codec(encoding or "utf-8"), errors)[0])
    except UnicodeDecodeError as error:
        yield encode(error.object[: error.start].decode(error.encoding, "replace"))
        raise


def _raw_blocks(origin: Origin, encoding: str | None, longest: int) -> Iterator[bytes]:
    """Pieces of a file that end with a line, unless that is too long."""
    with origin.open() as stream:
        rest = bytearray()
        for piece in _pieces(stream, encoding):
            # A CR at the very end may be the start of a CRLF.
            end = max(piece.rfind(b"\n"), piece.rstrip(b"\r").rfind(b"\r")) + 1
            if end or len(rest) > longest:
                yield bytes(rest) + piece[:end]
                rest.clear()
            rest += piece[end:]
        if rest:
            yield bytes(rest)


def blocks(
    origin: Origin, encoding: str | None = None, longest: int = _MOST_LINE_BYTES
) -> Generator[tuple[int, bytes], None, None]:
    """Yields runs of whole lines in UTF-8, each ending in a plain LF, with the number of the first."""
    line, blank = 1, 0
    try:
        for block in _raw_blocks(origin, encoding, longest):
            blank = blank + len(block) if block.isspace() else 0
            if b"\r" in block:
                # Converting a file to CRLF twice leaves CR CR LF.
                block = block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if not block.isascii():
                # Files that were joined have their marks at the starts of later lines.
                block = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
            if not block.endswith(b"\n"):
                block += b"\n"
            problem = None
            if (zero := block.find(b"\0")) >= 0:
                problem = "expected text, but the file holds binary data, or UTF-16 without a byte order mark"
                block = block[: block.rfind(b"\n", 0, zero) + 1]
            elif block.find(b"\n") > longest:
                problem, block = f"a line of more than {longest} bytes", b""
            elif blank > _MOST_BLANK_BYTES:
                problem, block = f"more than {_MOST_BLANK_BYTES} bytes of white space in a row", b""
            yield line, block
            line += block.count(b"\n")
            if problem is not None:
                raise FormatError(f"{where(origin.name, line)}: {problem}")
    except UnicodeError as error:
        name = getattr(error, "encoding", "charmap")
        # Python calls every codec of one byte a letter "charmap".
        name = str(encoding if name == "charmap" else name).upper()
        reason = getattr(error, "reason", error)
        raise Undecodable(f"{where(origin.name, line)}: the text is not {name} ({reason})") from None
    except GZIP_ERRORS as error:
        raise FormatError(f"{where(origin.name, line)}: {gzip_problem(error)}") from None


def lines(origin: Origin, encoding: str | None = None) -> Iterator[tuple[int, bytes]]:
    """Yields the number and the bytes of each line that is not blank."""
    for first, block in blocks(origin, encoding):
        if block.isspace():
            continue
        for number, line in enumerate(block.split(b"\n"), first):
            if line and not line.isspace():
                yield number, line


def text_lines(origin: Origin, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yields the number and the text of every line, blank ones too, without its ending."""
    for first, block in blocks(origin, encoding, _MOST_TEXT_LINE_BYTES):
        yield from enumerate(decode(block).split("\n")[:-1], first)


class Text:
    """A file's `blocks` for a native parser: `with Text(origin) as text, Parser(text) as parser`."""

    gzipped = False
    seek: Callable[[int], object] | None = None

    def __init__(self, origin: Origin, encoding: str | None = None) -> None:
        self.name = origin.name
        self._blocks = blocks(origin, encoding)

    def read(self, size: int, /) -> bytes:
        """Whole lines, whatever the size."""
        return next((block for _, block in self._blocks if block), b"")

    def __enter__(self) -> "Text":
        return self

    def __exit__(self, *details: object) -> None:
        self._blocks.close()
