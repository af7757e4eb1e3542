"""Summarises and checks files of keyed entries, one entry at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchext import io
from torchext._text import counted
from torchext.cli.inspect.files import Found
from torchext.cli.inspect.kinds import Kind
from torchext.cli.inspect.options import HtkOptions
from torchext.cli.inspect.references import Model, References, mlf_lengths, why_not
from torchext.cli.inspect.report import Problems, Summary, Tally
from torchext.io import TransitionModel
from torchext.lattice import mmi_loss
from torchext.structures import Alignment, Graph, HmmSet, Lattice, LatticeBatch, WordLattice, WordLatticeBatch

MISFIT = "does not fit the model"


@dataclass(frozen=True)
class Settings:
    model: Model
    references: References | None
    htk: HtkOptions
    frame_subsampling_factor: int
    allow_commands: bool


def _frames_with_reference(item: Lattice, model: TransitionModel, reference: Tensor) -> int:
    """The frames at which some complete path has the reference's pdf: those that MMI would not drop."""
    assert item._arrays.labels is not None
    pdfs = model.pdfs[item._arrays.labels].int()
    batch = LatticeBatch.from_lattices([Lattice(item._arrays._replace(pdfs=pdfs))])
    scores = torch.zeros((), dtype=torch.float64).expand(1, len(reference), model.num_pdfs)
    options: dict[str, Any] = {"drop_frames": True, "drop_threshold": 1e-300, "graph_scale": 0.0}
    return len(reference) - int(
        mmi_loss(scores, batch, reference[None], return_stats=True, **options)[1].dropped
    )


