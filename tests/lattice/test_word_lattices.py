"""align_edges, and the lattice functions on its result."""

import json
import math
import pickle

import numpy as np
import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.lattice.samples import HMMS, MODELS, PDFS, build_words, random_word_edges
from tests.reference import lattice as reference
from tests.reference.word_lattice import align_edge
from torchext import Alignment, HmmSet, WordLattice, WordLatticeBatch, io, lattice

PHONE = [[0, 1, 0, 0], [0, 0.6, 0.4, 0], [0, 0, 0.7, 0.3], [0, 0, 0, 0]]
EXAMPLE_HMMS = HmmSet.from_models(
    {
        "a": ([0, 1], PHONE),
        "b": ([2, 1], PHONE),
        "sil": ([3], [[0, 1, 0], [0, 0.8, 0.2], [0, 0, 0]]),
        "sp": ([3], [[0, 0.4, 0.6], [0, 0.5, 0.5], [0, 0, 0]]),
    }
)


def batch_of(items, hmms, device, **options):
    return WordLatticeBatch.from_lattices(items, hmms, **options).to(device)


def test_the_worked_example(device):
    units = [[("a", 3), ("sp", 0)], [("b", 2), ("sp", 1)], [("sil", 1)], [("b", 3), ("sp", 1)]]
    item = WordLattice.from_edges([0, 0, 1, 0], [1, 1, 2, 2], units, [-1, -0.5, 0, -1.5], words=[1, 2, 3, 4])
    rows = [[-1, -3, -1.5, -4], [-1.2, -0.8, -2, -3], [-3, -0.6, -2.5, -1], [-4, -2, -3, -0.4]]
    x = torch.tensor([rows], device=device, requires_grad=True)
    targets = torch.tensor([[0, 1, 1, 3]], device=device)
    lattices = lattice.align_edges(x, batch_of([item], EXAMPLE_HMMS, device))
    scales = {"acoustic_scale": 0.5, "graph_scale": 1.0, "word_penalty": -0.25}

    def expect(actual, values):
        torch.testing.assert_close(actual.cpu(), torch.tensor(values), rtol=0, atol=2e-6)

    expect(lattice.edge_acoustic_scores(x, lattices), [-5.387764, -7.029701, -2.009438, -7.386376])
    expect(lattice.edge_posteriors(x, lattices, **scales), [0.398649, 0.289198, 0.687847, 0.312153])
    expect(lattice.edge_accuracies(x, lattices, targets, **scales), [3, 1, 2.159121, 3])
    expect(lattice.log_partition(x, lattices, **scales), [-4.278927])
    gamma = [[0.398649, 0, 0.601351, 0], [0, 1, 0, 0], [0, 0.710802, 0, 0.289198], [0, 0, 0, 1]]
    expect(lattice.posteriors(x, lattices, **scales), [gamma])
    for function, value, first, third, boosted in [
        (lattice.mmi_loss, -2.878927, 0.300676, 0.144599, -4.516864 + 0.4 + 1.4),
        (lattice.smbr_loss, 4 - 2.421604, 0.115288, 0.205563, 4 - 2.336057),
    ]:
        loss = function(x, lattices, targets, reduction="sum", **scales)
        expect(loss, value)
        gradient = [[-first, 0, first, 0], [0] * 4, [0, -third, 0, third], [0] * 4]
        expect(torch.autograd.grad(loss, x)[0], [gradient])
        expect(
            function(x, lattices, targets, reduction="sum", boost=0.1, boost_unit="pdf", **scales), boosted
        )


def aligned_by_reference(x, word_edges):
    """Ordinary edges and their transition scores, which are None for an edge with no place in time."""
    listed, length = reference.cells([edge._replace(phones=edge.pdfs) for edge, _ in word_edges])
    edges, scores = [], []
    for (edge, units), row in zip(word_edges, listed, strict=True):
        placed = len(row) == len(edge.pdfs) and edge.source != unreachable(word_edges)
        pdfs, score = align_edge(x, row[0][0] if row else 0, units, MODELS) if placed else (None, None)
        phones = [HMMS.phone_id(name) for name, frames in units for _ in range(frames)]
        edges.append(edge._replace(pdfs=pdfs or edge.pdfs, phones=phones))
        scores.append(score)
    assert length == len(word_edges[-1][0].pdfs)
    return edges, scores


