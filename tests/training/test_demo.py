"""The lattice demo on several ranks, killed and resumed."""

import itertools
import os
import re
import signal
import socket

import pytest
import torch
import torch.distributed as dist
from torch.distributed import run as launcher
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.test_demo import CORPUS, cache, demo, htk, kaldi, losses, results  # noqa: F401
from tests.training.processes import on_ranks, values
from torchext import cli
from torchext.demo.ranks import choose_backend
from torchext.training import load_checkpoint, save_checkpoint

# ruff: noqa: F811 (fixtures)
pytestmark = pytest.mark.filterwarnings("ignore:skipped")

# Five steps an epoch, of one to four utterances.
SHORT = ["--ce-epochs", 2, "--epochs", 2, "--batch-frames", 500, "--checkpoint-every", 3]


def run(options, steps_to_live=None):
    """The last rank is killed once it has taken so many steps."""
    steps = itertools.count(1)

    def perhaps_die(*_):
        if next(steps) == steps_to_live:
            os.kill(os.getpid(), signal.SIGKILL)

    if not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1:
        register_optimizer_step_post_hook(perhaps_die)
    return cli.main(["demo", *map(str, options)])


def figures(output):
    return [results(output, stage)[:4] for stage in ("cross-entropy", "sMBR")]


def same_figures(output, expected):
    """Up to rounding, which training enlarges."""
    for stage in ("cross-entropy", "sMBR"):
        assert losses(output, stage) == pytest.approx(losses(expected, stage), abs=3e-4)
    torch.testing.assert_close(figures(output), figures(expected), rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("world_size", "lives", "expected_starts"),
    [
        (0, (7, 9), ["cross-entropy, after step 6 of 10", "sMBR, after step 3 of 10"]),
        # Three is the fewest whose sum depends on its order.
        (3, (14,), ["sMBR, after step 3 of 10"]),
    ],
    ids=["alone", "three ranks"],
)
def test_a_killed_run_resumes_to_the_same_bits(kaldi, tmp_path, device, world_size, lives, expected_starts):
    options = ["--data", kaldi, "--device", device, *SHORT, "--checkpoint"]
    whole, *others = on_ranks(world_size, run, [*options, tmp_path / "whole", "--checkpoint-every", 0])
    assert whole.value == 0 and all(other == (0, 0, "", "") for other in others)

    options.append(tmp_path / "killed")
    printed = ""
    for steps_to_live in lives:
        *others, victim = outcomes = on_ranks(world_size, run, options, steps_to_live)
        assert victim.status == -signal.SIGKILL and all(other.value == 1 for other in others)
        printed += outcomes[0].out
    last = on_ranks(world_size, run, options)[0]
    assert re.findall("resuming from .*killed: (.*)", printed + last.out) == expected_starts

    assert figures(last.out) == figures(whole.out) and losses(last.out, "sMBR") == losses(whole.out, "sMBR")
    ends = [load_checkpoint(tmp_path / name)["network"] for name in ("killed", "whole")]
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def torchrun(words, cache_folder):
    os.environ["TORCHEXT_CACHE"] = str(cache_folder)
    os.chdir(CORPUS.parents[2])
    launcher.main(list(map(str, words)))


def test_torchrun_resumes_one_processes_run_and_prints_once(demo, kaldi, tmp_path, device):
    options = ["--data", kaldi, "--device", device, *SHORT]
    alone = demo(*options).out
    options += ["--checkpoint", tmp_path / "file"]
    assert on_ranks(0, run, options, 4)[0].status == -signal.SIGKILL

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    words = [
        *address,
        "--nproc-per-node",
        2,
        "-m",
        "torchext",
        "demo",
        *options,
        "--workers",
        1,
        "--checkpoint-every",
        0,
    ]
    ((status, _, out, err),) = on_ranks(0, torchrun, words, tmp_path / "new cache")
    assert status == 0, err
    backend = "nccl" if device.type == "cuda" and torch.cuda.device_count() > 1 else "gloo"
    assert f"ranks: 2, with DistributedDataParallel over {backend}" in out and "after step 3 of 10" in out
    assert len(set(out.splitlines())) == len(out.splitlines()) and err.count("UserWarning: skipped") == 2
    same_figures(out, alone)


def test_ranks_without_utterances(demo, htk, device):
    # One rank has nothing in each step, and one has nothing to score.
    (htk / "dev.list").write_text("u1\n")
    options = ["--data", htk, "--device", device, "--ce-epochs", 1, "--epochs", 1, "--batch-frames", 1]
    outcomes = on_ranks(2, run, options)
    assert values(outcomes) == [0, 0]
    same_figures(outcomes[0].out, demo(*options).out)


