"""joint_loss and TransducerJoint."""

import math
from functools import partial

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.reference import transducer as reference
from tests.transducer.inputs import in_float64, tolerance_of, transcripts, with_gradients
from torchext import nn
from torchext.transducer import joint_loss, rnnt_loss, tdt_loss

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FRAMES, COUNTS = [17, 1, 3, 0, 12], [6, 0, 9, 0, 2]
#: More nodes than a chunk of the products has rows.
MANY = [110, 95, 100, 104], [50, 55, 31, 54]


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "cuda-portable"))]
)
def path(request, monkeypatch):
    """A device, and on Hopper each of the two ways to form logits."""
    monkeypatch.setenv("TORCHEXT_PORTABLE", str(int(request.param.endswith("portable"))))
    return torch.device(request.param.removesuffix("-portable"))


def operands(frames, counts, size, classes, device, dtype=torch.float32):
    shapes = [
        (len(frames), max(frames), size),
        (len(frames), max(counts) + 1, size),
        (classes, size),
        (classes,),
    ]
    scales = [1, 1, 1.5 / math.sqrt(size), 1]
    return [
        (scale * torch.randn(shape)).to(device, dtype) for shape, scale in zip(shapes, scales, strict=True)
    ]


def run(tensors, rest, incoming=None, **options):
    def function(encoded, predicted, weight, bias=None):
        return joint_loss(encoded, predicted, weight, bias, *rest, reduction="none", **options)

    return with_gradients(function, *tensors, incoming=incoming)


def compare(tensors, rest, incoming=None, activation="tanh", dropout=0.0, **options):
    encoded, predicted = tensors[:2]
    keep = 1.0
    if dropout:
        torch.manual_seed(1)
        seed = int(torch.randint(2**62, (), device=encoded.device))
        keep = reference.dropout_keep(seed, (*encoded.shape[:2], *predicted.shape[1:]), dropout)
        torch.manual_seed(1)

    def plain(encoded, predicted, weight, bias=None):
        return reference.losses(
            reference.joiner(encoded, predicted, weight, bias, activation, keep), *rest, **options
        )

    found = run(tensors, rest, incoming, activation=activation, dropout=dropout, skip_below=0, **options)
    expected = in_float64(plain, *tensors, incoming=incoming)
    dtype = encoded.dtype
    assert [x.dtype for x in found] == [torch.promote_types(dtype, torch.float32)] + [dtype] * len(tensors)
    # On the GPU, half precision also rounds the hidden values and the gradients between the products.
    tolerance = tolerance_of(dtype) * (6 if dtype.itemsize == 2 and encoded.is_cuda else 1)
    assert_near(found[0], expected[0], tolerance / 10)
    for gradient, wanted in zip(found[1:], expected[1:], strict=True):
        assert_near(gradient, wanted, tolerance)
    return found


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "relu", "blank": 0, "fastemit": 0.3, "delay_penalty": 0.1},
        {"dropout": 0.25},
        {"activation": "relu", "dropout": 0.5, "durations": (0, 1, 2, 4), "sigma": 0.05, "blank": 3},
    ],
    ids=str,
)
def test_options(path, dtype, options):
    tensors = operands(FRAMES, COUNTS, 40, 13 + len(options.get("durations", ())), path, dtype)
    compare(tensors, transcripts(FRAMES, COUNTS, 13, path, options.get("blank", -1)), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("size", "tokens", "durations"),
    [
        (3, 2, None),
        (64, 128, None),
        (65, 129, None),
        (136, 126, (0, 1, 2, 3)),
        (200, 256, (1, 0)),
        (512, 500, None),
        (640, 1025, (0, 1, 2, 3, 4)),
        (768, 130, None),
        (1032, 70, None),
    ],
)
def test_sizes_around_the_tiles(path, dtype, size, tokens, durations):
    tensors = operands(FRAMES, COUNTS, size, tokens + len(durations or ()), path, dtype)
    compare(tensors, transcripts(FRAMES, COUNTS, tokens, path), durations=durations)


