"""rnnt_loss and tdt_loss."""

import math
import random
from functools import partial

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.reference import transducer as reference
from tests.transducer.inputs import in_float64, random_logits, tolerance_of, transcripts, with_gradients
from torchext import nn
from torchext.transducer import rnnt_loss, tdt_loss

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FRAMES, COUNTS = [7, 1, 3, 9, 5], [4, 0, 8, 0, 2]


def loss_of(logits, *rest, durations=None, normalise=True, **options):
    if durations is None:
        return rnnt_loss(logits, *rest, fused_log_softmax=normalise, reduction="none", **options)
    return tdt_loss(logits, *rest, durations, reduction="none", **options)


def compare(logits, rest, **options):
    loss, gradient = with_gradients(lambda x: loss_of(x, *rest, **options), logits)
    expected = in_float64(lambda x: reference.losses(x, *rest, **options), logits)
    assert (loss.dtype, gradient.dtype) == (torch.promote_types(logits.dtype, torch.float32), logits.dtype)
    assert_near(loss, expected[0], tolerance_of(loss.dtype) / 10)
    assert_near(gradient, expected[1], tolerance_of(logits.dtype))
    return loss, gradient


def example(device, classes):
    t, u, k = torch.meshgrid(torch.arange(4), torch.arange(3), torch.arange(classes), indexing="ij")
    logits = (((t + 1) * (k + 1) + u * (k + 2) ** 2) % 5 / 2)[None]
    return [x.to(device) for x in (logits, torch.tensor([[1, 2]]), torch.tensor([4]), torch.tensor([2]))]


@pytest.mark.parametrize(
    ("options", "loss", "gradient"),
    [
        ({"blank": 0}, 7.784560, [-0.660726, -0.070333, 0.276004, 0.455054]),
        ({}, 5.816733, [0.101536, -0.116021, 0.276004, -0.261520]),
        ({"blank": 0, "delay_penalty": 0.1}, 7.833943, [-0.591172, -0.139887, 0.276004, 0.455054]),
        ({"blank": 0, "fastemit": 0.1}, 7.784560, [-0.658312, -0.090126, 0.282566, 0.465873]),
        (
            {"blank": 0, "durations": (0, 1, 2), "sigma": 0.05},
            6.348124,
            [0.045264, -0.776322, 0.276004, 0.455054, -0.030244, -0.073006, 0.103250],
        ),
    ],
)
def test_worked_examples(device, options, loss, gradient):
    logits, *rest = example(device, len(gradient))
    found = with_gradients(lambda x: loss_of(x, *rest, **options), logits)
    assert_near(found[0], [loss], 1e-6)
    assert_near(found[1][0, 0, 0], gradient, 3e-6)


@pytest.mark.parametrize("durations", [None, (0, 1, 2), (2, 1), (0, 2), (3,)])
def test_the_reference_sums_every_path(durations):
    for frames, labels in [(1, []), (1, [2, 0]), (4, [1, 1]), (6, [0]), (5, [2, 0, 1])]:
        logits = torch.randn(frames, len(labels) + 1, 4 + len(durations or ()), dtype=torch.float64)
        expected = reference.enumerated_loss(logits, labels, 3, durations)
        assert_near(reference.item_loss(logits, labels, 3, durations), expected, 1e-13)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"blank": 0, "fastemit": 0.3, "delay_penalty": 0.2},
        {"blank": -3, "normalise": False, "fastemit": 0.5},
        {"durations": (0, 1, 2, 3, 4), "sigma": 0.05},
        {"durations": (4, 0, 2), "blank": 2, "fastemit": 0.3, "delay_penalty": 0.2},
        {"durations": (1, 100)},
    ],
    ids=str,
)
def test_options(device, dtype, options):
    logits = random_logits(FRAMES, COUNTS, 11 + len(options.get("durations", ())), device, dtype)
    compare(logits, transcripts(FRAMES, COUNTS, 11, device, options.get("blank", -1)), **options)


@pytest.mark.parametrize("seed", range(12))
def test_random_lattices(device, seed):
    rng = random.Random(seed)
    frames, counts = ([rng.randrange(1, 14) for _ in range(3)] for _ in range(2))
    durations = rng.sample(range(13), rng.choice([2, 3, 8, 11])) if seed % 3 else None
    tokens = rng.randrange(2, 40)
    options = {"durations": durations, "blank": rng.randrange(-tokens, tokens), "delay_penalty": rng.random()}
    logits = random_logits(frames, counts, tokens + len(durations or ()), device)
    compare(logits, transcripts(frames, counts, tokens, device, options["blank"]), **options)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("tokens", [2, 8, 29, 64, 129, 500, 1025, 4099])
