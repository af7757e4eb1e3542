"""Sums over the paths of lattices: totals, posteriors, best paths, words and sequence losses."""

from torchext.lattice._align_edges import align_edges
from torchext.lattice._best_path import best_path
from torchext.lattice._edge_sums import edge_acoustic_scores, scatter_edges
from torchext.lattice._losses import mmi_loss, mpfe_loss, smbr_loss
from torchext.lattice._mbr import MbrResult, mbr_decode
from torchext.lattice._n_best import NBest, n_best
from torchext.lattice._oracle import oracle_errors
from torchext.lattice._posteriors import edge_accuracies, edge_posteriors, posteriors
from torchext.lattice._projection import Projection
from torchext.lattice._total import LossStats, log_partition
from torchext.structures import (
    Alignment,
    BestPath,
    FormatError,
    HmmSet,
    Lattice,
    LatticeBatch,
    WordLattice,
    WordLatticeBatch,
)

__all__ = [
    "Alignment",
    "BestPath",
    "FormatError",
    "HmmSet",
    "Lattice",
    "LatticeBatch",
    "LossStats",
    "MbrResult",
    "NBest",
    "Projection",
    "WordLattice",
    "WordLatticeBatch",
    "align_edges",
    "best_path",
    "edge_accuracies",
    "edge_acoustic_scores",
    "edge_posteriors",
    "log_partition",
    "mbr_decode",
    "mmi_loss",
    "mpfe_loss",
    "n_best",
    "oracle_errors",
    "posteriors",
    "scatter_edges",
    "smbr_loss",
]
