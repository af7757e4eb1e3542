"""What the demo needs from a folder of training data, whichever toolkit made it."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchext import FormatError
from torchext.data import LatticeDataset, WordLatticeDataset
from torchext.decode import DecodingGraph
from torchext.io import read_text

Dataset = LatticeDataset | WordLatticeDataset


@dataclass
class Corpus:
    train: Dataset
    dev: Dataset
    num_pdfs: int
    #: What was said, for each held-out key.
    transcripts: Mapping[str, list[str]]
    #: How the word ids of the held-out lattices and of the graph are spelt; "" is no word.
    spellings: Sequence[str]
    transcript_file: Path
    silence_phones: Sequence[int] = ()
    acoustic_scale: float = 0.1
    word_penalty: float = 0.0
    #: For decoding, and where it came from.
    graph: DecodingGraph | None = None
    graph_file: Path | None = None
    #: Features a frame.
    width: int = field(init=False)

    def __post_init__(self) -> None:
        firsts: list[Any] = [self.train[0], self.dev[0]]
        self.width, got = (first.features.shape[1] for first in firsts)
        if got != self.width:
            raise ValueError(f"expected {self.width} held-out features a frame, as in training, got {got}")

    def fingerprint(self) -> str:
        """Tells corpora apart wherever they lie: by all keys and lengths, and each part's first utterance."""
        digest = hashlib.sha256(repr((self.num_pdfs, list(self.silence_phones), self.word_penalty)).encode())
        for part in (self.train, self.dev):
            first: Any = part[0]
            edges = None if first.lattice is None else first.lattice.num_edges
            digest.update(ascii((part.keys, part.lengths, edges)).encode())
            digest.update(first.features.half().numpy().tobytes() + first.alignment.pdfs.numpy().tobytes())
        return f"{len(self.train)} + {len(self.dev)} utterances, {digest.hexdigest()[:12]}"

    def graph_fingerprint(self) -> str:
        """The same for the graph: by its file's bytes."""
        assert self.graph_file is not None
        digest = hashlib.sha256()
        with self.graph_file.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()[:12]

    def spell(self, key: str, ids: Sequence[int]) -> list[str]:
        if unknown := [word for word in ids if word >= len(self.spellings)]:
            raise FormatError(f"the best path of {key!r} has word {unknown[0]}, which words.txt lacks")
        return [self.spellings[word] for word in ids if word and self.spellings[word]]


def require(folder: Path, patterns: Iterable[str], toolkit: str) -> None:
    if missing := [pattern for pattern in patterns if not any(folder.glob(pattern))]:
        raise FileNotFoundError(f"{folder} lacks {', '.join(missing)}, which {toolkit} folder needs")


def read_transcripts(path: Path, keys: Iterable[str]) -> dict[str, list[str]]:
    """Reads `key word word ...` lines, which must cover the keys."""
    transcripts = dict(read_text(path))
    for key in keys:
        if key not in transcripts:
            raise FormatError(f"{path}: expected a line for every held-out utterance, found none for {key!r}")
    return transcripts
