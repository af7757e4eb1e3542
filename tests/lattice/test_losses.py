"""The losses against the reference, with every option."""

import math
import random

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.lattice.samples import PDFS, build, random_edges, random_frame_edges, random_sample, sample_of
from tests.reference import lattice as reference
from tests.reference.lattice import Edge
from torchext import Alignment, Lattice, LatticeBatch, lattice, nn

losses = pytest.mark.parametrize("name", ["mmi_loss", "smbr_loss", "mpfe_loss"])
CLASSES = [0, 0, 1, -1, 2, 2, -1, 3, 1, 4, 5]


def random_options(seed, name):
    rng = random.Random(seed)
    choices = {
        "acoustic_scale": [0.1, 1.0],
        "graph_scale": [1.0, 0.6],
        "word_penalty": [0.0, -0.7],
        "silence_phones": [(), (1,), (4, 1, 2)],
        "pdf_classes": [None, CLASSES],
        "boost": [0.0, 0.3],
        "boost_unit": ["phone", "pdf"],
        "max_silence": [0.0, 0.4],
        "drop_frames": [False, True],
        "drop_threshold": [1e-20, 0.05],
        "ce_weight": [0.0, 0.2],
    }
    if name != "mmi_loss":
        choices["one_silence_class"] = [False, True]
    return {option: rng.choice(values) for option, values in choices.items()}


@losses
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-5)], ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_values_gradients_and_statistics(device, name, dtype, tolerance, seed):
    sample = random_sample(seed, device=device, dtype=dtype)
    options = random_options(seed, name)
    scores = sample.scores.requires_grad_()
    prior = torch.randn(PDFS + 2).to(device, dtype)
    bonus = torch.randn(sample.lattices.num_edges).to(device, dtype).requires_grad_()
    incoming = torch.randn(len(sample.items))
    keywords = {"log_prior": prior, "edge_scores": bonus, "reduction": "none", "return_stats": True}
    loss, stats = getattr(lattice, name)(scores, sample.lattices, sample.targets, **keywords, **options)
    loss.backward(incoming.to(loss))

    x, w = (tensor.detach().cpu().double().requires_grad_() for tensor in (scores, bonus))
    results = []
    for item, edges in enumerate(sample.items):
        labels = (sample.targets.pdfs[item].tolist(), sample.targets.phones[item].tolist())
        tensors = {"log_prior": prior.cpu().double(), "edge_scores": sample.edges_of(w, item)}
        results.append(reference.loss(name, x[item], edges, *labels, **tensors, **options))
    expected, correct, dropped = zip(*results, strict=True)
    torch.stack(expected).backward(incoming.double())
    assert_near(loss, torch.stack(expected), tolerance)
    # float32's exp leaves 3e-7 of the largest gradient in a row that one pdf dominates, whose terms cancel.
    assert_near(scores.grad, x.grad, tolerance, least_row=2**-3)
    assert_near(bonus.grad, w.grad, tolerance)
    assert_near(stats.correct, correct, tolerance)
    assert stats.dropped.tolist() == list(dropped)
    assert stats.frames.tolist() == [7, 40, 1, 19]
    assert not stats.no_path.any()
    assert (stats.gap < tolerance).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("width", "offset"), [(1031, 0), (4608, 0), (4608, 1), (9001, 3)])
