"""Graphs from OpenFst's files and Kaldi's tables."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchext._ops.help import explained
from torchext.io._model import Model, load_model
from torchext.io._parser import Arguments, Parser, Results
from torchext.io._readers import read_lattices
from torchext.io._sources import Path, Source, single
from torchext.io._streams import Readable
from torchext.io._tables import parsing, read_table, refuse_part
from torchext.structures import Graph
from torchext.structures._graph_tables import GraphArrays


def graph_arguments(
    model: Model,
    allow_commands: bool = False,
    transition_scale: float = 1.0,
    self_loop_scale: float = 0.1,
    acceptor: bool | None = None,
) -> Arguments:
    """Those of `read_graph`, for `parse_graph` and `parse_fst`."""
    for name, scale in (("transition_scale", transition_scale), ("self_loop_scale", self_loop_scale)):
        if not (math.isfinite(scale) and scale >= 0):
            raise ValueError(f"{name}: expected a finite number of 0 or more, got {scale}")
    loaded = load_model(model, allow_commands)
    if loaded is None:
        return Arguments(acceptor=acceptor)
    scores = loaded._transition_scores(transition_scale, self_loop_scale) if loaded._has_topology else None
    adds = bool(transition_scale or self_loop_scale)
    return Arguments(**loaded._vectors, acceptor=acceptor, adds_transitions=adds, transition_scores=scores)


class Fst(NamedTuple):
    """A graph that keeps its frameless arcs, which come last. Tensors are on the CPU, and ids are int32."""

    num_states: int
    start: int
    sources: Tensor
    targets: Tensor
    #: A frameless arc has label 0, and pdf and phone -1.
    labels: Tensor
    words: Tensor
    pdfs: Tensor
    #: float32 where that loses nothing, and otherwise float64.
    scores: Tensor
    final_states: Tensor
    final_scores: Tensor
    phones: Tensor | None = None


def parse_fst(arguments: Arguments, parser: Parser) -> Fst:
    """Only a frameless arc's loop on one state is refused here, and no longer cycle."""
    return Fst(**parser.read("fst", arguments))


def parse_graph(arguments: Arguments, parser: Parser, part: str | None) -> Graph:
    found: Results = {"phones": None, **parser.read("graph", arguments)}
    refuse_part(parser, part)
    starts = [found.pop("start")][: found["num_states"]]
    found["initial_states"] = torch.tensor(starts, dtype=torch.int32, device="cpu")
    found["initial_scores"] = torch.zeros(len(starts), dtype=torch.float64, device="cpu")
    return Graph(GraphArrays(**found))


def read_graph(
    path: Path | Readable,
    model: Model = None,
    *,
    transition_scale: float = 1.0,
    self_loop_scale: float = 0.1,
    acceptor: bool | None = None,
    allow_commands: bool = False,
) -> Graph:
    """Reads an OpenFst file, binary or text, and folds its frameless arcs away.

    Args:
        path: A file such as `HCLG.fst` or `den.fst`.
        model: A `TransitionModel` or its path, if the input labels are transition-ids. Without one they are
            pdf + 1, as in a chain model's `den.fst`, and there are no phones.
        transition_scale: A graph whose self-loops all cost 0, as `compile-train-graphs` leaves them, gets
            the model's transition probabilities. This weighs the choice among a state's ways out. Other
            graphs have them already, and stay as they are.
        self_loop_scale: Likewise, this weighs staying in a state against leaving it. Chain models use 1.
        acceptor: Whether text has one label an arc. By default its lines show that, and where all have four
            whole numbers they have two labels.
        allow_commands: Whether `path` may be a shell command.
    """
    arguments = graph_arguments(model, allow_commands, transition_scale, self_loop_scale, acceptor)
    with parsing(single(path, allow_commands)) as parser:
        return parse_graph(arguments, parser, None)


@explained(read_graph, read_lattices, model="As for `read_graph`: a `TransitionModel`, its path, or None.")
def read_graphs(
    source: Source,
    model: Model = None,
    *,
    transition_scale: float = 1.0,
    self_loop_scale: float = 0.1,
    acceptor: bool | None = None,
    allow_commands: bool = False,
) -> Iterator[tuple[str, Graph]]:
    """Yields `(key, Graph)` from a Kaldi table of FSTs, such as training graphs."""
    arguments = graph_arguments(model, allow_commands, transition_scale, self_loop_scale, acceptor)
    return read_table(source, partial(parse_graph, arguments), allow_commands)
