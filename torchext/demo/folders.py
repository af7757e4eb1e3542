"""The folders that the speech demos train on. Their pages in docs/ give the layouts."""

from pathlib import Path

from torchext.demo._corpus import Corpus
from torchext.demo._htk import read_htk
from torchext.demo._kaldi import read_kaldi
from torchext.demo._transcribed import Utterance, read_part

__all__ = ["SHIPPED", "Corpus", "Utterance", "read_corpus", "read_part"]

#: The corpus in the package.
SHIPPED = Path(__file__).parent / "corpus"


def read_corpus(folder: Path) -> Corpus:
    """A Kaldi or an HTK folder, told apart by its content."""
    if not folder.is_dir():
        raise FileNotFoundError(f"--data: {folder} is not a folder")
    if any((folder / name).exists() for name in ("final.mdl", "train/feats.ark", "train/feats.scp")):
        return read_kaldi(folder)
    if (folder / "hmmdefs").exists() or any(folder.glob("*.mlf")):
        return read_htk(folder)
    raise FileNotFoundError(
        f"--data: {folder} is neither a Kaldi folder (final.mdl, words.txt, train/, dev/) nor an HTK one "
        "(hmmdefs, states.mlf, KEY.lat, KEY.npy). docs/demo.md describes both"
    )
