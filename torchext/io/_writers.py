"""Lattices, alignments and matrices as Kaldi reads them."""

import struct
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchext.io._model import Model, TransitionModel, load_model
from torchext.io._targets import Items, Target, write_table
from torchext.io._topology import misfit, unknown_id
from torchext.structures import Alignment, Lattice
from torchext.structures._arrays import Integers, id_array
from torchext.structures.alignment import PADDING

Array = npt.NDArray[Any]

_FST_MAGIC = 2125659606
_FST_VERSION = 2
# OpenFst's "expanded" and "mutable". All other properties are left unknown, for it to work out.
_FST_PROPERTIES = 3
_MOST_MATRIX_VALUES = 1 << 30
_MOST_ALIGNMENT_FRAMES = 1 << 24
# As text, a value takes about 200 bytes on its way.
_SLAB_VALUES = 1 << 12


class _Records(NamedTuple):
    """A compact lattice: a record for each state, with its final weight, followed by those of its arcs."""

    num_states: int
    is_arc: Array
    sources: Array
    #: These two mean nothing for a state.
    targets: Array
    words: Array
    #: `[records, 2]`, float32.
    costs: Array
    label_counts: Array
    labels: Array


def _costs(key: str, lattice: Lattice) -> Array:
    scores = np.stack([lattice._arrays.graph_scores.numpy(), lattice._arrays.acoustic_scores.numpy()], 1)
    with np.errstate(over="ignore"):
        costs: Array = (0 - scores).astype("<f4")
    unfit = ~(np.isfinite(costs) | np.isneginf(scores))
    if unfit.any():
        raise ValueError(
            f"lattice {key!r}: expected scores that are -inf or finite in float32, got {scores[unfit][0]}"
        )
    return costs


def _spread(starts: Array, counts: Array) -> Array:
    """The ranges from each start, of each count, joined."""
    indices: Array = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return indices


def _records(key: str, lattice: Lattice, labels: Array) -> _Records:
    arrays = lattice._arrays
    num_edges = lattice.num_edges
    num_arcs = num_edges - arrays.num_finals
    num_states = arrays.num_states - bool(arrays.num_finals)
    sources = arrays.sources.numpy()

    # Two more edges stand for the weights of a state that is not final and of a built lattice's end.
    not_final, plain_final = num_edges, num_edges + 1
    costs = np.concatenate([_costs(key, lattice), np.array([[np.inf, np.inf], [0, 0]], "<f4")])
    ends = np.pad(arrays.frame_ends.numpy().astype(np.int64), (1, 0))
    starts, counts = np.pad(ends[:-1], (0, 2)), np.pad(np.diff(ends), (0, 2))
    final_edges = np.full(num_states, not_final)
    final_edges[sources[num_arcs:]] = np.arange(num_arcs, num_edges)
    if not arrays.num_finals:
        final_edges[-1:] = plain_final

    owners = np.concatenate([np.arange(num_states), sources[:num_arcs]])
    order = np.argsort(owners, kind="stable")
    edges = np.concatenate([final_edges, np.arange(num_arcs)])[order]
    return _Records(
        num_states,
        order >= num_states,
        owners[order],
        np.pad(arrays.targets.numpy(), (0, 2))[edges],
        np.pad(arrays.words.numpy(), (0, 2))[edges],
        costs[edges],
        counts[edges],
        labels[_spread(starts[edges], counts[edges])],
    )


def _binary_lattice(records: _Records) -> bytes:
    # In 4-byte cells, a state is `costs count labels num_arcs 0`, an arc `word word costs count labels next`.
    arc, counts = records.is_arc, records.label_counts
    sizes = 5 + arc + counts
    ends = np.cumsum(sizes)
    weights = ends - sizes + 2 * arc
    cells = np.zeros(sizes.sum(), "<i4")
    cells[weights[arc] - 2] = cells[weights[arc] - 1] = records.words[arc]
    cells[weights], cells[weights + 1] = records.costs.view("<i4").T
    cells[weights + 2] = counts
    cells[_spread(weights + 3, counts)] = records.labels
    cells[ends[arc] - 1] = records.targets[arc]
    cells[ends[~arc] - 2] = np.bincount(records.sources[arc], minlength=records.num_states)

    names = b"".join(struct.pack("<i", len(name)) + name for name in (b"vector", b"compactlattice44"))
    start = 0 if records.num_states else -1
    sizes_part = struct.pack("<iiQqqq", _FST_VERSION, 0, _FST_PROPERTIES, start, records.num_states, 0)
    return struct.pack("<i", _FST_MAGIC) + names + sizes_part + cells.tobytes()


