"""SLF lattices, and the structure that holds them."""

import gzip
import io
import math
import pickle
import random

import pytest
import torch

from tests.io.htk_files import SLF, UNITS, edited, file, lattice_content
from torchext import FormatError, LatticeBatch, WordLattice
from torchext.io import read_slf
from torchext.lattice import log_partition


def only(text, **options):
    [(_, item)] = read_slf(file(text), **options)
    return item


def one_link(fields="", header="", seconds=0.03, **options):
    return only(f"{header}\nN=2 L=1\nI=0 t=0\nI=1 t={seconds}\nJ=0 S=0 E=1 {fields}\n", **options)


def test_values():
    [(key, item)] = read_slf(file(SLF))
    assert key == "utt"
    arrays = [[0, 0, 1, 0], [1, 1, 2, 2], [-1, -0.5, 0, -1.5], [-5.25, -7, -2, -7.5], [0, 0, 0, -0.25]]
    assert lattice_content(item) == (3, 4, ["café", "B", "!NULL", "END"], UNITS, arrays)
    assert item.words[2] == 0
    assert item.header == {
        "VERSION": "1.0",
        "UTTERANCE": "feats/utt.mfc",
        "lmscale": 2,
        "wdpenalty": -0.5,
        "NODES": 3,
        "LINKS": 4,
    }
    assert item._where(2) == "test, key 'utt', line 10 (link J=2)"
    total = log_partition(None, LatticeBatch.from_lattices([item.to_lattice()]))
    assert total.item() == pytest.approx(math.log(math.exp(-8.25) + math.exp(-9.5) + math.exp(-9.125)))


def test_words_on_start_nodes():
    assert lattice_content(only(edited(SLF, "W=!NULL", "W=GO"), words_on="start"))[2] == [
        "GO",
        "B",
        "!NULL",
        "GO",
    ]


def test_long_names_comments_and_unknown_fields():
    text = SLF.replace("N=3 L=4", "# sizes\nNODES=3 LINKS=4 other=1").replace("UTTERANCE", "U")
    for brief, full in {
        "t": "time",
        "W": "v=0.5 WORD",
        "S": "START",
        "E": "END",
        "a": "A=9 acoustic",
        "l": "language",
        "d": "div",
    }.items():
        text = text.replace(f" {brief}=", f" {full}=")
    assert lattice_content(only(text)) == lattice_content(only(SLF))
    assert lattice_content(only(edited(SLF, "N=3 L=4\n", ""))) == lattice_content(only(SLF))


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_nodes_lines_and_fields(seed):
    rng = random.Random(seed)
    count = rng.randint(2, 9)
    numbers = rng.sample(range(count), count)
    links = [(node, node + 1) for node in range(count - 1)] + [
        sorted(rng.sample(range(count), 2)) for _ in range(6)
    ]
    rng.shuffle(links)
    lines = [[f"I={numbers[node]}", f"t={node * 0.29:.2f}", f"W=w{node}"] for node in range(count)]
    lines += [
        [f"J={j}", f"S={numbers[s]}", f"E={numbers[e]}", f"l={-j}", f"d=:m,{(e - s) * 0.29:.2f}:"]
        for j, (s, e) in enumerate(links)
    ]
    rng.shuffle(lines)
    item = only(
        "\n".join([f"L={len(links)} N={count}", *(" ".join(rng.sample(line, len(line))) for line in lines)])
    )
    order = [0, *sorted(range(1, count - 1), key=numbers.__getitem__), count - 1]
    assert [(order[s], order[e]) for s, e in zip(item.sources, item.targets, strict=True)] == list(
        map(tuple, links)
    )
    assert [item.symbols[word] for word in item.words] == [f"w{e}" for _, e in links]
    assert item.units == [[("m", 29 * (e - s))] for s, e in links]
    assert item.graph_scores.tolist() == [-j for j in range(len(links))]
    assert item.num_frames == 29 * (count - 1)


@pytest.mark.parametrize(
    ("written", "word"),
    [
        (r"\'EM", "'EM"),
        ("'EM", "'EM"),
        ("'TIS'NT", "'TIS'NT"),
        ('"', '"'),
        ("CAN'T", "CAN'T"),
        ('"NEW YORK"', "NEW YORK"),
        ("'A \"B'", 'A "B'),
        (r'"A\"B"', 'A"B'),
        (r"\303\251", "é"),
        (r"\351", "\udce9"),
        (r"A\ B\\", "A B\\"),
        ("<s>", "<s>"),
        ("#1", "#1"),
        ("a=b~c", "a=b~c"),
        ("007", "007"),
    ],
)
def test_spellings(written, word):
    item = one_link(f"W={written} l=-2")
    assert (item.symbols[item.words[0]], item.graph_scores[0]) == (word, -2)