def unreachable(word_edges):
    return ({edge.source for edge, _ in word_edges} - {edge.target for edge, _ in word_edges} - {0}).pop()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["mmi_loss", "smbr_loss", "mpfe_loss"])
def test_against_the_reference(device, seed, name):
    """Classes, an ignored senone, the silence rule, boosting, a prior, smoothing and dropping together."""
    lengths = (30, 9, 17)
    items = [random_word_edges(10 * seed + item, length) for item, length in enumerate(lengths)]
    x = (2 * torch.randn(3, 31, PDFS, dtype=torch.float64)).requires_grad_()
    prior = torch.randn(PDFS, dtype=torch.float64)
    targets = Alignment.stack(
        Alignment(torch.randint(PDFS, (n,)), torch.randint(1, 7, (n,))) for n in lengths
    )
    rules = {"pdf_classes": [0, 0, 1, 2, 2, -1, 3, 3, 3]}
    scales = {"acoustic_scale": 0.3, "graph_scale": 0.9, "word_penalty": -0.2}
    options = {
        "boost": 0.2,
        "boost_unit": "pdf",
        "ce_weight": 0.1,
        "drop_frames": True,
        "drop_threshold": 1e-10,
    }

    scores = x.detach().to(device).requires_grad_()
    lattices = lattice.align_edges(scores, batch_of(map(build_words, items), HMMS, device), prior.to(device))
    keywords = {"log_prior": prior.to(device), "reduction": "none", **rules, **scales, **options}
    loss = getattr(lattice, name)(scores, lattices, targets.to(device), **keywords)
    loss.sum().backward()
    acoustic = lattice.edge_acoustic_scores(scores, lattices, log_prior=prior.to(device)).cpu()
    best = lattice.best_path(scores, lattices, log_prior=prior.to(device), **scales)

    expected = []
    for item, word_edges in enumerate(items):
        edges, transitions = aligned_by_reference((x[item] - prior).detach(), word_edges)
        placed = torch.tensor([score is not None for score in transitions])
        transitions = torch.tensor([score or 0.0 for score in transitions], dtype=torch.float64)
        own = acoustic[lattices.edge_offsets[item] : lattices.edge_offsets[item + 1]]
        assert_near(own[placed], (reference.edge_sums(x[item] - prior, edges) + transitions)[placed], 1e-12)

        scoring = {"log_prior": prior, "edge_scores": 0.3 * transitions, **scales}
        silent = [[model for model, _ in units] == ["sil"] for _, units in word_edges]
        labels = (targets.pdfs[item].tolist(), targets.phones[item].tolist())
        expected.append(
            reference.loss(name, x[item], edges, *labels, always_wrong=silent, **rules, **options, **scoring)[
                0
            ]
        )
        w = reference.weights(x[item], edges, **scoring)
        path = [edges[index] for index in max(reference.paths(edges), key=lambda path: w[path].sum().item())]
        starts = np.cumsum([0] + [len(edge.pdfs) for edge in path])
        assert best.pdfs[item, : lengths[item]].tolist() == [pdf for edge in path for pdf in edge.pdfs]
        frames = best.word_frames[item, : best.word_lengths[item]].tolist()
        assert frames == [start for start, edge in zip(starts, path, strict=False) if edge.word]
    sum(expected).backward()
    assert_near(loss, torch.stack(expected), 1e-11)
    assert_near(scores.grad, x.grad, 1e-10)


@pytest.mark.parametrize("states", [2, 3, 4])
def test_the_lowest_state_wins_ties(device, states):
    matrix = [[float(to > 0 and to - row in (0, 1)) for to in range(states + 2)] for row in range(states + 2)]
    words = batch_of(
        [WordLattice.from_units([("a", 7)])], HmmSet.from_models({"a": (range(states), matrix)}), device
    )
    x = torch.zeros(1, 7, states, device=device)
    assert lattice.best_path(x, lattice.align_edges(x, words)).pdfs.tolist() == [
        [0] * (7 - states) + [*range(states)]
    ]


