"""Loss modules and layers."""

from torchext.nn._ctc import CTCLoss
from torchext.nn._ctc_decoder import CTCDecoder
from torchext.nn._graph import GraphBuffer, LatticeFreeMMILoss
from torchext.nn._lattice import MMILoss, MPFELoss, SMBRLoss
from torchext.nn._matrix import BlockDiagonalLinear, GroupPNorm, Splice
from torchext.nn._transducer import RNNTLoss, TransducerJoint
from torchext.nn.attention import AdditiveAttention, LayerNorm
from torchext.nn.mwer import MWERLoss
from torchext.structures.transcript import TimedWord, Transcript

__all__ = [
    "AdditiveAttention",
    "BlockDiagonalLinear",
    "CTCDecoder",
    "CTCLoss",
    "GraphBuffer",
    "GroupPNorm",
    "LatticeFreeMMILoss",
    "LayerNorm",
    "MMILoss",
    "MPFELoss",
    "MWERLoss",
    "RNNTLoss",
    "SMBRLoss",
    "Splice",
    "TimedWord",
    "Transcript",
    "TransducerJoint",
]
