"""Checks, times and records. A family's file has `run(bench)`, which calls `check`, `time` and `record`."""

import argparse
import importlib
import json
import platform
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchext
from torchext._ops.library import BUILD

Work = Callable[[], object]

_SLOW_CALL_SECONDS, _LONG_CALL_SECONDS = 0.02, 0.5


def check(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Stops the run unless `actual` is within `tolerance` of the largest expected value."""
    wanted = expected.detach().to(actual.device, torch.float64)
    error = float((actual.detach().double() - wanted).abs().max())
    largest = float(wanted.abs().max())
    if not error <= tolerance * largest:
        raise SystemExit(f"{name} is wrong: off by {error:.3g} where the largest value is {largest:.3g}")


def processor_time(work: Work, repeats: int = 5) -> float:
    """The least processor time of a call, in microseconds. Other programs disturb it less than a clock."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return 1e6 * min(times)


@cache
def _capturing_stream() -> torch.cuda.Stream:
    """One for all captures, since the allocator keeps freed memory for the stream that had it."""
    return torch.cuda.Stream()


def captured(work: Work) -> Work:
    """`work` as the replay of a CUDA graph."""
    stream = _capturing_stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would first collect garbage, which takes longer than the timing does.
    with torch.cuda.stream(stream):
        work()
        torch.cuda.synchronize()
        graph.capture_begin()
        work()
        graph.capture_end()
    return graph.replay


def peak_bytes(work: Work) -> int:
    """The most GPU memory that a call holds beyond what was held before it."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def kernel_times(work: Work, calls: int = 5) -> dict[str, float]:
    """Microseconds a call in each kernel, by a short form of its name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
    times: dict[str, float] = {}
    for event in profile.key_averages():
        if event.device_time_total:
            name = re.sub(r"void |\w+::|\(anonymous namespace\)::", "", event.key).split("(")[0][:60]
            times[name] = round(times.get(name, 0) + event.device_time_total / calls, 1)
    return times


@dataclass
class Bench:
    device: torch.device
    #: The folder of real test files, if there is one.
    data: Path | None = None
    #: A regular expression; rows whose names do not match are left out.
    only: str = ""
    rows: list[dict[str, Any]] = field(default_factory=list)
    _profiles: list[tuple[dict[str, Any], Work]] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def wants(self, name: str) -> bool:
        return re.search(self.only, name) is not None

    def time(self, work: Work, *, graph: bool = False, seconds: float = 0.15) -> float:
        """Microseconds a call: the median of five runs of back-to-back calls, each run ended by a wait.

        With `graph`, the calls are replays of a CUDA graph, which leaves Python and launches out. A call of
        over 20 ms gets the median of three, and one of over half a second the better of two.
        """
        if graph and self.on_gpu:
            work = captured(work)
        self._run(work, 1)
        once = self._run(work, 1)
        if once > _LONG_CALL_SECONDS:
            return 1e6 * min(once, self._run(work, 1))
        if once > _SLOW_CALL_SECONDS:
            return 1e6 * statistics.median([once, self._run(work, 1), self._run(work, 1)])
        calls = max(1, min(2000, round(seconds / 5 / self._run(work, 1))))
        return 1e6 * statistics.median(self._run(work, calls) for _ in range(5))

    def both_times(self, name: str, work: Work, *, seconds: float = 0.1) -> dict[str, float]:
        """A row's figures for `work`: `<name>_us` replayed, and `<name>_python_us` called from Python."""
        called = self.time(work, seconds=seconds)
        if not self.on_gpu:
            return {f"{name}_us": called}
        return {f"{name}_us": self.time(work, graph=True, seconds=seconds), f"{name}_python_us": called}

    def latency(self, work: Work) -> float:
        """Microseconds from the start of one call on an idle device to the end of its work."""
        return 1e6 * statistics.median(self._run(work, 1) for _ in range(21))

    def _run(self, work: Work, calls: int) -> float:
        self._wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        self._wait()
        return (time.perf_counter() - start) / calls

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    @cached_property
    def copy_rate(self) -> float:
        """Bytes read plus bytes written per microsecond, in a large copy. Floors are bytes over this."""
        source = torch.randn(2**28 if self.on_gpu else 2**25, device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.time(lambda: target.copy_(source))

    def record(self, name: str, profile: Work | None = None, /, **figures: Any) -> None:
        """Adds a row. A figure's name ends in its unit, as in `ours_us`. `finish` profiles `profile`."""
        rounded = {key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in figures.items()}
        self.rows.append({"name": name, **rounded})
        if profile is not None and self.on_gpu:
            self._profiles.append((self.rows[-1], profile))
        print(f"{name}: " + ", ".join(f"{key} {value}" for key, value in rounded.items()), flush=True)

    def finish(self) -> None:
        """Profiles last, because launches stay slower once the profiler has run in a process."""
        for row, work in self._profiles:
            row["kernels_us"] = kernel_times(work)

    def hardware(self) -> str:
        if self.on_gpu:
            return torch.cuda.get_device_name(self.device)
        described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
        return str(next(iter(re.findall(r"model name\s*: (.+)", described)), platform.machine()))

    def save(self, family: str, folder: Path, commit: str) -> None:
        """Replaces the family's rows in `<folder>/<card>.json`, and keeps the other families'."""
        path = folder / (re.sub(r"\W+", "-", self.hardware()).strip("-").lower() + ".json")
        results: dict[str, Any] = (
            json.loads(path.read_text()) if path.exists() else {"hardware": self.hardware(), "families": {}}
        )
        results["families"][family] = {
            "commit": commit,
            "torchext": torchext.__version__,
            "torch": torch.__version__,
            "nvcc": BUILD["cuda"],
            "python": platform.python_version(),
            "threads": torch.get_num_threads(),
            "rows": self.rows,
        }
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")


def current_commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def run_family(family: str, arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    bench = Bench(torch.device(arguments.device), arguments.data, arguments.only)
    importlib.import_module(f"benchmarks.{family}").run(bench)
    if not arguments.only:
        bench.finish()
        bench.save(family, arguments.output, arguments.commit)
