"""Plots over an utterance's frames. Only these need matplotlib."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchext._text import printable
from torchext.plot._names import MOST_LETTERS, Symbols, speller
from torchext.plot._prune import Array
from torchext.structures import Alignment
from torchext.structures.alignment import PADDING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Otherwise matplotlib would take $...$ for mathematics.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": 8}
_WIDTH_INCHES = 10
_LEAST_SHOWN = 0.01
_MOST_LABELS = 200


def _new_axes(height: float) -> "Axes":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("torchext's plots need matplotlib: pip install matplotlib") from error
    return pyplot.subplots(figsize=(_WIDTH_INCHES, height), layout="constrained")[1]


def _frame_ids(values: Alignment | Tensor, name: str, *, phones: bool) -> Array:
    """One utterance's pdfs or, if wanted and there, phones."""
    if isinstance(values, Alignment):
        values = values.phones if phones and values.phones is not None else values.pdfs
    ids = torch.as_tensor(values, device="cpu")
    if ids.dim() == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.dim() != 1 or (ids.is_floating_point() and len(ids)):
        raise ValueError(f"{name}: expected one utterance's integers [T], got {ids.dtype} {list(ids.shape)}")
    return ids.long().numpy()


def _runs(ids: Array) -> list[tuple[int, int, int]]:
    """The id, start and length of each run of equal ids, padding aside."""
    starts = np.flatnonzero(np.diff(ids, prepend=ids[:1] - 1))
    runs = zip(ids[starts].tolist(), starts.tolist(), np.diff(starts, append=len(ids)).tolist(), strict=True)
    return [run for run in runs if run[0] != PADDING]


def plot_posteriors(
    posteriors: Tensor,
    reference: Alignment | Tensor | None = None,
    *,
    symbols: Symbols = None,
    max_rows: int = 60,
    ax: "Axes | None" = None,
) -> "Axes":
    """Shows one utterance's `[T, V]` posteriors as a heat map, with the reference's pdfs as lines over it.

    Rows are the reference's pdfs and those that reach 0.01, at most `max_rows` with the most mass, in the
    order in which they occur. `symbols` names the pdfs. It draws into `ax`, or a new figure.
    """
    matrix = torch.as_tensor(posteriors, device="cpu").detach()
    if matrix.dim() == 3 and len(matrix) == 1:
        matrix = matrix[0]
    if matrix.dim() != 2 or not matrix.numel():
        raise ValueError(f"posteriors: expected one utterance's [T, V], got shape {list(matrix.shape)}")
    if max_rows < 1:
        raise ValueError(f"max_rows: expected 1 or more, got {max_rows}")
    values = matrix.float().numpy()
    if (values < -_LEAST_SHOWN).any():
        raise ValueError(f"posteriors: expected probabilities, not logarithms, got {np.nanmin(values):.3g}")
    # NaN counts as much as a certainty, so that it is seen.
    mass = np.nan_to_num(values, nan=1.0, posinf=1.0)
    runs = [] if reference is None else _runs(_frame_ids(reference, "reference", phones=False))
    for pdf, start, length in runs:
        if not 0 <= pdf < mass.shape[1] or start + length > len(mass):
            raise ValueError(
                f"reference: expected at most {len(mass)} frames of pdfs below {mass.shape[1]}, "
                f"got pdf {pdf} at frame {start + length - 1}"
            )
        mass[start : start + length, pdf] += 1
    heaviest = np.argsort(-mass.sum(0), kind="stable")
    peaks = mass.max(0)
    pdfs = heaviest[peaks[heaviest] >= min(_LEAST_SHOWN, peaks.max())][:max_rows]
    pdfs = pdfs[np.argsort(mass[:, pdfs].argmax(0), kind="stable")]
    spell = speller(symbols)

    ax = _new_axes(1.2 + 0.13 * len(pdfs)) if ax is None else ax
    extent = (0, len(values), -0.5, len(pdfs) - 0.5)
    style: dict[str, Any] = {"aspect": "auto", "origin": "lower", "interpolation": "nearest", "cmap": "Blues"}
    image = ax.imshow(values[:, pdfs].T, vmin=0, vmax=1, extent=extent, **style)
    image.set_cmap(image.get_cmap().with_extremes(bad="magenta"))
    ax.figure.colorbar(image, ax=ax, label="posterior", pad=0.01, aspect=max(10, len(pdfs)))
    rows = {pdf: row for row, pdf in enumerate(pdfs.tolist())}
    if marks := [(rows[pdf], start, start + length) for pdf, start, length in runs if pdf in rows]:
        heights, starts, ends = zip(*marks, strict=True)
        ax.hlines(heights, starts, ends, color="tab:orange", linewidth=1.5, label="reference")
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, frameon=False)
    ax.set_yticks(range(len(rows)), list(map(spell, rows)), **_PLAIN)
    ax.set(xlabel="frame", ylabel="pdf")
    return ax


def plot_alignment(
    alignments: Alignment | Tensor | Mapping[str, Alignment | Tensor],
    *,
    symbols: Symbols = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Shows an alignment's phones, or without them its pdfs, as labelled spans of frames.

    `alignments` is an `Alignment`, a `[T]` tensor of any ids, or a mapping from names to those, for a row
    each. `symbols` names the ids. It draws into `ax`, or a new figure.
    """
    named = alignments if isinstance(alignments, Mapping) else {"": alignments}
    if not named:
        raise ValueError("alignments: expected at least one, got none")
    tiers = [_runs(_frame_ids(values, "alignments", phones=True)) for values in named.values()]
    spell = speller(symbols)
    frames = max((start + length for runs in tiers for _, start, length in runs[-1:]), default=1)
    colours: dict[int, str] = {}

    ax = _new_axes(0.8 + 0.6 * len(tiers)) if ax is None else ax
    for row, runs in enumerate(tiers):
        faces = [colours.setdefault(number, f"C{len(colours) % 10}") for number, _, _ in runs]
        spans = [(start, length) for _, start, length in runs]
        ax.broken_barh(spans, (row - 0.45, 0.9), facecolors=faces, alpha=0.4, edgecolor="white")
        for number, start, length in sorted(runs, key=lambda run: -run[2])[:_MOST_LABELS]:
            text = spell(number)
            # About 130 letters fit across the figure.
            angle = 90 if 130 * length < (len(text) + 0.5) * frames else 0
            place: dict[str, Any] = {"ha": "center", "va": "center", "rotation": angle, "clip_on": True}
            ax.text(start + length / 2, row, text, **place, **_PLAIN)
    ax.set_yticks(range(len(named)), [printable(str(name), MOST_LETTERS) for name in named], **_PLAIN)
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(0, frames), ylim=(len(tiers) - 0.5, -0.5), xlabel="frame")
    return ax
