"""HTK's files as a dataset."""

import io
import pickle
import struct

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from torchext import Alignment, FormatError, HmmSet, WordLatticeBatch
from torchext.data import LatticeDataset, WordLatticeDataset, _word_dataset, collate
from torchext.io import read_hmms, read_mlf, read_slf
from torchext.lattice import align_edges, best_path, smbr_loss

CHAIN = [[0, 1, 0], [0, 0.5, 0.5], [0, 0, 0]]
HMMS = HmmSet.from_models({"a": ([0], CHAIN), "b": ([1], CHAIN), "sil": ([2], CHAIN)})
FRAMES = {"u1": 3, "u2": 5, "u3": 4}


def slf(key, frames, model="a", durations=True):
    links = "".join(
        f"J={number} S=0 E=1 W={word} l={-number}" + f" d=:{unit},{frames / 100}:" * durations + "\n"
        for number, (word, unit) in enumerate([(f"word-{key}", model), ("other", "b")])
    )
    return f"UTTERANCE={key}.mfc\nN=2 L=2\nI=0 t=0\nI=1 t={frames / 100}\n{links}"


def features(frames):
    return np.arange(2 * frames, dtype="float32").reshape(frames, 2)


def htk(rows, kind=9):
    return struct.pack(">iihh", len(rows), 100_000, 4 * rows.shape[1], kind) + rows.astype(">f4").tobytes()


@pytest.fixture
def make(tmp_path):
    for key, frames in FRAMES.items():
        (tmp_path / f"{key}.lat").write_text(slf(key, frames))
        np.save(tmp_path / f"{key}.fbank.npy", features(frames))
        (tmp_path / f"{key}.mfc").write_bytes(htk(features(frames)))
    labels = "".join(f'"*/{key}.rec"\n0 {frames}00000 a[2]\n.\n' for key, frames in FRAMES.items())
    (tmp_path / "ref.mlf").write_text(f"#!MLF!#\n{labels}")
    usual = {"features": "*.npy", "lattices": "*.lat", "references": "ref.mlf", "cache_dir": "cache"}
    return lambda **given: WordLatticeDataset(
        hmms=HMMS, **{k: tmp_path / v for k, v in usual.items()} | given
    )


def check(found, keys=tuple(FRAMES)):
    assert found.keys == list(keys) and found.lengths == [FRAMES[key] for key in keys]
    batch = collate(reversed(found))
    assert isinstance(batch.lattices, WordLatticeBatch)
    scores = torch.zeros(*batch.features.shape[:2], 3)
    words = best_path(scores, align_edges(scores, batch.lattices)).words
    for row, key in enumerate(reversed(keys)):
        assert batch.features[row, : FRAMES[key]].tolist() == features(FRAMES[key]).tolist()
        assert batch.targets.pdfs[row].eq(0).sum() == FRAMES[key]
        assert found.symbols[words[row, 0]] == f"word-{key}"


@pytest.mark.filterwarnings("ignore:cannot write the dataset's cache")
def test_every_form_of_source(make, tmp_path):
    joined = "".join(f"VERSION=1.0\n{slf(*item)}" for item in FRAMES.items())
    (tmp_path / "all.slf").write_text(joined)
    for given in [
        {},
        {"features": tmp_path / "*.mfc"},
        {"features": {key: torch.from_numpy(features(frames)) for key, frames in FRAMES.items()}},
        {"lattices": {key: tmp_path / f"{key}.lat" for key in FRAMES}},
        {"lattices": tmp_path / "all.slf"},
        {"lattices": io.BytesIO(joined.encode())},
        {"references": {key: Alignment([0] * frames) for key, frames in FRAMES.items()}},
        {"cache_dir": tmp_path / "ref.mlf"},
    ]:
        check(pickle.loads(pickle.dumps(make(**given))))
    batch = collate(make(features=None, references=None))
    assert (batch.features, batch.targets, batch.lengths.tolist()) == (None, None, [3, 5, 4])
    assert len(collate(make().__getitems__([])).lattices) == 0


