"""Sources are prepared once, and the cache is never trusted wrongly, whatever happens to it or to them."""

import errno
import gzip
import io
import os
import pickle
import shutil
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.data.corpus import FRAMES, MODEL, check, dataset, entries, write
from tests.data.test_files import killed
from tests.io import files
from torchext import FormatError, _files
from torchext.data import LatticeDataset, _index, _kinds, _part, collate
from torchext.io import TransitionModel, write_matrices

KINDS = ("features", "lattices", "alignments")
REVERSED = dict(reversed(FRAMES.items()))


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    (tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spool"))
    return tmp_path / "spool"


@pytest.fixture
def sources(tmp_path):
    return {kind: write(tmp_path, kind, zipped=kind == "lattices") for kind in KINDS}


@pytest.fixture
def scans(monkeypatch):
    """The names of the files that were read through."""
    names, objects = [], _part.Part._objects

    def noting(self):
        names.append(os.path.basename(self.name(0)))
        return objects(self)

    monkeypatch.setattr(_part.Part, "_objects", noting)
    return names


def kept(folder, kind=""):
    source = f'{folder / kind}"'.encode() if kind else b""
    return [path for path in folder.glob("cache/*") if source in path.read_bytes()]


def replace_unnoticeably(path, write_again):
    before = path.stat()
    write_again()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_many_readers_prepare_once(tmp_path, sources, scans, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: dataset(tmp_path, **sources), range(8)))
    monkeypatch.delattr(_kinds, "parse_lattice")
    for each in found:
        check(pickle.loads(pickle.dumps(each)))
    assert sorted(scans) == sorted(KINDS) and len(kept(tmp_path)) == 3


@pytest.fixture
def in_a_worker(monkeypatch):
    monkeypatch.setattr("torchext.data._entry.get_worker_info", object)


def test_items_that_are_kept_outlive_their_entry(tmp_path, sources):
    items = list(dataset(tmp_path, **sources))
    expected = collate(items).lattices.tensors()
    os.truncate(kept(tmp_path, "lattices")[0], 0)
    assert all(map(torch.equal, collate(items).lattices.tensors(), expected))


def test_lattices_are_mapped_and_hold_no_descriptor(tmp_path, sources, in_a_worker):
    found, descriptors = dataset(tmp_path, **sources), len(os.listdir("/proc/self/fd"))
    name = str(kept(tmp_path, "lattices")[0])
    items = list(found)
    assert Path("/proc/self/maps").read_text().count(name) == 1
    assert len(os.listdir("/proc/self/fd")) == descriptors
    del items
    assert name not in Path("/proc/self/maps").read_text()


