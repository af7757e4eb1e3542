"""The lattice-free loss as a module, and a graph as part of one."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from torchext import graph
from torchext._ops.arguments import REDUCTIONS, choice, constant, number
from torchext.nn._prior import WithPrior
from torchext.structures import Graph, GraphBatch

Held = TypeVar("Held")


class GraphBuffer(torch.nn.Module, Generic[Held]):
    """Holds a graph inside a module, so that `.graph` is always on that module's device.

    The graph keeps its precision under `half()` and the like, and is not in `state_dict()`.

    Args:
        graph: a `Graph`, or another of torchext's structures that has `to()` and `device`.
    """

    # PyTorch and the trainers move this empty buffer, and the graph follows it.
    _place: Tensor

    def __init__(self, graph: Held) -> None:
        super().__init__()
        given: Any = graph
        if isinstance(given, Tensor) or not (hasattr(given, "to") and hasattr(given, "device")):
            raise TypeError(f"graph: expected a Graph, got {type(graph).__name__}")
        # The meta device keeps no content, so every move starts from the host's copy.
        self._on_host, self._placed = given.to("cpu"), given
        self.register_buffer("_place", torch.empty(0, device=given.device), persistent=False)

    @property
    def graph(self) -> Held:
        """The graph, on the module's device."""
        self._follow()
        placed: Held = self._placed
        return placed

    def _follow(self) -> None:
        if self._placed.device != self._place.device:
            with torch.inference_mode(False):
                self._placed = self._on_host.to(self._place.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GraphBuffer[Held]":
        """Follows at once, so that the copy is not left to compiled or captured code."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._follow()
        return self

    def extra_repr(self) -> str:
        return repr(self._placed)


class LatticeFreeMMILoss(WithPrior):
    """`torchext.graph.mmi_loss`, built with its keywords. They are attributes; `log_prior` is a buffer.

    Args:
        leaky_hmm: a denominator's path may restart at any frame, at this many times the initial probability.
        acoustic_scale: multiplies `scores - log_prior`.
        log_prior: `[V]`, subtracted from each frame's scores. It must not require a gradient.
        reduction: "none" gives `[B]`, "sum" their sum, and "mean" that over the total of frames.
        zero_infinity: leaves out the items that have no path, whose loss is otherwise +inf.
    """

    def __init__(
        self,
        *,
        leaky_hmm: float = 0.0,
        acoustic_scale: float = 1.0,
        log_prior: Tensor | None = None,
        reduction: str = "mean",
        zero_infinity: bool = False,
    ) -> None:
        super().__init__()
        choice(reduction, REDUCTIONS, "reduction")
        self.leaky_hmm = float(number(leaky_hmm, "leaky_hmm"))
        self.acoustic_scale = float(number(acoustic_scale, "acoustic_scale"))
        self.reduction = reduction
        self.zero_infinity = zero_infinity
        if log_prior is not None:
            # as_tensor would move a tensor to the default device.
            given = log_prior if isinstance(log_prior, Tensor) else torch.as_tensor(log_prior)
            log_prior = constant(given, "log_prior").detach()
        self.register_buffer("log_prior", log_prior)

    def forward(
        self, scores: Tensor, denominator: Graph | GraphBatch, numerators: Graph | GraphBatch, lengths: Tensor
    ) -> Tensor:
        """The loss of `scores` `[B, T, V]` and `lengths` `[B]`, given one graph or B on each side."""
        return graph.mmi_loss(
            scores,
            denominator,
            numerators,
            lengths,
            leaky_hmm=self.leaky_hmm,
            acoustic_scale=self.acoustic_scale,
            log_prior=self.log_prior,
            reduction=self.reduction,
            zero_infinity=self.zero_infinity,
        )

    def extra_repr(self) -> str:
        names = "leaky_hmm", "acoustic_scale", "reduction", "zero_infinity"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
