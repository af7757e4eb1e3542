"""DecodingGraph, its reader, and the search's errors."""

import copy
import io as streams
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.decode.samples import PDFS, build, random_graph, words_of
from torchext import FormatError, Graph, decode, graph, io, nn
from torchext.decode import DecodingGraph

UNPRUNED = {"beam": math.inf, "max_active": None, "allow_partial": False}


def read(text):
    return io.read_decoding_graph(streams.BytesIO(text.encode()))


def test_sizes_and_storage():
    arcs = [(0, 2, 4, -0.5, 1), (2, 1, -1, -math.inf, 0)]
    small = build(arcs, {3: 0.25}, symbols=("", "a"))
    assert (small.num_states, small.num_arcs, small.num_pdfs, small.symbols) == (4, 2, 5, ["", "a"])
    assert repr(small) == "DecodingGraph(states=4, arcs=2, device=cpu)"
    assert build(arcs, {}).symbols is None
    # 16 bytes an arc and 12 a state, unless float32 would round a score.
    assert sum(x.nbytes for x in small.tensors()) == 16 * 2 + 12 * 4 + 20
    assert (
        sum(x.nbytes for x in build([*arcs, (0, 0, 0, 0.1, 0)], {3: 0.25}).tensors()) == 20 * 3 + 12 * 4 + 20
    )


def test_it_pickles_copies_and_moves(device, tmp_path):
    original = build(*random_graph(0), symbols=list("-abcd")).to(device)
    torch.save(original, tmp_path / "graph.pt")
    copies = torch.load(tmp_path / "graph.pt", weights_only=True), pickle.loads(pickle.dumps(original))
    assert all(each.device.type == "cpu" for each in copies)
    held = nn.GraphBuffer(copies[0]).half().to(device).graph
    for each in (*copies, copy.deepcopy(original), held):
        assert each.symbols == original.symbols
        assert_same_bits(each.to(device).tensors(), original.tensors())
    assert copy.deepcopy(original).device == held.device == original.device
    with pytest.raises(ValueError, match="version 2"):
        original.__setstate__(original.__getstate__() | {"version": 2})


def test_version_1_opens():
    stored = torch.load(Path(__file__).parent / "version-1.pt", weights_only=True)
    best = decode.best_path(torch.zeros(1, 2, 2), stored, torch.tensor([2]))
    assert (best.score.item(), [stored.symbols[word] for word in words_of(best)[0]]) == (-1.75, ["a", "b"])


def test_a_start_state_swaps_with_state_0():
    swapped = read("2 0 1 5 0.5\n2 1 1 6 0.5\n0 1 0 7\n0 0.25\n1 0.25\n2 9\n")
    expected = build(
        [(0, 2, 0, -0.5, 5), (0, 1, 0, -0.5, 6), (2, 1, -1, 0.0, 7)], {2: -0.25, 1: -0.25, 0: -9.0}
    )
    assert_same_bits(swapped.tensors(), expected.tensors())


@pytest.mark.parametrize("name", ["small.txt", "vector.fst", "const_aligned_symbols.fst", "const_log.fst"])
def test_each_format_has_the_paths_of_the_folded_graph(data, device, name):
    path = data / "graphs/formats" / name
    scores, lengths = torch.randn(9, 8, 4, dtype=torch.float64, device=device), torch.arange(9, device=device)
    expected = graph.best_path(scores, io.read_graph(path).to(device), lengths)
    for shared in (io.read_decoding_graph(path), DecodingGraph.from_graph(io.read_graph(path))):
        best = decode.best_path(scores, shared.to(device), lengths, **UNPRUNED)
        assert_near(best.score, expected.score, 1e-12)
        assert words_of(best) == words_of(expected)
        assert_same_bits(
            (best.pdfs, best.word_frames), (expected.pdfs, expected.word_frames[:, : best.words.shape[1]])
        )


def test_graphs_without_arcs_or_paths(device):
    scores, lengths = torch.zeros(2, 1, 0, device=device), torch.tensor([0, 1], device=device)
    lone = DecodingGraph.from_arcs([], [], [], final={0: -1.0}).to(device)
    assert decode.best_path(scores, lone, lengths).score.tolist() == [-1, -math.inf]
    unstarted = DecodingGraph.from_graph(Graph.from_arcs([], [], [], final={}, initial={})).to(device)
    assert decode.best_path(scores, unstarted, lengths, allow_partial=False).score.tolist() == [-math.inf] * 2
    assert [item.num_edges for item in decode.make_lattices(scores, lone, lengths)] == [1, 0]


def test_a_cycle_of_frameless_arcs_is_named():
    with pytest.raises(ValueError, match="cycle of frameless arcs, got one through state 1"):
        DecodingGraph.from_arcs([0, 1, 2, 3], [1, 2, 3, 1], [-1] * 4, final={})
    with pytest.raises(ValueError, match=r"cycle .* state 4"):
        DecodingGraph.from_arcs([4], [4], [-1], final={})
    with pytest.raises(FormatError, match=r"cycle .* state 3"):
        read("3 1 0 0\n1 3 0 0\n0 3 1 0\n0\n")


def test_a_chain_of_a_million_frameless_arcs_is_no_cycle():
    states = np.arange(1_000_000)
    assert DecodingGraph.from_arcs(states, states + 1, np.full(len(states), -1), final={}).num_arcs == len(
        states
    )


