"""Tells that a file has changed, without reading it."""

import os
import time
from collections.abc import Iterable
from typing import NamedTuple

# The longest that a file system's clock stands still, if it keeps fractions of a second and if it does not.
_FINE_TICK, _COARSE_TICK = 0.02, 2.0


class Stamp(NamedTuple):
    size: int
    modified: int
    #: Programs can set `modified` back, but not this. It also moves with permissions and links.
    changed: int


def stamp(path: str) -> Stamp:
    status = os.stat(path)
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def settled_stamps(paths: Iterable[str]) -> dict[str, Stamp]:
    """Waits until any further change to these files would show in their stamps."""
    stamps = {path: stamp(path) for path in paths}
    latest = max((found.changed for found in stamps.values()), default=0)
    tick = _FINE_TICK if latest % 10**9 else _COARSE_TICK
    time.sleep(max(0, min(tick, latest / 1e9 + tick - time.time())))
    return stamps


def changed(name: str) -> RuntimeError:
    return RuntimeError(f"{name} has changed since the dataset indexed it: make the dataset again")


def require_unchanged(stamps: dict[str, Stamp]) -> None:
    for path, old in stamps.items():
        if stamp(path) != old:
            raise changed(path)
