"""A Projection against the same functions on float64 logits, which other tests hold to the reference."""

import math

import pytest
import torch
from torch.nn.functional import linear

from tests.checks import assert_near, assert_same_bits
from tests.lattice.samples import (
    HMMS,
    PDFS,
    build,
    build_words,
    random_edges,
    random_sample,
    random_word_edges,
    sample_of,
)
from tests.lattice.test_losses import losses, random_options
from tests.reference import lattice as reference
from tests.test_promises import flatten
from torchext import Alignment, Lattice, LatticeBatch, WordLatticeBatch, lattice, nn
from torchext.lattice import Projection

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 6e-4, torch.bfloat16: 5e-3}


def layer_for(scores, width=13, dtype=None, seed=0):
    """Hidden values, a weight and a bias whose logits have the shape of `scores`."""
    generator = torch.Generator().manual_seed(seed)
    items, frames, pdfs = scores.shape
    hidden, weight, bias = (
        torch.randn(shape, generator=generator) for shape in ((items, frames, width), (pdfs, width), (pdfs,))
    )
    return [x.to(scores.device, dtype or scores.dtype) for x in (hidden, weight / max(width, 1) ** 0.5, bias)]


def results_of(function, make, layer):
    """The outputs, then the layer's gradients."""
    leaves = [x.detach().requires_grad_() for x in layer]
    outputs = flatten(function(make(*leaves)))
    tracked = [x for x in outputs if x.requires_grad]
    incoming = [(1 + torch.arange(x.numel()) % 3).view(x.shape).to(x) for x in tracked]
    return outputs, torch.autograd.grad(tracked, leaves, incoming) if tracked else []


def compare(function, layer):
    dtype = layer[0].dtype
    outputs, gradients = results_of(function, Projection, layer)
    exact_outputs, exact_gradients = results_of(function, linear, [x.double() for x in layer])
    for got, wanted in zip(outputs, exact_outputs, strict=True):
        # Whatever the dtype, no logit is rounded.
        assert_near(got, wanted, min(TOLERANCES[dtype], 2e-5) if wanted.is_floating_point() else 0)
    for got, wanted in zip(gradients, exact_gradients, strict=True):
        assert got.dtype == dtype
        assert_near(got, wanted, TOLERANCES[dtype], least_row=0.25)


@losses
@pytest.mark.parametrize("seed", range(12))
def test_losses_with_every_option(device, name, seed):
    dtype = (torch.float64, torch.float32)[seed % 2]
    sample = random_sample(seed, device=device, dtype=dtype)
    options = random_options(seed, name) | {"reduction": ("none", "sum", "mean")[seed % 3]}
    options["log_prior"] = torch.randn(PDFS + 2, device=device)
    options["edge_scores"] = torch.randn(sample.lattices.num_edges, device=device)

    def function(scores):
        loss, stats = getattr(lattice, name)(
            scores, sample.lattices, sample.targets, return_stats=True, **options
        )
        return loss, *stats[:-1]

    compare(function, layer_for(sample.scores, seed=seed))


def test_against_the_reference_itself(device):
    sample = random_sample(1, device=device)

    def exact(scores):
        labels = zip(sample.targets.pdfs.tolist(), sample.targets.phones.tolist(), strict=True)
        rows = zip(scores.cpu(), sample.items, labels, strict=True)
        return torch.stack([reference.loss("smbr_loss", x, edges, *own)[0] for x, edges, own in rows])

    def ours(scores):
        return lattice.smbr_loss(scores, sample.lattices, sample.targets, reduction="none")

    layer = layer_for(sample.scores)
    found = results_of(ours, Projection, layer), results_of(exact, linear, layer)
    for got, wanted in zip(*map(flatten, found), strict=True):
        assert_near(got, wanted, 1e-10)