def test_a_later_run_parses_no_lattice(make, tmp_path, monkeypatch):
    make()
    with monkeypatch.context() as patch:
        patch.delattr(_word_dataset, "read_slf")
        check(found := make())
    (tmp_path / "u2.lat").write_text(slf("u2", 12))
    with pytest.raises(RuntimeError, match=r"u2\.lat has changed"):
        found[1]
    (tmp_path / "u3.fbank.npy").unlink()
    with pytest.warns(UserWarning, match=r"lengths differ: 1 \(u2\); no features: 1 \(u3\)"):
        check(make(), ["u1"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (slf("u4", 2, model="c"), r"new\.lat: the model 'c' is not in the HMM set"),
        (slf("u4", 2, durations=False), "no d= fields"),
        (slf("u1", 3), "key 'u1': the key occurs twice"),
    ],
)
def test_lattices_that_would_fail_later_are_refused_at_once(make, tmp_path, text, message):
    (tmp_path / "new.lat").write_text(text)
    with pytest.raises(ValueError, match=message):
        make()


def test_a_cached_lattice_is_the_one_in_the_file(data, tmp_path):
    cards = data / "htk" / "cards"
    hmms = read_hmms([cards / "macros", cards / "hmmdefs"], state_list=cards / "state.list")
    paths = [cards / name for name in ("cards001.lat", "cards003.lat", "cards005.lat.gz")]
    expected = [item for _, item in read_slf(paths, symbols=[])]
    wanted = WordLatticeBatch.from_lattices(expected, hmms).tensors()

    def same(dataset):
        items = [dataset[i].lattice for i in range(len(dataset))]
        for item, other in zip(items, expected, strict=True):
            assert item.header == other.header and list(item.symbols) == list(other.symbols)
            for ours, theirs in zip(item._arrays, other._arrays, strict=True):
                assert torch.equal(ours, theirs) if torch.is_tensor(theirs) else ours == theirs
        assert all(map(torch.equal, WordLatticeBatch.from_lattices(items, hmms).tensors(), wanted))

    same(dataset := WordLatticeDataset(None, paths, None, hmms, cache_dir=tmp_path / "cache"))
    (entry,) = (tmp_path / "cache").glob("*.entry")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:5000] + bytes(1000) + whole[6000:])
    same(dataset)
    same(WordLatticeDataset(None, paths, None, hmms, cache_dir=tmp_path / "cache"))
    assert entry.read_bytes() == whole


def test_htk_parameter_files(tmp_path):
    def read(data):
        (tmp_path / "u.plp").write_bytes(data)
        return LatticeDataset(tmp_path / "u.plp", None, None, None, cache_dir=tmp_path)[0].features.tolist()

    # With _C and _K: a value x is stored as A x - B, and a checksum follows.
    scale, offset, stored = [2.0, 0.5], [1.0, -3.0], [5, 4, -7, 3]
    body = struct.pack(">4f4h", *scale, *offset, *stored)
    assert read(struct.pack(">iihh", 6, 100_000, 4, 0o12013) + body + b"..") == [[3, 2], [-3, 0]]
    for data in (htk(features(3))[:-1], htk(features(3))[:5], htk(features(3), kind=0)):
        with pytest.raises(FormatError, match=r"u\.plp: expected an HTK parameter file"):
            read(data)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_real_files_through_workers(data, tmp_path, device):
    cards = data / "htk/cards"
    hmms = read_hmms([cards / "macros", cards / "hmmdefs"], state_list=cards / "state.list")
    lattices = [cards / name for name in ("cards001.lat", "cards003.lat", "cards005.lat.gz")]
    found = WordLatticeDataset(cards / "*.npy", lattices, cards / "states.mlf", hmms, cache_dir=tmp_path)
    (batch,) = DataLoader(found, 3, collate_fn=collate, num_workers=1, multiprocessing_context="fork")
    batch = batch.to(device)
    by_hand = WordLatticeBatch.from_lattices([item for _, item in read_slf(lattices)], hmms).to(device)
    references = Alignment.stack(item for _, item in read_mlf(cards / "states.mlf", hmms)).to(device)
    losses = [
        smbr_loss(batch.features, align_edges(batch.features, words), targets, acoustic_scale=1 / 12)
        for words, targets in ((batch.lattices, batch.targets), (by_hand, references))
    ]
    assert batch.keys == ["cards001", "cards003", "cards005"] and 0 < losses[0] == losses[1] < 1