def test_impossible_edges(device):
    units = [[("a", 1), ("sp", 2)], [("a", 0), ("sil", 3)], [("b", 3)], [("a", 3)]]
    words = batch_of(
        [WordLattice.from_edges([0] * 4, [1] * 4, units), WordLattice.from_units([("a", 1)])],
        EXAMPLE_HMMS,
        device,
    )
    x = torch.randn(2, 3, 4, device=device)
    x[0, 0, 2] = -math.inf
    x.requires_grad_()
    lattices = lattice.align_edges(x, words)
    assert lattice.edge_posteriors(x, lattices).tolist() == [0, 0, 0, 1, 0]
    assert (lattice.edge_acoustic_scores(x, lattices) == -math.inf).tolist() == [
        True,
        True,
        True,
        False,
        True,
    ]
    values = torch.ones(5, device=device, requires_grad=True)
    dense = lattice.scatter_edges(values, lattices, 4)
    assert dense.sum(2).tolist() == [[1, 1, 1], [0, 0, 0]]
    assert torch.autograd.grad(dense.sum(), values)[0].tolist() == [0, 0, 0, 3, 0]
    loss = lattice.mmi_loss(x, lattices, torch.ones(2, 3, dtype=torch.long, device=device), reduction="none")
    assert loss.isfinite().tolist() == [True, False]
    assert torch.autograd.grad(loss.sum(), x)[0].isfinite().all()


def test_nan_shows_where_a_state_sequence_meets_it(device):
    words = batch_of([WordLattice.from_units([("a", 5)])] * 3, HMMS, device)
    x = torch.zeros(3, 5, PDFS, device=device)
    x[0, 2, 1] = x[1, 0, 2] = math.nan
    assert lattice.log_partition(x, lattice.align_edges(x, words)).isnan().tolist() == [True, False, False]


def test_no_limits_on_frames_states_or_senones(device):
    states, frames = 300, 70_000
    chain = [[0.5 * (to > 0 and to - row in (0, 1)) for to in range(states + 2)] for row in range(states + 2)]
    models = {"big": (list(range(70_000, 70_000 + states)), chain), "a": MODELS["a"]}
    units = [("big", 320), ("a", frames - 320)]
    words = batch_of([WordLattice.from_units(units)], HmmSet.from_models(models), device)
    # Overlapping rows, so that 70,000 frames of 70,300 senones take no memory.
    x = torch.randn(frames + 70_300, dtype=torch.float64).as_strided((frames, 70_300), (1, 1))
    scores = (
        torch.as_strided(x, (frames + 70_300,), (1,)).to(device).as_strided((1, frames, 70_300), (0, 1, 1))
    )
    actual = lattice.best_path(scores, lattice.align_edges(scores, words)).pdfs[0]
    assert actual.tolist() == align_edge(x, 0, units, models)[0]