def test_a_file_that_is_cut_off_or_another_kind(data, tmp_path):
    (tmp_path / "cut.fst").write_bytes((data / "graphs/HCLG.fst").read_bytes()[:50_000])
    with pytest.raises(FormatError, match=r"cut\.fst.*cut off"):
        io.read_decoding_graph(tmp_path / "cut.fst")
    with pytest.raises(FormatError, match=r"epsilon_cycle\.txt.*cycle"):
        io.read_decoding_graph(data / "graphs/formats/epsilon_cycle.txt")
    with pytest.raises(FormatError, match=r"final\.mdl"):
        io.read_decoding_graph(data / "an4/final.mdl")


def test_printed_text_that_is_cut_inside_a_line():
    """A tree of 200 inner states, in fstprint's order."""
    arcs = "".join(f"{(state - 1) // 2}\t{state}\t12\t34\t0.25\n" for state in range(1, 401))
    text = arcs + "".join(f"{state}\n" for state in range(200, 401))
    start = text.index("\n150\t") + 1
    for size in range(start + 1, text.index("\n", start) + 1):
        with pytest.raises(FormatError, match=r"line 301: .* after state 149, .* state 300: it is cut off"):
            read(text[:size])
    # Whole files: without the last line ending, with dead ends, and out of order.
    for whole in (text.rstrip(), arcs, arcs + "7\n8"):
        assert read(whole).num_arcs == 400


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sources": [-1]}, "sources"),
        ({"targets": [1, 2]}, "targets"),
        ({"targets": [2**29]}, r"2\^29 states"),
        ({"pdfs": [-2]}, "pdfs: expected -1"),
        ({"pdfs": [0.5]}, "pdfs: expected integers"),
        ({"scores": [math.nan]}, "scores"),
        ({"scores": [math.inf]}, "scores"),
        ({"scores": torch.zeros(1, requires_grad=True)}, "scores"),
        ({"final": {1: math.nan}}, "final"),
        ({"words": [2], "symbols": ["", "a"]}, "symbols"),
        ({"phones": []}, "phones"),
        ({"phones": [-1]}, "phones: .* consumes a frame, got -1 on arc 0"),
    ],
)
def test_bad_arcs(change, message):
    with pytest.raises(ValueError, match=message):
        DecodingGraph.from_arcs(**{"sources": [0], "targets": [1], "pdfs": [0], "final": {}} | change)


@pytest.mark.parametrize("symbols", [{0: "", 1: "a"}, {"a": 1, "": 0}, "words.txt", [0, 1]])
def test_symbols_must_be_a_list_of_str(symbols):
    with pytest.raises(TypeError, match="symbols: expected a list of str"):
        DecodingGraph.from_arcs([0], [1], [0], final={}, words=[1], symbols=symbols)


def test_a_frameless_arc_needs_no_phone(device):
    shared = DecodingGraph.from_arcs([0, 1], [1, 2], [-1, 0], final={2: 0.0}, phones=[-1, 7]).to(device)
    scores, lengths = torch.zeros(1, 1, 1, device=device), torch.tensor([1], device=device)
    assert decode.make_lattices(scores, shared, lengths)[0].phones == [[], [7], []]


@pytest.mark.parametrize("function", [decode.best_path, decode.make_lattices])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": torch.zeros(2, 3, PDFS - 1)}, "scores: expected at least 6 pdfs.*model"),
        ({"scores": torch.zeros(3, PDFS)}, r"scores: expected shape \[B, T, V\]"),
        ({"lengths": torch.tensor([3])}, "lengths: expected shape"),
        ({"lengths": torch.tensor([3, 4])}, "lengths: expected 0 to 3 frames, got 4 for item 1"),
        ({"lengths": torch.tensor([-1, 2])}, "lengths: .* item 0"),
        ({"lengths": [3, 3]}, "lengths: expected a"),
        ({"log_prior": torch.zeros(2)}, "log_prior: expected shape"),
        ({"graph": Graph.from_arcs([0], [0], [0], final={})}, "DecodingGraph.from_graph"),
        ({"graph": [build(*random_graph(0))] * 2}, "one DecodingGraph, which all items share"),
        ({"beam": -1.0}, "beam: expected 0 or more"),
        ({"beam": math.nan}, "beam"),
        ({"max_active": 0}, "max_active"),
        ({"max_active": 2.5}, "max_active"),
        ({"min_active": -1}, "min_active"),
        ({"acoustic_scale": math.inf}, "acoustic_scale"),
        ({"graph_scale": math.nan}, "graph_scale"),
        ({"word_penalty": torch.zeros(())}, "word_penalty"),
    ],
)
def test_bad_arguments(device, function, change, message, monkeypatch):
    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    inputs = {
        "scores": torch.zeros(2, 3, PDFS),
        "graph": build(*random_graph(0)),
        "lengths": torch.tensor([3, 2]),
    }
    with pytest.raises((ValueError, TypeError), match=message):
        function(**{name: x.to(device) if hasattr(x, "to") else x for name, x in (inputs | change).items()})


def test_tensors_that_are_slices_of_a_buffer(device):
    shared = build(*random_graph(0, whole=True)).to(device)
    shifted = [torch.cat([x[:1], x])[1:] if x.dim() == 1 else x for x in shared.tensors()]
    scores, lengths = torch.randn(1, 9, PDFS, device=device), torch.tensor([9], device=device)
    assert_same_bits(
        *(list(decode.best_path(scores, x, lengths, word_penalty=1.0)) for x in (shifted, shared))
    )


def test_tensors_that_were_given_a_cycle_do_not_hang(device):
    tensors = build([(0, 1, -1, 1.0, 0), (1, 2, -1, 1.0, 0)], {1: 0.0}).to(device).tensors()
    tensors[1][1] = 0
    with pytest.raises(ValueError, match="cycle"):
        decode.best_path(
            torch.zeros(1, 0, 1, device=device), tensors, torch.tensor([0], device=device), beam=math.inf
        )
