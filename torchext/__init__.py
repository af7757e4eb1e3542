"""Kernels for training and decoding sequence models, as PyTorch operators."""

from torchext import (
    align,
    attention,
    data,
    decode,
    graph,
    io,
    lattice,
    matrix,
    nn,
    plot,
    training,
    transducer,
)
from torchext.structures import (
    Alignment,
    FormatError,
    Graph,
    GraphBatch,
    HmmSet,
    Lattice,
    LatticeBatch,
    WordLattice,
    WordLatticeBatch,
)

__version__ = "0.1.0"

__all__ = [
    "Alignment",
    "FormatError",
    "Graph",
    "GraphBatch",
    "HmmSet",
    "Lattice",
    "LatticeBatch",
    "WordLattice",
    "WordLatticeBatch",
    "align",
    "attention",
    "data",
    "decode",
    "graph",
    "io",
    "lattice",
    "matrix",
    "nn",
    "plot",
    "training",
    "transducer",
]