FUNCTIONS = {
    "log_partition": lattice.log_partition,
    "edge_posteriors": lattice.edge_posteriors,
    "posteriors": lattice.posteriors,
    "best_path": lattice.best_path,
    "edge_acoustic_scores": lattice.edge_acoustic_scores,
    "n_best": lambda *given, **options: lattice.n_best(*given, 3, **options),
    "summed_n_best": lambda *given, **options: lattice.n_best(*given, 3, sum_paths=True, **options),
    "mbr_decode": lambda *given, **options: [x.detach() for x in lattice.mbr_decode(*given, **options)],
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_every_function(device, name, dtype):
    sample = random_sample(2, device=device, dtype=dtype)
    options = {"acoustic_scale": 0.4, "word_penalty": -0.2, "log_prior": torch.randn(PDFS + 2, device=device)}
    compare(lambda scores: FUNCTIONS[name](scores, sample.lattices, **options), layer_for(sample.scores))


def test_accuracies_and_numerator_lattices(device):
    sample = random_sample(3, device=device)
    own = [build(random_edges(item, length, states=4, extra=3)) for item, length in enumerate((7, 40, 1, 19))]
    numerators, layer = LatticeBatch.from_lattices(own).to(device), layer_for(sample.scores)
    compare(lambda x: lattice.edge_accuracies(x, sample.lattices, sample.targets, boost=0.1).detach(), layer)
    compare(lambda x: lattice.mmi_loss(x, sample.lattices, numerators, acoustic_scale=0.3), layer)


@pytest.mark.parametrize("name", ["mmi_loss", "smbr_loss"])
def test_word_lattices(device, name):
    items = [build_words(random_word_edges(seed, frames)) for seed, frames in enumerate((9, 21, 14))]
    words = WordLatticeBatch.from_lattices(items, HMMS).to(device)
    targets = torch.randint(PDFS, (3, 22), device=device)
    prior = torch.randn(PDFS, device=device)

    def function(scores):
        aligned = lattice.align_edges(scores, words, prior)
        loss = getattr(lattice, name)(scores, aligned, targets, log_prior=prior, reduction="none")
        best = lattice.n_best(scores, aligned, 3, log_prior=prior)
        decoded = lattice.mbr_decode(scores, aligned, log_prior=prior)
        sums = lattice.edge_acoustic_scores(scores, aligned).nan_to_num(neginf=0)
        return loss, sums, best, decoded.words, decoded.confidences.detach()

    compare(function, layer_for(torch.empty(3, 22, PDFS, dtype=torch.float64, device=device)))


def sausage(frames, pdfs, seed):
    """Frames of 1 to 70 pdfs. Pdf 0 is in all, the low ones in many, and the highest in none."""
    generator = torch.Generator().manual_seed(seed)
    sources, chosen = [], []
    for t in range(frames):
        count = (0, 2, 6, 90)[t % 7 % 4]
        own = {0, *(torch.rand(count, generator=generator) ** 3 * (pdfs - 1)).long().tolist()}
        sources += [t] * len(own)
        chosen += [[pdf] for pdf in own]
    item = Lattice.from_edges(sources, [t + 1 for t in sources], chosen, [0.0] * len(sources))
    return item, Alignment(torch.randint(3, (frames,), generator=generator))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("width", [0, 1, 8, 67, 136, 1032])
def test_widths_and_pdfs_with_many_or_few_cells(device, dtype, width):
    lengths = (40, 3) if width > 1000 else (1900, 0, 330)
    items, alignments = zip(*(sausage(frames, 700, frames) for frames in lengths), strict=True)
    lattices, targets = LatticeBatch.from_lattices(items).to(device), Alignment.stack(alignments).to(device)
    layer = layer_for(torch.empty(len(lengths), lengths[0], 700, device=device), width, dtype)
    compare(lambda x: lattice.mmi_loss(x, lattices, targets, reduction="sum", zero_infinity=True), layer)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2), (1, 2)])
def test_only_some_gradients(device, wanted):
    sample = random_sample(4, device=device, dtype=torch.float32)
    layer = layer_for(sample.scores)
    everything = results_of(lambda x: lattice.log_partition(x, sample.lattices).sum(), Projection, layer)[1]
    leaves = [layer[index].requires_grad_() for index in wanted]
    found = torch.autograd.grad(lattice.log_partition(Projection(*layer), sample.lattices).sum(), leaves)
    assert_same_bits(list(found), [everything[index] for index in wanted])


