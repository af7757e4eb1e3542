"""The `reduction` argument of losses."""

from torchext._ops.arguments import REDUCTIONS, choice

__all__ = ["REDUCTIONS", "choice"]