@pytest.mark.parametrize(
    ("base", "written", "value"),
    [(10, -2, math.log(0.01)), (1, -2, -2), (0, 0.25, math.log(0.25)), (0, 0, -math.inf)],
)
def test_base(base, written, value):
    item = one_link(f"a={written} r={written}", f"base={base}")
    assert [item.acoustic_scores.item(), item.pronunciation_scores.item()] == pytest.approx([value] * 2)
    assert item.graph_scores.item() == 0


def test_times():
    assert one_link("d=:a,0.29:", "tscale=0.01", seconds=29).units == [[("a", 29)]]
    assert one_link("d=:a,0.09:", seconds=0.09, frame_shift=0.03).num_frames == 3
    assert one_link(seconds=-1).num_frames == 0
    assert only("N=2 L=1\nI=0\nI=1\nJ=0 S=0 E=1").num_frames == 0


def test_units():
    item = one_link("d=:sil,0.03,-9:s2,0.01,-1:s4,0.02,-8:sp,0.00,-1:")
    assert (item.units, item._arrays.model_names) == ([[("sil", 3), ("sp", 0)]], ("sil", "sp"))
    assert one_link("d=:a,0.01:s2,0.02:").units == [[("a", 1), ("s2", 2)]]
    assert one_link("d=:a:,0.01,-3:b-a:+c,0.02").units == [[("a:", 1), ("b-a:+c", 2)]]


def test_what_can_be_aligned():
    only(SLF)._require_units()
    only(edited(edited(SLF, "L=4", "L=5 end=2"), "N=3", "N=4") + "I=3 t=0.03\nJ=4 S=1 E=3\n")._require_units()
    with pytest.raises(ValueError, match=r"key 'utt', line 10 \(link J=2\): the link has no d="):
        only(edited(SLF, "d=:sil,0.01:", ""))._require_units()
    with pytest.raises(ValueError, match="the lattice has no d= fields"):
        one_link(seconds=0)._require_units()


@pytest.mark.parametrize("separator", ["", ".\n", "\n.\n\n"])
def test_several_lattices_in_a_file(separator):
    empty = "UTTERANCE=none\nN=0 L=0\n"
    items = list(read_slf(file(separator.join([SLF, empty, edited(SLF, "utt.mfc", "b"), ""]))))
    assert [(key, item.num_edges) for key, item in items] == [("utt", 4), ("none", 0), ("b", 4)]
    assert items[1][1].to_lattice().num_states == 0


@pytest.mark.parametrize(
    ("utterance", "key"),
    [
        ("", "my lattice.1"),
        ("U=a_0.98-11.56", "a_0.98-11.56"),
        ("U=/my data/b.plp acscale=1", "b"),
        ('U="c 1"', "c 1"),
    ],
)
def test_keys(tmp_path, utterance, key):
    path = tmp_path / "my lattice.1.lat.gz"
    path.write_bytes(gzip.compress(edited(SLF, "UTTERANCE=feats/utt.mfc", utterance).encode()))
    assert [name for name, _ in read_slf(path)] == [key]


