"""Kaldi's transition model."""

import os
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchext.io._parser import NO_ARGUMENTS, Arguments
from torchext.io._sources import Path, single
from torchext.io._streams import Readable
from torchext.io._tables import parsing
from torchext.structures._arrays import Integers, ids
from torchext.structures._state import check_version

_FORMAT_VERSION = 2
# csrc/io/kaldi/topology.h says what the first three hold.
_TOPOLOGY = ("states", "hmm_states", "next_states", "log_probs")
# Kaldi's floor for the probability of leaving a state.
_LEAST_PROBABILITY = 1e-10


class TransitionModel:
    """What each of Kaldi's transition-ids stands for. Make one with `read_transition_model`.

    One that is built from lists has no topology and no probabilities, so readers check only that ids are in
    its range.

    Args:
        pdfs: The pdf of each transition-id, starting with id 1.
        phones: Likewise, its phone.
    """

    def __init__(self, pdfs: Integers, phones: Integers) -> None:
        pdf_ids = ids(pdfs, "pdfs")
        phone_ids = ids(phones, "phones", len(pdf_ids))
        # Indexed by transition-id, for the parsers.
        self._vectors = {
            "pdfs": torch.nn.functional.pad(pdf_ids, (1, 0), value=-1),
            "phones": torch.nn.functional.pad(phone_ids, (1, 0), value=-1),
        }
        self._arguments = Arguments(**self._vectors)

    def _add_topology(self, tables: dict[str, Tensor]) -> None:
        for name in _TOPOLOGY:
            dtype = torch.float64 if name == "log_probs" else torch.int32
            if tables[name].shape != self._vectors["pdfs"].shape:
                raise ValueError(f"this TransitionModel is damaged: {name} has the wrong length")
            self._vectors[name] = tables[name].to("cpu", dtype, copy=True).contiguous()
        self._arguments = Arguments(**self._vectors)

    @property
    def _has_topology(self) -> bool:
        return "states" in self._vectors

    def _require_topology(self) -> None:
        if not self._has_topology:
            raise ValueError(
                "this TransitionModel has no topology or probabilities, as it was built from lists or "
                "pickled by an earlier version: read the model from its .mdl file"
            )

    @property
    def num_transition_ids(self) -> int:
        return len(self._vectors["pdfs"]) - 1

    @property
    def num_pdfs(self) -> int:
        """The largest pdf, plus one."""
        return int(self._vectors["pdfs"].max()) + 1

    @property
    def pdfs(self) -> Tensor:
        """`pdfs[transition_id]`; entry 0 is -1."""
        return self._vectors["pdfs"].long()

    @property
    def phones(self) -> Tensor:
        """`phones[transition_id]`; entry 0 is -1."""
        return self._vectors["phones"].long()

    @property
    def self_loops(self) -> Tensor:
        """`self_loops[transition_id]`: whether it returns to its HMM state. Entry 0 is False."""
        self._require_topology()
        states = self._vectors["hmm_states"]
        return (self._vectors["next_states"] == states) & (states >= 0)

    @property
    def log_probs(self) -> Tensor:
        """`log_probs[transition_id]`: its natural log probability, in float64. Entry 0 is unused."""
        self._require_topology()
        return self._vectors["log_probs"].clone()

    def _transition_scores(self, transition_scale: float, self_loop_scale: float) -> Tensor:
        """What Kaldi adds to each transition-id's arcs. The second scale weighs staying against leaving."""
        loops, log_probs = self.self_loops.numpy(), self.log_probs.numpy()
        states = np.unique(self._vectors["states"].numpy(), return_inverse=True)[1]
        staying = np.bincount(states, np.exp(np.minimum(log_probs, 0)) * loops)[states]
        whether = np.where(loops, log_probs, np.log(np.maximum(1 - staying, _LEAST_PROBABILITY)))
        scores = np.zeros(len(loops))
        # A scale of 0 leaves out even a probability of 0.
        if self_loop_scale:
            scores += self_loop_scale * whether
        if transition_scale:
            scores[~loops] += transition_scale * (log_probs[~loops] - whether[~loops])
        return torch.from_numpy(scores)

    @cached_property
    def _stored(self) -> dict[str, Any]:
        # Copies, because sending a tensor to another process moves it, and the parsers hold its address. They
        # are kept, because they must last until a spawned process has started.
        topology = {name: self._vectors[name].clone() for name in _TOPOLOGY} if self._has_topology else None
        lists = {"pdfs": self.pdfs[1:], "phones": self.phones[1:]}
        return {"version": _FORMAT_VERSION, **lists, "topology": topology}

    def __getstate__(self) -> dict[str, Any]:
        return dict(self._stored)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") == 1:
            state = state | {"version": 2, "topology": None}
        check_version(state, "TransitionModel", _FORMAT_VERSION)
        TransitionModel.__init__(self, state["pdfs"], state["phones"])
        if state["topology"] is not None:
            self._add_topology(state["topology"])

    def __repr__(self) -> str:
        return f"TransitionModel(pdfs={self.num_pdfs}, transition_ids={self.num_transition_ids})"


def read_transition_model(path: Path | Readable, *, allow_commands: bool = False) -> TransitionModel:
    """Reads the transition model at the head of a GMM, nnet or chain model file, and ignores the rest.

    Args:
        path: A file such as `final.mdl`, in binary or text.
        allow_commands: Whether `path` may be a shell command.
    """
    with parsing(single(path, allow_commands)) as parser:
        tables = parser.read("model")
        parser.finish()
    model = TransitionModel(tables["pdfs"][1:], tables["phones"][1:])
    model._add_topology(tables)
    return model


Model = TransitionModel | Path | None


def load_model(model: Model, allow_commands: bool = False) -> TransitionModel | None:
    """A function's `model` argument, read if it is a path."""
    if model is None or isinstance(model, TransitionModel):
        return model
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model: expected a TransitionModel, its path or None, got {type(model).__name__}")
    return read_transition_model(model, allow_commands=allow_commands)


def model_arguments(model: TransitionModel | None) -> Arguments:
    return NO_ARGUMENTS if model is None else model._arguments


# Stored files name the class, so it goes by its public name, which never moves.
TransitionModel.__module__ = "torchext.io"
torch.serialization.add_safe_globals([TransitionModel])
