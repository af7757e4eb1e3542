"""Copies the next batch to the GPU while this one is in use."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# One for each device, since PyTorch keeps freed memory for each stream apart.
_streams: dict[int, torch.cuda.Stream] = {}


def _moved(value: Any, device: torch.device) -> Any:
    if hasattr(value, "to"):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, Mapping):
        return {name: _moved(item, device) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_moved(item, device) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def _hand_over(value: Any, stream: torch.cuda.Stream, seen: set[int]) -> None:
    """Keeps the memory of the tensors in `value` from being used again before `stream` is done with it."""
    if isinstance(value, str | int) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        if value.is_cuda:
            value.record_stream(stream)
        return
    if not isinstance(value, Mapping | list | tuple):
        value = getattr(value, "__dict__", ())
    for item in value.values() if isinstance(value, Mapping) else value:
        _hand_over(item, stream, seen)


def _ahead(loader: Iterable[Any], device: torch.device) -> Iterator[Any]:
    if device.index not in _streams:
        _streams[device.index] = torch.cuda.Stream(device)
    side = _streams[device.index]
    waiting: list[tuple[Any, torch.cuda.Event]] = []

    def ready() -> Any:
        batch, copied = waiting.pop(0)
        stream = torch.cuda.current_stream(device)
        stream.wait_event(copied)
        _hand_over(batch, stream, set())
        return batch

    try:
        for batch in loader:
            with torch.cuda.stream(side):
                waiting.append((_moved(batch, device), side.record_event()))
            if len(waiting) > 1:
                yield ready()
    except Exception:
        # The batch before a fault is still the caller's.
        if waiting:
            yield ready()
        raise
    if waiting:
        yield ready()


def prefetch(loader: Iterable[T], device: torch.device | str | int) -> Iterator[T]:
    """Yields the loader's batches on `device`. A GPU gets each one step early, on a side stream.

    A batch is ready for the stream that is current when it is yielded. Call this again for each epoch.

    Args:
        loader: yields a `Batch`, anything else with `to(device, non_blocking=)`, or dicts, lists and tuples
            of those. Give a `DataLoader` `pin_memory=True`, or the host waits for each copy.
        device: any device.
    """
    device = torch.device(device)
    if device.type != "cuda":
        return (_moved(batch, device) for batch in loader)
    return _ahead(
        loader, torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    )
