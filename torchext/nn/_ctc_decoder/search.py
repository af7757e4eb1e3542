"""From scores to transcripts, n-best lists and expected errors, through the search and its lattices."""

import math
from functools import cache
from itertools import chain, count
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchext import align, lattice
from torchext._ops import InputError
from torchext.decode._ctc_graph import ROLES
from torchext.decode._search import labelled_path, lattice_arrays
from torchext.lattice._mbr import slot_posteriors
from torchext.lattice._n_best import n_best_paths
from torchext.nn._ctc_decoder.frames import rated_by_frames, vague_items
from torchext.nn._ctc_decoder.graph import Parts
from torchext.nn._ctc_decoder.text import Reader, Words, compacted
from torchext.structures import LatticeBatch
from torchext.structures._build import FrameLattices, build_lattices
from torchext.structures.decoding_graph import DecodingTables
from torchext.structures.transcript import Transcript

# Several sequences of word pieces can spell one text. So a list may take this many times n to fill.
_MOST_SURPLUS = 16
# The lattice beam with which a vague item starts. It mostly holds thousands of texts.
_VAGUE_BEAM = 1.0
_LAST_DOUBLED_BEAM = 16.0
# A list's ranks get their confidences together, up to this many edges in all.
_RATED_EDGES = 1 << 22

Result = TypeVar("Result")


def _along(column: Tensor, edges: Tensor, padding: int) -> Tensor:
    """The column's value for each of `edges`, which are padded with -1."""
    return torch.nn.functional.pad(column, (0, 1), value=padding)[edges]


def _chosen(vague: Tensor, theirs: list[Result], others: list[Result]) -> list[Result]:
    return [
        x if is_vague else other for is_vague, x, other in zip(vague.tolist(), theirs, others, strict=True)
    ]


