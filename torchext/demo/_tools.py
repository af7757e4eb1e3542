"""What any demo needs: options, a device, a clock and word errors."""

import argparse
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from torchext._ops.library import require_cuda
from torchext.align import word_error_rate


def count(text: str) -> int:
    """An option's type: a whole number, 0 or more."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, got {text!r}")
    return int(text)


def positive(text: str) -> float:
    """An option's type: a finite number above 0."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)


def choose_device(name: str | None) -> torch.device:
    """The device of that name. Without a name, the GPU if torchext can use one."""
    if name is None:
        try:
            require_cuda()
        except RuntimeError:
            return torch.device("cpu")
        return torch.device("cuda")
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise ValueError(f"--device: expected cpu, cuda or cuda:N, got {name!r}")
    if kind == "cuda":
        require_cuda()
        if int(index or 0) >= torch.cuda.device_count():
            raise ValueError(f"--device: expected one of the {torch.cuda.device_count()} GPUs, got {name!r}")
    return torch.device(name)


class Stopwatch:
    """Times repeated work. On a GPU it records events, so it waits only when asked for the result."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: list[float] = []
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def lap(self) -> Iterator[None]:
        if self._device.type == "cuda":
            stream = torch.cuda.current_stream(self._device)
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record(stream)
            yield
            end.record(stream)
            self._events.append((start, end))
        else:
            began = time.perf_counter()
            yield
            self._seconds.append(time.perf_counter() - began)

    def median_ms(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            return float(statistics.median(start.elapsed_time(end) for start, end in self._events))
        return 1000 * statistics.median(self._seconds)


def word_errors(hypothesis: Sequence[str], reference: Sequence[str]) -> int:
    """The fewest substitutions, insertions and deletions that turn one into the other."""
    # An empty reference counts as one word in the rate.
    return round(word_error_rate([list(hypothesis)], [list(reference)]) * max(len(reference), 1))
