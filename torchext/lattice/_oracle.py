"""The fewest word errors that a lattice allows."""

import torch
from torch import Tensor

from torchext._ops import naming_items, native, publish
from torchext.lattice._arguments import Lattices, explained, tensors_of
from torchext.structures._tables import named


@native
def _lattice_oracle_errors(lattices: list[Tensor]) -> Tensor:
    batch = named(lattices)
    return batch.ends.new_empty(batch.items, dtype=torch.int64)


@explained(
    references="`[B, U]`, the ids of the right words.",
    reference_lengths="`[B]`, how many of them each item has. The rest is padding.",
)
def oracle_errors(lattices: Lattices, references: Tensor, reference_lengths: Tensor) -> Tensor:
    """`[B]`: the least edit distance between each reference and the words of any path of its lattice.

    Scores take no part. An empty lattice has no words, so it misses the whole reference.
    """
    return naming_items(
        (lattices,), _lattice_oracle_errors, tensors_of(lattices), references, reference_lengths
    )


publish(
    "lattice_oracle_errors(Tensor[] lattices, Tensor references, Tensor reference_lengths) -> Tensor",
    oracle_errors,
)
