"""The CTC loss against PyTorch's, a float64 reference and worked examples."""

import math
import random

import pytest
import torch
from torch.nn import functional

from tests.checks import assert_near, assert_same_bits
from tests.reference import graph as reference
from torchext import graph, nn

# With repeats, no labels, more labels than frames, no frames, and exactly enough frames.
FRAMES, COUNTS = [60, 17, 9, 5, 0, 0, 41, 3], [20, 0, 4, 6, 0, 2, 1, 3]
POSSIBLE = [True, True, True, False, True, False, True, True]


def problem(device, classes=5, blank=0, dtype=torch.float32, gain=2):
    targets = (torch.randint(1, classes, (len(FRAMES), 22)) + blank) % classes
    targets[-1, :3] = (torch.tensor([1, 2, 1]) + blank) % classes
    scores = (gain * torch.randn(61, len(FRAMES), classes)).to(device, dtype).requires_grad_()
    return (
        scores,
        targets.to(device),
        torch.tensor(FRAMES, device=device),
        torch.tensor(COUNTS, device=device),
    )


def with_gradient(loss, scores):
    incoming = 1 + torch.arange(loss.numel()).view(loss.shape) / 4
    return loss, torch.autograd.grad(loss, scores, incoming.to(loss))[0]


def expected(scores, targets, lengths, counts, blank=0, logits=False):
    x = scores.detach().cpu().double().requires_grad_()
    losses = []
    for item, (length, count) in enumerate(zip(lengths.tolist(), counts.tolist(), strict=True)):
        rows = x[:length, item].log_softmax(1) if logits else x[:length, item]
        losses.append(-reference.ctc(rows, targets[item, :count].tolist(), blank))
    return with_gradient(torch.stack(losses), x)


def check(arguments, tolerance, gradient_tolerance=None, **options):
    loss, gradient = with_gradient(graph.ctc_loss(*arguments, reduction="none", **options), arguments[0])
    wanted = expected(*arguments, **options)
    assert_near(loss[:, None], wanted[0][:, None], tolerance)
    assert_near(gradient, wanted[1], gradient_tolerance or tolerance)
    return loss, gradient


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-5)], ids=str)
@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize(("classes", "blank", "gain"), [(3, 0, 2), (7, 6, 60), (1301, 600, 2)])
def test_any_scores_get_the_true_gradient(device, dtype, tolerance, logits, classes, blank, gain):
    """A gain of 60 would underflow plain probabilities."""
    arguments = problem(device, classes, blank, dtype, gain)
    loss, gradient = check(arguments, tolerance, tolerance * gain, blank=blank, logits=logits)
    assert loss.isfinite().tolist() == POSSIBLE
    assert not gradient[:, ~loss.isfinite()].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("logits", [False, True])
def test_half_precision_gives_a_float32_loss(device, dtype, logits):
    loss, gradient = check(problem(device, dtype=dtype), 1e-6, torch.finfo(dtype).eps, logits=logits)
    assert (loss.dtype, gradient.dtype) == (torch.float32, dtype)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("blank", [0, 4])
def test_it_replaces_pytorchs(device, reduction, blank):
    scores, *others = problem(device, blank=blank, dtype=torch.float64)
    x = scores.detach().cpu().requires_grad_()
    theirs = torch.nn.CTCLoss(blank, reduction, True)(x.log_softmax(2), *(y.cpu() for y in others))
    wanted = with_gradient(theirs, x)
    for loss in (
        nn.CTCLoss(blank, reduction, True)(scores.log_softmax(2), *others),
        nn.CTCLoss(blank, reduction, True, logits=True)(scores, *others),
    ):
        for actual, value in zip(with_gradient(loss, scores), wanted, strict=True):
            assert_near(actual, value, 1e-11)
    assert graph.ctc_loss(scores, *others, blank, reduction).max() == math.inf