def test_gradcheck_and_compile_through_the_alignment(device):
    words = batch_of([build_words(random_word_edges(seed, 12)) for seed in range(2)], HMMS, device)
    targets = torch.randint(PDFS, (2, 12), device=device)

    def losses(x):
        lattices = lattice.align_edges(x, words)
        return lattice.smbr_loss(x, lattices, targets, acoustic_scale=0.5) + lattice.mmi_loss(
            x, lattices, targets
        )

    x = torch.randn(2, 12, PDFS, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(losses, x, atol=1e-8)
    compiled = torch.compile(losses, fullgraph=True, backend="aot_eager")
    assert_same_bits(*(torch.autograd.grad(function(x), x) for function in (compiled, losses)))


def test_shared_units_are_listed_once():
    def size(copies):
        item = WordLattice.from_edges([0] * copies, [1] * copies, [[("a", 500), ("sil", 500)]] * copies)
        return sum(tensor.nbytes for tensor in WordLatticeBatch.from_lattices([item], HMMS).tensors())

    assert size(50) < 1.1 * size(1)


def test_errors_say_what_and_where(tmp_path):
    path = tmp_path / "one.lat"
    path.write_text("N=2 L=1\nI=0 t=0\nI=1 t=0.03\nJ=0 S=0 E=1 W=x d=:zz,0.03:\n")
    with pytest.raises(
        ValueError, match=r"one\.lat.*line 4 \(link J=0\): the model 'zz' is not in the HMM set"
    ):
        WordLatticeBatch.from_lattices(dict(io.read_slf(path)).values(), HMMS)
    path.write_text("N=2 L=1\nI=0 t=0\nI=1 t=0.03\nJ=0 S=0 E=1 W=x\n")
    with pytest.raises(ValueError, match=r"one\.lat.*has no d= fields"):
        WordLatticeBatch.from_lattices(dict(io.read_slf(path)).values(), HMMS)
    words = WordLatticeBatch.from_lattices([WordLattice.from_units([("sil", 4)])], HMMS, keys=["k"])
    with pytest.raises(ValueError, match=r"scores: expected at least 4 frames.*got 3.*'k'"):
        lattice.align_edges(torch.zeros(1, 3, PDFS), pickle.loads(pickle.dumps(words)))
    with pytest.raises(TypeError, match="got WordLatticeBatch; align_edges makes one"):
        lattice.log_partition(torch.zeros(1, 4, PDFS), words)


class Cards:
    def __init__(self, folder, name, device):
        self.hmms = io.read_hmms([folder / "macros", folder / "hmmdefs"], state_list=folder / "state.list")
        self.key = name.split(".")[0]
        ((_, self.item),) = io.read_slf(folder / name)
        self.x = (
            torch.from_numpy(np.load(folder / f"{self.key}.loglik.npy"))[None].to(device).requires_grad_()
        )
        self.targets = Alignment.stack([dict(io.read_mlf(folder / "states.mlf", self.hmms))[self.key]]).to(
            device
        )
        self.lattices = lattice.align_edges(self.x, batch_of([self.item], self.hmms, device))


@pytest.mark.parametrize(
    "name",
    [
        "cards001.lat",
        "cards001.with-states.lat",
        "cards001.words-on-links.lat",
        "cards003.lat",
        "cards005.lat.gz",
    ],
)
def test_real_lattices(data, device, name):
    (case,) = json.loads((data / "htk" / "expected.json").read_text())[f"cards/{name}"]
    expected, frames = case["realigned"], case["frames"]
    cards = Cards(data / "htk" / "cards", name, device)
    arguments = (cards.x, cards.lattices, cards.targets)
    scales = {"acoustic_scale": 1 / 12, "graph_scale": 1.0, "word_penalty": -5 / 12}
    assert_near(lattice.log_partition(*arguments[:2], **scales)[0], expected["log_total"], 1e-6)
    mmi = lattice.mmi_loss(*arguments, reduction="sum", **scales).item()
    assert mmi == pytest.approx(expected["mmi_loss"], abs=1e-4)
    loss = lattice.smbr_loss(*arguments, reduction="sum", **scales)
    assert frames - loss.item() == pytest.approx(expected["accuracy"], abs=1e-5 * frames)
    assert_near(torch.autograd.grad(loss, cards.x)[0].abs().sum(), expected["smbr_signal_abs_sum"], 1e-5)

    boosted = {"reduction": "sum", "boost": 0.1, "boost_unit": "pdf", **scales}
    total = expected["log_total"] + lattice.mmi_loss(*arguments, **boosted).item() - mmi - 0.1 * frames
    assert total == pytest.approx(expected["boost_0_1_log_total"], rel=1e-6)
    accuracy = frames - lattice.smbr_loss(*arguments, **boosted).item()
    assert accuracy == pytest.approx(expected["boost_0_1_accuracy"], abs=1e-5 * frames)

    above_hvite = (
        lattice.edge_acoustic_scores(cards.x.double(), cards.lattices).cpu() - cards.item.acoustic_scores
    )
    assert (above_hvite > 0.01).sum() == expected["links_more_than_0_01_from_file_a"]
    assert above_hvite.min() > -0.01


def test_realigning_the_reference_gives_hvites_states(data, device):
    folder = data / "htk" / "cards"
    cards = Cards(folder, "cards003.lat", device)
    reference_lattice = dict(io.read_mlf_lattices(folder / "states-and-models.mlf", cards.hmms))[cards.key]
    aligned = lattice.align_edges(cards.x, batch_of([reference_lattice], cards.hmms, device))
    assert lattice.best_path(cards.x, aligned).pdfs.tolist() == cards.targets.pdfs.tolist()


def test_a_huge_mask_on_a_frame_leaves_no_path_rather_than_wrong_states(device):
    words = batch_of([WordLattice.from_edges([0], [1], [[("a", 4)]], [0.0])], EXAMPLE_HMMS, device)
    x = torch.tensor([[[0, -9], [-9, 0], [-9, 0], [-9, 0]]], device=device).repeat(1, 1, 2).float()
    assert lattice.best_path(x, lattice.align_edges(x, words)).pdfs.tolist() == [[0, 1, 1, 1]]
    masked = x.index_fill(1, torch.tensor([0], device=device), -1e20)
    assert lattice.best_path(x, lattice.align_edges(masked, words)).score.tolist() == [-math.inf]
