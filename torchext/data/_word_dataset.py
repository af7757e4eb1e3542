"""HTK's features, word lattices and state alignments, joined by key."""

import json
import os
import pathlib
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, Literal

from torch import Tensor

from torchext.data._cache import Cache
from torchext.data._entry import ALIGNMENT, CannotWrite, Entry
from torchext.data._features import Features, feature_column, feature_files
from torchext.data._join import Column, Joined, checked_factor
from torchext.data._kinds import Size, decode_alignment, encode_alignment, has_finite_path
from torchext.data._stamps import changed, require_unchanged, settled_stamps, stamp
from torchext.io import read_mlf, read_slf
from torchext.io._htk_text import origins
from torchext.io._sources import Path, Source, single
from torchext.io._streams import File, FileObject, Origin
from torchext.structures import Alignment, HmmSet, WordLattice
from torchext.structures._record import LAYOUT_VERSION
from torchext.structures.word_lattice_batch import from_bytes, to_bytes


class _WordLattices:
    """A `Column` of SLF files. A file of one lattice is prepared into the cache, and others are held."""

    def __init__(
        self,
        found: list[Origin],
        names: list[str] | None,
        models: tuple[HmmSet, tuple[str, ...]],
        cache: Cache,
        **options: Any,
    ) -> None:
        self._options, self._models = options, models
        is_file = [isinstance(origin, File) and os.path.isfile(origin.name) for origin in found]
        paths = [os.path.abspath(origin.name) for origin in found]
        self._stamps = settled_stamps(path for path, regular in zip(paths, is_file, strict=True) if regular)
        state = {
            name: x.tolist() if isinstance(x, Tensor) else x for name, x in models[0].__getstate__().items()
        }
        purpose = f"word lattices {LAYOUT_VERSION} {options} {models[1]} {state}"
        self._entry: Entry | None = None
        try:
            self._entry, index = cache.entry(purpose, self._stamps, self._scan)
        except CannotWrite as error:
            warnings.warn(f"{error.strerror}. Until then, every epoch parses its files", stacklevel=3)
            index = self._scan(None)
        #: Every word, so that all processes give it one id.
        self.symbols: list[str]
        self.symbols, listed, self._places = json.loads(index)

        self.sizes: dict[str, Size] = {}
        self._items: dict[str, str | WordLattice] = {}
        sources: dict[str, str] = {}
        for number, (origin, path) in enumerate(zip(found, paths, strict=True)):
            if len(listed.get(path, ())) == 1:
                entries: list[Any] = [(*listed[path][0], path)]
            else:
                entries = list(self._described(origin, self.symbols))
            if names is not None and len(entries) != 1:
                raise ValueError(f"lattices[{names[number]!r}]: expected one lattice, got {len(entries)}")
            for own_key, frames, item in entries:
                key = own_key if names is None else names[number]
                if key in sources:
                    raise ValueError(
                        f"{origin.name}, key {key!r}: the key occurs twice; its first lattice is in "
                        f"{sources[key]}. Pass folders=1, or a dict of keys and files"
                    )
                sources[key], self.sizes[key], self._items[key] = origin.name, Size(frames), item

    def _read(self, origin: Origin, symbols: list[str]) -> Iterator[tuple[str, WordLattice]]:
        if isinstance(origin, File):
            return read_slf(pathlib.Path(origin.name), symbols=symbols, **self._options)
        source = origin.file if isinstance(origin, FileObject) else origin.name
        # A command was allowed when its origin was made.
        return read_slf(source, symbols=symbols, allow_commands=True, **self._options)

    def _described(self, origin: Origin, symbols: list[str]) -> Iterator[tuple[str, int, WordLattice]]:
        """Each key, its frames and its lattice."""
        for key, lattice in self._read(origin, symbols):
            lattice._require_units()
            for model in lattice._arrays.model_names:
                if model not in self._models[0]:
                    raise ValueError(f"{origin.name}: the model {model!r} is not in the HMM set")
            yield key, lattice.num_frames if has_finite_path(lattice._arrays) else 0, lattice

    def _scan(self, file: BinaryIO | None) -> bytes:
        """Writes the records. The index has the words, each file's keys and frames, and their places."""
        symbols: list[str] = []
        listed, places, start = {}, {}, 0
        for path in self._stamps:
            entries = list(self._described(File(path), symbols))
            listed[path] = [entry[:2] for entry in entries]
            if file is not None and len(entries) == 1:
                record = to_bytes(entries[0][2], *self._models)
                places[path] = start, len(record), zlib.crc32(record)
                start += file.write(record + bytes(-len(record) % ALIGNMENT))
        require_unchanged(self._stamps)
        return json.dumps([symbols, listed, places]).encode()

    def select(self, keys: list[str]) -> None:
        self.sizes, self._items = {}, {key: self._items[key] for key in keys}

    def read(self, positions: list[int], keys: list[str]) -> list[WordLattice]:
        return list(map(self._lattice, keys))

    def _lattice(self, key: str) -> WordLattice:
        item = self._items[key]
        if isinstance(item, WordLattice):
            return item
        now = stamp(item)
        if now[:2] != self._stamps[item][:2]:
            raise changed(item)
        if self._entry is not None and now == self._stamps[item]:
            start, size, checksum = self._places[item]
            if (record := self._entry.record(start, size, checksum, mapped=True)) is not None:
                return from_bytes(record, *self._models, self.symbols)
            self._entry.discard()
        words = len(self.symbols)
        read = list(self._read(File(item), self.symbols))
        if len(read) != 1 or len(self.symbols) != words:
            del self.symbols[words:]
            raise changed(item)
        return read[0][1]