def _joined(values: Array, separator: bytes) -> Iterator[bytes]:
    for start in range(0, len(values), _SLAB_VALUES):
        yield separator * bool(start) + separator.join(
            b"%d" % x for x in values[start : start + _SLAB_VALUES].tolist()
        )


def _text_lattice(records: _Records) -> Iterator[bytes]:
    yield b"\n"
    for index, end in enumerate(np.cumsum(records.label_counts)):
        if records.is_arc[index]:
            head = f"{records.sources[index]}\t{records.targets[index]}\t{records.words[index]}"
        elif np.isfinite(records.costs[index, 0]) or not records.is_arc[index + 1 : index + 2].any():
            head = str(records.sources[index])
        else:
            continue
        costs = ",".join(str(cost).replace("inf", "Infinity") for cost in records.costs[index])
        labels = b"".join(_joined(records.labels[end - records.label_counts[index] : end], b"_"))
        yield f"{head}\t{costs},".encode() + labels + b"\n"
    yield b"\n"


def _labels(key: str, lattice: Lattice, model: TransitionModel | None) -> Array:
    arrays = lattice._arrays
    pdfs: Array = arrays.pdfs.numpy()
    labels: Array | None = None if arrays.labels is None else arrays.labels.numpy()
    if model is None:
        if arrays.needs_model:
            raise ValueError(
                f"lattice {key!r} was made from a Kaldi graph, so its readers expect transition-ids: "
                "pass that graph's model as model="
            )
        return pdfs + 1 if labels is None else labels
    if labels is None:
        if len(pdfs):
            raise ValueError(
                f"lattice {key!r} has no transition-ids, and its pdfs do not determine them: make it from a "
                "graph that was read from its file with the model, or leave model= out for labels of pdf + 1"
            )
        return pdfs
    problem = unknown_id(model, labels)
    if problem is None and arrays.phones is None:
        # It was read without a model, so only the order of its labels can tell.
        problem = misfit(model, lattice)
    elif problem is None and arrays.phones is not None:
        known_pdfs, known_phones = (model._vectors[name].numpy()[labels] for name in ("pdfs", "phones"))
        wrong = labels[(known_pdfs != pdfs) | (known_phones != arrays.phones.numpy())]
        problem = f"transition-id {wrong[0]} has another pdf or phone there" if len(wrong) else None
    if problem is not None:
        raise ValueError(f"lattice {key!r} does not belong to this model: {problem}")
    return labels


def _lattice_pieces(
    model: TransitionModel | None, key: str, lattice: Lattice, as_text: bool
) -> Iterable[bytes]:
    if not isinstance(lattice, Lattice):
        raise TypeError(f"items: expected a Lattice for {key!r}, got {type(lattice).__name__}")
    records = _records(key, lattice, _labels(key, lattice, model))
    return _text_lattice(records) if as_text else [_binary_lattice(records)]


