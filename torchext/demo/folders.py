"""The folders that the speech demos train on. Their pages in docs/ give the layouts."""

from pathlib import Path

from torchext.demo._corpus import Corpus
from torchext.demo._htk import read_htk
from torchext.demo._kaldi import read_kaldi
from torchext.demo._transcribed import Utterance, read_part

__all__ = ["SHIPPED", "Corpus", "Utterance", "read_corpus", "read_part"]

#: The corpus in the package.
SHIPPED = Path(__file__).parent / "corpus"


def read_corpus(folder: Path, graph_file: Path | None = None, fresh_lattices: bool = False) -> Corpus:
    """A Kaldi or an HTK folder, told apart by its content.

    Args:
        graph_file: a Kaldi folder's decoding graph. By default its `HCLG.fst`, if it has one.
        fresh_lattices: whether lattices will be made from that graph, so that none are read.
    """
    if not folder.is_dir():
        raise FileNotFoundError(f"--data: {folder} is not a folder")
    if any((folder / name).exists() for name in ("final.mdl", "train/feats.ark", "train/feats.scp")):
        return read_kaldi(folder, graph_file, fresh_lattices)
    if (folder / "hmmdefs").exists() or any(folder.glob("*.mlf")):
        if graph_file is not None or fresh_lattices:
            raise ValueError(f"--graph and --fresh-lattices need a Kaldi folder, and {folder} is an HTK one")
        return read_htk(folder)
    raise FileNotFoundError(
        f"--data: {folder} is neither a Kaldi folder (final.mdl, words.txt, train/, dev/) nor an HTK one "
        "(hmmdefs, states.mlf, KEY.lat, KEY.npy). docs/demo.md describes both"
    )