@pytest.mark.parametrize("seed", range(10))
def test_random_batches_beside_pytorch(device, seed):
    rng = random.Random(seed)
    classes, frames, most = rng.choice([2, 3, 30, 513]), rng.randrange(1, 90), rng.randrange(1, 70)
    blank = rng.randrange(classes)
    targets = (torch.randint(1, classes, (4, most)) + blank) % classes
    others = targets, torch.randint(1, frames + 1, (4,)), torch.randint(most + 1, (4,)), blank, "none", True
    x = (3 * torch.randn(frames, 4, classes)).double().requires_grad_()
    wanted = with_gradient(functional.ctc_loss(x.log_softmax(2), *others), x)
    scores = x.detach().to(device, torch.float32).requires_grad_()
    found = with_gradient(graph.ctc_loss(scores, *others, logits=True), scores)
    for actual, value in zip(found, wanted, strict=True):
        assert_near(actual, value, 5e-5)


def test_every_form_of_the_arguments(device):
    scores, targets, lengths, counts = problem(device)
    joined = torch.cat([row[:count] for row, count in zip(targets, COUNTS, strict=True)])
    batch_first = scores.detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    wanted = with_gradient(graph.ctc_loss(scores, targets, lengths, counts, reduction="none"), scores)
    for arguments in [
        (scores, joined, lengths, counts),
        (scores, joined.cpu().int(), tuple(FRAMES), COUNTS),
        (scores, targets.cpu().float(), lengths.cpu()[:, None], counts.cpu().short()),
        (scores, targets.byte(), list(lengths.cpu()), counts.cpu().numpy()),
        (batch_first, targets, lengths, counts),
    ]:
        found = with_gradient(graph.ctc_loss(*arguments, reduction="none"), arguments[0])
        assert_same_bits(found, wanted)
        assert found[1].stride() == arguments[0].stride()
    for arguments in [
        (targets[0, :20], lengths[0], counts[0]),
        (targets[:1], (60,), (20,)),
        (targets[0], 60, 20),
    ]:
        assert_same_bits(graph.ctc_loss(scores[:, 0], *arguments, reduction="none"), wanted[0][0])
    assert_near(graph.ctc_loss(scores[:, 1:2], torch.tensor([]), [17], [0]), -scores[:17, 1, 0].sum(), 1e-6)


def test_lengths_may_change_before_the_backward_pass(device):
    """As when an encoder has a loss at a middle layer, and then halves its frame rate."""
    scores, targets, lengths, counts = problem(device)
    wanted = with_gradient(graph.ctc_loss(scores, targets, FRAMES, COUNTS, reduction="none"), scores)
    loss = graph.ctc_loss(scores, targets, lengths, counts, reduction="none")
    lengths //= 2
    counts += 1
    assert_same_bits(with_gradient(loss, scores), wanted)


def test_the_other_layout_is_named():
    scores, *others = problem("cpu")
    with pytest.raises(ValueError, match=r"swapped\? log_probs must be \[T, B, V\]"):
        graph.ctc_loss(scores.transpose(0, 1), *others)
    with pytest.raises(ValueError, match=r"swapped\? log_probs must be \[B, T, V\]"):
        graph.ctc_align(scores, *others)


def test_worked_examples(device):
    log_probs = torch.tensor([[0.6, 0.3, 0.1], [0.5, 0.4, 0.1]], device=device).log().requires_grad_()
    prior = torch.tensor([0.8, 0.1, 0.1], device=device).log()
    for weight, loss, posteriors in [
        (0, 0.673345, [0.529412, 0.705882]),
        (0.5, -0.947347, [0.670968, 0.794355]),
    ]:
        found = with_gradient(graph.ctc_loss(log_probs - weight * prior, torch.tensor([1]), 2, 1), log_probs)
        assert_near(found[0], loss, 2e-6)
        assert_near(-found[1], [[1 - p, p, 0] for p in posteriors], 2e-6)


@pytest.mark.parametrize("joined", [False, True])
def test_long_transcripts(device, joined):
    """On both sides of a block's threads, and far above the batch's mean."""
    counts = torch.tensor([1100, 511, 512, 31, 32, *[1] * 20])
    lengths = counts * 5 // 4 + 3
    targets = torch.randint(1, 40, (len(counts), 1100))
    x = torch.randn(int(lengths.max()), len(counts), 40, dtype=torch.float64, requires_grad=True)
    wanted = with_gradient(
        functional.ctc_loss(x.log_softmax(2), targets, lengths, counts, reduction="none"), x
    )
    if joined:
        targets = targets[torch.arange(1100) < counts[:, None]]
    scores = x.detach().to(device, torch.float32).requires_grad_()
    loss = graph.ctc_loss(scores, targets, lengths, counts, reduction="none", logits=True)
    assert_near(loss[:, None], wanted[0][:, None], 1e-6)
    assert_near(with_gradient(loss, scores)[1], wanted[1], 3e-5)