def _list_posteriors(edges: FrameLattices, words: Tensor) -> Tensor:
    """`[B * K, W]` for `words` `[B, K, W]`. A GPU takes as long for a few copies of a batch as for one."""

    @cache
    def copies(count: int) -> LatticeBatch:
        columns: list[Any] = [x.repeat(count) if isinstance(x, Tensor) else x for x in edges]
        return build_lattices(FrameLattices(*columns))

    ranks = []
    for group in words.transpose(0, 1).split(max(_RATED_EDGES // max(len(edges.words), 1), 1)):
        rows = group.flatten(0, 1)
        ranks.append(slot_posteriors(copies(len(group)), rows, (rows != 0).sum(1)).view(group.shape))
    return torch.cat(ranks).transpose(0, 1).flatten(0, 1)


def _distinct(transcripts: list[Transcript]) -> list[Transcript]:
    first: dict[str, Transcript] = {}
    for transcript in transcripts:
        if transcript.score > -math.inf:
            first.setdefault(transcript.text, transcript)
    return list(first.values())


class Search(NamedTuple):
    """A decoder with the settings of one call. Its methods take scores `[B, T, V]` and lengths `[B]`.

    Vague items and the others are done apart, each with the other kind's lengths set to 0.
    """

    tables: DecodingTables
    parts: Parts
    reader: Reader
    #: The search's, apart from the next.
    options: dict[str, Any]
    lattice_beam: float

    def _vague(self, log_probs: Tensor, lengths: Tensor) -> Tensor | None:
        return vague_items(log_probs, lengths, len(self.tables.scores))

    def _edges(self, log_probs: Tensor, lengths: Tensor, beam: float) -> tuple[FrameLattices, Tensor]:
        """Lattices whose graph scores hold every weight and bonus, and their edges' codes."""
        edges = lattice_arrays(log_probs, self.tables, lengths, **self.options, lattice_beam=beam)
        assert edges.phones is not None
        scores = edges.graph_scores * self.options["graph_scale"]
        scores = torch.where(edges.words > 0, scores + self.options["word_penalty"], scores)
        codes = edges.phones.masked_fill(edges.pdfs < 0, -1)
        return edges._replace(graph_scores=scores, phones=None), codes

    def _by_spelling(self, edges: FrameLattices, codes: Tensor) -> LatticeBatch:
        """Lattices whose "words" are tokens, so that paths differ in them if they differ in text."""
        labels = codes.masked_fill((codes < 0) | (codes % ROLES == 0), 0)
        if self.parts.twins.any():
            twins = self.parts.twins.to(codes.device)[edges.words]
            labels = torch.where(twins > 0, twins + ROLES * len(self.parts.tokens), labels)
        return build_lattices(edges._replace(words=labels))

    def _best_by_search(self, log_probs: Tensor, lengths: Tensor, confidences: bool) -> list[Transcript]:
        tables = self.tables._replace(transition_ids=self.tables.phones)
        path = labelled_path(log_probs, tables, lengths, **self.options)
        if (bad := path.score.isnan().nonzero()).numel():
            error = InputError("item 0: expected log_probs without NaN or +inf, and a length from 0 to T")
            error.item = error.item_at = 0
            raise error.about(int(bad[0]))
        words = self.reader.read(path.pdfs, path.words)
        if confidences:
            words = rated_by_frames(words, log_probs, path.pdfs[:, None], self.parts.blank)
        return words.transcripts(path.score)

    def _best_by_lattice(self, log_probs: Tensor, lengths: Tensor) -> list[Transcript]:
        edges, codes = self._edges(log_probs, lengths, self.lattice_beam)
        # Only stored scores are read, so codes can stand for pdfs.
        lattices = build_lattices(edges._replace(pdfs=codes))
        best = lattice.best_path(None, lattices)
        words = compacted(best.words)
        read = self.reader.read(best.pdfs, words, slot_posteriors(lattices, words, best.word_lengths))
        return rated_by_frames(read, log_probs, best.pdfs[:, None], self.parts.blank).transcripts(best.score)

    def best(self, log_probs: Tensor, lengths: Tensor, confidences: bool) -> list[Transcript]:
        if self.parts.by_frames or not confidences:
            return self._best_by_search(log_probs, lengths, confidences)
        if (vague := self._vague(log_probs, lengths)) is None:
            return self._best_by_lattice(log_probs, lengths)
        theirs = self._best_by_search(log_probs, lengths * vague, True)
        return _chosen(vague, theirs, self._best_by_lattice(log_probs, lengths * ~vague))

    def _lists(
        self, log_probs: Tensor, lengths: Tensor, n: int, confidences: bool, beam: float, by_frames: bool
    ) -> list[list[Transcript]]:
        edges, codes = self._edges(log_probs, lengths, beam)
        spelt = self._by_spelling(edges, codes)
        wanted = n
        while True:
            best, paths = n_best_paths(None, spelt, wanted)
            # Lists are often far shorter than n.
            size = max((best.score > -math.inf).sum(1).tolist(), default=0)
            if size == 0:
                return [[] for _ in range(len(log_probs))]
            found = _along(codes, paths[:, :size], -1)
            words = compacted(_along(edges.words, paths[:, :size], 0))
            posteriors = _list_posteriors(edges, words) if confidences and not by_frames else None
            read = self.reader.read(found.flatten(0, 1), words.flatten(0, 1), posteriors)
            if confidences:
                read = rated_by_frames(read, log_probs, found, self.parts.blank)
            flat = read.transcripts(best.score[:, :size])
            rows = [flat[start : start + size] for start in range(0, len(flat), size)]
            lists = [_distinct(row)[:n] for row in rows]
            short = any(
                len(own) < n and row[-1].score > -math.inf for own, row in zip(lists, rows, strict=True)
            )
            if not short or size < wanted or wanted >= _MOST_SURPLUS * n:
                return lists
            wanted *= 2

    def lists(self, log_probs: Tensor, lengths: Tensor, n: int, confidences: bool) -> list[list[Transcript]]:
        widest, beam, pending = self.options["beam"], _VAGUE_BEAM, self._vague(log_probs, lengths)
        clear = lengths if pending is None else lengths * ~pending
        lists = self._lists(log_probs, clear, n, confidences, widest, self.parts.by_frames)
        # A lattice has every path within its beam, so a full list that ends there is the exact one.
        while pending is not None and pending.any():
            found = self._lists(log_probs, lengths * pending, n, confidences, min(beam, widest), True)
            lists = _chosen(pending, found, lists)
            short = [bool(own) and (len(own) < n or own[0].score - own[-1].score > beam) for own in found]
            pending = pending & pending.new_tensor(short) if beam < widest else None
            beam = 2 * beam if beam < _LAST_DOUBLED_BEAM else widest
        return lists

    def _expected_errors(
        self, log_probs: Tensor, lengths: Tensor, references: list[list[str]], n: int, beam: float
    ) -> Tensor:
        edges, codes = self._edges(log_probs, lengths, beam)
        best, paths = n_best_paths(log_probs, self._by_spelling(edges, codes), n, sum_paths=True)
        paths = paths.flatten(0, 1)
        read = self.reader.read(_along(codes, paths, -1), compacted(_along(edges.words, paths, 0)))
        ids, sizes = self._numbered(read, references)
        cut = len(paths)
        hypotheses, their_sizes = (x[:cut].unflatten(0, best.score.shape) for x in (ids, sizes))
        return align.mwer_loss(best.score, hypotheses, ids[cut:], their_sizes, sizes[cut:], reduction="none")

    def expected_errors(
        self, log_probs: Tensor, lengths: Tensor, references: list[list[str]], n: int
    ) -> Tensor:
        beam = self.options["beam"]
        if (vague := self._vague(log_probs, lengths)) is None:
            return self._expected_errors(log_probs, lengths, references, n, beam)
        theirs = self._expected_errors(log_probs, lengths * vague, references, n, min(beam, _VAGUE_BEAM))
        return theirs.where(vague, self._expected_errors(log_probs, lengths * ~vague, references, n, beam))

    def _numbered(self, hypotheses: Words, references: list[list[str]]) -> tuple[Tensor, Tensor]:
        """A padded row of ids for each hypothesis and then each reference, and their lengths."""
        words = chain(hypotheses.texts, *references)
        numbers: dict[str, int] = {}
        flat = list(
            map(numbers.setdefault, map(str.casefold, words) if self.parts.caseless else words, count())
        )
        sizes = np.append(hypotheses.counts, np.fromiter(map(len, references), np.int64))
        ids = np.zeros((len(sizes), sizes.max(initial=0)), np.int64)
        ids[np.arange(ids.shape[1]) < sizes[:, None]] = flat
        device = self.tables.scores.device
        return torch.from_numpy(ids).to(device), torch.from_numpy(sizes).to(device)