def test_shared_symbols():
    symbols = ["<eps>", "END"]
    first, second = (
        read_slf(file(SLF + edited(SLF, "utt.mfc", "b")), symbols=symbols),
        read_slf(file(edited(SLF, "W=B", "W=C")), symbols=symbols),
    )
    items = [next(reader)[1] for reader in (first, second, first)]
    assert symbols == ["<eps>", "END", "café", "B", "C"]
    assert [item.words.tolist() for item in items] == [[2, 3, 0, 1], [2, 4, 0, 1], [2, 3, 0, 1]]
    assert all(item.symbols is symbols for item in items)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("b,0.02", "b,0.03", "line 9: the durations in d= add up to 4 frames, but link J=1 spans 3"),
        ("b,0.02", "b,0.01", "line 9: the durations in d= add up to 2 frames"),
        ("b,0.02:sp,0.01", "b,0.04:sp,-0.01", "line 9: expected a duration of 0 or more"),
        ("b,0.02:sp,0.01", "b,0.02:sp", "line 9: expected model,seconds"),
        ("b,0.02:sp,0.01", "b,0.03,sp,0.01", "line 9: expected model,seconds or"),
        ("I=1 t=0.03", "I=1", "line 8: link J=0 has d=, so its nodes need times"),
        ("t=0.03", "t=1e300", "line 6: a time is more than"),
        ("t=0.03", "t=0,03", "line 6: expected a time, got '0,03'"),
        ("J=1 S=0 E=1", "J=1 S=1 E=1", "line 9: the lattice has a cycle through link J=1"),
        ("J=3 S=0 E=2", "J=3 S=2 E=0", "the lattice has a cycle"),
        (
            "J=2 S=1 E=2",
            "J=2 S=0 E=2",
            "neither node 1 nor node 2 has an outgoing link, so the header needs end=",
        ),
        ("N=3", "start=3 N=3", "expected start= below the 3 nodes"),
        ("N=3", "start=1 end=1 N=3", "node 1 is both the start and the end"),
        ("E=2", "E=3", r"line 10: expected an end node \(E=\) from 0 to 2, got 3"),
        ("J=1 S=0", "J=1", r"line 9: expected a start node \(S=\), got nothing"),
        ("J=1", "J=0", "line 9: link J=0 is also on line 8"),
        ("I=1", "I=2", "line 7: node I=2 is also on line 6"),
        ("L=4", "L=5", "announces 5 links, and there are 4: is the file cut off"),
        ("L=4", "L=3", r"line 11: expected 3 links \(L=\), got more"),
        ("N=3", f"N={2**40}", "line 4: expected a number of nodes from 0 to"),
        ("N=3", f"N={2**26}", "announces 67108864 nodes, and there are 3"),
        ("a=-7.0", "a=nan", "line 9: expected an acoustic score"),
        ("l=-0.5", "l=inf", "line 9: expected a language score"),
        ("l=-0.5", "l=-0.5 language=-1", "line 9: the line has l= twice"),
        ("l=-0.5", "l -0.5", "line 9: expected name=value, got 'l'"),
        ("lmscale=2.00", "lmscale=big", "line 3: expected a scale"),
        ("lmscale=2.00", "base=0", "line 8: .* is a probability, as base=0 says"),
        ("lmscale=2.00", "SUBLAT=x", "line 3: sub-lattices"),
        ("W=END", "L=x", "line 7: .*sub-lattice"),
        ("a=-7.0", "a~abcd", "line 9: the field 'a' is binary"),
        ("W=B", r"W=B\000", "line 9: .* holds a zero byte"),
    ],
)
def test_malformed(old, new, message):
    with pytest.raises(FormatError, match=message) as caught:
        only(edited(SLF, old, new))
    assert str(caught.value).startswith("test, key 'utt', line ")


