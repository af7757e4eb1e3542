"""What must be right, or refused, without any option: masks, priors, lengths and learned scores."""

import math
import pickle

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.lattice.samples import HMMS, PDFS, build, random_edges, random_sample
from tests.reference import lattice as reference
from torchext import Alignment, Lattice, LatticeBatch, WordLattice, WordLatticeBatch, lattice, nn

LOSSES = [lattice.mmi_loss, lattice.smbr_loss, lattice.mpfe_loss]
MASKS = [-1e15, -1e20, torch.finfo(torch.float32).min]
BUILDERS = {
    "graph_scores": [
        lambda x: Lattice.from_edges([0, 0], [1, 1], [[0], [1]], x),
        lambda x: Lattice.from_paths([[0], [1]], x),
        lambda x: WordLattice.from_edges([0, 0], [1, 1], [[("a", 3)]] * 2, x),
    ],
    "acoustic_scores": [
        lambda x: Lattice.from_edges([0, 0], [1, 1], [[0], [1]], acoustic_scores=x),
        lambda x: WordLattice.from_edges([0, 0], [1, 1], [[("a", 3)]] * 2, acoustic_scores=x),
    ],
}
each_builder = pytest.mark.parametrize(
    ("name", "make"), [(name, make) for name, makers in BUILDERS.items() for make in makers]
)


def with_gradient(function, scores, *args, **keywords):
    scores = scores.clone().requires_grad_()
    result = function(scores, *args, **keywords)
    return result.detach(), torch.autograd.grad(result, scores, torch.ones_like(result))[0]


@each_builder
def test_builders_refuse_scores_that_want_a_gradient(name, make):
    learned = torch.nn.Parameter(torch.tensor([-1.0, -2.0]))
    for scores in (learned, 2 * learned, list(learned), [-1.0, learned[1]]):
        with pytest.raises(ValueError, match=f"{name}: expected a tensor that requires no gradient"):
            make(scores)
    assert getattr(make(list(learned.detach())), name).tolist() == [-1, -2]


@each_builder
@pytest.mark.parametrize("wrong", [math.nan, math.inf])
def test_builders_refuse_scores_that_are_no_logarithms(name, make, wrong):
    with pytest.raises(ValueError, match=f"{name}: expected finite scores or -inf, got {wrong} for edge 1"):
        make([-math.inf, wrong])


@pytest.mark.parametrize("module", [nn.MMILoss, nn.SMBRLoss, nn.MPFELoss])
def test_modules_refuse_a_learned_prior(module):
    sample, prior = random_sample(0), torch.nn.Parameter(torch.zeros(PDFS + 2))
    with pytest.raises(ValueError, match="log_prior: expected a tensor that requires no gradient"):
        module(log_prior=prior)
    criterion = module()
    criterion.log_prior = prior
    with pytest.raises(RuntimeError, match="the gradient of log_prior is not supported"):
        criterion(sample.scores, sample.lattices, sample.targets).backward()


def test_numerators_have_edge_scores_of_their_own(device):
    sample = random_sample(0, lengths=(7, 19), device=device)
    paths = [random_edges(50 + n, frames, states=4, extra=3) for n, frames in enumerate((7, 19))]
    numerators = LatticeBatch.from_lattices(map(build, paths)).to(device)
    bonuses = [torch.randn(len(edges), dtype=torch.float64) for edges in paths]
    bonus = torch.cat(bonuses).to(device).requires_grad_()
    loss = nn.MMILoss(reduction="sum")(
        sample.scores, sample.lattices, numerators, numerator_edge_scores=bonus
    )
    loss.backward()

    rows = sample.scores.cpu()
    weights = [reference.weights(x, e, edge_scores=b) for x, e, b in zip(rows, paths, bonuses, strict=True)]
    totals = sum(reference.forward(w, edges)[0] for w, edges in zip(weights, paths, strict=True))
    assert_near(loss, lattice.log_partition(sample.scores, sample.lattices).sum().cpu() - totals, 1e-12)
    assert_near(bonus.grad, -torch.cat(list(map(reference.edge_posteriors, weights, paths))), 1e-12)
    with pytest.raises(ValueError, match="numerator_edge_scores: needs numerator lattices"):
        lattice.mmi_loss(sample.scores, sample.lattices, sample.targets, numerator_edge_scores=bonus)
    with pytest.raises(ValueError, match="numerator_edge_scores: expected shape"):
        lattice.mmi_loss(sample.scores, sample.lattices, numerators, numerator_edge_scores=bonus[1:])


