"""OpenFst's files, read as graphs."""

import gzip
import io
import json
import math
import struct
import subprocess
from collections import Counter

import numpy as np
import pytest

from tests.io import files
from tests.io.test_bad_input import until_error
from torchext.io import FormatError, read_graph, read_graphs, read_transition_model
from torchext.io._graphs import graph_arguments, parse_fst
from torchext.io._streams import FileObject
from torchext.io._tables import parsing

#: (source, target, input, output, cost), and final costs. It starts in state 2, has parallel frameless
#: routes, words on frameless arcs in a row and after the last frame, and a dead end.
ARCS = [
    (2, 0, 0, 7, 0.5),
    (2, 0, 0, 0, 1.25),
    (2, 4, 6, 0, 0.0),
    (0, 1, 0, 8, -0.25),
    (0, 0, 1, 0, 2.0),
    (1, 2, 3, 9, 0.75),
    (1, 3, 0, 5, 4.0),
]
FINALS = {1: 0.0, 3: 1.5}
SYMBOLS = struct.pack("<ii1sqqi5sq", 2125658996, 1, b"t", 1, 1, 5, b"<eps>", 0)


def text(arcs=ARCS, finals=FINALS):
    lines = [*arcs, *finals.items()]
    return "".join("\t".join(map(str, line if line[-1] else line[:-1])) + "\n" for line in lines).encode()


def binary(kind=b"vector", arc_type=b"standard", version=2, flags=0, arcs=ARCS, finals=FINALS, states=5):
    data = files.fst_header(arc_type, arcs[0][0], states, kind, version, flags)[:-8]
    data += struct.pack("<q", len(arcs) * (kind == b"const")) + SYMBOLS * (flags & 3).bit_count()
    leaving = [
        [struct.pack("<iifi", i, o, cost, b) for a, b, i, o, cost in arcs if a == state]
        for state in range(states)
    ]
    if kind != b"const":
        for state, rows in enumerate(leaving):
            data += struct.pack("<fq", finals.get(state, math.inf), len(rows)) + b"".join(rows)
        return data
    aligned, first = bool(flags & 4 or version == 1), 0
    data += bytes(-len(data) % 16 * aligned)
    for state, rows in enumerate(leaving):
        data += struct.pack("<f4I", finals.get(state, math.inf), first, len(rows), 0, 0)
        first += len(rows)
    return data + bytes(-len(data) % 16 * aligned) + b"".join(b"".join(rows) for rows in leaving)


def folded(arcs=ARCS, finals=FINALS):
    """What `content` should give, by listing every route."""

    def routes(state, score, words):
        yield state, score, words
        for a, b, label, word, cost in arcs:
            if a == state and label == 0:
                yield from routes(b, score - cost, (*words, word))

    new_arcs, new_finals = Counter(), Counter()
    states = 1 + max([*finals, *(max(arc[:2]) for arc in arcs)])
    for source in range(states):
        for end, score, words in routes(source, 0, ()):
            if end in finals:
                new_finals[source, score - finals[end], tuple(filter(None, words))] += 1
            for a, b, label, word, cost in arcs:
                if a == end and label:
                    new_arcs[source, b, label - 1, score - cost, tuple(filter(None, (*words, word)))] += 1
    return states, {arcs[0][0]: 0.0}, new_arcs, new_finals


def content(graph):
    a = graph._arrays

    def rows(*columns, words, ends):
        lists = (tuple(part.tolist()) for part in np.split(words.numpy(), ends.numpy())[:-1])
        return Counter(zip(*(column.tolist() for column in columns), lists, strict=True))

    return (
        graph.num_states,
        dict(zip(a.initial_states.tolist(), a.initial_scores.tolist(), strict=True)),
        rows(a.sources, a.targets, a.pdfs, a.scores, words=a.words, ends=a.word_ends),
        rows(a.final_states, a.final_scores, words=a.final_words, ends=a.final_word_ends),
    )


def read(data, model=None):
    return read_graph(io.BytesIO(data), model)