def test_a_large_vocabulary(path):
    lengths = [6, 3], [2, 4]
    compare(operands(*lengths, 24, 16_500, path, torch.bfloat16), transcripts(*lengths, 16_500, path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("bias", [True, False])
def test_several_chunks(path, dtype, bias):
    tensors = operands(*MANY, 16, 9, path, dtype)
    compare(tensors[: 3 + bias], transcripts(*MANY, 9, path), dropout=0.1)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_both_ways_agree_over_many_tiles(dtype, monkeypatch):
    lengths = [200, 170, 133, 190], [90, 100, 77, 3]
    tensors, rest = operands(*lengths, 320, 300, "cuda", dtype), transcripts(*lengths, 300, "cuda")
    found = run(tensors, rest)
    assert_same_bits(run(tensors, rest), found)
    monkeypatch.setenv("TORCHEXT_PORTABLE", "1")
    expected = run(tensors, rest)
    assert_near(found[0], expected[0], 1e-6)
    for gradient, wanted in zip(found[1:], expected[1:], strict=True):
        assert_near(gradient, wanted, 2 * torch.finfo(dtype).eps)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cuda_graph_follows_new_lengths_and_draws_new_masks(dtype):
    tensors, rest = operands(*MANY, 16, 9, "cuda", dtype), transcripts(*MANY, 9, "cuda")
    incoming, lengths = torch.ones(4, device="cuda"), rest[1].clone()
    rest[1].fill_(3)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(tensors, rest, incoming)
    with torch.cuda.graph(graph, stream=stream):
        plain, dropped = run(tensors, rest, incoming), run(tensors, rest, incoming, dropout=0.5)
    seen = []
    for frames in (lengths, lengths, lengths // 3):
        rest[1].copy_(frames)
        graph.replay()
        assert_same_bits(plain, run(tensors, rest, incoming))
        seen.append(dropped[0].clone())
    assert (seen[0] != seen[1]).all()


def test_skipping_changes_no_more_than_its_bound(device):
    tensors, rest = operands(*MANY, 16, 9, device, torch.float64), transcripts(*MANY, 9, device)
    ones = torch.ones(4)
    scores = reference.joiner(*tensors).log_softmax(3)
    unfused = partial(rnnt_loss, reduction="none", fused_log_softmax=False)
    mass = -with_gradients(lambda x: unfused(x, *rest), scores, incoming=ones)[1].sum(3, keepdim=True)
    exact = run(tensors, rest, ones, skip_below=0)
    for found, wanted in zip(run(tensors, rest, ones), exact, strict=True):
        assert_near(found, wanted, 2**-23)

    def only_heavy_nodes(*leaves):
        logits = reference.joiner(*leaves)
        return rnnt_loss(logits.where(mass >= 0.01, logits.detach()), *rest, reduction="none")

    # The incoming gradient must not change the choice.
    incoming = torch.tensor([1e-6, 1, 1e6, 1])
    expected = with_gradients(only_heavy_nodes, *tensors, incoming=incoming)
    for found, wanted in zip(run(tensors, rest, incoming, skip_below=0.01), expected, strict=True):
        assert_near(found, wanted, 1e-11)
    assert (expected[1][1] - exact[1][1]).abs().max() > 1e-4


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**10])
def test_float16_under_a_loss_scale(path, scale):
    tensors = operands(FRAMES, COUNTS, 16, 600, path, torch.float16)
    compare(tensors, transcripts(FRAMES, COUNTS, 600, path), torch.full((5,), scale))


def test_large_logits_are_not_rounded(path):
    """bfloat16 steps by 1/2 around the bias."""
    tensors = operands(FRAMES, COUNTS, 32, 20, path, torch.bfloat16)
    tensors[3] -= 100
    tensors[3][4] = -math.inf
    targets, *lengths = transcripts(FRAMES, COUNTS, 20, path)
    compare(tensors, [targets.where(targets != 4, 5), *lengths])


def test_dropout_drops_its_share_independently():
    keep = reference.dropout_keep(7, (4, 30, 20, 128), 0.3)
    dropped = (keep == 0).double()
    assert abs(dropped.mean() - 0.3) < 0.003 and abs(keep.mean() - 1) < 0.005
    for dim, shift in [(0, 1), (1, 1), (2, 1), (3, 1), (3, 2), (3, 8)]:
        assert abs((dropped * dropped.roll(shift, dim)).mean() - 0.09) < 0.002


def test_dropout_follows_the_seed(device):
    tensors, rest = operands(FRAMES, COUNTS, 16, 9, device), transcripts(FRAMES, COUNTS, 9, device)
    results = []
    for seed in (3, None, 3):
        if seed:
            torch.manual_seed(seed)
        results.append(run(tensors, rest, dropout=0.2))
    assert_same_bits(results[0], results[2])
    assert results[0][0][0] != results[1][0][0]
    everything = run(tensors, rest, dropout=1.0)
    assert_near(everything[0], run([0 * x for x in tensors[:3]] + tensors[3:], rest)[0], 1e-6)
    assert not any(gradient.any() for gradient in everything[1:4])


def test_dropout_compiles(device):
    tensors, rest = operands(FRAMES, COUNTS, 16, 9, device), transcripts(FRAMES, COUNTS, 7, device)
    function = partial(joint_loss, dropout=0.2, durations=(0, 1))
    results = []
    for version in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        results.append(with_gradients(lambda *x, f=version: f(*x, *rest), *tensors))
    assert_same_bits(*results)


def test_each_gradient_alone(device):
    tensors, rest = operands(FRAMES, COUNTS, 16, 9, device), transcripts(FRAMES, COUNTS, 9, device)
    together = with_gradients(lambda *x: joint_loss(*x, *rest), *tensors)
    for n, tensor in enumerate(tensors):
        alone = with_gradients(lambda x, n=n: joint_loss(*tensors[:n], x, *tensors[n + 1 :], *rest), tensor)
        assert_same_bits(alone, [together[0], together[n + 1]])


def test_targets_from_a_teacher_in_inference_mode(device):
    tensors, rest = operands(FRAMES, COUNTS, 16, 9, device), transcripts(FRAMES, COUNTS, 9, device)
    with torch.inference_mode():
        taught = [x.clone() for x in rest]
    assert_same_bits(run(tensors, taught), run(tensors, rest))


def test_an_impossible_item_adds_nothing_and_nan_is_kept(path):
    frames, counts = [4, 3], [1, 2]
    tensors, rest = (
        operands(frames, counts, 16, 6, path, torch.bfloat16),
        transcripts(frames, counts, 5, path),
    )
    loss, *gradients = compare(tensors, rest, durations=(2,))
    assert loss[1] == math.inf and not gradients[0][1].any()
    tensors[0][0, 2, 3] = math.nan
    for activation in ("tanh", "relu"):
        loss, encoded, _, weight, _ = run(tensors, rest, activation=activation)
        assert loss[0].isnan() and encoded[0].isnan().all() and weight.isnan().all()
        assert loss[1].isfinite() and encoded[1].isfinite().all()


def test_no_frames_at_all(device):
    loss, *gradients = run(operands([0, 0], [0, 1], 8, 3, device), transcripts([0, 0], [0, 1], 3, device))
    assert loss.tolist() == [0, math.inf] and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    "change",
    [
        {"predicted": torch.zeros(5, 10, 7)},
        {"predicted": torch.zeros(4, 10, 8)},
        {"predicted": torch.zeros(5, 0, 8)},
        {"weight": torch.zeros(9, 7)},
        {"weight": torch.zeros(9, 8).double()},
        {"bias": torch.zeros(8)},
        {"encoded_lengths": torch.tensor([18, 1, 1, 1, 1])},
        {"activation": "gelu"},
        {"dropout": 1.5},
        {"dropout": -0.1},
        {"skip_below": -1e-8},
        {"skip_below": math.nan},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_arguments_are_named(change):
    names = ("encoded", "predicted", "weight", "bias", "targets", "encoded_lengths", "target_lengths")
    values = operands(FRAMES, COUNTS, 8, 9, "cpu") + transcripts(FRAMES, COUNTS, 9, "cpu")
    with pytest.raises(ValueError, match=f"^{next(iter(change))}: expected"):
        joint_loss(**dict(zip(names, values, strict=True)) | change)


@pytest.mark.parametrize("durations", [None, (0, 1, 2)])
def test_the_module(device, durations):
    joint = nn.TransducerJoint(16, 9, "relu", 0.5, durations).to(device)
    encoded, predicted = operands(FRAMES, COUNTS, 16, 9, device)[:2]
    rest = transcripts(FRAMES, COUNTS, 9, device)
    assert joint.weight.shape == (9 + len(durations or ()), 16)
    dropped = joint(encoded, predicted), joint.loss(encoded, predicted, *rest)
    logits = joint.eval()(encoded, predicted)
    assert_near(logits, reference.joiner(encoded, predicted, joint.weight, joint.bias, "relu"), 1e-5)
    assert_near(joint(encoded[:, 2], predicted[:, 1]), logits[:, 2, 1], 1e-5)
    expected = tdt_loss(logits, *rest, durations) if durations else rnnt_loss(logits, *rest)
    loss = joint.loss(encoded, predicted, *rest)
    assert_near(loss, expected, 1e-6)
    assert_near(*(torch.autograd.grad(x, joint.weight)[0] for x in (loss, expected)), 2e-5)
    assert not torch.allclose(dropped[0], logits) and not torch.allclose(dropped[1], loss)
    with pytest.raises(ValueError, match=r"predicted: expected shape \[5, U \+ 1, 16\], got \[5, 16\]"):
        joint(encoded, predicted[:, 0])


def test_beside_a_joiner_and_torchaudio(device):
    torchaudio = pytest.importorskip("torchaudio", reason="torchaudio is not installed")
    lengths = [20, 9, 14], [5, 8, 2]
    tensors, rest = operands(*lengths, 32, 30, device), transcripts(*lengths, 30, device)
    expected = with_gradients(
        lambda *x: torchaudio.functional.rnnt_loss(reference.joiner(*x).float(), *rest, reduction="none"),
        *tensors,
    )
    for found, wanted in zip(run(tensors, rest), expected, strict=True):
        assert_near(found, wanted, 2e-4)
