"""Forced alignment against a float64 reference and torchaudio."""

import itertools
import math

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.reference import graph as reference
from torchext import graph


def problem(frames, counts, device, classes=6, blank=0, dtype=torch.float32):
    log_probs = (2 * torch.randn(len(frames), max(frames) + 1, classes)).log_softmax(2)
    targets = (torch.randint(1, classes, (len(frames), max(counts) + 1)) + blank) % classes
    return log_probs.to(device, dtype), targets.to(device), frames, counts


def check(log_probs, targets, frames, counts, blank=0):
    """The path must say the labels and have the best score, and the spans must be its runs."""
    found = graph.ctc_align(log_probs, targets, frames, counts, blank)
    for item, (length, count) in enumerate(zip(frames, counts, strict=True)):
        x, labels = log_probs[item, :length].cpu().double(), targets[item, :count].tolist()
        score, path, starts, ends, token_scores = (field[item].cpu() for field in found)
        best = reference.ctc(x, labels, blank, best=True)
        assert_near(score, best, 1e-7)
        if best == -math.inf:
            length = count = 0
        else:
            along = x[torch.arange(length), path[:length]]
            assert_near(along.sum(), best, 1e-13)
            runs = [list(run) for _, run in itertools.groupby(range(length), path.tolist().__getitem__)]
            runs = [run for run in runs if path[run[0]] != blank]
            assert [path[run[0]] for run in runs] == labels
            assert (starts[:count].tolist(), ends[:count].tolist()) == (
                [run[0] for run in runs],
                [run[-1] + 1 for run in runs],
            )
            assert_near(token_scores[:count], [along[run].mean() for run in runs], 1e-6)
        assert (path[length:] == -100).all()
        assert not any(row[count:].any() for row in (starts, ends, token_scores))
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("blank", [0, 5])
def test_short_items(device, dtype, blank):
    frames, counts = [60, 17, 9, 5, 0, 0, 41, 1], [20, 0, 4, 6, 0, 2, 1, 1]
    found = check(*problem(frames, counts, device, blank=blank, dtype=dtype), blank)
    assert found.score.isfinite().tolist() == [True, True, True, False, True, False, True, True]


def test_items_on_both_sides_of_a_leg_and_a_window(device):
    frames, counts = [509, 510, 511, 1020, 1021, 1600, 1700, 2100], [9, 300, 0, 511, 512, 1023, 1024, 1600]
    assert check(*problem(frames, counts, device, classes=30)).score.isfinite().all()


@pytest.mark.parametrize("early", [False, True])
def test_a_path_far_from_the_diagonal_that_takes_a_label_every_frame(device, early):
    count, length = 1540, 2550
    log_probs, _, *lengths = problem([length], [count], device)
    targets = (torch.arange(count, device=device) % 5 + 1)[None]
    spoken = range(count) if early else range(length - count, length)
    log_probs[0, :, 0] += 20
    log_probs[0, spoken, targets[0]] += 50
    assert check(log_probs, targets, *lengths).starts[0].tolist() == list(spoken)


def test_ties_do_not_depend_on_the_batch(device):
    log_probs, targets, frames, counts = problem([700, 30, 1200], [600, 5, 3], device, classes=50)
    found = check(log_probs.zero_(), targets, frames, counts)
    for item, (length, count) in enumerate(zip(frames, counts, strict=True)):
        alone = graph.ctc_align(
            log_probs[item, None, :length], targets[item, None, :count], [length], [count]
        )
        assert_same_bits(alone.path[0], found.path[item, :length])


def test_sums_keep_small_differences_beside_a_large_total(device):
    log_probs, *others = problem([1500], [100], device)
    lowered = log_probs.clone()
    lowered[0, 0] -= 2**20
    lowered[0, 0] = lowered[0, 0].round()
    log_probs[0, 0] = lowered[0, 0] + 2**20
    assert_same_bits(graph.ctc_align(lowered, *others).path, graph.ctc_align(log_probs, *others).path)


@pytest.mark.parametrize("frame", [0, 1290])
def test_nan_and_masks(device, frame):
    log_probs, targets, *lengths = problem([1300] * 4, [700] * 4, device, classes=40)
    targets[targets == 1] = 2
    targets[:, 0] = 1
    log_probs[0, frame, 1] = math.nan
    log_probs[1, frame], log_probs[2, frame] = -1e20, -math.inf
    found = graph.ctc_align(log_probs, targets, *lengths)
    assert_same_bits(found.score[:3].cpu(), torch.tensor([math.nan, -math.inf, -math.inf]))
    assert (found.path[:3] == -100).all()
    assert not any(field[:3].any() for field in found[2:])
    assert found.score[3].isfinite()


def test_gradients_of_both_scores(device):
    log_probs, *others = problem([12, 2, 7], [4, 3, 2], device, dtype=torch.float64)

    def scores(x):
        found = graph.ctc_align(x, *others)
        return found.score.nan_to_num(neginf=0), found.token_scores

    assert torch.autograd.gradcheck(scores, log_probs.requires_grad_())


@pytest.mark.parametrize(("length", "count"), [(50, 12), (1400, 600)])
def test_torchaudio_finds_the_same_path_and_spans(device, length, count):
    theirs = pytest.importorskip("torchaudio.functional", reason="torchaudio is not installed")
    log_probs, targets, *lengths = problem([length], [count], device, classes=30, dtype=torch.float64)
    found = graph.ctc_align(log_probs, targets, *lengths)
    path, scores = theirs.forced_align(log_probs[:, :length].cpu(), targets[:, :count].cpu())
    assert found.path[:, :length].tolist() == path.tolist()
    spans = theirs.merge_tokens(path[0], scores[0])
    assert found.starts[0, :count].tolist() == [span.start for span in spans]
    assert found.ends[0, :count].tolist() == [span.end for span in spans]
    assert_near(found.token_scores[0, :count], [span.score for span in spans], 1e-12)


@pytest.mark.cuda
@pytest.mark.large
def test_an_hour_of_speech():
    """Each label is planted at one frame, most of them early."""
    frames, count = 180_000, 50_000
    log_probs = torch.randn(1, frames, 32, device="cuda").log_softmax(2)
    targets = (torch.randint(1, 31, (1, count), device="cuda").cumsum(1) % 31) + 1
    spoken = (torch.rand(frames, device="cuda") + torch.linspace(0, 1, frames, device="cuda")).argsort()
    spoken = spoken[:count].sort().values
    log_probs[0, :, 0] += 20
    log_probs[0, spoken, targets[0]] += 50
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = graph.ctc_align(log_probs, targets, [frames], [count])
    assert torch.cuda.max_memory_allocated() - before < 400e6
    assert_same_bits((found.starts[0], found.ends[0]), (spoken, spoken + 1))