def test_fresh_lattices_on_ranks_without_utterances(demo, kaldi, device):
    options = ["--data", kaldi, "--device", device, "--ce-epochs", 1, "--epochs", 1, "--batch-frames", 1]
    outcomes = on_ranks(2, run, [*options, "--fresh-lattices"])
    assert values(outcomes) == [0, 0]
    same_figures(outcomes[0].out, demo(*options, "--fresh-lattices").out)


def run_with_own_seed(options):
    return run([*options, "--seed", dist.get_rank()])


def test_all_ranks_stop_at_an_error(kaldi, tmp_path):
    (tmp_path / "file").write_text("text")
    options = ["--data", kaldi, "--device", "cpu", "--checkpoint", tmp_path / "file"]
    for function, message in (
        (run, "file is not a torchext checkpoint"),
        (run_with_own_seed, "--seed: rank 0 has 0, and rank 1 has 1"),
    ):
        assert all(rank.value == 1 and message in rank.err for rank in on_ranks(2, function, options))


def test_what_a_checkpoint_must_match(demo, kaldi, tmp_path):
    path = tmp_path / "file"
    options = ["--device", "cpu", "--ce-epochs", 1, "--epochs", 0, "--checkpoint", path, "--data"]
    first = demo(*options, kaldi).out
    moved = kaldi.rename(tmp_path / "moved")
    again = demo(*options, moved, "--checkpoint-every", 0).out
    assert "training is over" in again and again.splitlines()[-3:] == first.splitlines()[-3:]

    saved = path.read_bytes()
    for changed, message in [
        ([moved, "--seed", 3], "--seed was 0 and is now 3"),
        ([moved, "--criterion", "mmi"], "--criterion was 'smbr' and is now 'mmi'"),
        ([moved, "--fresh-lattices"], "--fresh-lattices was not set and is now True"),
        ([CORPUS], r"--data was '12 \+ 12 utterances, \w+' and is now '300 \+ 100 utterances"),
        ([moved, "--checkpoint", tmp_path], "--checkpoint: expected a file"),
    ]:
        assert re.search(message, demo(*options, *changed, status=1).err)
    assert path.read_bytes() == saved
    save_checkpoint(path, {"network": {}}, torch.load(path)["settings"])
    assert "does not hold this demo's state" in demo(*options, moved, status=1).err


def test_the_demos_state_in_format_version_1(demo, kaldi, tmp_path):
    """Written as the first release wrote it, and not by today's code."""
    shapes = {"mean": [13], "deviation": [13], "layers.9.weight": [87, 256], "layers.9.bias": [87]}
    for layer, inputs in ((0, 195), (3, 256), (6, 256)):
        shapes |= {f"layers.{layer}.weight": [256, inputs], f"layers.{layer}.bias": [256]}
        shapes |= {f"layers.{layer + 2}.weight": [256], f"layers.{layer + 2}.bias": [256]}
    settings = {"--criterion": "smbr", "--ce-epochs": 2, "--epochs": 2, "--learning-rate": 3e-4, "--seed": 0}
    settings |= {"--batch-frames": 500, "--acoustic-scale": 0.1, "--data": "12 + 12 utterances, f955fa2d62ca"}
    state = {
        "network": {name: torch.ones(shape) for name, shape in shapes.items()},
        "log_prior": torch.zeros(87),
        "results": [{"accuracy": 0.5, "errors": 3, "words": 4, "times": "1.00 / 2.00"}],
        "step": 9,
        "loss_sum": 500.0,
        "optimizer": None,
    }
    content = {"format": "torchext checkpoint", "version": 1, "settings": settings, "state": state}
    torch.save(content, tmp_path / "file")
    output = demo("--data", kaldi, *SHORT, "--checkpoint", tmp_path / "file").out
    assert (
        results(output, "cross-entropy") == [50, 75, 3, 4, 1, 2] and 100 < losses(output, "sMBR")[0] < 100.2
    )


def test_the_backend(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    assert choose_backend([None, None]) == choose_backend(["a", None]) == ("gloo", "")
    assert choose_backend(["a"]) == choose_backend(["a", "b"]) == ("nccl", "")
    assert choose_backend(["a", "b", "a"]) == ("gloo", " (NCCL needs a GPU for each rank, and they share 2)")
