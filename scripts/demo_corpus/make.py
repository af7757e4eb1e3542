"""Makes the demo's corpus: speech from espeak-ng; features, a graph, alignments and lattices from Kaldi."""

import argparse
import gzip
import shutil
import tempfile
from pathlib import Path

import numpy as np
import recogniser
from kaldi import Kaldi
from language import write_language
from report import report
from speech import synthesise

SEED = 0
CORPUS = Path(__file__).resolve().parents[2] / "torchext" / "demo" / "corpus"

# espeak-ng's voice variants. The splits share none.
VOICES = {
    "train": "m1 m2 m4 m5 m6 m8 f1 f3 f5 Andy Annie Denis Gene Lee Michael aunty belinda boris david "
    "edward grandpa john klatt klatt3 max paul quincy rob steph travis",
    "dev": "m3 m7 f2 f4 Hugo benjamin klatt2 linda robert victor",
}
UTTERANCES_PER_VOICE = 10


def build(kaldi: Kaldi) -> None:
    """Makes every file in the work folder, and prints the figures for the corpus's README."""
    rng = np.random.default_rng(SEED)
    write_language(kaldi)
    utterances = {}
    for split, voices in VOICES.items():
        (kaldi.work / split).mkdir()
        utterances[split] = synthesise(voices.split(), UTTERANCES_PER_VOICE, kaldi.work / split, rng)
        recogniser.prepare(kaldi, split, utterances[split])
    recogniser.train(kaldi)
    for split in VOICES:
        recogniser.decode(kaldi, split)
        for name, figure in report(kaldi, split, utterances[split]).items():
            print(f"{split:6}{name:24}{figure:>8}")


def export(work: Path, output: Path) -> None:
    """Copies the files that ship."""
    for split in VOICES:
        (output / split).mkdir(parents=True, exist_ok=True)
        for name in ("feats.ark", "text"):
            shutil.copyfile(work / split / name, output / split / name)
        for name in ("lat.1", "ali.1"):
            archive = gzip.compress((work / split / name).read_bytes(), mtime=0)
            (output / split / f"{name}.gz").write_bytes(archive)
    for name in ("final.mdl", "HCLG.fst", "words.txt", "phones.txt", "silence.csl", "lexicon.txt"):
        shutil.copyfile(work / name, output / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kaldi", type=Path, metavar="DIR", help="folder of Kaldi's and OpenFst's programs (default: PATH)"
    )
    parser.add_argument(
        "--output", type=Path, metavar="DIR", default=CORPUS, help="where to write (default: %(default)s)"
    )
    arguments = parser.parse_args()
    if shutil.which("espeak-ng") is None:
        raise SystemExit("espeak-ng is not in PATH: install it")
    with tempfile.TemporaryDirectory() as work:
        build(Kaldi(arguments.kaldi, Path(work)))
        export(Path(work), arguments.output)


if __name__ == "__main__":
    main()
