"""Reads a Kaldi-style folder. docs/demo.md gives its layout."""

from pathlib import Path

from torchext import FormatError
from torchext.data import LatticeDataset
from torchext.decode import DecodingGraph
from torchext.demo._corpus import Corpus, read_transcripts, require
from torchext.io import TransitionModel, read_decoding_graph, read_symbols, read_text, read_transition_model
from torchext.structures.decoding_graph import DecodingTables

_PARTS = ("train", "dev")


def read_kaldi(folder: Path, graph_file: Path | None = None, fresh_lattices: bool = False) -> Corpus:
    features = [_features(folder, part) for part in _PARTS]
    patterns = ["ali.*"] if fresh_lattices else ["lat.*", "ali.*"]
    archives = [f"{part}/{pattern}" for part in _PARTS for pattern in patterns]
    require(folder, ["final.mdl", "words.txt", *features, *archives, "dev/text"], "a Kaldi")
    if graph_file is None and (folder / "HCLG.fst").exists():
        graph_file = folder / "HCLG.fst"
    if graph_file is None and fresh_lattices:
        raise FileNotFoundError(f"--fresh-lattices: {folder} has no HCLG.fst, so name a graph with --graph")
    if graph_file is not None and not graph_file.is_file():
        raise FileNotFoundError(f"--graph: {graph_file} is not a file")
    model = read_transition_model(folder / "final.mdl")
    symbols = read_symbols(folder / "words.txt")
    graph = None if graph_file is None else _graph(graph_file, model, symbols)
    train, dev = (_dataset(folder / name, model, fresh_lattices) for name in features)
    return Corpus(
        train,
        dev,
        model.num_pdfs,
        read_transcripts(folder / "dev/text", dev.keys),
        symbols,
        folder / "dev/text",
        _silence_phones(folder / "silence.csl"),
        graph=graph,
        graph_file=graph_file,
    )


def _graph(path: Path, model: TransitionModel, symbols: list[str]) -> DecodingGraph:
    """Refuses at once what the first decoding would show only after training."""
    graph = read_decoding_graph(path, model)
    tables = DecodingTables(*graph.tensors())
    if not graph.num_pdfs or not tables.finals.isfinite().any():
        raise FormatError(
            f"{path}: expected a graph with arcs that take frames and a final state, got {graph}"
        )
    for word in tables.words[tables.words != 0].unique().tolist():
        if word >= len(symbols) or not symbols[word]:
            raise FormatError(f"{path} has word {word}, which words.txt lacks")
    return graph


def _features(folder: Path, part: str) -> str:
    return f"{part}/feats.scp" if (folder / part / "feats.scp").exists() else f"{part}/feats.ark"


def _dataset(features: Path, model: TransitionModel, fresh_lattices: bool) -> LatticeDataset:
    lattices, alignments = (sorted(features.parent.glob(pattern)) for pattern in ("lat.*", "ali.*"))
    dataset = LatticeDataset(features, None if fresh_lattices else lattices, alignments, model)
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
