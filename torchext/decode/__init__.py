"""Beam search on graphs of any size: best paths and lattices. See docs/decode.md."""

from torchext.decode._search import DecodedPath, best_path, make_lattices
from torchext.structures.decoding_graph import DecodingGraph

__all__ = ["DecodedPath", "DecodingGraph", "best_path", "make_lattices"]
