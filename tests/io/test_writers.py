import gzip
import io
import math
import multiprocessing
import os
import signal
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.io import files
from tests.io.files import AWKWARD, Fst, archive, edges
from torchext import Alignment, Lattice
from torchext.io import (
    read_alignments,
    read_lattices,
    read_matrices,
    read_transition_model,
    write_alignments,
    write_lattices,
    write_matrices,
)

ITEMS = {"a": torch.tensor([[1.0, 2.0]]), "é": torch.tensor([[3.0], [4.0]])}
BYTES = archive({key: files.matrix(value.numpy()) for key, value in ITEMS.items()})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_files_lattice_is_written_back_byte_for_byte():
    random = np.random.default_rng(1)
    fsts = [fst for fst in (files.random_fst(random, True) for _ in range(200)) if fst.start == 0]
    data = archive({f"u{i}": fst.binary() for i, fst in enumerate([Fst(), *fsts])})
    written = io.BytesIO()
    write_lattices(written, read_lattices(io.BytesIO(data), read_transition_model(io.BytesIO(files.model()))))
    assert len(fsts) > 10 and written.getvalue() == data


@pytest.mark.parametrize("target", ["ark:out", "ark,t:out"])
def test_lattices_read_back(target):
    [(_, awkward)] = read_lattices(io.BytesIO(b"u " + AWKWARD.binary()))
    built = Lattice.from_edges(
        [1, 0, 0], [2, 1, 2], [[4], [0], [2, 2]], [-1.5, 2, -math.inf], words=[3, 0, 9]
    )
    write_lattices(target, {"awkward": awkward, "empty": Lattice.from_edges([], [], []), "built": built})
    found = dict(read_lattices("out"))
    assert sorted(edges(found["awkward"])) == sorted(AWKWARD.edges())
    assert found["empty"].num_states == 0
    assert edges(found["built"]) == [*(edges(built)[i] for i in (1, 2, 0)), (2, 3, 0, 0, 0, [])]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64])
def test_matrix_dtypes(dtype, device):
    values = (100 * torch.randn(5, 3, dtype=torch.float64)).to(device, dtype).T
    write_matrices("out", [("m", values.requires_grad_(values.is_floating_point()))])
    expected = values.detach().cpu().to(dtype if dtype == torch.float64 else torch.float32)
    assert Path("out").read_bytes() == b"m " + files.matrix(expected.numpy())


def test_text_matrices_keep_every_bit():
    values = torch.randn(20, 30) * 10.0 ** torch.randint(-40, 37, (20, 30))
    values[0, 0] = math.inf
    write_matrices("ark,t:out", {"m": values.numpy(), "empty": torch.empty(0, 4)})
    found = dict(read_matrices("out"))
    assert torch.equal(found["m"], values) and found["empty"].shape == (0, 0)
    with pytest.raises(ValueError, match="'m': Kaldi cannot read -inf as text"):
        write_matrices("ark,t:out", {"m": -values})


@pytest.mark.parametrize(
    "target", ["out.gz", Path("out.gz"), "ark:out.gz", "ark:| gzip -c > 'out.gz'"], ids=str
)
def test_gzip(target):
    write_matrices(target, ITEMS)
    assert gzip.decompress(Path("out.gz").read_bytes()) == BYTES


def test_archive_with_scp():
    write_matrices("ark,scp:my out.ark,out.scp", ITEMS)
    assert Path("my out.ark").read_bytes() == BYTES
    assert Path("out.scp").read_bytes() == "a my out.ark:2\né my out.ark:28\n".encode()
    with pytest.raises(ValueError, match="ark,scp:ARCHIVE,SCP"):
        write_matrices("scp:out.scp", ITEMS)


def test_commands():
    with pytest.raises(ValueError, match="allow_commands=True"):
        write_matrices("ark:| cat > out", ITEMS)
    assert os.listdir() == []
    write_matrices("ark:| cat > out", ITEMS, allow_commands=True)
    assert Path("out").read_bytes() == BYTES
    for size in (1, 1000):
        with pytest.raises(OSError, match="status 3"):
            write_matrices("ark:| exit 3", {"m": torch.zeros(size, size)}, allow_commands=True)


