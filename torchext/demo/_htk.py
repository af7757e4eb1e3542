"""Reads an HTK-style folder. docs/demo.md gives its layout."""

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from torchext import Alignment, HmmSet
from torchext.data import WordLatticeDataset
from torchext.demo._corpus import Corpus, read_transcripts, require
from torchext.io import read_hmms, read_mlf, read_mlf_lattices, read_text

_LATTICE_ENDINGS = (".lat", ".lat.gz", ".slf", ".slf.gz")
_NOT_WORDS = {"<s>", "</s>", "sent-start", "sent-end", "sil", "sp"}
_HELD_OUT_EVERY = 10


class Files(NamedTuple):
    features: Path
    lattice: Path
    alignment: Alignment


def read_htk(folder: Path) -> Corpus:
    require(folder, ["hmmdefs", "*.mlf"], "an HTK")

    def optional(name: str) -> Path | None:
        return folder / name if (folder / name).exists() else None

    models = [path for path in (optional("macros"), folder / "hmmdefs") if path]
    hmms = read_hmms(models, tied_list=optional("tiedlist"), state_list=optional("state.list"))
    mlf = _choose_mlf(folder)
    files = _find_files(folder, mlf, dict(read_mlf(mlf, hmms)))
    held_out = _held_out(optional("dev.list"), list(files))
    parts = [key for key in files if key not in held_out], [key for key in files if key in held_out]
    train, dev = (_dataset({key: files[key] for key in keys}, hmms) if keys else () for keys in parts)
    if not train or not dev:
        raise ValueError(
            f"{folder}: expected utterances to train on and to hold out, got {len(train)} and {len(dev)}"
        )

    if text := optional("text"):
        said = read_transcripts(text, dev.keys)
    else:
        references = ((key, path) for key, path in read_mlf_lattices(mlf, hmms) if key in held_out)
        said = {key: [path.symbols[word] for word in path.words.tolist()] for key, path in references}
    transcripts = {key: list(filter(_is_word, said[key])) for key in dev.keys}
    if not any(transcripts.values()):
        raise ValueError(
            f"{text or mlf} has no words for the held-out utterances: list them in {folder / 'text'}"
        )

    # HTK weighs the language model where torchext weighs the acoustics. A lattice without lmscale has its
    # language model's scores scaled already, as HVite writes them by default.
    first: Any = train[0].lattice
    header = first.header
    lm_scale = float(header.get("lmscale") or 1)
    return Corpus(
        train,
        dev,
        hmms.num_pdfs,
        transcripts,
        [word * _is_word(word) for word in dev.symbols],
        text or mlf,
        acoustic_scale=float(header.get("acscale") or 1) / lm_scale,
        word_penalty=float(header.get("wdpenalty", 0)) / lm_scale,
    )


def _is_word(spelling: str) -> bool:
    """False for silence and for the marks at a sentence's ends, which error rates leave out."""
    return not spelling.startswith("!") and spelling.lower() not in _NOT_WORDS


def _choose_mlf(folder: Path) -> Path:
    found = sorted(folder.glob("states.mlf")) or sorted(folder.glob("*.mlf"))
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise ValueError(f"{folder} has several MLFs ({names}): name the state alignments states.mlf")
    return found[0]


def _find_files(folder: Path, mlf: Path, alignments: dict[str, Alignment]) -> dict[str, Files]:
    """The utterances of the MLF that have features and a lattice, sorted by key."""
    features: dict[str, Path] = {}
    lattices: dict[str, Path] = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix == ".npy":
            found, key = features, path.stem if path.stem in alignments else Path(path.stem).stem
        elif path.name.endswith(_LATTICE_ENDINGS):
            found, key = lattices, Path(path.name.removesuffix(".gz")).stem
        else:
            continue
        if key in alignments and found.setdefault(key, path) != path:
            raise ValueError(f"expected one such file for {key!r}, got {found[key]} and {path}")
    files = {
        key: Files(features[key], lattices[key], alignments[key])
        for key in sorted(features.keys() & lattices)
    }
    if len(files) < max(len(alignments), 1):
        problem = (
            f"of the {len(alignments)} utterances in {mlf}, {len(features)} have features (KEY.npy), "
            f"{len(lattices)} a lattice (KEY.lat) and {len(files)} both"
        )
        if not files:
            raise FileNotFoundError(problem)
        warnings.warn(f"{problem}; the others are skipped", stacklevel=2)
    return files


def _held_out(dev_list: Path | None, keys: list[str]) -> Collection[str]:
    return set(keys[::_HELD_OUT_EVERY]) if dev_list is None else dict(read_text(dev_list))


def _dataset(files: dict[str, Files], hmms: HmmSet) -> WordLatticeDataset:
    features, lattices, alignments = (
        dict(zip(files, column, strict=True)) for column in zip(*files.values(), strict=True)
    )
    return WordLatticeDataset(features, lattices, alignments, hmms)
