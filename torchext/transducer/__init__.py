"""Transducer losses, RNN-T and TDT, from logits or with the joiner inside, and greedy search."""

from torchext.transducer._joint import joint_loss
from torchext.transducer._losses import rnnt_loss, tdt_loss
from torchext.transducer._search import Hypotheses, greedy_search

__all__ = ["Hypotheses", "greedy_search", "joint_loss", "rnnt_loss", "tdt_loss"]