def test_the_small_loss_and_gradient_of_a_trained_network(device):
    targets = torch.arange(100)[None] % 7 + 1
    path = torch.stack([targets[0], *[0 * targets[0]] * 4], 1).flatten()
    scores = torch.randn(500, 1, 8) + 10 * functional.one_hot(path, 8)[:, None]
    arguments = scores.to(device).requires_grad_(), targets, torch.tensor([500]), torch.tensor([100])
    loss, gradient = with_gradient(graph.ctc_loss(*arguments, reduction="none", logits=True), arguments[0])
    wanted = expected(*arguments, logits=True)
    assert_near(loss, wanted[0], 2e-5)
    assert (gradient.cpu() - wanted[1]).abs().max() < 4e-7


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("mask", [-math.inf, -1e15, torch.finfo(torch.float32).min])
def test_masks(device, logits, mask):
    scores, targets, lengths, counts = problem(device)
    masked = torch.zeros_like(scores, dtype=torch.bool)
    masked[5:9, 0, 0] = masked[20:30, 0, 2] = True
    masked[:, 6, targets[6, 0]] = True  # which every path crosses
    others = targets, lengths, counts
    wanted = expected(scores.masked_fill(masked, -math.inf), *others, logits=logits)
    scores = scores.detach().masked_fill(masked, mask).requires_grad_()
    loss, gradient = with_gradient(graph.ctc_loss(scores, *others, reduction="none", logits=logits), scores)
    assert loss[6] == math.inf
    assert_near(loss, wanted[0], 1e-6)
    assert_near(gradient, wanted[1], 1e-5)
    assert not gradient[masked].any()


def test_logits_of_any_size(device):
    scores, *others = problem(device, dtype=torch.float64)
    plain, shifted = scores.detach().clone(), scores.detach().clone()
    plain[3], shifted[3] = 0, -1e300
    plain[4], shifted[4] = 0, 1e300
    options = {"reduction": "none", "logits": True}
    found = [
        with_gradient(graph.ctc_loss(x.requires_grad_(), *others, **options), x) for x in (plain, shifted)
    ]
    assert_same_bits(*found)


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_stays_nan_and_in_its_item(device, logits, value):
    scores, *others = problem(device)
    options = {"reduction": "none", "zero_infinity": True, "logits": logits}
    clean = with_gradient(graph.ctc_loss(scores, *others, **options), scores)
    spoilt = scores.detach().clone()
    spoilt[7, 0, 0] = value
    loss, gradient = with_gradient(graph.ctc_loss(spoilt.requires_grad_(), *others, **options), spoilt)
    assert loss[0].isnan()
    assert gradient[:60, 0].isnan().all()
    assert not gradient[60, 0].any()
    assert_same_bits((loss[1:], gradient[:, 1:]), (clean[0][1:], clean[1][:, 1:]))


def test_the_incoming_gradient_comes_before_rounding(device):
    scores, *others = problem(device, dtype=torch.float16, gain=6)
    wide = scores.float()
    losses = [graph.ctc_loss(x, *others, zero_infinity=True, logits=True) for x in (scores, wide)]
    exact = torch.autograd.grad(losses[1], wide)
    assert_same_bits(*losses)
    assert_same_bits(torch.autograd.grad(4096 * losses[0], scores)[0], (4096 * exact[0]).half())


