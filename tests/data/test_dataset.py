import copy
import gc
import gzip
import io
import pickle
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from torch.utils.data import DataLoader

from tests.data.corpus import FRAMES, MODEL, check, dataset, entries, features, write
from tests.io import files
from torchext import Alignment, FormatError, Lattice
from torchext import io as torchext_io
from torchext.data import BucketSampler, LatticeDataset, collate, prefetch

KINDS = ("features", "lattices", "alignments")


def without(*keys):
    return {key: frames for key, frames in reversed(FRAMES.items()) if key not in keys}


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("script", [False, True])
def test_sources_are_joined_by_key(tmp_path, text, zipped, script):
    contents = FRAMES, without("u1", "u2") | {"u3": 0, "x": 5}, without("u2", "u6")
    sources = {}
    for kind, frames in zip(KINDS, contents, strict=True):
        sources[kind] = write(tmp_path, kind, frames, text, zipped)
        if script:
            spans = files.offsets(entries(kind, frames, text))
            sources[kind] = tmp_path / f"{kind}.scp"
            sources[kind].write_text("".join(f"{key} {kind}:{spans[key][0]}\n" for key in sorted(spans)))
    with pytest.warns(UserWarning, match=r"skipped 5 of 9 keys: no lattice: 2 \(u1, u2\); empty lattice: 1"):
        found = dataset(tmp_path, **sources)
    check(found, ["u0", "u4", "u5", "u7"])
    assert found.skipped == {
        "no lattice": ["u1", "u2"],
        "empty lattice": ["u3"],
        "no alignment": ["u6"],
        "no features": ["x"],
    }


def test_scp_of_whole_files_ranges_and_commands(tmp_path):
    (tmp_path / "u0.gz").write_bytes(gzip.compress(files.matrix(features(4).astype("float64"))))
    (tmp_path / "long").write_bytes(b"m " + files.matrix(features(7).repeat([4, 1, 1, 1, 1, 1, 1], 0)))
    (tmp_path / "u2").write_bytes(files.matrix(features(10)))
    (tmp_path / "f.scp").write_text(f"u0 u0.gz\nu1 long:2[3:10]\nu2 cat {tmp_path}/u2 |\n")
    with pytest.raises(ValueError, match="allow_commands"):
        dataset(tmp_path, features=tmp_path / "f.scp")
    with pytest.warns(UserWarning, match="no features: 5"):
        found = dataset(tmp_path, features=tmp_path / "f.scp", allow_commands=True)
    check(found, ["u0", "u1", "u2"])
    assert found[0].features.dtype == torch.float32


def test_streams_are_kept_while_the_dataset_lives(tmp_path, monkeypatch):
    spool = tmp_path / "spool"
    spool.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(spool))
    halves = [dict(list(FRAMES.items())[half::2]) for half in (0, 1)]
    found = dataset(
        tmp_path,
        lattices=[io.BytesIO(gzip.compress(files.archive(entries("lattices", half)))) for half in halves],
        alignments=f"ark:cat {write(tmp_path, 'alignments')} |",
        allow_commands=True,
    )
    check(pickle.loads(pickle.dumps(found)))
    found = copy.deepcopy(found)
    gc.collect()
    check(found)
    del found
    gc.collect()
    assert list(spool.iterdir()) == []


def test_it_holds_an_index_that_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind in KINDS:
        write(tmp_path, kind, {"long": 20_000}, zipped=kind == "lattices")
    found = dataset(tmp_path, **{kind: kind for kind in KINDS}, cache_dir="cache")
    monkeypatch.chdir("/")
    assert found[-1].lattice.num_frames == 20_000
    assert len(pickle.dumps(found)) < 8000
    with pytest.raises(IndexError):
        found[1]


def test_unusable_sources(tmp_path):
    twice = [write(tmp_path, "alignments")] * 2
    with pytest.raises(ValueError, match=r"key 'u0'.*occurs twice"):
        dataset(tmp_path, alignments=twice)
    with pytest.raises(ValueError, match=r"none of the 9 keys.*no alignment: 8.*no features: 1 \(other\)"):
        dataset(tmp_path, alignments=write(tmp_path, "alignments", {"other": 3}))
    with pytest.raises(FormatError, match="expected a lattice, got a matrix"):
        dataset(tmp_path, lattices=write(tmp_path, "features"))
    with pytest.raises(FormatError, match=r"key 'u7'.*cut off"):
        dataset(tmp_path, features=io.BytesIO(files.archive(entries("features"))[:-1]))


