"""Graphs for beam search, from OpenFst's files."""

from torchext.io._graphs import graph_arguments, parse_fst
from torchext.io._model import Model
from torchext.io._sources import Path, single
from torchext.io._streams import Readable
from torchext.io._tables import parsing
from torchext.structures import FormatError
from torchext.structures._decoding_arcs import DecodingArcs, final_scores
from torchext.structures.decoding_graph import DecodingGraph


def read_decoding_graph(
    path: Path | Readable,
    model: Model = None,
    *,
    transition_scale: float = 1.0,
    self_loop_scale: float = 0.1,
    acceptor: bool | None = None,
    allow_commands: bool = False,
) -> DecodingGraph:
    """Reads an OpenFst file of up to 2^30 arcs, binary or text, for `torchext.decode`.

    Frameless arcs are kept, and the start state swaps numbers with state 0.

    Args:
        path: A file such as `HCLG.fst` or `TLG.fst`.
        model: A `TransitionModel` or its path, if the input labels are transition-ids. Without one they are
            pdf + 1, and there are no phones.
        transition_scale: As for `read_graph`, like the next three.
        self_loop_scale: For a graph that lacks its transition probabilities.
        acceptor: Whether text has one label an arc.
        allow_commands: Whether `path` may be a shell command.
    """
    arguments = graph_arguments(model, allow_commands, transition_scale, self_loop_scale, acceptor)
    with parsing(single(path, allow_commands)) as parser:
        fst, name = parse_fst(arguments, parser), parser.stream.name
    finals = final_scores(fst.num_states, fst.final_states, fst.final_scores)
    labels = None if fst.phones is None else fst.labels
    arcs = DecodingArcs(fst.sources, fst.targets, fst.pdfs, fst.scores, fst.words, finals, fst.phones, labels)
    try:
        return DecodingGraph(arcs.starting_at(fst.start))
    except ValueError as error:
        raise FormatError(f"{name}: {error}") from None