ENCODINGS = {
    "vector": binary(),
    "vector, log, symbols": binary(arc_type=b"log", flags=3),
    "const": binary(b"const"),
    "const, aligned, symbols": binary(b"const", b"log", flags=5),
    "const, version 1": binary(b"const", version=1),
    "gzip": gzip.compress(binary()),
    "text": text(),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_encodings(name, tmp_path):
    (tmp_path / "my graph").write_bytes(ENCODINGS[name])
    assert content(read_graph(tmp_path / "my graph")) == folded()


def test_routes_stay_apart_and_keep_their_words_in_order():
    _, _, arcs, finals = content(read(text()))
    assert {arc for arc in arcs if arc[:2] == (2, 2)} == {(2, 2, 2, -1, (7, 8, 9)), (2, 2, 2, -1.75, (8, 9))}
    assert (2, -5.75, (7, 8, 5)) in finals and finals.total() == 9


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(seed):
    random = np.random.default_rng(seed)
    rank = random.permutation(7)
    arcs = [
        (a, b, label if rank[a] >= rank[b] or word == 1 else 0, word, cost / 8)
        for a, b, label, word, cost in random.integers((0, 0, 1, 0, -9), (7, 7, 5, 4, 30), (25, 5)).tolist()
    ]
    finals = {6: 0.5, int(random.integers(6)): -1.0}
    for data in (text(arcs, finals), binary(arcs=arcs, finals=finals, states=7)):
        assert content(read(data)) == folded(arcs, finals)


def test_model_gives_pdfs_and_phones():
    model = read_transition_model(io.BytesIO(files.model(two_pdfs=True)))
    for data in (text(), binary()):
        labels, mapped = read(data)._arrays, read(data, model)._arrays
        assert labels.phones is None
        assert mapped.pdfs.tolist() == [files.MODEL_PDFS[True][i] for i in labels.pdfs]
        assert mapped.phones.tolist() == [files.MODEL_PHONES[i] for i in labels.pdfs]
    with pytest.raises(FormatError, match="line 1: the model has no transition-id 7"):
        read(b"0 1 7 0\n1\n", model)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.replace(b"\n", b" \n  ").replace(b"\t", b"   "),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.rstrip(),
        gzip.compress,
    ],
)
def test_text_as_people_save_it(change):
    assert content(read(change(b"\n" + text().replace(b"\n", b"\n\n")))) == folded()
    entry = b" \n" + text(finals={**FINALS, 4: math.inf}) + b"\n"
    graphs = dict(read_graphs(io.BytesIO(change(b"a" + entry + b"\n\nb" + entry))))
    assert [content(graphs[key]) for key in "ab"] == [folded()] * 2


def test_infinite_costs_and_repeated_final_weights():
    graph = read(b"1 3\n1 0 1 0 Infinity\n0 2\n1 0.5\n0 Infinity\n")
    assert content(graph) == (2, {1: 0}, {(1, 0, 0, -math.inf, ()): 1}, {(1, -0.5, ()): 1})


def test_archive_and_scp(tmp_path):
    empty = files.fst_header(b"standard", -1, 0)
    entries = {"a": binary(), "b": b"\n" + text() + b"\n", "c": empty, "d": b"\n\n", "e": binary(b"const")}
    (tmp_path / "all.ark").write_bytes(files.archive(entries))
    (tmp_path / "one.txt").write_bytes(text())
    lines = [f"{key} all.ark:{start}\n" for key, (start, _) in files.offsets(entries).items()]
    (tmp_path / "all.scp").write_text("".join(["f one.txt\n", *reversed(lines), "g one.txt\n"]))
    for name, keys in (("all.ark", "abcde"), ("all.scp", "fedcbag")):
        assert [(key, content(graph)) for key, graph in read_graphs(tmp_path / name)] == [
            (key, (0, {}, {}, {}) if key in "cd" else folded()) for key in keys
        ]