def test_no_bias_and_other_layouts(device):
    sample = random_sample(5, device=device, dtype=torch.float32)
    hidden, weight, _ = layer_for(sample.scores, 16)
    shifted = torch.empty(hidden.numel() + 1, device=device)[1:].view_as(hidden).copy_(hidden)
    time_first = hidden.transpose(0, 1).contiguous().transpose(0, 1)
    for layer in (
        (hidden.mT.contiguous().mT, weight),
        (shifted, weight.T.contiguous().T),
        (time_first, weight),
    ):
        compare(lambda x: lattice.smbr_loss(x, sample.lattices, sample.targets), layer)


@pytest.mark.parametrize("ce_weight", [0.0, 0.3])
def test_padding_and_items_without_a_path_reach_no_gradient(device, ce_weight):
    sample = sample_of([random_edges(0, 6), [], random_edges(1, 3)], device=device)
    layer = layer_for(sample.scores)

    def function(scores):
        return lattice.mmi_loss(
            scores, sample.lattices, sample.targets, ce_weight=ce_weight, zero_infinity=True
        )

    expected = results_of(function, Projection, layer)
    for item, length in enumerate((6, 0, 3)):
        layer[0][item, length:] = math.nan
    assert_same_bits(results_of(function, Projection, layer), expected)


def test_a_bias_of_minus_infinity_rules_a_pdf_out(device):
    sample = random_sample(6, lengths=(3, 2, 4), device=device)
    layer = layer_for(sample.scores)
    layer[2][4] = -math.inf
    compare(lambda x: lattice.smbr_loss(x, sample.lattices, sample.targets, zero_infinity=True), layer)


def test_autocast_where_it_is_made_or_where_it_is_used(device):
    sample = random_sample(7, device=device, dtype=torch.float32)
    hidden, weight, bias = layer_for(sample.scores)
    criterion = nn.SMBRLoss(acoustic_scale=0.5)
    outside = Projection(hidden.bfloat16(), weight, bias)
    with torch.autocast(device.type, torch.bfloat16):
        inside = Projection(hidden, weight, bias)
        losses = [criterion(outside, sample.lattices, sample.targets)]
        assert Projection(hidden.double(), weight.double()).dtype == torch.float64
    losses.append(criterion(inside, sample.lattices, sample.targets))
    narrow = Projection(hidden.bfloat16(), weight.bfloat16(), bias.bfloat16())
    assert_same_bits(losses, [criterion(narrow, sample.lattices, sample.targets)] * 2)


def test_small_gradients_survive_float16_under_a_scaler(device):
    sample = random_sample(8, device=device, dtype=torch.float32)
    hidden, weight, bias = (x.requires_grad_() for x in layer_for(sample.scores))
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20)
    with torch.autocast(device.type, torch.float16):
        loss = 1e-7 * lattice.smbr_loss(Projection(hidden, weight, bias), sample.lattices, sample.targets)
    scaler.scale(loss).backward()
    exact = 1e-7 * lattice.smbr_loss(linear(hidden, weight, bias), sample.lattices, sample.targets)
    assert_near(weight.grad / 2**20, torch.autograd.grad(exact, weight)[0], 5e-3, least_row=1)


def test_it_passes_into_and_out_of_compiled_code_and_pickles(device, tmp_path):
    sample = random_sample(9, device=device, dtype=torch.float32)
    torch.save(Projection(*layer_for(sample.scores)), tmp_path / "layer.pt")
    layer = torch.load(tmp_path / "layer.pt", weights_only=True)
    assert layer.shape == sample.scores.shape

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(given):
        with torch.autocast(device.type, torch.bfloat16):
            return lattice.log_partition(given, sample.lattices), Projection(
                given.hidden, given.weight, given.bias
            )

    total, narrow = step(layer)
    assert narrow.dtype == torch.bfloat16
    assert_same_bits(total, lattice.log_partition(narrow, sample.lattices))


