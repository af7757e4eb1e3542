"""The files that the manual's examples name."""

import gzip
import shutil
from itertools import islice
from pathlib import Path

import torchext
from tests.io import htk_files
from tests.lm.samples import TINY
from torchext import io

CORPUS = Path(torchext.__file__).parent / "demo" / "corpus"
UTTERANCES = 4

TEXTS = {
    "hmm/macros": htk_files.MACROS,
    "hmm/hmmdefs": htk_files.MODELS,
    "tiedlist": htk_files.TIED,
    "lm.arpa": TINY,
    "state.list": htk_files.STATES,
    "states.mlf": '#!MLF!#\n"*/utt.rec"\n0 200000 a[2]\n200000 300000 a[3]\n300000 400000 sil[2]\n.\n',
    "model.tying": "a T a[2] tail\nb T b[2] tail\nsil T_sil quiet sil[3]\nsp T_sp quiet\n",
    "model.transprob": "T 2 1 0 0 .6 .4 0 0 .7 .3\nT_sil 2 1 0 0 .5 .25 .25 .25 .5 .25\nT_sp 1 .4 .6 .5 .5\n",
}


def write(folder):
    """A Kaldi experiment of a few of the demo's utterances, and a tiny HTK one."""

    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    def first(read, name):
        return list(islice(read(CORPUS / "dev" / name), UTTERANCES))

    for name in ("exp/tri3/final.mdl", "ali/final.mdl"):
        shutil.copy(CORPUS / "final.mdl", place(name))
    for name in ("exp/tri3_denlats/lat.1.gz", "denlats/lat.1.gz"):
        io.write_lattices(place(name), first(io.read_lattices, "lat.1.gz"))
    features = place("data/train/feats")
    io.write_matrices(f"ark,scp:{features}.ark,{features}.scp", first(io.read_matrices, "feats.ark"))
    lines = (
        f"{key} {' '.join(map(str, item.pdfs.tolist()))}\n"
        for key, item in first(io.read_alignments, "ali.1.gz")
    )
    place("ali/ali.1.gz").write_bytes(gzip.compress("".join(lines).encode()))

    for name, text in TEXTS.items():
        place(name).write_text(text, encoding="utf-8")
    place("lattices/utt.lat.gz").write_bytes(gzip.compress(htk_files.SLF.encode()))