def test_collate(tmp_path, device):
    found = dataset(tmp_path)
    batch = collate([found[1], found[0]]).to(device, non_blocking=True)
    assert (batch.keys, len(batch)) == (["u1", "u0"], 2)
    assert batch.lengths.tolist() == batch.lattices.lengths.tolist() == [7, 4]
    assert batch.features.tolist() == [features(7).tolist(), features(4).tolist() + [[0, 0]] * 3]
    assert batch.targets.pdfs.tolist() == [[0, 2, 2, 4, 4, 0, 0], [4, 4, 0, 0, -100, -100, -100]]
    tensors = batch.features, batch.lengths, batch.targets.phones, *batch.lattices.tensors()
    assert {tensor.device.type for tensor in tensors} == {device.type}
    assert collate([]).features.shape == (0, 0, 0)
    assert collate([replace(found[0], lattice=Lattice.from_edges([], [], []))]).lattices.lengths.tolist() == [
        0
    ]
    with pytest.raises(ValueError, match=r"'u1': expected features .* got \[7, 3\]"):
        collate([found[0], replace(found[1], features=torch.zeros(7, 3))])
    assert collate([dataset(tmp_path, alignments=None)[0]]).to(device).targets is None


@pytest.mark.parametrize("kind", KINDS)
def test_lengths_are_checked_by_key(tmp_path, kind):
    source = {kind: write(tmp_path, kind, FRAMES | {"u2": 9})}
    with pytest.raises(ValueError, match=r"'u2': expected the \w+ to have (9|10) frames.* got (9|10)"):
        collate(dataset(tmp_path, **source, skip_mismatched=False))
    with pytest.warns(UserWarning, match=rf"lengths differ: 1 \(u2\).*{kind[:-1]}s? 9"):
        check(dataset(tmp_path, **source), sorted(without("u2")))


@pytest.mark.parametrize("text", ["0 1 5 0,0,1_2\n", "0 1 5 0,0,1_2\n2 0,0,\n", "0 1 5 Infinity,0,1_2\n1\n"])
def test_a_lattice_without_a_path_is_left_out(tmp_path, text):
    (tmp_path / "lat").write_text(f"bad\n{text}\ngood\n0 1 5 Infinity,0,1_2\n0 1 6 0,0,2_2\n1\n\n")
    with pytest.warns(UserWarning, match=r"empty lattice: 1 \(bad\)"):
        assert LatticeDataset(None, tmp_path / "lat", None, None, cache_dir=tmp_path).keys == ["good"]


def test_features_of_another_width_are_refused_at_the_start(tmp_path):
    torchext_io.write_matrices(
        tmp_path / "wide", {key: torch.ones(rows, 2 + (key == "u5")) for key, rows in FRAMES.items()}
    )
    with pytest.raises(ValueError, match="expected 2 columns for 'u5', as 'u0' has, got 3"):
        dataset(tmp_path, features=tmp_path / "wide")


@pytest.mark.parametrize("absent", [(), *combinations(KINDS, 1), *combinations(KINDS, 2)])
def test_any_source_may_be_none(tmp_path, absent, device):
    found = dataset(tmp_path, **dict.fromkeys(absent))
    assert found.lengths == list(FRAMES.values())
    for indices in ([1, 0], []):
        batch = collate(found.__getitems__(indices)).to(device)
        assert batch.lengths.tolist() == [7, 4][: len(indices)]
        fields = batch.features, batch.lattices, batch.targets
        assert [field is None for field in fields] == [kind in absent for kind in KINDS]
        labels = batch.targets.pdfs if batch.targets is not None else None
        assert batch.as_dict() == vars(batch) | {"labels": labels}
    with pytest.raises(ValueError, match="None for all three"):
        dataset(tmp_path, **dict.fromkeys(KINDS))


def test_lattices_may_have_their_own_model(tmp_path):
    plain = dataset(tmp_path)[1]
    torchext_io.write_lattices(tmp_path / "pdfs", {"u1": Lattice.from_paths(plain.lattice.pdfs[:1])})
    (tmp_path / "ali").write_text(f"u1 {' '.join(map(str, plain.alignment.pdfs.tolist()))}\n")
    for lattices, alignments, model, other in [
        ("pdfs", "alignments", MODEL, None),
        ("lattices", "ali", None, MODEL),
    ]:
        with pytest.warns(UserWarning, match="skipped 7"):
            (item,) = LatticeDataset(
                None,
                tmp_path / lattices,
                tmp_path / alignments,
                model,
                lattice_model=other,
                cache_dir=tmp_path,
            )
        assert item.lattice.pdfs[0] == item.alignment.pdfs.tolist() == plain.lattice.pdfs[0]
        assert (item.lattice.phones is None, item.alignment.phones is None) == (other is None, model is None)


def test_keys_are_bytes_and_items_are_the_callers_own(tmp_path):
    torchext_io.write_matrices(tmp_path / "f.gz", dict.fromkeys(["caf\udce9", "a\u2028b"], torch.ones(2, 2)))
    for _ in range(2):
        found = LatticeDataset(tmp_path / "f.gz", None, None, None, cache_dir=tmp_path)
        changed = found[0].features.zero_()
        assert found.keys == ["caf\udce9", "a\u2028b"] and found[0].features.sum() == 4 + changed.sum()


