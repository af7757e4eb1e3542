"""Held-out word errors, and the table that a speech demo ends with."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchext.align import edit_distance


class Result(NamedTuple):
    """A stage's held-out figures."""

    #: The expected frame accuracy, where the demo has alignments.
    accuracy: float | None
    errors: int
    words: int
    times: str


def word_errors(hypotheses: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> int:
    """The fewest substitutions, insertions and deletions that turn each list of words into its reference."""
    return int(edit_distance(list(hypotheses), list(references)).sum())


def print_results(results: Mapping[str, Result]) -> None:
    """A row for each stage."""
    heading = "expected frame accuracy".rjust(25) * any(x.accuracy is not None for x in results.values())
    print("\nHeld-out results, and a step's median time in the loss with its gradient:")
    print(f"{'after':14}{heading}{'word error rate':>22}{'loss / step (ms)':>20}")
    for name, (accuracy, errors, words, times) in results.items():
        right = "" if accuracy is None else f"{accuracy:25.2%}"
        wrong = f"{errors / max(words, 1):.2%} ({errors}/{words})"
        print(f"{name:14}{right}{wrong:>22}{times:>20}")
