"""Beam search on graphs of any size: best paths and lattices. See docs/decode.md."""

from torchext.decode._ctc_graph import ctc_graph
from torchext.decode._search import DecodedPath, best_path, make_lattices
from torchext.structures.decoding_graph import DecodingGraph
from torchext.structures.language_model import LanguageModel

__all__ = ["DecodedPath", "DecodingGraph", "LanguageModel", "best_path", "ctc_graph", "make_lattices"]