class _References:
    """A `Column` of alignments, held at 4 or 8 bytes a frame."""

    def __init__(self, items: Iterable[tuple[str, Alignment]]) -> None:
        self._records = {}
        for key, item in items:
            if not isinstance(item, Alignment) or item.pdfs.dim() != 1:
                raise TypeError(f"references[{key!r}]: expected an Alignment of shape [T], got {item!r:.80}")
            self._records[key] = encode_alignment(item)
        self.sizes = {key: size for key, (size, _) in self._records.items()}

    def select(self, keys: list[str]) -> None:
        self.sizes, self._records = {}, {key: self._records[key] for key in keys}

    def read(self, positions: list[int], keys: list[str]) -> list[Alignment]:
        return [decode_alignment(*self._records[key]) for key in keys]


class WordLatticeDataset(Joined):
    """The utterances that all of HTK's files have, in the first source's order.

    `collate` makes batches whose `lattices` are a `WordLatticeBatch`, for `torchext.lattice.align_edges`.
    What cannot be trained on is left out, with one warning.

    Args:
        features: matrices `[T, D]`, as for `LatticeDataset`: HTK or `.npy` files that are named after their
            keys, a dict of tensors, arrays or such files, or a source of Kaldi's. Or None.
        lattices: SLF files with `d=`, as `read_slf` takes them, or a dict of keys and files. Or None.
        references: state alignments: an MLF as `read_mlf` takes it, or a dict of `Alignment`s. Or None.
        hmms: the `HmmSet` that they name.
        silence_models: as for `WordLatticeBatch.from_lattices`.
        words_on, frame_shift, folders: as for `read_slf` and `read_mlf`.
        frame_subsampling_factor, skip_mismatched, cache_dir, allow_commands: as for `LatticeDataset`.

    Attributes:
        keys: each utterance's key.
        lengths: each utterance's frames in the first source.
        skipped: the keys that were left out, by reason.
        symbols: `symbols[word]` spells a word of any of the lattices.
    """

    def __init__(
        self,
        features: Features | None,
        lattices: Source | Mapping[str, Path] | None,
        references: Source | Mapping[str, Alignment] | None,
        hmms: HmmSet,
        *,
        silence_models: Iterable[str] = ("sil",),
        words_on: Literal["end", "start"] | None = None,
        frame_shift: float = 0.01,
        folders: int = 0,
        frame_subsampling_factor: int = 1,
        skip_mismatched: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        allow_commands: bool = False,
    ) -> None:
        if not isinstance(hmms, HmmSet):
            raise TypeError(f"hmms: expected an HmmSet, as read_hmms gives, got {type(hmms).__name__}")
        factor = checked_factor(frame_subsampling_factor)
        matrices = None if features is None else feature_files(features, allow_commands)
        options: dict[str, Any] = {"frame_shift": frame_shift, "folders": folders}
        silent = (silence_models,) if isinstance(silence_models, str) else tuple(silence_models)
        cache = Cache(cache_dir)
        cache.sweep()
        columns: dict[str, Column] = {}
        self.symbols: list[str] = []
        if lattices is not None:
            if isinstance(lattices, Mapping):
                found, names = [single(path, allow_commands) for path in lattices.values()], list(lattices)
            else:
                found, names = origins(lattices, allow_commands), None
            columns["lattice"] = words = _WordLattices(
                found, names, (hmms, silent), cache, words_on=words_on, **options
            )
            self.symbols = words.symbols
        if isinstance(references, Mapping):
            columns["alignment"] = _References(references.items())
        elif references is not None:
            columns["alignment"] = _References(
                read_mlf(references, hmms, allow_commands=allow_commands, **options)
            )
        if matrices is not None:
            columns = {
                "features": feature_column(matrices, columns, cache, allow_commands, folders),
                **columns,
            }
        super().__init__(columns, factor, skip_mismatched, hmms=hmms, silence_models=silent)
