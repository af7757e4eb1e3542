"""Finds best paths in linear memory, by cutting tables into boxes (csrc/align/paths/paths.h)."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchext._ops import native
from torchext._ops.library import constants
from torchext.align._arguments import Inputs

Table = NDArray[np.int64]

_TRACE, _SPLIT, _LOCATE = constants("task_trace", "task_split", "task_locate")
_PAIR, _ANY_MOVE, _BEFORE, _LAST = constants("box_pair", "box_any_move", "box_before", "box_last")
_ITEM_A, _START_A, _END_A = constants("box_item_a", "box_start_a", "box_end_a")
_ITEM_B, _START_B, _END_B = constants("box_item_b", "box_start_b", "box_end_b")

#: A trace takes a byte a cell. Larger boxes are split first, and one call traces at most _BATCH_CELLS.
_BOX_CELLS = 2**26
_BATCH_CELLS = 2**28


@native
def _alignment_paths() -> tuple[Tensor, Tensor]:
    raise RuntimeError("traceback returns Python objects, and cannot be compiled")


def _sizes(boxes: Table) -> tuple[Table, Table]:
    return boxes[:, _END_A] - boxes[:, _START_A], boxes[:, _END_B] - boxes[:, _START_B]


def _owners(boxes: Table) -> Table:
    """The pair of each box. A side with one item has item 0 in all."""
    return np.maximum(boxes[:, _ITEM_A], boxes[:, _ITEM_B])


class PathFinder:
    """`scoring` is match, mismatch, and the two gap costs, for a score that is maximised."""

    def __init__(self, inputs: Inputs, scoring: tuple[int, int, int, int]) -> None:
        self._inputs = inputs if inputs.matrix is None else inputs._replace(matrix=inputs.matrix.cpu())
        self._scoring = scoring

    def find(
        self, heights: Table, widths: Table, local: bool
    ) -> tuple[list[int], list[list[int]], list[str]]:
        """For pairs with these lengths: the scores, (a_start, a_end, b_start, b_end), and the operations."""
        a, b, heights, widths = np.broadcast_arrays(
            np.arange(len(heights)), np.arange(len(widths)), heights, widths
        )
        zeros = np.zeros_like(a)
        boxes = np.stack([a, b, zeros, heights, zeros, widths, zeros + _PAIR, zeros + _ANY_MOVE], 1)
        if local:
            _, first, end = self._outcomes(boxes, _LOCATE)
            boxes[:, _START_A], boxes[:, _START_B] = np.divmod(first, 2**32)
            boxes[:, _END_A], boxes[:, _END_B] = np.divmod(end, 2**32)
            boxes[:, _LAST] = _PAIR
        ranges = boxes[:, _START_A : _END_B + 1].tolist()

        pieces = self._cut(boxes)
        scores = np.zeros(len(boxes), np.int64)
        letters = [b""] * len(pieces)
        for places, outcomes, operations in self._run(pieces, _TRACE):
            np.add.at(scores, _owners(pieces[places]), outcomes[:, 0])
            for place, row in zip(places.tolist(), operations, strict=True):
                letters[place] = row.tobytes().lstrip(b"\0")
        joined = [""] * len(boxes)
        for owner, piece in zip(_owners(pieces).tolist(), letters, strict=True):
            joined[owner] += piece.decode()
        return scores.tolist(), ranges, joined

    def _cut(self, boxes: Table) -> Table:
        """Boxes that are small enough to trace, in the order in which the paths cross them."""
        done = []
        while True:
            heights, widths = _sizes(boxes)
            large = (heights * widths > _BOX_CELLS) & (heights > 1)
            done.append(boxes[~large])
            if not large.any():
                pieces = np.concatenate(done)
                return pieces[np.argsort(pieces[:, _START_A], kind="stable")]
            upper, lower = boxes[large], boxes[large]
            columns, moves = np.divmod(self._outcomes(upper, _SPLIT)[1], 4)
            upper[:, _END_A] = lower[:, _START_A] = upper[:, _START_A] + (heights[large] + 1) // 2
            upper[:, _END_B] = lower[:, _START_B] = upper[:, _START_B] + columns
            upper[:, _LAST] = lower[:, _BEFORE] = moves
            boxes = np.concatenate([upper, lower])

    def _outcomes(self, boxes: Table, task: int) -> Table:
        """`[3, boxes]`: scores, marks and ends."""
        found = np.zeros((len(boxes), 3), np.int64)
        for places, outcomes, _ in self._run(boxes, task):
            found[places] = outcomes
        return found.T

    def _run(self, boxes: Table, task: int) -> Iterator[tuple[NDArray[np.intp], Table, NDArray[np.uint8]]]:
        """Runs boxes of like shape together, since each is padded to the largest of its call."""
        heights, widths = _sizes(boxes)
        shapes = np.frexp(heights // 128)[1] * 32 + np.frexp(widths // 128)[1]
        for shape in np.unique(shapes):
            alike = np.flatnonzero(shapes == shape)
            height, width = int(heights[alike].max()), int(widths[alike].max())
            most = max(_BATCH_CELLS // ((height + 4) * (width + 1)), 1) if task == _TRACE else len(alike)
            for first in range(0, len(alike), most):
                places = alike[first : first + most]
                given = torch.from_numpy(boxes[places]).to(self._inputs.a.device)
                outcomes, operations = _alignment_paths(
                    *self._inputs, *self._scoring, given, height, width, task
                )
                yield places, outcomes.cpu().numpy(), operations.cpu().numpy()
