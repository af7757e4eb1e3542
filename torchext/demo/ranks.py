"""The demo's place among the processes that `torchrun` starts."""

import os
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process and its peers. The defaults are those of a process that trains alone."""

    rank: int = 0
    world_size: int = 1
    #: Carries the gradients. Whatever lives on the host goes through the default group, which is gloo's.
    group: "dist.ProcessGroup | None" = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def require_same(self, settings: dict[str, Any]) -> None:
        first, *others = self.gather(settings)
        for rank, other in enumerate(others, 1):
            for name, value in first.items():
                if other[name] != value:
                    raise ValueError(f"{name}: rank 0 has {value}, and rank {rank} has {other[name]}")

    def sum(self, values: Tensor) -> Tensor:
        """Adds up a host tensor over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def from_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives all ranks its result or its error."""
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (OSError, ValueError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def parallel(self, network: nn.Module, *example: Tensor) -> nn.Module:
        """The network, with its gradients averaged over the ranks. `example` is any input."""
        if self.group is None:
            return network
        parallel = DistributedDataParallel(network, process_group=self.group)
        # DDP regroups the gradients after its first step, which changes how three ranks' sums round.
        # With that step behind it, a resumed run rounds as an uninterrupted one does.
        parallel(*example).sum().backward()
        parallel.zero_grad()
        return parallel


@contextmanager
def joining(device: torch.device) -> Iterator[tuple[Ranks, torch.device]]:
    """Joins the other ranks, if a launcher started any, and silences all but rank 0.

    Gives this rank's device too: the ranks of a machine take its GPUs in turn.
    """
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    joined = dist.is_available() and dist.is_initialized()
    if not (launched or joined):
        yield Ranks(), device
        return
    if not joined:
        _join()
    rank, world_size = dist.get_rank(), dist.get_world_size()
    gpu = None
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        gpu = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
    backend, remark = choose_backend(Ranks(rank, world_size).gather(gpu))
    group: Any = dist.new_group(backend=backend)

    with ExitStack() as stack:
        if rank:
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
        print(f"ranks: {world_size}, with DistributedDataParallel over {backend}{remark}")
        yield Ranks(rank, world_size, group), device
    # After an error the others may be in a collective, and waiting for them would hang.
    dist.barrier()
    dist.destroy_process_group(group if joined else None)


def _join() -> None:
    if not dist.is_available():
        raise RuntimeError("this PyTorch was built without torch.distributed")
    from torch.distributed.rendezvous import rendezvous

    store, rank, world_size = next(rendezvous("env://"))
    # torchrun's store outlives a restart, with the addresses of the dead ranks in it. The count of restarts
    # tells the attempts apart, but each machine keeps its own.
    one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") if one_machine else None
    store = dist.PrefixStore(f"attempt {attempt}", store)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)


def choose_backend(gpus: list[Any]) -> tuple[str, str]:
    """The backend and a remark, from what names each rank's GPU, or None for the CPU."""
    if None in gpus or not dist.is_nccl_available():
        return "gloo", ""
    if len(set(gpus)) < len(gpus):
        return "gloo", f" (NCCL needs a GPU for each rank, and they share {len(set(gpus))})"
    return "nccl", ""