def test_rewriting_a_file_through_a_link():
    Path("real").write_bytes(BYTES)
    Path("real").chmod(0o640)
    Path("link").symlink_to("real")
    write_matrices("link", ((key, -value) for key, value in read_matrices("link")))
    assert next(read_matrices("real"))[1].tolist() == [[-1, -2]]
    assert Path("link").is_symlink() and Path("real").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("write", "key", "value", "error", "message"),
    [
        (write_matrices, "two words", torch.ones(1, 1), ValueError, "without spaces"),
        (write_matrices, "", torch.ones(1, 1), ValueError, "expected a key"),
        (write_matrices, 3, torch.ones(1, 1), TypeError, "keys that are str"),
        (write_matrices, "m", torch.ones(2), ValueError, r"'m': expected \[rows, columns\]"),
        (write_matrices, "m", torch.ones(1, 1) * 1j, ValueError, "real numbers"),
        (write_matrices, "m", "text", TypeError, "expected a tensor"),
        (write_alignments, "m", torch.ones(2), ValueError, "'m': expected integers"),
        (write_alignments, "m", [1, -100, 2], ValueError, "'m': expected integers from 0"),
        (write_alignments, "m", Alignment([[1]]), ValueError, r"'m': expected shape \[T\]"),
        (write_lattices, "m", torch.ones(1, 1), TypeError, "expected a Lattice"),
        (write_lattices, "m", Lattice.from_paths([[0]], [1e300]), ValueError, "'m': .*finite in float32"),
    ],
)
def test_a_failure_leaves_the_old_file(write, key, value, error, message):
    Path("out").write_bytes(BYTES)
    with pytest.raises(error, match=message):
        write("out", [(key, value)])
    assert os.listdir() == ["out"] and Path("out").read_bytes() == BYTES


def test_bad_targets():
    with pytest.raises(FileNotFoundError, match="none/out"):
        write_matrices("none/out", ITEMS)
    with pytest.raises(TypeError, match="binary file"):
        write_matrices(io.StringIO(), ITEMS)


@pytest.mark.parametrize(
    "target", ["feats.scp", Path("feats.scp"), "ark,t:feats.scp", "ark,scp:feats.scp,feats.ark"], ids=str
)
def test_no_archive_takes_an_scps_name(target):
    Path("feats.scp").write_text("a old.ark:2\n")
    with pytest.raises(ValueError, match="is an scp's name"):
        write_matrices(target, ITEMS)
    assert os.listdir() == ["feats.scp"] and Path("feats.scp").read_text() == "a old.ark:2\n"


@pytest.mark.parametrize("script", ["/dev/full", "none/out.scp", "| exit 3", "out.ark"])
def test_an_archive_stays_if_its_scp_fails(script):
    write_matrices("ark,scp:out.ark,out.scp", ITEMS)
    with pytest.raises((OSError, ValueError)):
        write_matrices(f"ark,scp:out.ark,{script}", dict(reversed(ITEMS.items())), allow_commands=True)
    assert sorted(os.listdir()) == ["out.ark", "out.scp"] and Path("out.ark").read_bytes() == BYTES


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no /dev/shm")
def test_rewriting_an_archive_in_shared_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (path := Path(folder, "feats.ark")).write_bytes(BYTES)
        write_matrices(path, read_matrices(path))
        assert path.read_bytes() == BYTES


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_next_writer_removes_what_a_killed_one_left(number):
    def fatal():
        yield "a", torch.ones(1, 1)
        os.kill(os.getpid(), number)

    write_matrices("ark,scp:out.ark,out.scp", ITEMS)
    writer = multiprocessing.get_context("fork").Process(
        target=write_matrices, args=("ark,scp:out.ark,out.scp", fatal())
    )
    writer.start()
    writer.join()
    assert writer.exitcode == -number and Path("out.ark").read_bytes() == BYTES
    write_matrices("other.ark", ITEMS)
    assert sorted(os.listdir()) == ["other.ark", "out.ark", "out.scp"]


def test_an_unbuffered_file_gets_every_byte_and_stays_open():
    class Slow(io.RawIOBase):
        data = b""

        def writable(self):
            return True

        def write(self, data):
            self.data += bytes(data[:3])
            return len(data[:3])

    write_matrices(file := Slow(), ITEMS)
    assert file.data == BYTES and not file.closed


@pytest.mark.parametrize("shape", [(400, 150), (2, 30_000)])
@pytest.mark.parametrize("target", ["ark,t:out", "ark:out"])
def test_a_matrix_is_written_in_little_memory(shape, target):
    values = np.random.default_rng(0).standard_normal(shape[::-1], "float32").T
    write_matrices("warm", ITEMS)
    tracemalloc.start()
    try:
        write_matrices(target, {"m": values})
        assert tracemalloc.get_traced_memory()[1] < 1_200_000
    finally:
        tracemalloc.stop()
    assert np.array_equal(next(read_matrices("out"))[1], values)


@pytest.mark.parametrize("text", [False, True])
def test_alignments(text, device):
    rows = torch.tensor([[3, 0, 7], [5, -100, -100], [-100, -100, -100]], device=device)
    items = {"a": Alignment(rows[0], rows[0] + 1), "b": rows[1], "c": rows[2], "d": [1, 2], "e": []}
    write_alignments("ark,t:out" if text else "out", items)
    expected = {"a": [3, 0, 7], "b": [5], "c": [], "d": [1, 2], "e": []}
    assert {key: item.pdfs.tolist() for key, item in read_alignments("out")} == expected
    if not text:
        assert Path("out").read_bytes() == archive(
            {key: files.alignment(ids) for key, ids in expected.items()}
        )
