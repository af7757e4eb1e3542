"""What the families that score batches of lattices or graphs share."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import unsupported_gradient
from torchext.structures._batch import Batch
from torchext.structures.graph_batch import GraphBatch


def prior_gradient(grad: Tensor, log_prior: Tensor) -> Tensor:
    return unsupported_gradient(grad, log_prior, "the gradient of log_prior")


def constant(value: float, name: str) -> float:
    """A scalar option. PyTorch would read a tensor's value and leave its gradient out."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(
            f"{name}: expected a number; its gradient is not supported, so scale the tensors instead"
        )
    return value


def optional_tensor(value: Tensor | None, name: str) -> Tensor | None:
    if value is not None and not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    return value


def require_scores(scores: object) -> None:
    if not isinstance(scores, Tensor):
        raise TypeError(f"scores: expected a [B, T, V] tensor, got {type(scores).__name__}")


def result_dtype(scores: Tensor | None) -> torch.dtype:
    return torch.float64 if scores is None or scores.dtype == torch.float64 else torch.float32


def call_naming_items(batches: tuple[object, ...], function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function, and adds to its ValueError the key of the item at fault."""
    if torch.compiler.is_compiling():
        return function(*args)
    try:
        return function(*args)
    except ValueError as error:
        for batch in batches:
            if isinstance(batch, Batch) and (message := _with_item(str(error), batch)):
                raise ValueError(message) from None
        raise


def _with_item(message: str, batch: Batch) -> str | None:
    labels = batch._labels
    if found := re.search(r"item (\d+)$", message):
        return message[: found.start()] + labels.name(int(found[1]))
    if found := re.search(r"expected at least (\d+) (frames|pdfs|entries)", message):
        needs = labels.frames if found[2] == "frames" else labels.pdf_counts
        if int(found[1]) in needs:
            noun = "graph" if isinstance(batch, GraphBatch) else "lattice"
            return f"{message}. That {noun} is {labels.name(needs.index(int(found[1])))}"
    return None
