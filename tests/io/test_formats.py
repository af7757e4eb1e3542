"""Well-formed files give the right values."""

import io
import math
import pickle
import struct

import numpy as np
import pytest
import torch

from tests.io import files
from tests.io.files import AWKWARD, Fst, archive, edges
from torchext.io import read_alignments, read_lattices, read_matrices, read_transition_model


def only(read, body, *arguments):
    [(key, value)] = read(io.BytesIO(b"utt " + body), *arguments)
    assert key == "utt"
    return value


@pytest.fixture
def model():
    return read_transition_model(io.BytesIO(files.model()))


def test_edges_keep_the_files_order_and_end_with_final_weights(model):
    lattice = only(read_lattices, AWKWARD.binary(), model)
    assert (lattice.num_states, lattice.num_frames) == (6, 3)
    assert edges(lattice) == [
        (2, 1, 6, -0.25, -4.0, [2]),
        (0, 4, 5, -1.5, -20.0, []),
        (0, 3, 0, 0.0, 0.0, [2]),
        (0, 2, 8, 0.5, -7.0, [0, 0]),
        (4, 2, 9, -2.0, -1e4, [0, 0]),
        (2, 5, 0, -3.0, -0.5, [2]),
        (1, 5, 0, 0.0, 0.0, []),
    ]
    assert lattice.phones == [[3], [], [3], [1, 1], [1, 1], [3], []]
    assert only(read_lattices, AWKWARD.binary()).phones is None


@pytest.mark.parametrize(
    "encoding", ["compactlattice44", "compactlattice84", "lattice4", "lattice8", "compact text", "text"]
)
def test_random_lattices(encoding):
    random, compact, text = np.random.default_rng(0), "compact" in encoding, "text" in encoding
    fsts = {f"u{i}": files.random_fst(random, compact) for i in range(60)} | {"empty": Fst()}
    fsts["last"] = fsts["u0"]
    data = archive({k: f.text(compact) if text else f.binary(encoding.encode()) for k, f in fsts.items()})
    found = {key: edges(lattice) for key, lattice in read_lattices(io.BytesIO(data))}
    assert found == {key: fst.edges(text) for key, fst in fsts.items()}


@pytest.mark.parametrize("body", [Fst().binary(), Fst(states=2).binary(), b"\n\n", b"\n"])
def test_empty_lattice(body):
    lattice = only(read_lattices, body)
    assert (lattice.num_states, lattice.num_edges, lattice.num_frames) == (0, 0, 0)


def test_unusual_lattices():
    assert only(read_lattices, Fst(2, 0, files.chain([1]).arcs).binary()).num_frames == 0
    assert edges(only(read_lattices, b"\n0 1,2,3\n0 4,5,6\n\n")) == [(0, 1, 0, -4.0, -5.0, [5])]
    blocked = only(read_lattices, b"\n0 1 1 Infinity,Infinity,1\n0 1 2 +1e-1,.5,2\n1\n\n")
    assert blocked.graph_scores.tolist() == [-math.inf, -0.1, 0]


def test_symbol_tables_are_skipped():
    table = struct.pack("<ii1sqqi3sq", 2125658996, 1, b"w", 2, 1, 3, b"yes", 1)
    plain = files.fst_header(b"compactlattice44", 2, 5)
    body = files.fst_header(b"compactlattice44", 2, 5, flags=3) + 2 * table + AWKWARD.binary()[len(plain) :]
    assert edges(only(read_lattices, body)) == AWKWARD.edges()


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("two_pdfs", [False, True])
def test_transition_model(text, two_pdfs):
    model = read_transition_model(io.BytesIO(files.model(text, two_pdfs) + b"<Nnet3> \xff\0"))
    assert model.pdfs.tolist() == [-1, *files.MODEL_PDFS[two_pdfs]]
    assert model.phones.tolist() == [-1, *files.MODEL_PHONES]
    assert (model.num_transition_ids, model.num_pdfs) == (6, 5 + two_pdfs)


def test_what_is_read_can_be_stored(model):
    buffer = io.BytesIO()
    lattice = only(read_lattices, AWKWARD.binary(), model)
    torch.save([model, lattice], buffer)
    stored = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert stored[0].pdfs.tolist() == pickle.loads(pickle.dumps(model)).pdfs.tolist() == model.pdfs.tolist()
    assert edges(stored[1]) == edges(lattice)


