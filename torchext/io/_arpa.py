"""ARPA language models. csrc/io/arpa parses them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torchext.io._lines import Text, decode
from torchext.io._parser import Parser
from torchext.io._sources import Path, single
from torchext.io._streams import Origin, Readable, Stream
from torchext.structures import FormatError
from torchext.structures.language_model import LanguageModel, NGrams

_XZ_START = b"\xfd7zXZ\0"
# What is often given in place of an ARPA file, by its first bytes.
_OTHER_FILES = {
    b"mmap lm http": "a KenLM binary. Use the ARPA file from which build_binary made it",
    b"Trie Language Model": "a Sphinx binary. Convert it with sphinx_lm_convert -ofmt arpa",
    b"\0B<ConstArpaLm>": "Kaldi's G.carpa. Use the ARPA file from which it was made",
    b"\xd6\xfd\xb2\x7e": "an OpenFst file. Use the ARPA file from which it was made",
    b"BZh": "bzip2. Unpack it first",
    b"PK\3\4": "a zip file. Unpack it first",
    b"\x28\xb5\x2f\xfd": "Zstandard. Unpack it first",
}


@contextmanager
def _without_xz(stream: Stream) -> Iterator[Stream]:
    import lzma  # Some builds of Python lack it.

    def read(size: int) -> bytes:
        try:
            return file.read(size)
        except (EOFError, lzma.LZMAError) as error:
            raise FormatError(f"{stream.name}: the xz stream is damaged or cut off ({error})") from None

    packed: Any = stream
    with lzma.LZMAFile(packed) as file:
        yield Stream(stream.name, read)


@dataclass(frozen=True)
class _Unpacked:
    """An origin with xz undone too."""

    origin: Origin

    @property
    def name(self) -> str:
        return self.origin.name

    @contextmanager
    def open(self) -> Iterator[Stream]:
        with ExitStack() as opened:
            stream = opened.enter_context(self.origin.open())
            if stream.look_ahead(len(_XZ_START))[0] == _XZ_START:
                stream = opened.enter_context(_without_xz(stream))
            head, _ = stream.look_ahead(max(map(len, _OTHER_FILES)))
            for start, other in _OTHER_FILES.items():
                if head.startswith(start):
                    raise FormatError(f"{self.name}: expected an ARPA file, got {other}")
            yield stream


def read_arpa(
    path: Path | Readable, *, encoding: str | None = None, allow_commands: bool = False
) -> LanguageModel:
    """Reads an n-gram language model of up to 2^30 n-grams, 2^24 words and order 64.

    Args:
        path: An ARPA file: plain, gzip or xz.
        encoding: As for `read_text`.
        allow_commands: Whether `path` may be a shell command.
    """
    with Text(_Unpacked(single(path, allow_commands)), encoding) as text, Parser(text) as parser:
        found = parser.read("arpa")
    words = decode(found["spellings"]).split("\n")[:-1]
    return LanguageModel(found["order"], words, NGrams._make(found[name] for name in NGrams._fields))