def test_rows_of_every_width_and_alignment(device, dtype, tokens):
    frames, counts = [3, 4], [3, 1]
    rest = transcripts(frames, counts, tokens, device)
    wider = random_logits(frames, counts, tokens + 3, device, dtype)
    compare(wider[..., :tokens].contiguous(), rest)
    compare(wider[..., 1 : tokens + 1], rest)
    compare(wider, rest, durations=(0, 1, 2))


@pytest.mark.parametrize(
    ("frames", "count", "durations"),
    [
        (3, 1023, None),
        (3, 1030, None),
        (2, 1030, (0, 1)),
        (40, 33, None),
        (600, 20, None),
        (150, 40, (0, 1, 2)),
    ],
)
def test_long_items(device, frames, count, durations):
    lengths = [frames, 2], [count, 1]
    logits = random_logits(*lengths, 5 + len(durations or ()), device)
    compare(logits, transcripts(*lengths, 5, device), durations=durations)


def test_equal_logits_over_a_long_item(device):
    frames, count, tokens = 3000, 300, 4
    logits = torch.zeros((), device=device).expand(1, frames, count + 1, tokens)
    rest = transcripts([frames], [count], tokens, device)
    loss, gradient = with_gradients(lambda x: loss_of(x, *rest), logits)
    assert_near(
        loss, [(frames + count) * math.log(tokens) - math.log(math.comb(frames + count - 1, count))], 1e-6
    )
    scores = with_gradients(lambda x: loss_of(x, *rest, normalise=False), logits)[1]
    assert_near(scores[0, :, :, -1].sum(1), torch.full((frames,), -1.0), 2e-5)  # one blank in each frame
    assert gradient.sum(3).abs().max() < 1e-6


def test_large_logits_lose_no_precision(device):
    logits = 5000 + 4 * random_logits(FRAMES, COUNTS, 11, device)
    compare(logits, transcripts(FRAMES, COUNTS, 11, device))


@pytest.mark.parametrize("mask", [-math.inf, -1e30, torch.finfo(torch.float32).min])
def test_masked_classes(device, mask):
    logits = random_logits([4, 4, 4], [2, 2, 2], 6, device)
    rest = transcripts([4, 4, 4], [2, 2, 2], 6, device)
    rest[0][:] = 1
    logits[0, :2, :, 1] = logits[1, :, :, 1] = logits[:, :, :, 3] = mask
    loss, gradient = with_gradients(lambda x: loss_of(x, *rest), logits)
    expected = in_float64(lambda x: reference.losses(x, *rest), logits.where(logits != mask, -math.inf))
    assert loss[1] == math.inf and not gradient[1].any()
    assert_near(loss, expected[0], 1e-6)
    assert_near(gradient, expected[1], 2e-5)


def test_a_node_with_only_masked_classes_is_avoided(device):
    logits, *rest = example(device, 4)
    logits[0, 1, 1] = -math.inf
    loss, gradient = with_gradients(lambda x: loss_of(x, *rest), logits)
    assert_near(
        loss, reference.losses(logits.log_softmax(3).nan_to_num(-math.inf), *rest, normalise=False), 1e-6
    )
    assert gradient.isfinite().all() and not gradient[0, 1, 1].any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("durations", [None, (0, 1)])
def test_nan_stays_in_its_item(device, value, durations):
    logits = random_logits(FRAMES, COUNTS, 11 + len(durations or ()), device)
    rest = transcripts(FRAMES, COUNTS, 11, device)
    run = partial(with_gradients, lambda x: loss_of(x, *rest, durations=durations, zero_infinity=True))
    clean = run(logits)
    logits[4, 2, 1, 5] = value
    loss, gradient = run(logits)
    assert loss[4].isnan() and gradient[4, :5, :3].isnan().all() and not gradient[4, 5:].any()
    assert_same_bits([loss[:4], gradient[:4]], [x[:4] for x in clean])


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_impossible_and_empty_items(device, zero_infinity):
    frames, counts = [4, 0, 0, 3, 2], [1, 0, 2, 0, 3]  # with steps of two frames, the last three have no path
    logits, rest = random_logits(frames, counts, 5, device), transcripts(frames, counts, 4, device)
    first = reference.losses(logits, *rest, durations=(2,))[0].item()
    expected = torch.tensor([first, 0] + [0 if zero_infinity else math.inf] * 3)
    for reduction, value in (("none", expected), ("sum", expected.sum()), ("mean", expected.mean())):
        function = partial(tdt_loss, durations=(2,), reduction=reduction, zero_infinity=zero_infinity)
        loss, gradient = with_gradients(lambda x, f=function: f(x, *rest), logits)
        assert_near(loss, value, 1e-6)
        assert gradient[0].any() and gradient.isfinite().all() and not gradient[1:].any()
    assert rnnt_loss(logits, *rest, reduction="none")[1:3].tolist() == [0, math.inf]
    assert rnnt_loss(logits[1:3, :0], *(x[1:3] for x in rest), reduction="none").tolist() == [0, math.inf]


