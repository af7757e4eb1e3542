"""A clock for the steps of training."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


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