@pytest.mark.parametrize("function", ["loss", "align"])
def test_bad_arguments(device, function, monkeypatch):
    scores, targets, lengths, counts = problem(device)

    def call(**changes):
        given = {"targets": targets, "input_lengths": lengths, "target_lengths": counts} | changes
        if function == "align":
            return graph.ctc_align(scores.transpose(0, 1), **given).score
        return graph.ctc_loss(scores, **given, reduction="none")

    def changed(tensor, value):
        return tensor.index_fill(0, torch.tensor([2], device=device), value)

    faults = [
        (
            {"targets": changed(targets, 0)},
            "targets: expected a label from 0 to 4 that is not the blank, got 0",
        ),
        ({"targets": changed(targets, 5)}, "targets: expected a label .* got 5 at position"),
        ({"targets": changed(targets, -1)}, "targets: expected a label .* got -1 at position"),
        ({"input_lengths": changed(lengths, 62)}, "input_lengths: expected 0 to 61 frames, got 62 for"),
        ({"target_lengths": changed(counts, 23)}, "target_lengths: expected 0 to 22, got 23 for"),
        ({"target_lengths": changed(counts, -1)}, "target_lengths: expected 0 to 22, got -1 for"),
    ]
    for changes, _ in faults if scores.is_cuda else []:
        assert_same_bits(call(**changes), changed(call(), math.nan))
    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    for changes, message in faults:
        with pytest.raises(ValueError, match=f"{message}.* item 2"):
            call(**changes)
    joined = "sum to the 176 entries of targets, got a sum of 36" if function == "loss" else r"\[B, U\]"
    for changes, message in [
        ({"blank": 5}, "blank: expected a class from 0 to 4, got 5"),
        ({"blank": -1}, "blank: expected a class from 0 to 4, got -1"),
        ({"input_lengths": FRAMES[1:]}, r"input_lengths: expected shape \[8\], got \[7\]"),
        ({"input_lengths": lengths / 60}, "input_lengths: expected integers"),
        ({"input_lengths": lengths > 0}, "input_lengths: expected integers"),
        ({"targets": targets[1:]}, r"targets: expected shape \[8, 22\], got \[7, 22\]"),
        ({"targets": targets.flatten()}, joined),
    ]:
        with pytest.raises(ValueError, match=message):
            call(**changes)


@pytest.mark.parametrize("lengths", [tuple, torch.tensor])
def test_lengths_on_the_host_compile_whole(device, lengths):
    scores, targets, *_ = problem(device)
    arguments = targets.cpu(), lengths(FRAMES), lengths(COUNTS)
    module = nn.CTCLoss(zero_infinity=True, logits=True)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_same_bits(*(with_gradient(call(scores, *arguments), scores) for call in (compiled, module)))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_arguments_on_the_host_do_not_wait():
    scores, targets, *_ = problem("cuda")
    on_host = targets.cpu().pin_memory()
    wanted = graph.ctc_loss(scores, targets, FRAMES, COUNTS, reduction="none")
    busy = torch.cuda.Event()
    torch.cuda._sleep(10**9)
    busy.record()
    loss = graph.ctc_loss(scores, on_host, FRAMES, torch.tensor(COUNTS), reduction="none")
    assert not busy.query()
    on_host.fill_(1)
    assert_same_bits(loss, wanted)


def test_offsets_beyond_2_to_the_31(device):
    """The frames lie far apart in memory that is otherwise never touched."""
    near, *others = problem(device, dtype=torch.float16)
    storage = torch.empty(2**31 + 2**28, dtype=torch.float16, device=device)
    far = storage.as_strided(near.shape, (2**31 // 55, 2**20, 1)).copy_(near.detach()).requires_grad_()
    options = {"reduction": "none", "logits": True}
    assert_same_bits(*(with_gradient(graph.ctc_loss(x, *others, **options), x) for x in (far, near)))
    assert_same_bits(*(tuple(graph.ctc_align(x.transpose(0, 1), *others)) for x in (far, near)))


@pytest.mark.cuda
@pytest.mark.large
def test_more_than_2_to_the_31_logits():
    narrow, *others = problem("cuda", dtype=torch.bfloat16)
    wide = functional.pad(narrow.detach(), (0, 4_500_000), value=-math.inf).requires_grad_()
    assert wide.numel() > 2**31
    found = [
        with_gradient(graph.ctc_loss(x, *others, reduction="none", logits=True), x) for x in (wide, narrow)
    ]
    assert_near(found[0][0], found[1][0], 1e-6)
    assert_near(found[0][1][:, :, :5], found[1][1], 1e-2)
    assert not found[0][1][:, :, 5:].any()
