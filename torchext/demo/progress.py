"""How far the demo has come, and its checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchext import FormatError
from torchext.demo.ranks import Ranks
from torchext.demo.report import Result
from torchext.training import load_checkpoint, save_checkpoint


class Progress:
    """Counts the steps of a stage. With a path it also starts from that checkpoint, and keeps it current.

    Nothing here depends on the rank: the batches follow from the seed and the step, and all ranks hold the
    same weights. So rank 0 alone reads and writes the file.
    """

    def __init__(
        self, ranks: Ranks, path: Path | None = None, every: int = 0, settings: dict[str, Any] | None = None
    ) -> None:
        self._ranks, self._path, self._every, self._settings = ranks, path, every, settings
        #: Of the stages that are over.
        self.results: list[Result] = []
        #: The steps done in this stage, and the sum of their losses in this epoch.
        self.step = 0
        self.loss_sum = torch.zeros((), dtype=torch.float64)
        self._saved = ranks.from_first(self._load)
        self._optimizer: torch.optim.Optimizer | None = None
        self._optimizer_state: dict[str, Any] | None = None

    def _load(self) -> dict[str, Any] | None:
        if self._path is None:
            return None
        if self._path.is_dir():
            raise ValueError(f"--checkpoint: expected a file, such as {self._path / 'demo.pt'}, got a folder")
        try:
            return load_checkpoint(self._path, self._settings)
        except FileNotFoundError:
            return None

    @property
    def resumes(self) -> bool:
        return self._saved is not None

    def follow(self, network: nn.Module, log_prior: Tensor) -> None:
        """Fills these from the checkpoint if there is one, and saves them from now on."""
        self._network, self._log_prior = network, log_prior
        if self._saved is None:
            self.save()
            return
        try:
            network.load_state_dict(self._saved["network"])
            log_prior.copy_(self._saved["log_prior"])
            self.results = [Result(**result) for result in self._saved["results"]]
            self.step = int(self._saved["step"])
            self.loss_sum.fill_(self._saved["loss_sum"])
            self._optimizer_state = self._saved["optimizer"]
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise FormatError(f"{self._path} does not hold this demo's state ({error!r})") from None

    def begin_stage(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        if self._optimizer_state is not None:
            optimizer.load_state_dict(self._optimizer_state)

    def end_step(self, loss: Tensor, epoch_steps: int) -> float | None:
        """Gives the epoch's mean loss at its end. Only that and a checkpoint wait for the GPU."""
        self.step += 1
        self.loss_sum = self.loss_sum + loss.detach().double()
        mean = None
        if self.step % epoch_steps == 0:
            mean = self.loss_sum.item() / epoch_steps
            self.loss_sum.zero_()
        if mean is not None or (self._every and self.step % self._every == 0):
            self.save()
        return mean

    def end_stage(self, result: Result) -> None:
        self.results.append(result)
        self.step, self._optimizer, self._optimizer_state = 0, None, None
        self.save()

    def save(self) -> None:
        if self._path is None or self._ranks.rank:
            return
        state = {
            "network": self._network.state_dict(),
            "log_prior": self._log_prior,
            "results": [result._asdict() for result in self.results],
            "step": self.step,
            "loss_sum": self.loss_sum.item(),
            "optimizer": None if self._optimizer is None else self._optimizer.state_dict(),
        }
        save_checkpoint(self._path, state, self._settings)