@pytest.mark.parametrize("options", [{"words_on": "link"}, {"frame_shift": 0}, {"frame_shift": math.nan}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        read_slf(file(SLF), **options)


def test_from_edges_matches_the_file():
    item = WordLattice.from_edges(
        [0, 0, 1, 0], [1, 1, 2, 2], UNITS, [-1, -0.5, 0, -1.5],
        acoustic_scores=[-5.25, -7, -2, -7.5], words=[1, 2, 0, 3], symbols=["!NULL", "café", "B", "END"],
    )  # fmt: skip
    assert lattice_content(item) == lattice_content(only(edited(SLF, "r=-0.25", "")))
    path = WordLattice.from_units(UNITS[0])
    assert (path.units, path.num_frames, path.targets.tolist()) == ([[("a", 3)], [("sp", 0)]], 3, [1, 2])
    assert WordLattice.from_units([]).num_states == 0


@pytest.mark.parametrize(
    ("targets", "units", "message"),
    [
        ([1, 1], [[("a", 1)], [("a", 2)]], "unequal length"),
        ([1, 0], [[], []], "cycle"),
        ([1, 1], [[]], "units: expected 2 lists"),
        ([1, 1], [("a", 1), ("a", 1)], r"units\[0\]: expected \(model name, frames\) pairs"),
        ([1, 1], [[("a", 0.03)], []], "expected integers"),
        ([1, 1], [[("a", -1)], []], "expected integers from 0"),
        ([1, 1], [[("a", 2**30)], []], "frames in all"),
    ],
)
def test_from_edges_refuses(targets, units, message):
    with pytest.raises(ValueError, match=message):
        WordLattice.from_edges([0, 0], targets, units)


def test_pickles():
    for item in (only(SLF), WordLattice.from_units(UNITS[0])):
        stored = io.BytesIO()
        torch.save(item, stored)
        stored.seek(0)
        for copy in (torch.load(stored, weights_only=True), pickle.loads(pickle.dumps(item))):
            assert lattice_content(copy) == lattice_content(item)
            assert (copy.header, copy._where(1)) == (item.header, item._where(1))
    with pytest.raises(ValueError, match="version 99"):
        item.__setstate__(item.__getstate__() | {"version": 99})


def words(item):
    return [item.symbols[word] for word in item.words]


def test_pocketsphinx_names_itself():
    htk = edited(SLF, "W=!NULL", "W=GO")
    sphinx = "# Lattice generated by PocketSphinx\n#\n" + edited(htk, "utt.mfc", "b")
    on_end, on_start = ["café", "B", "!NULL", "END"], ["GO", "B", "!NULL", "GO"]
    found = read_slf(file(htk + sphinx + edited(htk, "utt.mfc", "c")))
    assert [words(item) for _, item in found] == [on_end, on_start, on_end]
    assert words(only(sphinx, words_on="end")) == on_end


def test_pronunciation_scores_count_times_prscale():
    item = one_link("a=-1 l=-2 r=-0.5", "lmscale=4 prscale=3")
    total = log_partition(None, LatticeBatch.from_lattices([item.to_lattice()]), graph_scale=4)
    assert total.item() == -1 + 4 * -2 + 3 * -0.5


@pytest.mark.parametrize("fields", ["d=:a:sp:", "a=-7.51 d=:a,-8.0:sp,0.5:", "d=:a::b:"])
def test_models_without_durations_are_read_but_not_aligned(fields):
    item = one_link(f"W=A l=-2 {fields}")
    assert (words(item), item.graph_scores.tolist(), item.units) == (["A"], [-2], [[]])
    with pytest.raises(ValueError, match="durations"):
        item._require_units()


def test_a_lone_model_lasts_as_long_as_its_link():
    assert one_link("d=:sil:").units == [[("sil", 3)]]
    assert one_link("d=:a::").units == [[("a:", 3)]]


@pytest.mark.parametrize("header", ["N=3 L=2", "L=2", "VERSION=1.0", "N=3 L=2\nI=1 t=0.5"])
def test_node_lines_are_optional(header):
    text = f"{header}\nJ=0 S=2 E=1 W=good l=-1\nJ=1 S=1 E=0 W=day l=-2\n"
    found = list(read_slf(file(text * 2, "both.lat")))
    assert [key for key, _ in found] == ["both", "both-2"]
    for _, item in found:
        assert (item.num_states, words(item), item.sources.tolist()) == (3, ["good", "day"], [0, 1])
    with pytest.raises(FormatError, match="nodes are unused"):
        only("N=60000000 L=1\nJ=0 S=0 E=1\n")


def test_a_nodes_scores_belong_to_the_links_that_take_its_word():
    text = (
        "I=0 t=0 a=-9\nI=1 t=0.03 W=A a=-5 r=-3 d=:sil,0.03:\nJ=0 S=0 E=1 l=-1\nJ=1 S=0 E=1 a=-4 d=:b,0.03:"
    )
    arrays = [[0, 0], [1, 1], [-1, 0], [-5, -4], [-3, -3]]
    assert lattice_content(only(text)) == (2, 3, ["A", "A"], [[("sil", 3)], [("b", 3)]], arrays)
    assert only(text, words_on="start").acoustic_scores.tolist() == [-9, -4]


@pytest.mark.parametrize("utterance", ["", "U=sa1.mfc", "U=feats/{}/sa1.mfc"])
def test_colliding_keys(tmp_path, utterance):
    for speaker in ("fcjf0", "mdab0"):
        (tmp_path / speaker).mkdir()
        text = edited(SLF, "UTTERANCE=feats/utt.mfc", utterance.format(speaker))
        (tmp_path / speaker / "sa1.lat").write_text(text, encoding="utf-8")
    with pytest.raises(
        FormatError, match=r"mdab0/sa1.lat, line 1: the key 'sa1' occurs twice.*fcjf0.*folders=1"
    ):
        dict(read_slf(tmp_path / "*/*.lat"))
    assert list(dict(read_slf(tmp_path / "*/*.lat", folders=1))) == ["fcjf0_sa1", "mdab0_sa1"]


def test_a_vocabulary_is_indexed_once():
    hashed = []

    class Word(str):
        def __hash__(self):
            hashed.append(self)
            return super().__hash__()

    symbols = [Word(number) for number in range(500)]
    for _ in range(3):
        assert only(SLF, symbols=symbols).words.tolist() == [500, 502, 0, 501]
    assert len(hashed) == 500
    symbols[7], symbols[502] = "B", "other"
    assert only(SLF, symbols=symbols).words.tolist() == [500, 7, 0, 501]


def test_one_utterance_twice():
    with pytest.raises(FormatError, match="line 12: the key 'utt' occurs twice"):
        list(read_slf(file(SLF * 2)))


def test_a_pickle_holds_little_of_a_large_vocabulary():
    item = only(SLF, symbols=[f"word{number}" for number in range(50_000)])
    stored = pickle.dumps(item)
    assert len(stored) < 10_000 and words(pickle.loads(stored)) == ["café", "B", "word0", "END"]
