"""The training loop of all the demos, and the batches that it takes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from torchext.data import BucketSampler, prefetch
from torchext.demo._stopwatch import Stopwatch
from torchext.demo.progress import Progress
from torchext.demo.ranks import Ranks
from torchext.lattice import Projection

_ALONE = Ranks()


class Batches:
    """This rank's share of a dataset's batches, on the device.

    Args:
        items: a dataset, or a list of its items.
        lengths: each item's frames.
        collate: makes a batch of a list of items.
        max_frames: the frames in a step of all ranks, padding included.
        workers: the processes that read and collate.
    """

    def __init__(
        self,
        items: Any,
        lengths: Sequence[int],
        collate: Callable[[list[Any]], Any],
        device: torch.device,
        max_frames: int,
        *,
        seed: int = 0,
        workers: int = 0,
        ranks: Ranks = _ALONE,
    ) -> None:
        self.device, self.ranks = device, ranks
        self.sampler = BucketSampler(
            lengths, max_frames, seed=seed, rank=ranks.rank, world_size=ranks.world_size
        )
        self.loader = DataLoader(
            items,
            batch_sampler=self.sampler,
            collate_fn=collate,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
        )
        #: The steps of a whole epoch.
        self.steps = len(self.sampler)

    def epoch(self, number: int = 0, start: int = 0) -> Iterator[Any]:
        """The batches of that epoch, without the first `start`."""
        self.sampler.set_epoch(number, start)
        return iter(prefetch(self.loader, self.device))


def train(
    name: str,
    model: nn.Module,
    forward: Callable[[Any], Tensor | Projection],
    loss_of: Callable[[Any, Any], Tensor],
    batches: Batches,
    epochs: int,
    learning_rate: float,
    *,
    progress: Progress | None = None,
    max_norm: float | None = None,
) -> str:
    """Trains `model` in place with Adam, whose rate falls linearly to 0.

    Args:
        name: the stage, for the progress bar.
        forward: gives the model's output for a batch.
        loss_of: gives the loss of that output and the batch.
        progress: says where to go on from, and keeps the checkpoint.
        max_norm: clips the gradient.

    Returns:
        The median times of the loss with its gradient and of the whole step, as text.
    """
    progress = progress or Progress(batches.ranks)
    steps = epochs * batches.steps
    if progress.step >= steps:
        return "-"
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    progress.begin_stage(optimizer)
    step_clock, loss_clock = Stopwatch(batches.device), Stopwatch(batches.device)
    with tqdm(
        total=steps, initial=progress.step, desc=name, unit="step", disable=batches.ranks.rank > 0
    ) as bar:
        for epoch in range(progress.step // batches.steps, epochs):
            for batch in batches.epoch(epoch, progress.step % batches.steps):
                optimizer.param_groups[0]["lr"] = learning_rate * (1 - progress.step / steps)
                with step_clock.lap():
                    output = forward(batch)
                    tensors = list(vars(output).values()) if isinstance(output, Projection) else [output]
                    # This is loss.backward(), in two halves so that the loss's half can be timed.
                    with loss_clock.lap():
                        loss = loss_of(output, batch)
                        gradients = torch.autograd.grad(loss, tensors)
                    torch.autograd.backward(tensors, gradients)
                    if max_norm is not None:
                        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
                    optimizer.step()
                    optimizer.zero_grad()
                bar.update()
                if (mean := progress.end_step(loss, batches.steps)) is not None:
                    bar.write(f"{name} epoch {epoch + 1}: loss {mean:.4f}")
    return f"{loss_clock.median_ms():.2f} / {step_clock.median_ms():.2f}"