def test_clamp_comes_before_the_reduction_and_the_incoming_gradient(device):
    logits, rest = random_logits(FRAMES, COUNTS, 11, device), transcripts(FRAMES, COUNTS, 11, device)
    loss, own = in_float64(lambda x: reference.losses(x, *rest, fastemit=0.5).sum(), logits)
    module = nn.RNNTLoss(clamp=0.05, fastemit=0.5)
    found = with_gradients(lambda x: module(x, *rest), logits, incoming=torch.tensor(-1000.0))
    assert_near(found[0], loss / 5, 1e-6)
    assert_near(found[1], own.clamp(-0.05, 0.05) * -200, 2e-5)


def test_a_loss_scale_is_applied_before_rounding(device):
    logits = random_logits(FRAMES, COUNTS, 11, device, torch.float16) * 3
    rest, scale = transcripts(FRAMES, COUNTS, 11, device), torch.full((5,), 2.0**15)
    found = with_gradients(lambda x: loss_of(x, *rest), logits, incoming=scale)[1].cpu().double()
    expected = in_float64(lambda x: reference.losses(x, *rest), logits, incoming=scale)[1]
    tiny = (expected > 1e-4) & (expected < 1e-3)  # unscaled, these are below float16's least number
    assert tiny.any() and ((found - expected) / expected)[tiny].abs().max() < 2e-3


@pytest.mark.parametrize("durations", [None, (0, 1)])
def test_targets_from_a_teacher_in_inference_mode(device, durations):
    logits, rest = random_logits(FRAMES, COUNTS, 13, device), transcripts(FRAMES, COUNTS, 11, device)
    with torch.inference_mode():
        taught = [x.clone() for x in rest]
    found = [
        with_gradients(lambda x, y=y: loss_of(x, *y, durations=durations), logits) for y in (taught, rest)
    ]
    assert_same_bits(*found)


def test_targets_and_logits_may_be_padded_differently(device):
    logits, (targets, *lengths) = (
        random_logits(FRAMES, COUNTS, 11, device),
        transcripts(FRAMES, COUNTS, 11, device),
    )
    expected = loss_of(logits, targets, *lengths)
    pad = torch.nn.functional.pad
    assert_same_bits(loss_of(logits, pad(targets, (0, 3), value=-100), *lengths), expected)
    assert_near(loss_of(pad(logits, (0, 0, 0, 3, 0, 2), value=math.nan), targets, *lengths), expected, 1e-6)