def test_cross_entropy_on_wide_rows(device, dtype, width, offset):
    sample = random_sample(0, lengths=(5, 3), device=device)
    storage = (4 * torch.randn(2 * 6 * width + offset) - 300).to(device, dtype)
    scores = storage[offset:].view(2, 6, width)
    scores[:, :, 20:900] = -math.inf
    scores.requires_grad_()
    loss = lattice.smbr_loss(scores, sample.lattices, sample.targets, ce_weight=2.0, acoustic_scale=0.1)
    x = scores.detach().double().requires_grad_()
    entropy = torch.nn.functional.cross_entropy(x[:, :5].flatten(0, 1), sample.targets.pdfs.flatten())
    expected = lattice.smbr_loss(x, sample.lattices, sample.targets, acoustic_scale=0.1) + 2 * entropy
    assert_near(loss, expected, 1e-6)
    gradients = (torch.autograd.grad(*pair)[0] for pair in ((loss, scores), (expected, x)))
    torch.testing.assert_close(
        next(gradients).double(), next(gradients), rtol=4e-3 if dtype.itemsize == 2 else 1e-5, atol=1e-8
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("width", [3, 1031, 30_001])
@pytest.mark.parametrize("portable", ["0", pytest.param("1", marks=pytest.mark.cuda)])
def test_gradients_of_rows_of_any_width_and_both_kinds_of_lattice(
    device, dtype, width, portable, monkeypatch
):
    """Lattices of single frames have no pieces of their own, and wide rows are written in several tiles."""
    monkeypatch.setenv("TORCHEXT_PORTABLE", portable)
    columns = [0, width - 1, *random.Random(0).choices(range(width), k=PDFS - 2)]
    kinds = [
        random_frame_edges(1, 6)[0],
        random_edges(0, 21),
        random_frame_edges(2, 9)[0],
        random_edges(3, 18),
    ]
    for chosen in (kinds, kinds[::2]):
        items = [
            [edge._replace(pdfs=[columns[pdf] for pdf in edge.pdfs]) for edge in edges] for edges in chosen
        ]
        lattices = LatticeBatch.from_lattices(map(build, items)).to(device)
        scores = torch.randn(len(items), 22, width).to(device, dtype).requires_grad_()
        exact = scores.detach().cpu().double().requires_grad_()
        total = sum(
            reference.forward(reference.weights(x, edges), edges)[0]
            for x, edges in zip(exact, items, strict=True)
        )
        (actual,) = torch.autograd.grad(lattice.log_partition(scores, lattices).sum(), scores)
        (expected,) = torch.autograd.grad(total, exact)
        assert_near(actual, expected, max(3e-6, torch.finfo(dtype).eps))
        assert torch.equal(actual.cpu() != 0, expected != 0)


def test_numerator_lattices(device):
    sample = random_sample(3, device=device)
    numerators = [random_edges(item, length, states=4, extra=3) for item, length in enumerate((7, 40, 1, 19))]
    scores = sample.scores.requires_grad_()
    bonus = torch.randn(sample.lattices.num_edges, dtype=torch.float64, device=device, requires_grad=True)
    scales = {"acoustic_scale": 0.4, "graph_scale": 0.8, "word_penalty": -0.2}
    batch = LatticeBatch.from_lattices(map(build, numerators)).to(device)
    loss = lattice.mmi_loss(scores, sample.lattices, batch, edge_scores=bonus, **scales)
    loss.backward()

    x, w = (tensor.detach().cpu().requires_grad_() for tensor in (scores, bonus))
    expected = 0
    for item, (edges, own) in enumerate(zip(sample.items, numerators, strict=True)):
        weights = reference.weights(x[item], edges, edge_scores=sample.edges_of(w, item), **scales)
        numerator = reference.forward(reference.weights(x[item], own, **scales), own)[0]
        expected = expected + (reference.forward(weights, edges)[0] - numerator) / 67
    expected.backward()
    assert_near(loss, expected, 1e-11)
    assert_near(scores.grad, x.grad, 1e-11)
    assert_near(bonus.grad, w.grad, 1e-11)


@losses
@pytest.mark.parametrize("ce_weight", [0.0, 0.5])
def test_reductions_and_items_without_a_path(device, name, ce_weight):
    sample = sample_of([random_edges(0, 6), [], random_edges(1, 9), random_edges(2, 4)], device)
    sample.scores[2, 4, :PDFS] = -math.inf
    scores = sample.scores.requires_grad_()

    def run(**keywords):
        function = getattr(lattice, name)
        loss, stats = function(
            scores, sample.lattices, sample.targets, ce_weight=ce_weight, return_stats=True, **keywords
        )
        assert stats.no_path.tolist() == [False, True, True, False]
        return loss, torch.autograd.grad(loss.sum(), scores)[0]

    each, gradient = run(reduction="none")
    assert each.isinf().tolist() == [False, True, True, False]
    assert (each[1:3] > 0).all()
    assert not gradient[1:3].any()
    total = each[0] + each[3]
    for keywords, value, divisor in [
        ({"reduction": "none", "zero_infinity": True}, each.nan_to_num(posinf=0), 1),
        ({"reduction": "sum"}, math.inf, 1),
        ({"reduction": "sum", "zero_infinity": True}, total, 1),
        ({}, math.inf, 19),
        ({"zero_infinity": True}, total / 10, 10),
    ]:
        loss, actual = run(**keywords)
        assert_near(loss, value, 1e-14)
        assert_near(actual, gradient / divisor, 1e-14)


def test_the_mean_is_zero_when_nothing_counts(device):
    for items in ([], [[], []], [[Edge(0, 1, [], [], 2.5)]]):
        sample = sample_of(items, device)
        scores = sample.scores.requires_grad_()
        loss = lattice.mmi_loss(scores, sample.lattices, sample.targets, zero_infinity=True)
        loss.backward()
        assert loss.item() == 0
        assert not scores.grad.any()


def test_a_numerator_without_a_path_is_infinite(device):
    sample = sample_of([[Edge(0, 1, [1], [1]), Edge(0, 1, [2], [1])]] * 3, device)
    sample.scores[0, 0, 3] = -math.inf
    scores = sample.scores.requires_grad_()
    items = [Lattice.from_paths([[3]]), Lattice.from_paths([]), Lattice.from_paths([[2]])]
    for targets, infinite in [
        (LatticeBatch.from_lattices(items).to(device), [True, True, False]),
        (torch.tensor([[3], [3], [2]], device=device), [True, False, False]),
    ]:
        loss = lattice.mmi_loss(scores, sample.lattices, targets, reduction="none")
        gradient = torch.autograd.grad(loss, scores, torch.ones_like(loss))[0]
        assert (loss == math.inf).tolist() == infinite
        assert (~gradient.flatten(1).any(1)).tolist() == infinite


@losses
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_shows_in_its_item_alone(device, name, poison):
    sample = random_sample(1, device=device, dtype=torch.float32)

    def run(scores):
        scores = scores.clone().requires_grad_()
        loss = getattr(lattice, name)(
            scores, sample.lattices, sample.targets, reduction="none", zero_infinity=True
        )
        return loss, torch.autograd.grad(loss.sum(), scores)[0]

    clean = run(sample.scores)
    used = lattice.posteriors(sample.scores, sample.lattices)[1, 20]
    sample.scores[1, 20, torch.where(used > 0, used, 2).argmin()] = poison
    for actual, expected in zip(run(sample.scores), clean, strict=True):
        assert actual[1].isnan().any()
        assert_same_bits(actual[[0, 2, 3]], expected[[0, 2, 3]])


def test_dropping_sees_posteriors_around_1e_minus_20(device):
    lattices = LatticeBatch.from_lattices(
        [Lattice.from_paths([[0], [1]], [0.0, gap]) for gap in (-45.0, -47.0)]
    )
    scores = torch.zeros(2, 1, 2, device=device)
    targets = torch.ones(2, 1, dtype=torch.long, device=device)
    for function in (lattice.mmi_loss, lattice.smbr_loss):
        stats = function(scores, lattices.to(device), targets, drop_frames=True, return_stats=True)[1]
        assert stats.dropped.tolist() == [0, 1]


@pytest.mark.parametrize("name", ["mmi_loss", "smbr_loss"])
@pytest.mark.parametrize("scale", [0.1, 1.0])
@pytest.mark.parametrize("span", [1, 25])
def test_ten_thousand_frames_near_minus_300(device, name, scale, span):
    """Two rails with crossings, which a few lines of matrix recursion sum exactly."""
    frames, steps = 10_000, 10_000 // span
    pdfs = torch.randint(6, (steps, 2, 2, span))
    state = 1 + 2 * torch.arange(steps + 1)[:, None] + torch.arange(2)
    state[0], state[-1] = 0, 2 * steps + 1
    sources, targets = state[:-1, :, None].expand(-1, 2, 2), state[1:, None, :].expand(-1, 2, 2)
    item = Lattice.from_edges(sources.flatten(), targets.flatten(), pdfs.view(-1, span).numpy())
    labels = pdfs[:, 0, 0].reshape(1, frames)
    scores = (torch.randn(1, frames, 6) - 300).to(device).requires_grad_()
    batch = LatticeBatch.from_lattices([item]).to(device)
    loss = getattr(lattice, name)(scores, batch, labels.to(device), acoustic_scale=scale, reduction="sum")
    loss.backward()

    x = scores.detach().cpu().double().requires_grad_()
    t = torch.arange(frames).view(steps, 1, 1, span)
    w, mean = scale * x[0, t, pdfs].sum(-1), (pdfs == labels[0, t]).sum(-1).double()
    while len(w) > 1:  # multiplies neighbouring 2 x 2 matrices
        even = len(w) // 2 * 2
        joined = w[0:even:2, :, :, None] + w[1:even:2, None]
        counts = mean[0:even:2, :, :, None] + mean[1:even:2, None]
        mean = torch.cat([(joined.softmax(2) * counts).sum(2), mean[even:]])
        w = torch.cat([joined.logsumexp(2), w[even:]])
    expected = frames - w.flatten().softmax(0) @ mean.flatten()
    if name == "mmi_loss":
        expected = w.flatten().logsumexp(0) - scale * x[0, torch.arange(frames), labels[0]].sum()
    expected.backward()
    assert_near(loss, expected, 1e-6)
    assert (scores.grad.cpu() - x.grad).abs().max() < 5e-5 * scale


def test_grad_scaler_keeps_small_half_gradients(device):
    sample = random_sample(2, device=device, dtype=torch.float16)
    scores = sample.scores.requires_grad_()
    loss = lattice.smbr_loss(scores, sample.lattices, sample.targets, acoustic_scale=1e-7)
    torch.amp.GradScaler(device.type, init_scale=2.0**24).scale(loss).backward()
    x = scores.detach().double().requires_grad_()
    lattice.smbr_loss(x, sample.lattices, sample.targets, acoustic_scale=1e-7).backward()
    assert x.grad.abs().max() < 3e-8  # half of the smallest float16
    assert_near(scores.grad, x.grad * 2**24, 1e-3)


@pytest.mark.parametrize(
    ("module", "name"), [(nn.MMILoss, "mmi_loss"), (nn.SMBRLoss, "smbr_loss"), (nn.MPFELoss, "mpfe_loss")]
)
def test_modules(device, module, name):
    sample = random_sample(0, device=device)
    options = random_options(5, name) | {"pdf_classes": CLASSES, "acoustic_scale": 0.1}
    prior = torch.randn(PDFS + 2)
    bonus = torch.randn(sample.lattices.num_edges, device=device)
    criterion = module(log_prior=prior, **options).to(device)
    arguments = (sample.scores, sample.lattices, sample.targets)
    expected = getattr(lattice, name)(*arguments, log_prior=prior.to(device), edge_scores=bonus, **options)
    assert_same_bits(criterion(*arguments, edge_scores=bonus), expected)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*arguments, edge_scores=bonus), expected)
    assert_same_bits(criterion.state_dict()["log_prior"].cpu(), prior)
    assert "acoustic_scale=0.1" in repr(criterion)
    with pytest.raises(TypeError, match="unexpected keyword argument 'lm_scale'"):
        module(lm_scale=1.0)
    with pytest.raises(ValueError, match="reduction: expected one of"):
        module(reduction="average")


def test_a_pdf_tensor_serves_as_targets(device):
    sample = random_sample(0, device=device)
    for function in (lattice.mmi_loss, lattice.smbr_loss):
        expected = function(sample.scores, sample.lattices, sample.targets, silence_phones={1})
        for targets in (sample.targets.pdfs, Alignment(sample.targets.pdfs)):
            assert_same_bits(function(sample.scores, sample.lattices, targets, silence_phones={1}), expected)