def test_a_loader_reads_in_any_order_and_through_a_subclass(tmp_path):
    class Louder(LatticeDataset):
        def __getitem__(self, index):
            item = super().__getitem__(index)
            return replace(item, features=2 * item.features)

    path, order = write(tmp_path, "features", text=True), [5, 0, 7, 7, 1, -2]
    for kind, gain in ((LatticeDataset, 1), (Louder, 2)):
        found = kind(path, None, None, None, cache_dir=tmp_path)
        (items,) = DataLoader(found, batch_sampler=[order], collate_fn=list)
        expected = [(gain * features(found.lengths[index])).tolist() for index in order]
        assert [item.features.tolist() for item in items] == expected


def test_another_default_device(tmp_path):
    with torch.device("meta"):
        found = dataset(tmp_path)
        sampler = BucketSampler(found.lengths, 40)
        batches = [collate(found.__getitems__(indices)) for indices in [*sampler, []]]
    for batch in batches:
        tensors = batch.features, batch.lengths, batch.targets.pdfs, *batch.lattices.tensors()
        assert all(tensor.is_cpu for tensor in tensors)


def test_prefetch(tmp_path, device):
    found = dataset(tmp_path)
    loader = DataLoader(found, 3, collate_fn=collate, pin_memory=device.type == "cuda")
    for plain, batch in zip(loader, prefetch(loader, device), strict=True):
        assert batch.keys == plain.keys and batch.lattices.device.type == device.type
        assert torch.equal(batch.features, plain.features.to(device))

    def failing():
        yield collate(found).as_dict(), [torch.ones(1)]
        raise KeyError("broken")

    batches = prefetch(failing(), device)
    fields, (extra,) = next(batches)
    assert fields["keys"] == list(FRAMES)
    assert {x.device.type for x in (fields["labels"], fields["lattices"], fields["targets"].pdfs, extra)} == {
        device.type
    }
    with pytest.raises(KeyError, match="broken"):
        next(batches)


@pytest.mark.cuda
def test_prefetch_keeps_memory_from_copies_while_a_slow_step_reads_it():
    loader = (Alignment(torch.full([1 << 22], number).pin_memory()) for number in range(12))
    work, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in prefetch(list(loader), "cuda"):
        sums.append(batch.pdfs[-1].clone())
        for _ in range(4):
            work @ work
        sums.append(batch.pdfs.sum() >> 22)
    assert torch.stack(sums).tolist() == [number // 2 for number in range(24)]


def test_chain_frame_rate(tmp_path):
    rows = {"a": 9, "b": 10, "c": 11}
    sources = {
        kind: write(tmp_path, kind, rows if kind == "features" else {"a": 3, "b": 4, "c": 4})
        for kind in KINDS
    }
    with pytest.raises(ValueError, match="frame_subsampling_factor=3"):
        dataset(tmp_path, **sources)
    with pytest.raises(ValueError, match="frame_subsampling_factor=3"):
        collate(dataset(tmp_path, **sources, skip_mismatched=False))
    batch = collate(dataset(tmp_path, **sources, frame_subsampling_factor=3))
    assert (batch.lengths.tolist(), batch.lattices.lengths.tolist()) == ([9, 10, 11], [3, 4, 4])
    with pytest.raises(ValueError, match="frame_subsampling_factor: expected at least 1"):
        dataset(tmp_path, **sources, frame_subsampling_factor=0)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers(tmp_path, context, device):
    stream = io.BytesIO(files.archive(entries("alignments")))
    found, pin = dataset(tmp_path, alignments=stream), device.type == "cuda"
    sampler = BucketSampler(found.lengths, max_frames=40)
    loader = DataLoader(
        found,
        batch_sampler=sampler,
        collate_fn=collate,
        num_workers=2,
        multiprocessing_context=context,
        pin_memory=pin,
    )

    def tensors(batch):
        return [batch.features, batch.lengths, batch.targets.pdfs, *batch.lattices.tensors()]

    for batch, indices in zip(list(loader), sampler, strict=True):
        expected = collate(found[index] for index in indices)
        assert batch.keys == expected.keys
        torch.testing.assert_close(tensors(batch), tensors(expected), rtol=0, atol=0)
        assert not pin or all(tensor.is_pinned() for tensor in tensors(batch) if tensor.numel())


def test_real_corpus(data, tmp_path):
    folder = data / "an4"
    sources = (folder / "dev" / name for name in ("feats.ark", "lat.*.gz", "ali.*.gz"))
    found = LatticeDataset(*sources, folder / "final.mdl", cache_dir=tmp_path)
    assert (len(found), found.skipped) == (91, {})
    assert collate(found).lattices.lengths.tolist() == found.lengths
