"""Readers and writers of Kaldi's and HTK's files: see docs/formats.md and docs/htk-formats.md."""

from torchext.io import _substitution_matrix  # noqa: F401
from torchext.io._arpa import read_arpa
from torchext.io._ctm import write_ctm
from torchext.io._decoding_graph import read_decoding_graph
from torchext.io._graphs import read_graph, read_graphs
from torchext.io._hmms import read_cntk_hmms, read_hmms
from torchext.io._lexicon import read_lexicon
from torchext.io._mlf import read_mlf, read_mlf_lattices
from torchext.io._model import TransitionModel, read_transition_model
from torchext.io._readers import read_alignments, read_lattices, read_matrices
from torchext.io._slf import read_slf
from torchext.io._words import read_symbols, read_text
from torchext.io._writers import write_alignments, write_lattices, write_matrices
from torchext.structures import FormatError

__all__ = [
    "FormatError",
    "TransitionModel",
    "read_alignments",
    "read_arpa",
    "read_cntk_hmms",
    "read_decoding_graph",
    "read_graph",
    "read_graphs",
    "read_hmms",
    "read_lattices",
    "read_lexicon",
    "read_matrices",
    "read_mlf",
    "read_mlf_lattices",
    "read_slf",
    "read_symbols",
    "read_text",
    "read_transition_model",
    "write_alignments",
    "write_ctm",
    "write_lattices",
    "write_matrices",
]
