"""Pictures of lattices and graphs."""

import math
import operator
import sys

import torch
from torch import Tensor

from torchext._text import counted, printable
from torchext.plot._graph import graph_statements
from torchext.plot._graphviz import Picture, digraph
from torchext.plot._lattice import lattice_statements, stored_posteriors, usual_scales
from torchext.plot._names import Symbols, speller
from torchext.structures import Graph, Lattice, WordLattice
from torchext.structures._picture import Drawable

MOST_EDGES = 100
_MOST_TITLE = 200


def _share(shown: int, count: int, noun: str) -> str:
    return counted(count, noun) if shown == count else f"{shown:,} of {counted(count, noun)}"


def draw(
    item: Lattice | WordLattice | Graph,
    symbols: Symbols = None,
    *,
    max_edges: int | None = MOST_EDGES,
    min_posterior: float = 0.0,
    posteriors: Tensor | None = None,
    acoustic_scale: float | None = None,
    graph_scale: float | None = None,
    word_penalty: float | None = None,
    title: str | None = None,
) -> Picture:
    """Draws a lattice, with its edges' posteriors as line weights, or a graph.

    Args:
        item: A `Lattice`, a `WordLattice` or a `Graph`.
        symbols: Spells the words: a list, a mapping from ids, or the path of a `words.txt`.
        max_edges, min_posterior: The picture keeps the likeliest edges, down to that posterior, in at most so
            many lines. None sets no limit.
        posteriors: `[E]`, in place of those of the stored scores.
        acoustic_scale, graph_scale, word_penalty: Weigh the stored scores, as in the lattice functions.
        title: Stands above the picture.
    """
    if not isinstance(item, Lattice | WordLattice | Graph):
        raise TypeError(f"item: expected one Lattice, WordLattice or Graph, got {type(item).__name__}")
    most = sys.maxsize if max_edges is None else operator.index(max_edges)
    if most < 1:
        raise ValueError(f"max_edges: expected 1 or more, or None, got {max_edges}")
    if not 0 <= min_posterior <= 1:
        raise ValueError(f"min_posterior: expected a probability, got {min_posterior}")
    named = {"acoustic_scale": acoustic_scale, "graph_scale": graph_scale, "word_penalty": word_penalty}
    scales = {name: float(value) for name, value in named.items() if value is not None}
    for name, value in scales.items():
        if not math.isfinite(value):
            raise ValueError(f"{name}: expected a finite number, got {value}")
    spell = speller(item.symbols if symbols is None and isinstance(item, WordLattice) else symbols)
    caption = [] if title is None else [printable(title, _MOST_TITLE)]

    if isinstance(item, Graph):
        if scales or min_posterior or posteriors is not None:
            raise ValueError("a graph is drawn without posteriors and scales: only max_edges prunes it")
        statements, shown = graph_statements(item, spell, most)
        summary = _share(shown, item.num_arcs, "arc")
        return Picture(digraph(statements, [*caption, summary]), summary)

    if posteriors is None:
        used = usual_scales(item)._replace(**scales)
        weights, best = stored_posteriors(item, used)
        basis = [str(used) if best else "no complete path"]
    else:
        if scales:
            raise ValueError(f"{min(scales)}: expected no scale beside posteriors, which already hold theirs")
        values = torch.as_tensor(posteriors, device="cpu").detach().double()
        if values.shape != (item.num_edges,):
            raise ValueError(f"posteriors: expected shape [{item.num_edges}], got {list(values.shape)}")
        weights, best, basis = values.numpy(), [], []
    statements, shown = lattice_statements(item, spell, weights, best, most, min_posterior)
    summary = _share(shown, item.num_edges, "edge")
    return Picture(digraph(statements, [*caption, "; ".join([summary, *basis])]), summary)


Drawable._show = lambda item: draw(item)._repr_svg_()
