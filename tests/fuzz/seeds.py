"""What each target starts from: the head of the demo corpus, and the files that the tests write."""

import gzip
import io
from itertools import islice
from pathlib import Path

import numpy as np

import torchext
from tests.io import files, htk_files, test_graphs
from tests.io.files import AWKWARD, Fst, archive, chain
from tests.io.test_bad_input import BINARY
from tests.lm.samples import TINY, arpa_text, random_model
from torchext.io import read_lattices, write_lattices

PACKAGE = Path(torchext.__file__).parent
CORPUS = PACKAGE / "demo" / "corpus"


def _archives(*bodies):
    return [archive({"a": body}) for body in bodies] + [archive({"a": bodies[0], "b": bodies[-1]})]


def _saved(*texts):
    return [text.encode() for text in texts] + [save(texts[0]) for save in htk_files.SAVED.values()]


def _head(name, lines=8):
    return "".join((CORPUS / name).read_text(encoding="utf-8").splitlines(keepends=True)[:lines])


def lattices():
    real = io.BytesIO()
    items = islice(read_lattices(CORPUS / "dev" / "lat.1.gz"), 20)
    write_lattices(real, [min(items, key=lambda item: item[1].num_edges)])
    random = np.random.default_rng(0)
    plain, compact = files.random_fst(random, False), files.random_fst(random, True)
    symbols = files.fst_header(b"lattice4", -1, 0, flags=3) + 2 * test_graphs.SYMBOLS
    return [
        real.getvalue(),
        *_archives(AWKWARD.binary(), compact.binary(b"compactlattice84"), Fst().binary(), AWKWARD.text()),
        *_archives(plain.text(False), plain.binary(b"lattice4"), chain([2]).binary(b"lattice8"), symbols),
    ]


def graphs():
    binary = [data for name, data in test_graphs.ENCODINGS.items() if name not in ("gzip", "text")]
    return [*binary, test_graphs.text(), *_archives(*binary, b"\n" + test_graphs.text() + b"\n")]


def alignments():
    real = gzip.decompress((CORPUS / "dev" / "ali.1.gz").read_bytes())[:2048]
    written = files.alignment([1, 2, 3]), files.alignment([]), b"\n", files.alignment([1, 20, 3], True)
    return [real, *_archives(*written, AWKWARD.text()), *_saved("a 1 2\ncafé 3\n")]


def matrices():
    binary = [body for read, body in BINARY.values() if read.__name__ == "read_matrices"]
    text = files.matrix([[1.5, -2e-9], [np.inf, 4]], True), b"[ ]\n", b"[ 1 2; 3 4 ]"
    return [(CORPUS / "dev" / "feats.ark").read_bytes()[:4096], *_archives(*binary, *text)]


def model():
    written = [files.model(text, two_pdfs) for text in (False, True) for two_pdfs in (False, True)]
    return [(CORPUS / "final.mdl").read_bytes(), *written]


def mlf():
    states = '#!MLF!#\n"*/my dir/a.lab"\n0 100000 a[2] -1 ONE\n100000 300000 a[3]\n///\n0 1 b\n.\n'
    models = '#!MLF!#\n"b.rec"\n0 200000 x-a+b -2.5 \\\'EM\n200000 200000 sp\n.\n'
    return _saved(htk_files.MLF, states, models, "#!MLF!#\nc\n0 100000 quiet\n100000 200000 tail\n.\n")


def hmms():
    return _saved(htk_files.MMF, htk_files.TIED, htk_files.STATES, htk_files.TYING, htk_files.TRANSPROB)


def lines():
    blosum = (PACKAGE / "align" / "matrices" / "BLOSUM62.txt").read_text(encoding="utf-8")
    matrices = "# note\n A é\nA 4 -1\né -2.0 +9\n", "A C\n1 2\n3 4\n", blosum
    texts = _head("lexicon.txt"), _head("dev/text"), ";;; note\nA a\nA(2) a b # rare\n"
    return [*_saved(*matrices, *texts), matrices[0].encode("utf-16")]


#: The files that lie beside an scp or a specifier.
BESIDE = {
    "a b": archive({"a": files.matrix(np.ones((4, 3), "float32")), "b": files.matrix([[1.0]], True)}),
    "c": files.matrix(np.ones((2, 2))),
    "c.gz": gzip.compress(files.matrix(np.ones((2, 2))), mtime=0),
    "d.scp": b"a c\n",
}


def sources():
    scripts = (
        "é a b:2\nb a b:67\nc c\n",
        "a a b:2[0:1]\nb c[:,1:1]\n",
        "a gunzip -c 'c.gz' |\nb c.gz:0\nc x |\n",
    )
    specifiers = b"ark,s,cs:a b", b"scp,p:d.scp", b'ark:gunzip -c "a b" *.gz|', b"[a]*", b"ark:-"
    members = gzip.compress(BESIDE["a b"][:9], 0, mtime=0) + gzip.compress(BESIDE["a b"][9:], mtime=0)
    return [*_saved(*scripts), *specifiers, members, htk_files.SLF.replace("/", "").encode()]


def slf():
    header = "base=10 tscale=0.5 start=0 end=1\nNODES=2 LINKS=1 # comment\n"
    body = "I=0 time=0\nI=1 t=0.04\nJ=0 START=0 END=1 WORD='a b\\351' div=:a,0.02:s2,0.01:s3,0.01:\n"
    return [text.encode() for text in (htk_files.SLF, htk_files.SLF * 2, f"{header}{body}.\nN=0 L=0\n")]


def arpa():
    texts = TINY, f"note\n{TINY}".replace("1=", " 1= "), arpa_text(random_model(0, "ab", 4, 0.6))
    return [text.encode() for text in texts]
