"""Kaldi's features, lattices and alignments, joined by key."""

import os
from types import EllipsisType

from torchext.data._cache import Cache
from torchext.data._features import Features, feature_column, feature_files
from torchext.data._index import Index
from torchext.data._join import Column, Joined, checked_factor
from torchext.data._kinds import Alignments, Kind, Lattices
from torchext.io._model import Model, load_model
from torchext.io._sources import Source, tables


class LatticeDataset(Joined):
    """The utterances that every source has, in the first source's order.

    It reads the sources through once, keeps the lattices in the cache, ready for the kernels, and holds only
    an index. What cannot be trained on is left out, with one warning. `dataset[i]` is an `Utterance`.

    Args:
        features: matrices `[T, D]`: a source as `torchext.io` takes it, `.npy` or HTK files that are named
            after their keys, or a dict of tensors, arrays or such files. Or None.
        lattices, alignments: sources, or None.
        model: a transition model or its path; None if labels are pdf + 1 and alignments are pdfs.
        lattice_model: the same for the lattices alone. By default it is `model`.
        frame_subsampling_factor: feature frames to a frame of the lattices and alignments; 3 for chain.
        skip_mismatched: leave out the utterances whose lengths disagree. Without it they stay, for a collate
            function of your own to mend: `collate` refuses them.
        cache_dir: the cache's folder. By default `$TORCHEXT_CACHE`, or `~/.cache/torchext`.
        allow_commands: run the shell commands that the sources name.

    Attributes:
        keys: each utterance's key.
        lengths: each utterance's frames in the first source.
        skipped: the keys that were left out, by reason.
    """

    def __init__(
        self,
        features: Features | None,
        lattices: Source | None,
        alignments: Source | None,
        model: Model,
        *,
        lattice_model: Model | EllipsisType = ...,
        frame_subsampling_factor: int = 1,
        skip_mismatched: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        allow_commands: bool = False,
    ) -> None:
        factor = checked_factor(frame_subsampling_factor)
        model = load_model(model, allow_commands)
        kinds: dict[str, Kind] = {
            "lattice": Lattices(model if lattice_model is ... else load_model(lattice_model, allow_commands)),
            "alignment": Alignments(model),
        }
        # Every name is checked before anything is read.
        matrices = None if features is None else feature_files(features, allow_commands)
        given = zip(kinds, (lattices, alignments), strict=True)
        files = {name: tables(source, allow_commands) for name, source in given if source is not None}
        cache = Cache(cache_dir)
        cache.sweep()
        columns: dict[str, Column] = {
            name: Index(found, kinds[name], cache, allow_commands) for name, found in files.items()
        }
        if matrices is not None:
            columns = {"features": feature_column(matrices, columns, cache, allow_commands), **columns}
        super().__init__(columns, factor, skip_mismatched)