class Survey:
    """Goes through the entries of one file, or of several of a kind."""

    def __init__(self, kind: Kind, settings: Settings, summary: Summary, problems: Problems) -> None:
        self._kind, self._settings, self._summary, self._problems = kind, settings, summary, problems
        self._ranges: dict[str, tuple[float, float]] = {}
        # Each is a count, and the frames that it is over.
        self._depth, self._covered = np.zeros(2, np.int64), np.zeros(2, np.int64)
        self._entries = self._agreeing = self._misfits = 0
        if kind in (Kind.LATTICES, Kind.SLF):
            summary.tallies["empty lattices"] = Tally()

    def read(self, found: Found, source: Any) -> None:
        settings = self._settings
        options: dict[str, Any] = {"allow_commands": settings.allow_commands}
        readers: dict[Kind, tuple[Callable[[], Iterator[tuple[str, Any]]], Callable[[str, Any], None]]] = {
            Kind.LATTICES: (lambda: io.read_lattices(source, **options), self._lattice),
            Kind.ALIGNMENTS: (lambda: io.read_alignments(source, **options), self._alignment),
            Kind.INTEGERS: (lambda: io.read_alignments(source, **options), self._alignment),
            Kind.MATRICES: (lambda: io.read_matrices(source, **options), self._matrix),
            Kind.GRAPHS: (lambda: io.read_graphs(source, **options), self._graph),
            Kind.FST: (lambda: iter([(found.name, io.read_graph(source))]), self._graph),
            Kind.SLF: (lambda: io.read_slf(source, **settings.htk._asdict()), self._word_lattice),
            Kind.MLF: (lambda: mlf_lengths(found, settings.model, settings.htk), self._labels),
        }
        entries, visit = readers[self._kind]
        for key, item in entries():
            self._entries += 1
            visit(key, item)

    def finish(self) -> None:
        rows, model, references = self._summary.rows, self._settings.model, self._settings.references
        if self._depth[1]:
            rows["depth"] = f"{self._depth[0] / self._depth[1]:,.1f} edges across a frame"
        for name, ends in self._ranges.items():
            low, high = (f"{end:.6g}" if isinstance(end, float) else str(end) for end in ends)
            rows[name] = low if low == high else f"{low} to {high}"
        if model is not None:
            size = counted(model.num_pdfs, "pdf")
            if self._kind is Kind.MATRICES:
                scores = self._ranges.get("columns") == (model.num_pdfs,) * 2
                rows["model"] = f"{size}, so these {'can' if scores else 'cannot'} be its scores"
            else:
                if isinstance(model, TransitionModel):
                    size += f" and {counted(model.num_transition_ids, 'transition-id')}"
                rows["model"] = f"{size}; fits {self._entries - self._misfits:,} of {self._entries:,}"
        if references is not None:
            unused = sum(key not in self._summary.keys for key in references.entries)
            rows["alignments"] = f"{self._agreeing:,} agree; {unused:,} left over"
        if self._covered[1]:
            share = f"{self._covered[0] / self._covered[1]:.2%}"
            rows["reference"] = f"its pdf is in the lattice at {share} of frames"

    def _range(self, name: str, values: Any) -> None:
        if values.size:
            low, high = self._ranges.get(name, (math.inf, -math.inf))
            self._ranges[name] = min(low, values.min().item()), max(high, values.max().item())

    def _misfit(self, message: str) -> None:
        self._misfits += 1
        self._problems.add(MISFIT, message)

    def _fits_model(self, key: str, item: Lattice | Graph | Alignment, labels: Tensor) -> bool:
        self._range("labels", labels.numpy())
        model = self._settings.model
        if not isinstance(model, TransitionModel):
            return False
        if problem := why_not(model, item):
            self._misfit(f"{key}: {problem}")
        return problem is None

    def _fits_reference(self, key: str, frames: int | None, factor: int = 1) -> bool:
        """With `frames` None, any length fits."""
        if self._settings.references is None:
            return False
        reference = self._settings.references.entries.get(key)
        if reference is None:
            self._problems.add("has no alignment", key)
        elif frames is not None and reference.frames != -(-frames // factor):
            subsampled = f" ({-(-frames // factor)} once subsampled)" if factor > 1 else ""
            self._problems.add(
                "differs in length from its alignment",
                f"{key} has {counted(frames, 'frame')}{subsampled}, and its alignment {reference.frames:,}",
            )
        else:
            self._agreeing += 1
            return True
        return False

    def _count_lattice(self, key: str, item: Lattice | WordLattice, edge_frames: int, empty: bool) -> None:
        depth = None
        if empty:
            self._summary.tallies["empty lattices"].add(key)
        elif edge_frames and item.num_frames:
            self._depth += (edge_frames, item.num_frames)
            depth = edge_frames / item.num_frames
        self._summary.entry(key, depth, frames=item.num_frames, states=item.num_states, edges=item.num_edges)

    def _lattice(self, key: str, item: Lattice) -> None:
        labels, words = item._arrays.labels, item._arrays.words.numpy()
        assert labels is not None
        # As lattice-rmali leaves them: words and scores, and nothing to train on.
        stripped = item.num_edges > 0 and not len(labels)
        empty = not (item.num_frames or stripped)
        self._count_lattice(key, item, len(labels), empty)
        if stripped:
            self._summary.tallies["without frames"].add(key)
        fits = self._fits_model(key, item, labels)
        self._range("word ids", words[words != 0])
        model, references = self._settings.model, self._settings.references
        if not empty and self._fits_reference(key, item.num_frames) and fits and item.num_frames:
            assert references is not None and isinstance(model, TransitionModel)
            if (pdfs := references.pdfs(references.entries[key])) is not None:
                self._covered += (_frames_with_reference(item, model, pdfs), len(pdfs))

    def _word_lattice(self, key: str, item: WordLattice) -> None:
        alignable = item._arrays.bare_edge < 0
        self._count_lattice(key, item, alignable * int(item._arrays.unit_frames.sum()), not item.num_edges)
        if not alignable:
            self._summary.tallies["without d="].add(key)
        for name in ("lmscale", "wdpenalty", "acscale"):
            if name in item.header:
                self._range(name, np.array([item.header[name]]))
        if isinstance(self._settings.model, HmmSet):
            try:
                WordLatticeBatch.from_lattices([item], self._settings.model)
            except ValueError as error:
                self._misfit(str(error).removeprefix("item 0: "))
        if item.num_edges:
            self._fits_reference(key, item.num_frames)

    def _alignment(self, key: str, item: Alignment) -> None:
        self._labels(key, len(item))
        self._fits_model(key, item, item.pdfs)

    def _labels(self, key: str, frames: int | None) -> None:
        if frames is None:
            self._summary.entry(key)
        else:
            self._summary.entry(
                key, None, **{"integers" if self._kind is Kind.INTEGERS else "frames": frames}
            )
        if not frames:
            self._summary.tallies["without times" if frames is None else "empty"].add(key)
        self._fits_reference(key, frames)

    def _matrix(self, key: str, item: Tensor) -> None:
        values = item.numpy()
        self._summary.entry(key, frames=len(values))
        if not values.size:
            self._summary.tallies["empty"].add(key)
        else:
            self._range("columns", np.array([values.shape[1]]))
            if not values.max() < math.inf:
                row = int((~(values < math.inf)).any(1).argmax())
                self._problems.add("holds NaN or +infinity", f"{key}, first in row {row}")
                values = values[values < math.inf]
            self._range("values", values)
        self._fits_reference(key, len(item), self._settings.frame_subsampling_factor)

    def _graph(self, key: str, item: Graph) -> None:
        arrays = item._arrays
        if self._kind is Kind.FST:
            self._summary.rows |= {"states": f"{item.num_states:,}", "arcs, folded": f"{item.num_arcs:,}"}
            self._summary.rows["final states"] = f"{len(arrays.final_states.unique()):,}"
        else:
            self._summary.entry(key, states=item.num_states, arcs=item.num_arcs)
            if not len(arrays.final_states):
                self._summary.tallies["without a final state"].add(key)
        self._fits_model(key, item, arrays.pdfs + 1)
        for words in (arrays.words, arrays.final_words):
            self._range("word ids", words.numpy())
        self._fits_reference(key, None)
