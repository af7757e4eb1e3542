"""What the losses with a prior share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class WithPrior(torch.nn.Module):
    """Its buffer `log_prior` follows the module's device, but is never rounded by `half()` and the like."""

    log_prior: Tensor | None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self.log_prior
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        after = self.log_prior
        if before is not None and after is not None and after.dtype not in (before.dtype, torch.float64):
            self.log_prior = before.to(after.device)
        return self