def _slabs(matrix: Array, dtype: str) -> Iterator[tuple[Array, bool]]:
    """A matrix in small parts, in order, each with whether it starts a row."""
    rows = max(_SLAB_VALUES // max(matrix.shape[1], 1), 1)
    for row in range(0, len(matrix), rows):
        for column in range(0, matrix.shape[1], _SLAB_VALUES):
            yield matrix[row : row + rows, column : column + _SLAB_VALUES].astype(dtype), column == 0


def _text_slab(values: Array, starts_row: bool) -> bytes:
    rows = "\n  ".join(" ".join(row) for row in values.astype(str).tolist())
    return (("\n  " if starts_row else " ") + rows).encode()


def _matrix_pieces(key: str, matrix: Tensor | Array, as_text: bool) -> Iterable[bytes]:
    if isinstance(matrix, Tensor):
        narrow = matrix.is_floating_point() and matrix.dtype != torch.float64
        matrix = (matrix.detach().float() if narrow else matrix).numpy(force=True)
    if not isinstance(matrix, np.ndarray):
        raise TypeError(f"items: expected a tensor or an array for {key!r}, got {type(matrix).__name__}")
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiub" or matrix.size > _MOST_MATRIX_VALUES:
        raise ValueError(
            f"matrix {key!r}: expected [rows, columns] of at most {_MOST_MATRIX_VALUES} real numbers, "
            f"got {list(matrix.shape)} of {matrix.dtype}"
        )
    wide = matrix.dtype.kind == "f" and matrix.dtype.itemsize > 4
    dtype = "<f8" if wide else "<f4"
    # Kaldi has one empty matrix, 0 by 0.
    values = matrix if matrix.size else matrix.reshape(0, 0)
    if not as_text:
        head = (b"\0BDM " if wide else b"\0BFM ") + struct.pack("<bibi", 4, len(values), 4, values.shape[1])
        return chain([head], (slab.tobytes() for slab, _ in _slabs(values, dtype)))
    if any(np.isneginf(slab).any() for slab, _ in _slabs(values, dtype)):
        raise ValueError(f"matrix {key!r}: Kaldi cannot read -inf as text; write binary, or clamp the values")
    return chain([b" ["], starmap(_text_slab, _slabs(values, dtype)), [b" ]\n"])


def _alignment_pieces(key: str, alignment: Alignment | Integers, as_text: bool) -> Iterable[bytes]:
    name = f"alignment {key!r}"
    values = alignment.pdfs if isinstance(alignment, Alignment) else alignment
    given = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if given.ndim != 1 or len(given) > _MOST_ALIGNMENT_FRAMES:
        raise ValueError(
            f"{name}: expected shape [T] with T up to {_MOST_ALIGNMENT_FRAMES}, got {list(given.shape)}"
        )
    frames = int(np.flatnonzero(given != PADDING).max(initial=-1)) + 1
    labels = id_array(given[:frames], name)
    if as_text:
        return chain(_joined(labels, b" "), [b" \n" if frames else b"\n"])
    # Each integer follows its size, and so does their number.
    cells = np.empty(frames + 1, [("size", "i1"), ("value", "<i4")])
    cells["size"], cells["value"][0], cells["value"][1:] = 4, frames, labels
    return [b"\0B", cells.tobytes()]


def write_lattices(
    target: Target, items: Items[Lattice], model: Model = None, *, allow_commands: bool = False
) -> None:
    """Writes lattices as an archive of Kaldi's compact lattices, with float32 costs.

    Args:
        target: A path, a specifier such as `"ark,scp:lat.ark,lat.scp"`, or a binary file.
        items: `(key, Lattice)` pairs or a dictionary. For a batch, that is `zip(keys, batch)`.
        model: A `TransitionModel` or its path. The labels are then its transition-ids, and are checked
            against it. Lattices that were made from a Kaldi graph need that graph's model. Without one, a
            lattice from a file keeps its labels, and any other gets pdf + 1.
        allow_commands: Whether a specifier may run a shell command.
    """
    write_table(target, items, partial(_lattice_pieces, load_model(model, allow_commands)), allow_commands)


def write_alignments(
    target: Target, items: Items[Alignment | Integers], *, allow_commands: bool = False
) -> None:
    """Writes alignments as an archive of Kaldi's integer vectors.

    Args:
        target: As for `write_lattices`.
        items: `(key, value)` pairs or a dictionary. An `Alignment` gives its pdfs, as `ali-to-pdf` does.
            Integers of shape `[T]`, on any device, are written as they are. Padding of -100 at the end is
            left out, so a row of a batch will do.
        allow_commands: Whether a specifier may run a shell command.
    """
    write_table(target, items, _alignment_pieces, allow_commands)


def write_matrices(target: Target, items: Items[Tensor | Array], *, allow_commands: bool = False) -> None:
    """Writes matrices as a Kaldi archive: float64 as it is, and other dtypes as float32.

    Args:
        target: As for `write_lattices`.
        items: `(key, matrix)` pairs or a dictionary. A matrix is `[rows, columns]`: a tensor on any device,
            or a NumPy array.
        allow_commands: Whether a specifier may run a shell command.
    """
    write_table(target, items, _matrix_pieces, allow_commands)
