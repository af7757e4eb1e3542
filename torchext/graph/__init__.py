"""Sums over the paths of graphs: lattice-free losses, CTC, forced alignment and lattice making."""

from torchext.graph._best_path import best_path
from torchext.graph._builders import decoding_graph, denominator_graph, numerator_graph
from torchext.graph._ctc_align import CTCAlignment, ctc_align
from torchext.graph._ctc_denominator import ctc_denominator
from torchext.graph._ctc_graphs import ctc_graphs
from torchext.graph._ctc_loss import ctc_loss
from torchext.graph._lexicon import Lexicon
from torchext.graph._make_lattices import make_lattice_list, make_lattices
from torchext.graph._posteriors import posteriors
from torchext.graph._sums import log_partition, mmi_loss, smbr_loss
from torchext.structures import BestPath, FormatError, Graph, GraphBatch

__all__ = [
    "BestPath",
    "CTCAlignment",
    "FormatError",
    "Graph",
    "GraphBatch",
    "Lexicon",
    "best_path",
    "ctc_align",
    "ctc_denominator",
    "ctc_graphs",
    "ctc_loss",
    "decoding_graph",
    "denominator_graph",
    "log_partition",
    "make_lattice_list",
    "make_lattices",
    "mmi_loss",
    "numerator_graph",
    "posteriors",
    "smbr_loss",
]