def test_a_distributed_model_may_return_it(tmp_path):
    sample = random_sample(0, dtype=torch.float32)

    class Model(torch.nn.Linear):
        def forward(self, hidden):
            return Projection(hidden, self.weight, self.bias)

    def gradient(model):
        model.zero_grad()
        lattice.smbr_loss(model(sample.scores), sample.lattices, sample.targets).backward()
        return [x.grad for x in model.parameters()]

    model = Model(PDFS + 2, PDFS + 2)
    expected = gradient(model)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        shared = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        assert_same_bits(gradient(shared), expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("ce_weight", [0.0, 0.1])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, w, b: (h[0], w, b), r"hidden: expected shape \[B, T, D\]"),
        (lambda h, w, b: (h, w[0], b), r"weight: expected shape \[V, D\]"),
        (lambda h, w, b: (h, w.T, b), r"weight: expected shape \[V, 13\], as wide as .*, got \[13, 11\]"),
        (lambda h, w, b: (h, w, b[:5]), r"bias: expected shape \[11\], got \[5\]"),
        (lambda h, w, b: (h, w.float(), b), r"weight: expected dtype \S*float64, got \S*float32"),
        (lambda h, w, b: (h, w, b.float()), r"bias: expected dtype \S*float64, got \S*float32"),
        (lambda h, w, b: (h.long(), w.long(), None), "hidden: expected dtype float16"),
        (lambda h, w, b: (h[:2], w, b), "expected 4 items"),
        (lambda h, w, b: (h[:, :30], w, b), "at least 40 frames.*utt1"),
        (lambda h, w, b: (h, w[:5], b[:5]), "at least 9 pdfs.*utt"),
    ],
)
def test_a_layer_that_does_not_fit(device, change, message, ce_weight):
    sample = random_sample(0, device=device)
    with pytest.raises(ValueError, match=message):
        layer = Projection(*change(*layer_for(sample.scores)))
        lattice.smbr_loss(layer, sample.lattices, sample.targets, ce_weight=ce_weight)


def test_other_bad_arguments(device, monkeypatch):
    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    sample = random_sample(0, device=device)
    hidden, weight, bias = layer_for(sample.scores)
    with pytest.raises(ValueError, match=r"log_prior: expected shape \[11\], got \[10\]"):
        lattice.log_partition(Projection(hidden, weight), sample.lattices, log_prior=bias[1:])
    with pytest.raises(TypeError, match=r"weight: expected a .* tensor, got Linear"):
        lattice.log_partition(Projection(hidden, torch.nn.Linear(13, 11)), sample.lattices)
    with pytest.raises(ValueError, match=r"scores: expected shape \[B, T, V\], got \[11\]"):
        lattice.log_partition(bias, sample.lattices)
    with pytest.raises(ValueError, match=r"hidden: expected shape \[B, T, D\], got \[42, 13\]"):
        _ = Projection(hidden[0], weight).shape
    with pytest.raises(ValueError, match="bias: needs a weight"):
        torch.ops.torchext.lattice_log_partition(sample.scores, sample.lattices.tensors(), bias=bias)
    sample.targets.pdfs[1, 2] = 11
    for loss in (lattice.mmi_loss, lattice.smbr_loss):
        with pytest.raises(ValueError, match="a pdf from 0 to 10, got 11 at frame 2 of item 1"):
            loss(Projection(hidden, weight), sample.lattices, sample.targets)


@pytest.mark.cuda
def test_a_cuda_graph_captures_on_a_stream_that_it_has_not_seen():
    sample = random_sample(0, dtype=torch.float32)
    lattices, targets = sample.lattices.to("cuda"), sample.targets.to("cuda")
    layer = [x.detach().cuda().requires_grad_() for x in (sample.scores, torch.randn(PDFS + 2, PDFS + 2))]

    def gradients():
        return torch.autograd.grad(lattice.smbr_loss(Projection(*layer), lattices, targets), layer)

    expected, graph = gradients(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(priority=-1)):
        found = gradients()
    graph.replay()
    assert_same_bits(found, expected)