def everything(scores, sample, **keywords):
    arguments = scores, sample.lattices
    return [
        *(
            x
            for loss in LOSSES
            for x in with_gradient(loss, *arguments, sample.targets, reduction="none", **keywords)
        ),
        *with_gradient(lattice.log_partition, *arguments, **keywords),
        lattice.posteriors(*arguments, **keywords),
        lattice.edge_posteriors(*arguments, **keywords),
        *lattice.best_path(*arguments, **keywords),
    ]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_huge_mask_on_every_path_leaves_none(device, dtype, mask):
    sample = random_sample(0, device=device, dtype=dtype)
    results = []
    for value in (mask, -math.inf):
        scores = sample.scores.clone()
        scores[1, 5] = value
        results.append(everything(scores, sample, acoustic_scale=0.1))
    assert_same_bits(*results)
    assert results[0][0].isinf().tolist() == [False, True, False, False]


@pytest.mark.parametrize("mask", MASKS)
def test_a_huge_mask_among_the_stored_scores_leaves_no_path(device, mask):
    items = [
        Lattice.from_edges([0, 1, 1], [1, 2, 2], [[0], [1], [2]], [score, -1, -2]) for score in (mask, -1e6)
    ]
    posteriors = lattice.edge_posteriors(None, LatticeBatch.from_lattices(items).to(device))
    assert_near(posteriors, [0, 0, 0, 1, 1 / (1 + math.exp(-1)), 1 / (1 + math.e)], 1e-9)


@pytest.mark.parametrize("never", [-math.inf, math.inf, MASKS[-1]])
def test_a_pdf_that_was_never_counted_is_ruled_out(device, never):
    item = Lattice.from_paths([[0, 1, 1], [0, 2, 1], [3, 3, 1]], phones=[[1, 1, 1], [1, 2, 1], [2, 2, 1]])
    sample = random_sample(0, lengths=(3,), device=device)._replace(
        lattices=LatticeBatch.from_lattices([item]).to(device),
        targets=Alignment([[0, 1, 1]], [[1, 1, 1]]).to(device),
    )
    prior = -torch.rand(PDFS + 2, dtype=torch.float64, device=device)
    masked = sample.scores.clone()
    masked[:, :, 2] = -math.inf
    expected = everything(masked, sample, log_prior=prior)
    prior[2] = never
    assert_same_bits(everything(sample.scores, sample, log_prior=prior), expected)
    assert all(x.isfinite().all() for x in expected)

    word = WordLattice.from_edges([0, 0], [1, 1], [[("a", 3)], [("two", 3)]])
    aligned = lattice.align_edges(
        sample.scores, WordLatticeBatch.from_lattices([word], HMMS).to(device), prior
    )
    assert lattice.edge_posteriors(sample.scores, aligned, log_prior=prior).tolist() == [0, 1]


def too_long(sample):
    """The targets, with a frame more for item 0."""
    pdfs, phones = sample.targets.pdfs.clone(), sample.targets.phones.clone()
    pdfs[0, 7] = phones[0, 7] = 1
    return Alignment(pdfs, phones)


@pytest.mark.parametrize("function", [*LOSSES, lattice.edge_accuracies])
def test_an_alignment_longer_than_its_lattice_raises(device, function):
    sample = random_sample(0, device=device)
    targets = too_long(random_sample(0)).to(device)
    with pytest.raises(ValueError, match=r"alignment of 7 frames, like the lattice, .* item 0 \('utt0'\)"):
        function(sample.scores, sample.lattices, targets)
    targets.pdfs[0, 7] = -100
    assert_same_bits(*(function(sample.scores, sample.lattices, x) for x in (targets, sample.targets)))


@pytest.mark.cuda
@pytest.mark.parametrize("loss", LOSSES)
def test_a_long_alignment_from_the_gpu_gives_nan(loss):
    sample = random_sample(0, device="cuda")
    losses = loss(sample.scores, sample.lattices, too_long(sample), reduction="none")
    assert losses.isnan().tolist() == [True, False, False, False]


