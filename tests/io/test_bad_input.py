"""Malformed files raise FormatError, which says where, and cost little."""

import contextlib
import gzip
import io
import math
import struct
from functools import partial

import numpy as np
import pytest

from tests.io import files
from tests.io.files import AWKWARD, Fst, chain, sized
from torchext.io import FormatError, read_alignments, read_lattices, read_matrices, read_transition_model

ONES = np.ones((2, 3), "float32")
BINARY = {
    "compact": (read_lattices, AWKWARD.binary()),
    "lattice": (read_lattices, chain([2]).binary(b"lattice8")),
    "alignment": (read_alignments, files.alignment([1, 2, 3])),
    "float": (read_matrices, files.matrix(ONES)),
    "double": (read_matrices, files.matrix(ONES.astype("float64"))),
    "CM": (read_matrices, files.compressed(b"CM", 0, 1, 3, 2, bytes(range(22)))),
    "CM2": (read_matrices, files.compressed(b"CM2", 0, 1, 3, 2, bytes(range(12)))),
    "CM3": (read_matrices, files.compressed(b"CM3", 0, 1, 3, 2, bytes(range(6)))),
}
TEXT = {
    "text lattice": (read_lattices, AWKWARD.text()),
    "text alignment": (read_alignments, files.alignment([1, 2, 3], True)),
    "text matrix": (read_matrices, files.matrix(ONES, True)),
}


def until_error(read, data):
    keys = []
    try:
        for key, _ in read(io.BytesIO(data)):
            keys.append(key)
    except FormatError as error:
        return keys, str(error)
    return keys, None


def test_damaged_gzip():
    packed = gzip.compress(b"a 1 2\n")
    for data in (packed[:-8] + bytes(4) + packed[-4:], packed + b"junk", packed[:10] + b"\xff" * 9):
        assert "the gzip stream is damaged" in until_error(read_alignments, data)[1]
    packed = gzip.compress(files.model())
    with pytest.raises(FormatError, match="the gzip stream is damaged"):
        read_transition_model(io.BytesIO(packed[:-8] + bytes(4) + packed[-4:]))


def test_text_lattice_cut_before_its_last_state():
    data = (
        b"utt "
        + Fst(4, 0, [(0, s, 1, (1, 1, [1])) for s in (1, 2, 3)], {1: (0, 0, []), 3: (0, 0, [])}).text()
    )
    for cut in range(len(b"utt \n0\t1"), len(data.rstrip())):
        assert until_error(read_lattices, data[:cut])[1] is not None


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("two_pdfs", [False, True])
def test_model_cut_at_every_byte(text, two_pdfs):
    data = files.model(text, two_pdfs)
    for cut in range(len(data.rstrip())):
        with pytest.raises(FormatError, match=r"(line|byte) \d+"):
            read_transition_model(io.BytesIO(data[:cut]))


def compact(states, rest=b""):
    return files.fst_header(b"compactlattice44", 0, states) + rest


def arcs(*rows, finals=(1,)):
    return Fst(3, 0, [(a, b, 0, (0, 0, ids)) for a, b, ids in rows], {s: (0, 0, []) for s in finals}).binary()