@pytest.mark.parametrize("text", [False, True])
def test_alignments(text, model, tmp_path):
    plain = only(read_alignments, files.alignment([0, 7, 2**31 - 2], text))
    assert (plain.pdfs.tolist(), plain.phones, plain.pdfs.dtype) == ([0, 7, 2**31 - 2], None, torch.int64)
    (tmp_path / "final.mdl").write_bytes(files.model())
    for given in (model, tmp_path / "final.mdl"):
        mapped = only(read_alignments, files.alignment([6, 1, 3], text), given)
        assert (mapped.pdfs.tolist(), mapped.phones.tolist()) == ([4, 0, 2], [3, 1, 3])
    assert len(only(read_alignments, files.alignment([], text), model)) == 0


@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (3, 5), (700, 97)])
@pytest.mark.parametrize(("dtype", "text"), [("float32", False), ("float64", False), ("float32", True)])
def test_matrices(shape, dtype, text):
    values = np.random.default_rng(0).normal(size=shape).astype(dtype)
    found = only(read_matrices, files.matrix(values, text)).numpy()
    np.testing.assert_array_equal(found, values, strict=True)


def test_spellings_of_text_matrices():
    assert only(read_matrices, b"[1 +2;3e0 -.5]").tolist() == [[1, 2], [3, -0.5]]
    assert only(read_matrices, b"[]").shape == (0, 0)
    special = only(read_matrices, b"[ inf -Infinity 1e-60 nan ]")
    assert special[0, :3].tolist() == [math.inf, -math.inf, 0] and special[0, 3].isnan()


def test_compressed_matrices():
    two = files.compressed(b"CM2", -1, 131070, 2, 2, struct.pack("<4H", 0, 1, 300, 65535))
    assert only(read_matrices, two).tolist() == [[-1, 1], [599, 131069]]
    three = files.compressed(b"CM3", 5, 510, 1, 3, bytes([0, 7, 255]))
    assert only(read_matrices, three).tolist() == [[5, 19, 515]]
    empty = files.compressed(b"CM", 1e30, 0, 0, 0, bytes(4))
    assert [item.shape for _, item in read_matrices(io.BytesIO(archive({"a": empty, "b": two})))] == [
        (0, 0),
        (2, 2),
    ]
    knots = [[0, 640, 768, 7068], [10, 20, 4000, 65535]]
    payload = np.array(knots, "<u2").tobytes() + bytes(range(256)) * 2
    found = only(read_matrices, files.compressed(b"CM", -3, 65535, 256, 2, payload))
    expected = [np.interp(range(256), [0, 64, 192, 255], column) - 3 for column in knots]
    np.testing.assert_allclose(found.T, expected, rtol=2e-7, atol=1e-6)


def test_encodings_mix_in_one_archive():
    data = archive({"a": AWKWARD.text(), "b": AWKWARD.binary(), "c": AWKWARD.text()})
    found = [edges(lattice) for _, lattice in read_lattices(io.BytesIO(data))]
    assert found == [AWKWARD.edges(True), AWKWARD.edges(), AWKWARD.edges(True)]


HABITS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "crlf twice": lambda data: data.replace(b"\n", b"\r\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "tabs": lambda data: data.replace(b" ", b"\t"),
    "spaces": lambda data: data.replace(b" ", b"   ").replace(b"\t", b"  ").replace(b"\n", b" \n "),
    "trimmed": lambda data: data.replace(b" \n", b"\n"),
    "blank lines": lambda data: b"\n \n" + data.replace(b"\nb", b"\n\n\t\nb") + b"\n\n",
    "no final newline": lambda data: data.rstrip(),
}


@pytest.mark.parametrize("habit", HABITS)
def test_text_as_people_save_it(habit):
    def read(reader, body):
        found = dict(reader(io.BytesIO(HABITS[habit](archive({"café": body, "b": body})))))
        assert list(found) == ["café", "b"]
        return found.values()

    assert all(edges(item) == AWKWARD.edges(True) for item in read(read_lattices, AWKWARD.text()))
    assert all(item.pdfs.tolist() == [3, 10] for item in read(read_alignments, b"3 10 \n"))
    values = [[1.5, -2.0], [3.0, 4.0]]
    assert all(item.tolist() == values for item in read(read_matrices, files.matrix(values, True)))
    model = read_transition_model(io.BytesIO(HABITS[habit](files.model(True))))
    assert model.pdfs[1:].tolist() == files.MODEL_PDFS[False]
