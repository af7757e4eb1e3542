"""The lattice losses as modules."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext import lattice
from torchext._ops.arguments import REDUCTIONS, choice, constant, number
from torchext._ops.help import explained
from torchext.lattice._reference import UNITS, phone_ids
from torchext.nn._prior import WithPrior
from torchext.structures import Alignment, LatticeBatch


def _keywords(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those of a loss that its module is built with."""
    parameters = inspect.signature(function).parameters.values()
    return [x for x in parameters if x.kind is x.KEYWORD_ONLY and not x.name.endswith("edge_scores")]


class _LatticeLoss(WithPrior):
    pdf_classes: Tensor | None
    _function: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        if "_function" in vars(cls):
            built: Any = functools.partial(cls)
            built.__doc__, built.__signature__ = cls.__doc__, inspect.Signature(_keywords(cls._function))
            cls.__doc__ = explained(cls._function)(built).__doc__

    def __init__(
        self,
        *,
        log_prior: Tensor | None = None,
        pdf_classes: Tensor | Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        defaults = {entry.name: entry.default for entry in _keywords(self._function)}
        del defaults["log_prior"], defaults["pdf_classes"]
        if unknown := options.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {min(unknown)!r}")
        options = defaults | options
        options["silence_phones"] = phone_ids(options["silence_phones"])
        choice(options["reduction"], REDUCTIONS, "reduction")
        choice(options["boost_unit"], UNITS, "boost_unit")
        self._defaults = defaults
        for name, value in options.items():
            setattr(self, name, float(number(value, name)) if isinstance(defaults[name], float) else value)
        for name, value in (("log_prior", log_prior), ("pdf_classes", pdf_classes)):
            if value is not None:
                value = constant(value, name) if isinstance(value, Tensor) else torch.as_tensor(value)
            self.register_buffer(name, value)

    @explained(lattice.mmi_loss)
    def forward(
        self,
        scores: Tensor | lattice.Projection,
        lattices: LatticeBatch,
        targets: Alignment | Tensor | LatticeBatch,
        edge_scores: Tensor | None = None,
        numerator_edge_scores: Tensor | None = None,
    ) -> Any:
        """The loss. Only `MMILoss` takes numerator lattices."""
        options = {name: getattr(self, name) for name in self._defaults}
        tensors = {"log_prior": self.log_prior, "pdf_classes": self.pdf_classes, "edge_scores": edge_scores}
        if numerator_edge_scores is not None:
            tensors["numerator_edge_scores"] = numerator_edge_scores
        return type(self)._function(scores, lattices, targets, **tensors, **options)

    def extra_repr(self) -> str:
        changed = (name for name, default in self._defaults.items() if getattr(self, name) != default)
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)


class MMILoss(_LatticeLoss):
    """`torchext.lattice.mmi_loss`, built with its keywords. They are attributes; the tensors are buffers."""

    _function = staticmethod(lattice.mmi_loss)


class SMBRLoss(_LatticeLoss):
    """`torchext.lattice.smbr_loss`, built with its keywords. They are attributes; the tensors are buffers."""

    _function = staticmethod(lattice.smbr_loss)


class MPFELoss(_LatticeLoss):
    """`torchext.lattice.mpfe_loss`, built with its keywords. They are attributes; the tensors are buffers."""

    _function = staticmethod(lattice.mpfe_loss)