def test_a_tensors_extra_frames_are_padding_and_an_empty_lattice_fits_anything(device):
    sample = random_sample(0, device=device)
    targets = too_long(sample)
    expected = lattice.smbr_loss(sample.scores, sample.lattices, sample.targets)
    assert_same_bits(lattice.smbr_loss(sample.scores, sample.lattices, targets.pdfs), expected)
    raw = torch.ops.torchext.lattice_smbr_loss
    assert_same_bits(
        raw(sample.scores, sample.lattices.tensors(), targets.pdfs, target_phones=targets.phones), expected
    )
    empty = LatticeBatch.from_lattices([build([])] * 4).to(device)
    assert lattice.smbr_loss(sample.scores, empty, targets, zero_infinity=True) == 0


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_structures_stay_on_the_host_under_another_default_device(default):
    with torch.device(default):
        items = [build(random_edges(0, 5)), Lattice.from_paths([[1], [2]], words=[[3, 4], 5])]
        word = WordLattice.from_units([("a", 3)], words=[1])
        batches = (
            LatticeBatch.from_lattices([*items, word.to_lattice()]),
            WordLatticeBatch.from_lattices([word], HMMS),
        )
        targets = Alignment.stack([Alignment([1, 2], [1, 1])]), Alignment.stack([])
        tensors = [x for batch in batches for x in (*batch.tensors(), batch.lengths, batch[0].sources)]
        tensors += [*(x.pdfs for x in targets), pickle.loads(pickle.dumps(word)).pronunciation_scores]
    assert all(x.is_cpu for x in tensors)


def test_a_large_vocabulary_is_shared_and_not_stored():
    vocabulary = [f"word{number}" for number in range(200_000)]
    item = WordLattice.from_units([("a", 3), ("b", 3)], words=[7, 199_999], symbols=vocabulary)
    assert item.symbols is vocabulary
    for value in (item, WordLatticeBatch.from_lattices([item], HMMS)):
        stored = pickle.dumps(value)
        assert len(stored) < 20_000
        back = pickle.loads(stored) if value is item else pickle.loads(pickle.dumps(pickle.loads(stored)[0]))
        assert [back.symbols[word] for word in back.words] == ["word7", "word199999"]
        assert (len(back.symbols), back.symbols[:2]) == (200_000, ["word0", ""])


def test_a_word_lattice_is_prepared_again_when_its_settings_change():
    item = WordLattice.from_units([("sp", 2)])
    item._arrays = item._arrays._replace(pronunciation_scores=torch.tensor([-3.0], dtype=torch.float64))
    scores, targets = torch.zeros(1, 2, PDFS), torch.tensor([[7, 7]])

    def aligned(*silence):
        return lattice.align_edges(scores, WordLatticeBatch.from_lattices([item], HMMS, silence))

    assert [lattice.smbr_loss(scores, batch, targets) for batch in (aligned(), aligned("sp"))] == [0, 1]
    assert lattice.log_partition(None, aligned("sp")) == -3
    item.header |= {"prscale": 4, "lmscale": 2}
    assert lattice.log_partition(None, aligned("sp")) == -6


@pytest.mark.parametrize("loss", [lattice.mmi_loss, lattice.smbr_loss, lattice.mpfe_loss])
@pytest.mark.parametrize("options", [{}, {"ce_weight": 0.2, "boost": 0.1, "graph_scale": 0.0}])
def test_targets_that_are_all_padding_mean_no_path(device, loss, options, monkeypatch):
    """Such a row is what best_path gives an item that has none."""
    sample = random_sample(0, device=device)
    scores = sample.scores.requires_grad_()

    def results(**more):
        values = loss(scores, sample.lattices, sample.targets, reduction="none", **options, **more)
        return values.detach(), *torch.autograd.grad(values.sum(), scores)

    expected, gradient = results()
    sample.targets.pdfs[1] = sample.targets.phones[1] = -100
    expected[1], gradient[1] = torch.inf, 0
    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    torch.testing.assert_close(results(), (expected, gradient), rtol=0, atol=0)
    assert results(zero_infinity=True)[0][1] == 0
    accuracies = lattice.edge_accuracies(scores, sample.lattices, sample.targets)
    assert not sample.edges_of(accuracies, 1).any()

    sample.targets.pdfs[1, 5] = 0
    with pytest.raises(ValueError, match=r"got -100 .* at frame 0 of item 1"):
        results()


@pytest.mark.parametrize("module", [nn.MMILoss, nn.SMBRLoss, nn.MPFELoss, nn.LatticeFreeMMILoss])
def test_a_modules_prior_is_never_rounded(device, module):
    prior = torch.randn(7)
    model = torch.nn.Sequential(module(log_prior=prior)).to(device, torch.bfloat16).half()
    torch.testing.assert_close(model.state_dict()["0.log_prior"], prior.to(device), rtol=0, atol=0)
    assert model.double()[0].log_prior.dtype == torch.float64
