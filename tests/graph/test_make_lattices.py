"""What `make_lattices` keeps, and what it may cost. test_sums.py compares it with lists of all paths."""

import io
import math
import subprocess

import pytest
import torch

import torchext
from tests.checks import assert_near, assert_same_bits
from tests.graph.samples import PDFS, build, random_spec
from tests.reference.graph import Spec
from torchext import Graph, GraphBatch, graph, lattice

LENGTHS = [11, 0, 4, 17, 1]


def problem(device, shared=False, items=5):
    specs = [random_spec(0 if shared else item, 4 + (0 if shared else item % 5), 20) for item in range(items)]
    graphs = build(specs[0]) if shared else GraphBatch.from_graphs(map(build, specs))
    scores = 2 * torch.randn(items, 18, PDFS, dtype=torch.float64)
    lengths = torch.tensor(LENGTHS).repeat(items)[:items]
    return specs, (scores.to(device), graphs.to(device), lengths.to(device))


def kept_by_hand(x, spec, beam):
    """The (graph score, pdf, phone, first word, acoustic score) of each edge."""
    so_far, onward = [spec.initial], [spec.final]
    for row, last_row in zip(x, x[::-1], strict=True):
        ahead, behind = {}, {}
        for source, target, pdf, score, *_ in spec.arcs:
            forward = so_far[-1].get(source, -math.inf) + score + row[pdf]
            ahead[target] = max(ahead.get(target, -math.inf), forward)
            backward = onward[0].get(target, -math.inf) + score + last_row[pdf]
            behind[source] = max(behind.get(source, -math.inf), backward)
        so_far, onward = [*so_far, ahead], [behind, *onward]

    def through(t, source, score, later, target):
        return so_far[t].get(source, -math.inf) + score + onward[later].get(target, -math.inf)

    floor = max(through(0, state, 0, 0, state) for state in spec.initial) - beam - 1e-9
    edges = [
        (score, [], [], 0, 0.0)
        for t, entries in ((0, spec.initial), (len(x), spec.final))
        for state, score in entries.items()
        if through(t, state, 0, t, state) > floor
    ]
    for t, row in enumerate(x):
        for source, target, pdf, score, words, phone in spec.arcs:
            if through(t, source, score + row[pdf], t + 1, target) > floor:
                edges.append((score, [pdf], [phone], words[0] if words else 0, row[pdf]))
                edges += [(0.0, [], [], word, 0.0) for word in words[1:]]
    return sorted(edges)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("beam", [0, 3.0, math.inf])
def test_every_edge(device, shared, beam):
    specs, (scores, graphs, lengths) = problem(device, shared)
    items = graph.make_lattice_list(scores, graphs, lengths, beam=beam)
    for item, spec, x, length in zip(items, specs, scores.tolist(), LENGTHS, strict=True):
        fields = item.graph_scores.tolist(), item.pdfs, item.phones, item.words.tolist()
        edges = zip(*fields, item.acoustic_scores.tolist(), strict=True)
        assert sorted(edges) == kept_by_hand(x[:length], spec, beam)
    # No edge is dead.
    made = graph.make_lattices(scores, graphs, lengths, beam=beam)
    assert (lattice.edge_posteriors(None, made) > 0).all()


def test_words_after_the_last_frame(device):
    text = b"0 1 1 5\n1 2 0 6\n2 3 0 7\n3 4 0 8 1\n1 4 0 9 2\n1 1 2 0\n4\n"
    item = torchext.io.read_graph(io.BytesIO(text)).to(device)
    scores, lengths = torch.zeros(3, 2, 2, device=device), torch.tensor([2, 0, 1], device=device)
    made = graph.make_lattices(scores, item, lengths)
    path = lattice.best_path(scores, made)
    assert path.words.tolist() == [[5, 6, 7, 8], [0, 0, 0, 0], [5, 6, 7, 8]]
    total = math.log(math.exp(-1) + math.exp(-2))
    assert_near(lattice.log_partition(scores, made)[::2], torch.tensor([total, total]), 1e-6)
    assert made.edge_offsets.diff().tolist() == [7, 0, 6]