def test_an_entry_too_large_to_map_is_read(tmp_path, sources, monkeypatch, in_a_worker):
    def refuse(*_, **__):
        raise RuntimeError("unable to mmap")

    monkeypatch.setattr(torch, "from_file", refuse)
    check(dataset(tmp_path, **sources))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_entry_is_made_again(tmp_path, sources, kind, live, in_a_worker):
    found = dataset(tmp_path, **sources)
    expected = collate(found).lattices.tensors()
    (path,) = kept(tmp_path, kind)
    whole = path.read_bytes()
    places = [*range(0, len(whole), len(whole) // 12), len(whole) - 12, len(whole) - 5, len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in places]
    for damaged in [*flipped, b"", whole[:-1], whole[: len(whole) // 2], bytes(len(whole))]:
        path.write_bytes(damaged)
        found = found if live else dataset(tmp_path, **sources)
        check(found)
        torch.testing.assert_close(collate(found).lattices.tensors(), expected, rtol=0, atol=0)


def test_a_deleted_cache_is_made_again_once(tmp_path, sources, scans):
    found = dataset(tmp_path, **sources)
    worker = pickle.loads(pickle.dumps(found))
    shutil.rmtree(tmp_path / "cache")
    check(found)
    check(worker)
    assert scans.count("lattices") == 2


def test_deleting_the_cache_all_the_while(tmp_path, sources):
    done = threading.Event()

    def delete():
        while not done.wait(0.001):
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)

    deleter = threading.Thread(target=delete)
    deleter.start()
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: check(dataset(tmp_path, **sources)), range(6)))
    finally:
        done.set()
        deleter.join()


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_source_replaced_at_the_same_size_and_time(tmp_path, sources, kind, zipped):
    write(tmp_path, kind, zipped=zipped)
    old = dataset(tmp_path, **sources)
    replace_unnoticeably(sources[kind], lambda: write(tmp_path, kind, REVERSED, zipped=zipped))
    for index in range(len(old)):
        with pytest.raises(RuntimeError, match=f"{kind} has changed"):
            old[index]
    check(dataset(tmp_path, **sources), list(REVERSED if kind == "features" else FRAMES))
    assert len(kept(tmp_path)) == 3


def test_other_values_behind_an_scp_at_the_same_size_and_time(tmp_path):
    def fill(value):
        write_matrices(f"ark,scp:{tmp_path}/ark,{tmp_path}/scp", {"a": torch.full((2, 3), value)})

    def make():
        return LatticeDataset(f"scp:{tmp_path}/scp", None, None, None, cache_dir=tmp_path / "cache")

    fill(1.0)
    old = make()
    replace_unnoticeably(tmp_path / "ark", lambda: fill(2.0))
    with pytest.raises(RuntimeError, match="ark has changed"):
        old[0]
    assert make()[0].features.unique().tolist() == [2]


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_that_changes_during_a_run(tmp_path, sources, kind):
    found = dataset(tmp_path, **sources)
    sources[kind].chmod(0o400)
    os.link(sources[kind], tmp_path / "backup")
    check(found)
    sources[kind].unlink()
    write(tmp_path, kind, {"new": 1} | FRAMES)
    with pytest.raises(RuntimeError, match=f"{kind} has changed"):
        found[0]


def test_entries_are_kept_apart_by_model_and_layout(tmp_path, sources, scans, monkeypatch):
    def first_pdfs(model):
        found = LatticeDataset(None, sources["lattices"], None, model, cache_dir=tmp_path / "cache")
        return found[0].lattice.pdfs[0]

    other = TransitionModel(MODEL.pdfs[1:] + 10, MODEL.phones[1:])
    assert first_pdfs(other) == [pdf + 10 for pdf in first_pdfs(MODEL)] != first_pdfs(None)
    first_pdfs(MODEL)
    assert len(scans) == 3
    monkeypatch.setattr(_kinds, "LAYOUT_VERSION", -1)
    first_pdfs(MODEL)
    assert len(scans) == 4
    with pytest.raises(FormatError, match="expected a matrix"):
        LatticeDataset(sources["lattices"], None, None, None, cache_dir=tmp_path / "cache")


def test_a_bad_source_leaves_no_entry(tmp_path, sources):
    cut = sources["lattices"].read_bytes()[:-20]
    for data in (gzip.compress(b"\n" * 2**20) * 1024, cut):
        sources["lattices"].write_bytes(data)
        with pytest.raises(FormatError, match="lattices, "):
            dataset(tmp_path, **sources)
        assert kept(tmp_path) == []
    for _ in range(2):
        with pytest.warns(UserWarning, match="skipped") as caught:
            found = dataset(tmp_path, **sources | {"lattices": f"ark,p:{sources['lattices']}"})
        assert "option 'p'" in str(caught[0].message)
        check(found, list(FRAMES)[:-1])
    with pytest.raises(FormatError, match="key 'u7'"):
        dataset(tmp_path, **sources)


@pytest.fixture
def full_disk(monkeypatch):
    def write(self, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.target))

    with monkeypatch.context() as patch:
        patch.setattr(_files._Output, "write", write)
        yield patch


@pytest.mark.parametrize("options", ["ark", "ark,p"])
def test_a_full_cache_is_named_and_keeps_nothing(tmp_path, sources, full_disk, options):
    sources["lattices"] = f"{options}:{sources['lattices']}"
    with pytest.raises(OSError, match=rf"{tmp_path}/cache \(No space left.*cache_dir or TORCHEXT_CACHE"):
        dataset(tmp_path, **sources)
    assert kept(tmp_path) == []
    full_disk.undo()
    check(dataset(tmp_path, **sources))


def test_plain_archives_do_without_a_cache(tmp_path, full_disk):
    with pytest.warns(UserWarning, match="No space left.*every epoch parses"):
        check(dataset(tmp_path, lattices=write(tmp_path, "lattices")))


