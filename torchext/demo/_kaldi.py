"""Reads a Kaldi-style folder. docs/demo.md gives its layout."""

from pathlib import Path

from torchext import FormatError
from torchext.data import LatticeDataset
from torchext.demo._corpus import Corpus, read_transcripts, require
from torchext.io import TransitionModel, read_symbols, read_text, read_transition_model

_PARTS = [f"{part}/{name}" for part in ("train", "dev") for name in ("lat.*", "ali.*")]


def read_kaldi(folder: Path) -> Corpus:
    features = [_features(folder, part) for part in ("train", "dev")]
    require(folder, ["final.mdl", "words.txt", *features, *_PARTS, "dev/text"], "a Kaldi")
    model = read_transition_model(folder / "final.mdl")
    train, dev = (_dataset(folder / name, model) for name in features)
    return Corpus(
        train,
        dev,
        model.num_pdfs,
        read_transcripts(folder / "dev/text", dev.keys),
        read_symbols(folder / "words.txt"),
        folder / "dev/text",
        _silence_phones(folder / "silence.csl"),
    )


def _features(folder: Path, part: str) -> str:
    return f"{part}/feats.scp" if (folder / part / "feats.scp").exists() else f"{part}/feats.ark"


def _dataset(features: Path, model: TransitionModel) -> LatticeDataset:
    lattices, alignments = (sorted(features.parent.glob(pattern)) for pattern in ("lat.*", "ali.*"))
    dataset = LatticeDataset(features, lattices, alignments, model)
    if not len(dataset):
        raise ValueError(f"{features.parent} holds no utterance")
    return dataset


def _silence_phones(path: Path) -> list[int]:
    if not path.exists():
        return []
    phones = [
        phone for first, rest in read_text(path) for field in (first, *rest) for phone in field.split(":")
    ]
    if not all(phone.isdecimal() for phone in phones):
        raise FormatError(f"{path}: expected phone ids separated by colons, got {':'.join(phones)!r}")
    return [int(phone) for phone in phones]
