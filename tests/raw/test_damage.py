"""A damaged call of any operator raises or returns. It never crashes, hangs or leaves its memory.

Here a fault shows if it writes to an input or reads past one's end. scripts/sanitize.py runs the same test
for longer, under tools that see every access. With `-s`, the last line before a crash is the guilty call.
"""

import collections
import contextlib
import faulthandler
import functools
import os
import re
import signal
import sys
import time

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.raw.calls import SCHEMAS, differentiate, mapped, valid_calls
from tests.raw.damage import damaged
from tests.raw.memory import Held

EXAMPLES = int(os.environ.get("TORCHEXT_TEST_EXAMPLES", "20"))
SECONDS = float(os.environ.get("TORCHEXT_TEST_SECONDS", "inf"))
SEED = os.environ.get("TORCHEXT_TEST_SEED", "0")
#: Of processor time, which waiting for the GPU uses too.
HANG_SECONDS = 30
#: What PyTorch's own operators raise for a bad index on the CPU is an assertion that ends a CUDA context.
FAULTS = re.compile(
    "CUDA error(?!: out of memory)|INTERNAL ASSERT|out of bounds for dimension|index out of range in self"
)
#: An operator gets more than EXAMPLES calls, up to this many, until one has returned and one has raised.
PATIENCE = 200


class Enough(BaseException):
    """Passes through Hypothesis, which has no other way to stop early."""


@pytest.fixture
def hang_traceback():
    faulthandler.register(signal.SIGPROF, sys.__stderr__, chain=True)
    yield
    faulthandler.unregister(signal.SIGPROF)


def attempt(name, arguments, device):
    """Whether the call returns. A public operator's result is differentiated too."""
    schema, public = SCHEMAS[name], not name.startswith("_")

    @functools.cache
    def place(held):
        if schema.is_mutable:
            return held.place(writable=True)
        tracked = public and held.host.is_floating_point() and held is not arguments.get("log_prior")
        return held.read_only.detach().requires_grad_() if tracked else held.read_only

    operator = getattr(getattr(torch.ops.torchext, name.split(".")[0]), schema.overload_name or "default")
    placed = {key: mapped(place, Held, value) for key, value in arguments.items()}
    returned = False
    signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
    try:
        try:
            result = operator(**placed)
            returned = True
            if public:
                differentiate(result)
        except Exception as error:
            if FAULTS.search(str(error)):
                raise
        if device.type == "cuda":
            torch.cuda.synchronize()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return returned


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch remarks on the nonsense
@pytest.mark.usefixtures("hang_traceback")
@pytest.mark.parametrize("name", SCHEMAS)
def test_damaged_calls(name, device, monkeypatch):
    calls = valid_calls(name, device)
    assert calls, f"no case calls {name}: add one to a cases.py, or to MORE_CASES in tests/raw/calls.py"
    assert attempt(name, calls[0], device)
    outcomes = collections.Counter()
    end = time.monotonic() + SECONDS

    @seed(f"{SEED} {name}")
    @settings(
        max_examples=max(EXAMPLES, PATIENCE),
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def check(rng):
        ways, arguments = damaged(SCHEMAS[name], calls, rng)
        for switch in ("TORCHEXT_CHECK", "TORCHEXT_PORTABLE"):
            monkeypatch.setenv(switch, rng.choice("001"))
        print(f"\ncall {outcomes.total()} of {name}, damaged in {ways}: {arguments}", end=" ", flush=True)
        outcomes[attempt(name, arguments, device)] += 1
        if time.monotonic() > end or (outcomes.total() >= EXAMPLES and len(outcomes) == 2):
            raise Enough

    with contextlib.suppress(Enough):
        check()
    if time.monotonic() <= end:
        assert outcomes[True] and outcomes[False], "the damage never reaches the kernels, or never a check"
    print(f"\n{name} passed: {outcomes[True]} calls returned and {outcomes[False]} raised", flush=True)