@pytest.mark.parametrize(
    "options", [[], ["--fst_type=const"], ["--fst_type=const", "--fst_align"]], ids=" ".join
)
@pytest.mark.parametrize("arc_type", ["standard", "log"])
def test_files_that_openfst_writes(peer, tmp_path, options, arc_type):
    (tmp_path / "text").write_bytes(text())
    (tmp_path / "symbols").write_text("".join(f"{i} {i}\n" for i in range(10)))
    symbols = ["--isymbols=symbols", "--osymbols=symbols", "--keep_isymbols", "--keep_osymbols"]
    for command in (
        [peer("fstcompile"), f"--arc_type={arc_type}", "--keep_state_numbering", *symbols, "text", "vector"],
        [peer("fstconvert"), "--fst_type=vector", *options, "vector", "converted"],
        [peer("fstprint"), "converted", "printed"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    for name in ("converted", "printed"):
        assert content(read_graph(tmp_path / name)) == folded()


@pytest.mark.parametrize("options", ["ark", "ark,t"])
def test_archives_that_kaldi_writes(peer, options):
    source = files.archive({"a": binary(), "b": binary()})
    copied = subprocess.run([peer("fstcopy"), "ark:-", f"{options}:-"], input=source, capture_output=True)
    assert [content(graph) for _, graph in read_graphs(io.BytesIO(copied.stdout))] == [folded()] * 2


def test_real_files_agree_across_encodings(data):
    folder = data / "graphs"
    cases = json.loads((folder / "expected.json").read_text())["cases"]
    pairs = {(c["graph"], other) for c in cases if "key" not in c for other in c.get("same_as", ())}
    assert len(pairs) >= 8
    for pair in pairs:
        first, second = (read_graph(folder / name)._arrays for name in pair)
        for a, b in zip(first, second, strict=True):
            assert a is b or np.allclose(a, b, rtol=1e-6, atol=1e-6)
    wsj = read_graph(folder / "wsj_den.fst.gz")
    assert (wsj.num_states, wsj.num_arcs) == (3033, 51022)
    ark, scp, txt = (dict(read_graphs(folder / f"train.{kind}")) for kind in ("ark", "scp", "txt"))
    assert len(ark) == 4 and list(ark) == list(scp) == list(txt)
    for key, graph in ark.items():
        assert content(graph) == content(scp[key])
        assert np.allclose(graph._arrays.scores, txt[key]._arrays.scores, atol=1e-4)
    with pytest.raises(FormatError, match="cycle"):
        read_graph(folder / "formats/epsilon_cycle.txt")


@pytest.mark.parametrize("name", [name for name in ENCODINGS if name != "text"])
def test_file_cut_at_every_byte(name):
    for cut in range(len(ENCODINGS[name])):
        with pytest.raises(FormatError, match="cut off" if cut > 1 else None):
            read(ENCODINGS[name][:cut])


def test_text_entry_cut_before_its_last_state():
    data = b"utt \n0 1 1 0\n0 2 2 0\n1\n2\n\n"
    for cut in range(len(b"utt \n0 1 1"), len(data.rstrip())):
        assert until_error(read_graphs, data[:cut])[1] is not None


def test_graph_with_no_key_is_no_archive():
    for data in (text(), binary()):
        assert "is for read_graph)" in until_error(read_graphs, data)[1]


def ladder(steps, ending):
    """2^steps frameless routes."""
    return "".join(f"{s} {s + 1} 0 0 {c}\n" for s in range(steps) for c in (1, 2)).encode() + ending


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "an empty file"),
        (b"\n", "an empty file"),
        (b"0 1 1 0\n1 1 0 0\n", "line 2: a cycle of frameless arcs: state 1"),
        (b"0 1 0 0\n1 2 0 0\n2 1 0 0\n", "a cycle of frameless arcs .* state 1"),
        (ladder(200, b"200\n"), "too many routes"),
        (ladder(200, b"200 0 1 0\n"), "too many routes.* arcs"),
        (b"".join(b"%d %d 0 1\n" % (s, s + 1) for s in range(9999)) + b"9999\n", "too many routes.* words"),
        (b"0 1 0 0 -1e308\n1 -1e308\n", "overflow"),
        (b"0 1 2 3 4\n0 1 2\n", "line 2: expected `source target input output .* got 3 fields"),
        (b"0 1 2\n0 1 2 3 4\n", "line 2: .* as in an acceptor, got 5 fields"),
        (b"0 1 2 3\n0 1 2", "cut off"),
        (b"0 1 2 word\n", "expected an output label's number, got 'word' .*--numeric"),
        (b"0 1 2 3 4 5\n", "expected the line to end"),
        (b"0\n0 1 a b\n", "line 2: expected an input label's number, got 'a' .*--numeric"),
        (b"0 1 2 3 1\n0 1 2 0.5\n", "line 2: .* the last is no label"),
        (b"0 1 2 3 0,5\n", "expected a cost, got '0,5'"),
        (b"0 1 2 3 nan\n", "expected a cost"),
        (b"0 -inf\n", "expected a cost"),
        (b"0 1 -2 3\n", "expected a label from 1"),
        (b"0 1 2 4294967297\n", "expected a word id"),
        (b"0 60000000 1 1\n", "state numbers are unused"),
        (b"0 1099511627776 1 1\n", "expected a state from 0"),
        (text().decode().encode("utf-16"), "UTF-16"),
        (b"utt " + binary(), "got 'utt' .*read_graphs"),
        (binary() * 2, "expected the file to end"),
        (files.model(), "expected a graph, got a transition model"),
        (files.AWKWARD.binary(), "'vector' with 'compactlattice44' arcs .*read_lattices"),
        (binary(b"compact8_acceptor"), "expected a vector or const FST"),
        (binary(version=3), "version 2"),
        (binary(b"const", version=3), "a version of the const"),
        (binary(states=4), "expected a next state from 0 to 3, got 4"),
        (binary(finals={1: math.nan}), "expected a cost"),
        (binary(b"const", states=2, arcs=[(0, 1, 1, 0, 0), (2, 1, 1, 0, 0)]), "promises 2 arcs"),
        (binary(b"const")[:65] + struct.pack("<f4I", 0, 1, 0, 0, 0), "state 0 to start at 0, got 1"),
        (binary(b"const")[:65] + struct.pack("<f4I", 0, 0, 8, 0, 0), "arcs from 0 to 7, got 8"),
        (files.fst_header(b"log", 0, 2**40), "number of states"),
        (files.fst_header(b"log", 0, 2**26 - 1), "cut off"),
        (files.fst_header(b"log", 0, 1) + struct.pack("<fq", 0, 2**40), "number of arcs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_message(data, message):
    with pytest.raises(FormatError, match=message):
        read(data)


def test_folding_costs_no_more_than_its_result():
    assert read(ladder(10, b"10 0 1 0\n")).num_arcs == 2**11 - 1
    assert read(ladder(200, b"")).num_arcs == 0
    chain = b"".join(b"%d %d 0 0\n" % (s, s + 1) for s in range(200_000))
    assert read(chain + b"200000 0 1 0\n").num_arcs == 200_001


@pytest.mark.parametrize("name", ["vector", "const, aligned, symbols", "text"])
def test_damage_gives_a_graph_or_a_format_error(name):
    random, refused = np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(ENCODINGS[name])
        for place in random.integers(len(damaged), size=2):
            damaged[place] = random.choice([0, 1, 10, 32, 49, 255, random.integers(256)])
        try:
            read(damaged)
        except FormatError:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize("last", [0.0, 0.5, -3, math.inf])
def test_acceptors(last, peer, tmp_path):
    arcs = [(0, 1, 0, 0, 2), (0, 1, 4, 4, 7), (1, 2, 3, 3, last)]
    (tmp_path / "fst").write_bytes(binary(arcs=arcs, finals={2: 1.0}, states=3))
    printed = subprocess.run([peer("fstprint"), "--acceptor", tmp_path / "fst"], capture_output=True).stdout
    assert printed.startswith(b"0\t1\t0\t2\n") and content(read(printed)) == folded(arcs, {2: 1.0})
    [(_, graph)] = read_graphs(io.BytesIO(b"u \n" + printed + b"\n"))
    assert content(graph) == folded(arcs, {2: 1.0})


def test_four_whole_numbers_are_an_acceptors_only_if_asked():
    data = b"0 1 4 7\n1\n"
    assert content(read(data)) == folded([(0, 1, 4, 7, 0)], {1: 0})
    assert content(read_graph(io.BytesIO(data), acceptor=True)) == folded([(0, 1, 4, 4, 7)], {1: 0})
    with pytest.raises(FormatError, match="got 3 fields"):
        read_graph(io.BytesIO(b"0 1 4\n1\n"), acceptor=False)


@pytest.mark.parametrize("name", ["vector", "const, version 1", "text"])
def test_frameless_arcs_can_be_kept(name):
    model = read_transition_model(io.BytesIO(files.model()))
    with parsing(FileObject(io.BytesIO(ENCODINGS[name]))) as parser:
        fst = parse_fst(graph_arguments(model), parser)
    columns = fst.sources, fst.targets, fst.labels, fst.words, -fst.scores
    assert sorted(zip(*(column.tolist() for column in columns), strict=True)) == sorted(ARCS)
    assert fst.pdfs.tolist() == [[-1, *files.MODEL_PDFS[False]][label] for label in fst.labels]
    assert fst.phones.tolist() == [[-1, *files.MODEL_PHONES][label] for label in fst.labels]
    assert dict(zip(fst.final_states.tolist(), (-fst.final_scores).tolist(), strict=True)) == FINALS
    assert (fst.num_states, fst.start, fst.scores.element_size()) == (5, 2, 4)
