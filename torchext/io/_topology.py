"""Whether labels are a model's transition-ids. csrc/io/kaldi/topology.h has the rule."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from torchext.io._lines import decode
from torchext.io._model import TransitionModel
from torchext.io._parser import Arguments, Parser
from torchext.io._streams import Stream
from torchext.structures import Alignment, Graph, Lattice


def unknown_id(model: TransitionModel, labels: npt.NDArray[Any]) -> str | None:
    count = model.num_transition_ids
    outside = labels[(labels < 1) | (labels > count)]
    return f"the model has no transition-id {outside[0]}: it has 1 to {count}" if len(outside) else None


def misfit(model: TransitionModel, item: Lattice | Graph | Alignment) -> str | None:
    """Why the labels of an item that was read *without* a model cannot be this one's; None if they can.

    Readers look at a sample and let a few slips pass. This looks at every label.
    """
    edges: tuple[Any, ...]
    if isinstance(item, Lattice):
        arrays = item._arrays
        labels = arrays.pdfs + 1 if arrays.labels is None else arrays.labels
        states, edges = item.num_states, (arrays.sources, arrays.targets, arrays.frame_ends, labels)
    elif isinstance(item, Graph):
        states, edges = (
            item.num_states,
            (item.sources, item.targets, np.arange(item.num_arcs) + 1, item.pdfs + 1),
        )
    else:
        states, edges = 2, ([0], [1], [len(item)], item.pdfs)
    if problem := unknown_id(model, edges[3].numpy()):
        return problem
    model._require_topology()
    vectors = (torch.as_tensor(values, dtype=torch.int32, device="cpu").contiguous() for values in edges)
    named = dict(zip(("sources", "targets", "ends", "ids"), vectors, strict=True))
    with Parser(Stream("", lambda size: b"")) as parser:
        step = decode(parser.read("misstep", Arguments(**model._vectors, **named), states)["text"])
    return f"in the model's topology, {step}" if step else None