def test_kaldi_finds_the_same_best_paths(peer, tmp_path):
    _, arguments = problem("cpu")
    items = graph.make_lattice_list(*arguments, acoustic_scale=0.5)
    torchext.io.write_lattices(tmp_path / "lat.ark", zip("abcde", items, strict=True))
    command = [
        peer("lattice-best-path"),
        "--acoustic-scale=0.5",
        "ark:lat.ark",
        "ark,t:words",
        "ark,t:labels",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    path = graph.best_path(*arguments, acoustic_scale=0.5)
    for name, rows in (("words", path.words), ("labels", path.pdfs + 1)):
        found = [list(map(int, line.split()[1:])) for line in (tmp_path / name).read_text().splitlines()]
        assert found == [row[row > 0].tolist() for row in rows]


def test_lattices_keep_a_kaldi_graphs_transition_ids(data, device, peer, tmp_path):
    model = torchext.io.read_transition_model(data / "an4" / "final.mdl")
    decoder = torchext.io.read_graph(data / "graphs" / "HCLG.fst", model).to(device)
    arguments = (
        torch.randn(2, 40, model.num_pdfs, device=device),
        decoder,
        torch.tensor([40, 25], device=device),
    )
    items = list(zip("ab", graph.make_lattices(*arguments, beam=3.0), strict=True))
    with pytest.raises(ValueError, match="model"):
        torchext.io.write_lattices(tmp_path / "lat.ark", items)
    torchext.io.write_lattices(tmp_path / "lat.ark", items, model=model)
    for command in (
        [peer("lattice-best-path"), "ark:lat.ark", "ark:/dev/null", "ark:ali"],
        [peer("ali-to-pdf"), data / "an4" / "final.mdl", "ark:ali", "ark,t:pdfs"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    found = [list(map(int, line.split()[1:])) for line in (tmp_path / "pdfs").read_text().splitlines()]
    assert found == [row[row >= 0].tolist() for row in graph.best_path(*arguments).pdfs]


def test_items_without_a_path_or_a_state(device):
    nothing, loop = build(Spec(0, [], {}, {})), Graph.from_arcs([0], [0], [1], final={0: 0.0})
    scores, lengths = torch.zeros(3, 2, 2, device=device), torch.tensor([2, 2, 2], device=device)
    for graphs, frames in [
        (nothing, [0, 0, 0]),
        (GraphBatch.from_graphs([nothing, loop, nothing]), [0, 2, 0]),
        (GraphBatch.from_graphs([loop, nothing, loop]), [2, 0, 2]),
    ]:
        assert graph.make_lattices(scores, graphs.to(device), lengths).lengths.tolist() == frames


@pytest.mark.parametrize("scale", [-1.0, 0.0, 1.0])
def test_impossible_scores_stay_out(device, scale):
    loops = Graph.from_arcs([0, 0], [0, 0], [0, 1], final={0: 0.0}).to(device)
    scores = torch.tensor([[[1.0, -math.inf], [2.0, 3.0]]], device=device)
    made = graph.make_lattices(
        scores, loops, torch.tensor([2], device=device), beam=math.inf, acoustic_scale=scale
    )
    assert made.num_edges == 5


def test_a_beam_of_0_keeps_a_long_path_whose_scores_cancel(device):
    half = 1000 * torch.rand(8, 1000, 1, dtype=torch.float64, device=device)
    scores = torch.cat([half, -half[:, torch.randperm(1000)]], 1)
    loop = Graph.from_arcs([0], [0], [0], final={0: 0.0}).to(device)
    lengths = torch.full((8,), 2000, device=device)
    assert graph.make_lattices(scores, loop, lengths, beam=0).lengths.tolist() == [2000] * 8


def test_batches_of_new_sizes_do_not_recompile(device):
    def total(scores, graphs, lengths):
        return lattice.log_partition(scores, graph.make_lattices(scores, graphs, lengths, beam=2.0))

    torch.compiler.reset()
    compilations = []
    compiled = torch.compile(
        total, fullgraph=True, backend=lambda module, _: compilations.append(1) or module
    )
    for items in range(2, 8):
        _, arguments = problem(device, items=items)
        assert_same_bits(compiled(*arguments), total(*arguments))
    assert len(compilations) <= 2


@pytest.mark.cuda
def test_memory_is_not_arcs_times_frames():
    arcs, frames = 20_000, 400
    hub = Graph.from_arcs([0] * arcs, [0] * arcs, [0] * arcs, -torch.arange(arcs), final={0: 0.0}).to("cuda")
    scores, lengths = torch.zeros(1, frames, 1, device="cuda"), torch.tensor([frames], device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert graph.make_lattices(scores, hub, lengths, beam=2.5).num_edges == 3 * frames + 2
    assert torch.cuda.max_memory_allocated() - before < arcs * frames / 2


def test_the_limit_counts_the_edges_that_are_kept(device):
    """An arc of 2^14 words takes as many edges."""
    words = [[1], [1] * 2**14]
    loops = Graph.from_arcs([0, 0], [0, 0], [0, 0], [0, -1], final={0: 0}, words=words).to(device)
    arguments = torch.zeros(1, 2**12, 1, device=device), loops, torch.tensor([2**12], device=device)
    assert graph.make_lattices(*arguments, beam=0.5).num_edges == 2**12 + 2
    with pytest.raises(ValueError, match="beam: expected one that keeps at most 67108864 edges of an item"):
        graph.make_lattices(*arguments, beam=2)


def test_a_bad_length_raises_on_every_device(device):
    specs, (scores, _, lengths) = problem(device)
    keyed = GraphBatch.from_graphs(map(build, specs), "abcde").to(device)
    with pytest.raises(ValueError, match=r"lengths: expected 0 to 12 frames, got 17 for item 3 \('d'\)"):
        graph.make_lattices(scores[:, :12], keyed, lengths)