def test_where_the_cache_is(tmp_path, sources, monkeypatch, spool):
    monkeypatch.setenv("TORCHEXT_CACHE", str(tmp_path / "cache"))
    dataset(tmp_path, **sources, cache_dir=None)
    assert {path.stat().st_mode & 0o777 for path in kept(tmp_path)} == {0o600}
    with pytest.raises(OSError, match="cache_dir or TORCHEXT_CACHE"):
        dataset(tmp_path, **sources, cache_dir=sources["features"])

    monkeypatch.delenv("TORCHEXT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(sources["features"]))
    found = dataset(tmp_path, **sources, cache_dir=None)
    check(found)
    assert {path.stat().st_mode & 0o777 for path in spool.iterdir()} == {0o600}
    del found
    assert list(spool.iterdir()) == []

    spool.rmdir()
    with pytest.raises(OSError, match=r"spool .*TMPDIR"):
        dataset(tmp_path, **sources, cache_dir=None)
    with pytest.warns(UserWarning, match="every epoch parses"):
        check(dataset(tmp_path, lattices=write(tmp_path, "lattices"), cache_dir=None))


def test_entries_go_with_their_sources_or_when_long_unused(tmp_path, sources, monkeypatch):
    def make(kind):
        LatticeDataset(None, None, sources[kind], None, cache_dir=tmp_path / "cache")

    dataset(tmp_path, **sources)
    (tmp_path / "cache/notes").write_text("not the cache's")
    sources["lattices"].unlink()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "elsewhere")
        make("alignments")
    assert kept(tmp_path, "lattices")
    os.utime(*kept(tmp_path, "features"), (0, time.time() - 31 * 86400))
    make("alignments")
    assert [len(kept(tmp_path, kind)) for kind in (*KINDS, "")] == [0, 0, 2, 3]


def test_the_first_formats_files_go_and_their_look_alikes_stay(tmp_path, sources):
    old = {
        f"{'a' * 32}/lock": "",
        f"{'a' * 32}/{'b' * 32}-2": "u ",
        f"{'c' * 32}.index": f"{'d' * 64}\n[[1,2,3]]",
    }
    others = {f"{'e' * 32}/lock": "", f"{'e' * 32}/notes": "mine", f"{'f' * 32}.index": "mine"}
    for name, text in (old | others).items():
        (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "cache" / name).write_text(text)
    dataset(tmp_path, **sources)
    assert [name for name in old | others if (tmp_path / "cache" / name).exists()] == list(others)


def test_the_next_run_removes_what_a_killed_one_left(tmp_path, sources, spool):
    def dying(die):
        torch.set_num_threads(1)  # as a loader's worker does: OpenMP's threads do not survive a fork
        held = dataset(tmp_path, **sources | {"lattices": io.BytesIO(files.archive(entries("lattices")))})
        _kinds.Lattices.encode = lambda *_: die(held)
        dataset(tmp_path, **sources)

    killed(dying)
    assert len(list(tmp_path.glob("*/*.partial"))) == 2
    LatticeDataset(sources["features"], None, None, None, cache_dir=tmp_path / "cache")
    assert list(spool.iterdir()) == [] and {path.suffix for path in kept(tmp_path)} == {".entry"}


def test_an_scp_is_prepared_in_parts_and_follows_its_edits(tmp_path, scans, monkeypatch):
    monkeypatch.setattr(_index, "_PART_LINES", 2)
    lines = []
    for third in range(3):
        frames = dict(list(REVERSED.items())[third::3])
        write(tmp_path, "lattices", frames, zipped=third == 1).rename(tmp_path / f"lat{third}")
        spans = files.offsets(entries("lattices", frames))
        lines += [f"{key} lat{third}:{span[0]}\n" for key, span in spans.items()]

    def keys():
        found = LatticeDataset(None, tmp_path / "lat.scp", None, MODEL, cache_dir=tmp_path / "cache")
        assert [item.lattice.num_frames for item in found] == [FRAMES[key] for key in found.keys]
        return found.keys

    (tmp_path / "lat.scp").write_text("".join(sorted(lines)))
    assert keys() == keys() == list(FRAMES) and sorted(scans) == ["lat0", "lat1", "lat2"]
    (tmp_path / "lat.scp").write_text(lines[0])
    assert keys() == ["u7"] and len(kept(tmp_path)) == 1


def test_archives_are_read_in_any_order_and_listed_in_their_own(tmp_path, sources, scans):
    parts = [write(tmp_path, "features", {key: FRAMES[key]}).rename(tmp_path / key) for key in FRAMES]
    orders = set()
    for attempt in range(3):
        scans.clear()
        check(dataset(tmp_path, **sources | {"features": parts}, cache_dir=tmp_path / f"cache{attempt}"))
        orders.add(tuple(scans))
    assert len(orders) > 1
    again = shutil.copy(parts[3], tmp_path / "again")
    for twice in (again, parts[3]):
        with pytest.raises(ValueError, match=rf"{twice.name}, key 'u3'.*occurs twice.* is in .*u3 at byte 3"):
            dataset(tmp_path, **sources | {"features": [*parts, twice]})