@pytest.mark.parametrize(
    ("which", "value", "message"),
    [
        (
            0,
            10,
            "targets: expected labels from 0 to 10 other than the blank, 10, got 10 at position 0 of item 2",
        ),
        (0, 11, "targets: .* got 11 at position 0 of item 2"),
        (0, -1, "targets: .* got -1 at position 0 of item 2"),
        (1, 10, "logit_lengths: expected 0 to 9 frames, got 10 for item 2"),
        (1, -1, "logit_lengths: .* got -1 for item 2"),
        (2, 9, "target_lengths: expected 0 to 8 labels.* got 9 for item 2"),
        (2, -1, "target_lengths: .* got -1 for item 2"),
    ],
)
def test_bad_labels_and_lengths(device, monkeypatch, which, value, message):
    logits, rest = random_logits(FRAMES, COUNTS, 11, device), transcripts(FRAMES, COUNTS, 11, device)
    run = partial(with_gradients, lambda x: loss_of(x, *rest, zero_infinity=True), logits)
    clean = run()
    rest[which].view(5, -1)[2, 0] = value
    if device.type == "cuda":
        loss, gradient = run()
        assert loss[2].isnan() and gradient[2, 0].isnan().all()
        assert_same_bits([loss[[0, 1, 3, 4]], gradient[[0, 1, 3, 4]]], [x[[0, 1, 3, 4]] for x in clean])
        monkeypatch.setenv("TORCHEXT_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        run()


@pytest.mark.parametrize(
    "change",
    [
        {"blank": 4},
        {"blank": -5},
        {"durations": ()},
        {"durations": (0,)},
        {"durations": (1, 2, 1)},
        {"durations": (-1, 1)},
        {"durations": (1, 2**31)},
        {"durations": range(65)},
        {"sigma": -0.1},
        {"fastemit": math.nan},
        {"delay_penalty": math.inf},
        {"reduction": "mean_batch"},
        {"logits": torch.zeros(4, 3, 7)},
        {"logits": torch.zeros(1, 4, 3, 3)},
        {"logits": torch.zeros(1, 4, 0, 7)},
        {"targets": torch.zeros(2, 2, dtype=torch.int32)},
        {"logit_lengths": torch.tensor([4, 4])},
        {"target_lengths": torch.tensor(2)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_arguments_are_named(change):
    names = ("logits", "targets", "logit_lengths", "target_lengths")
    arguments = dict(zip(names, example("cpu", 7), strict=True)) | {"durations": (0, 1, 2)}
    with pytest.raises(ValueError, match=f"^{next(iter(change))}: expected"):
        tdt_loss(**arguments | change)


def test_too_many_nodes_are_refused_before_any_work():
    logits = torch.zeros(()).expand(1, 2**20, 2**11, 4)
    with pytest.raises(
        ValueError, match=r"expected B \* T \* \(U \+ 1\) below 2\^31, got 1 \* 1048576 \* 2048"
    ):
        rnnt_loss(logits, *transcripts([1], [1], 4, "cpu"))


def test_rows_beyond_2_to_the_31_elements_apart():
    """Only the rows' pages are touched."""
    small = random_logits([2, 2], [1, 1], 6, "cpu", torch.bfloat16)
    apart = torch.empty_strided(small.shape, (2**31 + 8, 12, 6, 1), dtype=small.dtype).copy_(small)
    compare(apart, transcripts([2, 2], [1, 1], 6, "cpu"))


@pytest.mark.cuda
@pytest.mark.large
def test_more_than_2_to_the_31_logits():
    logits = torch.randn(9, 300, 100, 8191, device="cuda", dtype=torch.bfloat16)
    rest = transcripts([300] * 9, [99] * 9, 8191, "cuda")
    assert logits.numel() > 2**31
    loss, gradient = with_gradients(lambda x: loss_of(x, *rest), logits, incoming=torch.ones(9))
    alone = with_gradients(lambda x: loss_of(x, *(y[8:] for y in rest)), logits[8:])
    assert_same_bits([loss[8:], gradient[8, 250:]], [alone[0], alone[1][0, 250:]])
    assert gradient[8, -1, -1, -1] < -0.9


@pytest.mark.parametrize(
    "options",
    [{}, {"blank": 0, "reduction": "sum"}, {"fused_log_softmax": False, "reduction": "none"}],
    ids=str,
)
def test_beside_torchaudio(device, options):
    torchaudio = pytest.importorskip("torchaudio", reason="torchaudio is not installed")
    frames, counts = [30, 12, 25, 4], [9, 12, 1, 7]
    logits = random_logits(frames, counts, 40, device)
    rest = transcripts(frames, counts, 40, device, options.get("blank", -1))
    before = (lambda x: x) if options.get("fused_log_softmax", True) else partial(torch.log_softmax, dim=3)
    for ours, theirs in [
        (partial(rnnt_loss, **options), partial(torchaudio.functional.rnnt_loss, **options)),
        (nn.RNNTLoss(**options), torchaudio.transforms.RNNTLoss(**options)),
    ]:
        found, expected = (with_gradients(lambda x, f=f: f(before(x), *rest), logits) for f in (ours, theirs))
        assert_near(found[0], expected[0], 1e-6)
        assert_near(found[1], expected[1], 1e-3)  # its float32 sweeps are out by 1e-4


def test_clamp_and_the_order_of_arguments_beside_torchaudio(device):
    torchaudio = pytest.importorskip("torchaudio", reason="torchaudio is not installed")
    logits, rest = random_logits([6, 4], [3, 2], 9, device), transcripts([6, 4], [3, 2], 9, device, 2)
    options = 2, 0.1, "mean", True
    found = with_gradients(lambda x: rnnt_loss(x, *rest, *options), logits)
    # On a GPU its clamp does not agree with its own on the CPU.
    theirs = torchaudio.functional.rnnt_loss
    expected = with_gradients(lambda x: theirs(x, *(y.cpu() for y in rest), *options), logits.cpu())
    assert_near(found[0], expected[0], 1e-6)
    assert_near(found[1], expected[1], 1e-4)
