"""Reads a folder of features and transcripts. docs/lattice-free-demo.md gives its layout."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from torchext import FormatError
from torchext.demo._corpus import require
from torchext.demo._kaldi import _features
from torchext.io import read_matrices, read_text


class Utterance(NamedTuple):
    key: str
    #: `[frames, D]`, float32
    features: Tensor
    words: list[str]


def read_part(folder: Path, part: str, width: int | None = None) -> list[Utterance]:
    """The utterances of `train` or `dev`. All have `width` features a frame, or as many as the first."""
    if not folder.is_dir():
        raise FileNotFoundError(f"--data: {folder} is not a folder")
    features, text = _features(folder, part), f"{part}/text"
    require(folder, [features, text], "a lattice-free")
    transcripts = dict(read_text(folder / text))
    items = []
    for key, matrix in read_matrices(folder / features):
        if key not in transcripts:
            raise FormatError(f"{folder / text}: expected a line for every utterance, found none for {key!r}")
        if not matrix.numel():
            print(f"skipped {key}: it has no features")
            continue
        width = width or matrix.shape[1]
        if matrix.shape[1] != width:
            raise ValueError(f"expected {width} features a frame, got {matrix.shape[1]} in {key!r}")
        if not matrix.isfinite().all():
            raise ValueError(f"expected finite features, got NaN or infinity in {key!r}")
        items.append(Utterance(key, matrix.float(), transcripts[key]))
    if not items:
        raise ValueError(f"{folder / part} holds no utterance")
    return items