@pytest.mark.parametrize(
    ("read", "body", "message"),
    [
        (read_lattices, arcs((0, 1, []), (1, 0, [])), "byte 4: .*cycl"),
        (read_lattices, b"\n0 1 0\n1 0 0\n1\n\n", "line 1: .*cycl"),
        (read_lattices, arcs((0, 1, [1]), (0, 1, [1, 1])), "byte 4: .*(frames|length)"),
        (read_lattices, arcs((0, 1, [1]), (0, 2, [1, 1]), finals=(1, 2)), "byte 4: .*(frames|length)"),
        (read_lattices, arcs((0, 3, [1])), "byte 122: expected a next state from 0 to 2, got 3"),
        (read_lattices, arcs((0, 1, [0])), "byte 118: expected a label from 1"),
        (read_lattices, Fst(1, 0, [], {0: (math.nan, 0, [])}).binary(), "expected a cost"),
        (read_lattices, Fst(1, 0, [], {0: (0, -math.inf, [])}).binary(), "expected a cost"),
        (read_lattices, compact(2**40), "number of states from 0 to 67108863, got 1099511627776"),
        (read_lattices, compact(2**26 - 1), "cut off"),
        (read_lattices, compact(-5), "number of states"),
        (read_lattices, compact(0), "a start state"),
        (read_lattices, compact(1, struct.pack("<ffi", 0, 0, 2**31 - 1)), "number of frames"),
        (read_lattices, compact(1, struct.pack("<ffiq", 0, 0, 0, 2**40)), "number of arcs"),
        (read_lattices, compact(1, struct.pack("<ffiqii", 0, 0, 0, 1, 3, 4)), "one word, got 3 and 4"),
        (
            read_lattices,
            files.fst_header(b"standard", -1, 0),
            "FST of type 'vector' with 'standard' arcs .*read_graphs",
        ),
        (read_lattices, files.fst_header(b"lattice4", -1, 0, version=9), "version 2"),
        (read_lattices, b"\n0 1 2\n1 2 3 4\n2\n\n", "line 3: the lattice mixes"),
        (read_lattices, b"\n0 1 yes 1,2,3\n1\n\n", "line 2: .* got 'yes'"),
        (read_lattices, b"\n0 1 2 3 0.5\n1\n\n", "line 2: expected a weight"),
        (read_lattices, b"\n0 1 2 1,2,3_\n1\n\n", "line 2: expected a transition-id, got nothing"),
        (read_lattices, b"\n0 1 2 1,2,3 4\n1\n\n", "line 2: expected the line to end"),
        (read_lattices, b"\n0 1\n\n", "line 2: expected 1, 3 or 4 integers"),
        (read_lattices, b"\n0 1 -2\n1\n\n", "line 2: expected a word id"),
        (read_lattices, b"\n0 60000000 1\n60000000\n\n", "state numbers are unused"),
        (read_lattices, b"\n0 1099511627776 1\n\n", "line 2: expected a state from 0"),
        (read_alignments, b"1 2.5\n", "line 1: .* got '2.5'"),
        (read_alignments, b"1 -1\n", "expected a pdf id from 0"),
        (read_alignments, b"4294967297\n", "expected a pdf id from 0"),
        (read_alignments, b"9" * 30 + b"\n", "out of range"),
        (read_alignments, b"\0B" + sized(2**31 - 1), "number of frames"),
        (read_alignments, b"\0B" + sized(1) + b"\x08" + bytes(8), "byte 11: .*of 4 bytes"),
        (read_matrices, b"[\n1 2\n3\n]\n", "line 3: expected 2 numbers as in the first row, got 1"),
        (read_matrices, b"[\n1,5 2 ]\n", "line 2: .* got '1,5'"),
        (read_matrices, b"[ 1e60 ]\n", "too large for float32"),
        (read_matrices, b"\0BFM " + sized(2**20, 2**20), "more than 1073741824 values"),
        (read_matrices, b"\0BDM " + sized(2**15, 2**15), "cut off"),
        (read_matrices, b"\0BFM " + sized(-1, 2), "number of rows"),
        (read_matrices, files.compressed(b"CM", 0, 1, 0, 2**30, b""), "cut off"),
        (read_matrices, b"\0BFV " + sized(0), "expected a matrix, got a vector"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_message(read, body, message, tmp_path):
    path = tmp_path / "bad file.ark"
    path.write_bytes(b"utt " + body)
    with pytest.raises(FormatError, match=message) as caught:
        list(read(path))
    assert str(caught.value).startswith(f"{path}, key 'utt', ")


@pytest.mark.parametrize(
    ("read", "body"),
    [
        (read_lattices, chain([6, 7]).binary()),
        (read_lattices, chain([7]).binary(b"lattice4")),
        (read_lattices, chain([6, 7]).text()),
        (read_lattices, chain([7]).text(False)),
        (read_lattices, Fst(1, 0, [], {0: (0, 0, [7])}).binary()),
        (read_alignments, files.alignment([6, 7])),
        (read_alignments, files.alignment([6, 7], True)),
    ],
    ids=range(7),
)
def test_transition_id_that_the_model_lacks(read, body):
    with pytest.raises(FormatError, match=r"key 'utt', .* no transition-id 7: it has 1 to 6"):
        list(read(io.BytesIO(b"utt " + body), read_transition_model(io.BytesIO(files.model()))))


@pytest.mark.parametrize("kind", BINARY | TEXT)
def test_wrong_kind_of_archive(kind):
    right, body = (BINARY | TEXT)[kind]
    for read in {read_lattices, read_alignments, read_matrices} - {right}:
        keys, error = until_error(read, b"utt " + body)
        assert keys == [] and "key 'utt'" in error
    with pytest.raises(FormatError, match="expected a transition model"):
        read_transition_model(io.BytesIO(b"utt " + body))


def test_files_that_are_no_archives():
    assert "got a transition model with none" in until_error(read_lattices, files.model())[1]
    assert "got an FST with none" in until_error(read_lattices, AWKWARD.binary())[1]
    assert "UTF-16" in until_error(read_alignments, "a 1 2\n".encode("utf-16"))[1]
    assert "after key 'a', line 2: expected a key" in until_error(read_alignments, b"a 1\n\x01 2\n")[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"\n3 1 4", b"\n2 1 4", "line 22: the topology lacks phone 2"),
        (b"\n3 1 4", b"\n3 3 4", "expected an HMM state from 0 to 2"),
        (b"\n3 1 4", b"\n3 1 -4", "expected a pdf"),
        (b"\n3 \n", b"\n1 \n", "lists phone 1 twice"),
        (b"[ 0", b"[", "expected 7 log-probabilities"),
        (b"[ 0", b"[ 0 0", "expected 7 log-probabilities"),
        (b"<Triples> 3", b"<Triples> 1099511627776", "number of tuples"),
    ],
)
def test_inconsistent_model(old, new, message):
    with pytest.raises(FormatError, match=message):
        read_transition_model(io.BytesIO(files.model(True).replace(old, new)))


def read_model(source):
    return [read_transition_model(source)]


@pytest.mark.parametrize("kind", [*BINARY, *TEXT, "model", "text model"])
def test_damage_gives_a_result_or_a_format_error(kind):
    if "model" in kind:
        read, data = read_model, files.model("text" in kind)
    else:
        read, body = (BINARY | TEXT)[kind]
        data = b"utt " + body
    random, accepted = np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(data)
        for place in random.integers(len(data), size=2):
            damaged[place] = random.choice([0, 10, 32, 49, 255, random.integers(256)])
        with contextlib.suppress(FormatError):
            list(read(io.BytesIO(damaged)))
            accepted += 1
    assert accepted < 300


@pytest.mark.parametrize("frames", [1, 2, 3, 40])
@pytest.mark.parametrize("with_model", [False, True])
def test_posteriors_are_no_alignments_or_matrices(frames, with_model):
    model = read_transition_model(io.BytesIO(files.model())) if with_model else None
    binary = b"u \0B" + sized(frames) + (sized(1, 3) + struct.pack("<bf", 4, 0.75)) * frames
    text = b"u " + b"[ 3 0.75 ] " * (frames + 1) + b"\n"
    for read, data in [(read_alignments, binary), (read_alignments, text), (read_matrices, text)]:
        keys, error = until_error(partial(read, model=model) if read is read_alignments else read, data * 2)
        assert keys == [] and "got posteriors" in error
