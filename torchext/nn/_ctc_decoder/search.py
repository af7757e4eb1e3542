"""From scores to transcripts, n-best lists and expected errors, through the search and its lattices."""

import math
from collections.abc import Callable
from functools import cache
from itertools import chain, compress, count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchext import align, lattice
from torchext._ops.arguments import wide
from torchext.decode._ctc_graph import ROLES
from torchext.decode._search import labelled_path, lattice_arrays
from torchext.lattice._mbr import slot_posteriors
from torchext.lattice._n_best import n_best_paths
from torchext.nn._ctc_decoder.frames import SURE_BEAM, VAGUE_BEAM, item_error, lattice_beams, rated_by_frames
from torchext.nn._ctc_decoder.graph import Parts
from torchext.nn._ctc_decoder.text import Reader, Words, compacted
from torchext.structures import LatticeBatch
from torchext.structures._build import FrameLattices, build_lattices
from torchext.structures.decoding_graph import DecodingTables
from torchext.structures.transcript import Transcript

# Several sequences of word pieces can spell one text. So a list may take this many times n to fill.
_MOST_SURPLUS = 16
# A list's ranks get their confidences together, up to this many edges in all.
_RATED_EDGES = 1 << 22

#: Takes which items to do, their lattice beam, and whether they are vague. Gives which fell short.
Attempt = Callable[[list[bool], float, bool], list[bool]]


def _along(column: Tensor, edges: Tensor, padding: int) -> Tensor:
    """The column's value for each of `edges`, which are padded with -1."""
    return torch.nn.functional.pad(column, (0, 1), value=padding)[edges]


def _only(lengths: Tensor, taken: list[bool]) -> Tensor:
    return lengths if all(taken) else lengths * lengths.new_tensor(taken)


def _widening(beams: list[float], widest: float, attempt: Attempt) -> None:
    """Tries each item at its beam, and then at wider ones while it falls short."""
    pending = {item: (beam, beam == VAGUE_BEAM < widest) for item, beam in enumerate(beams)}
    while pending:
        beam, is_vague = kind = min(pending.values())
        taken = [pending.get(item) == kind for item in range(len(beams))]
        short = attempt(taken, beam, is_vague)
        for item in compress(count(), taken):
            if short[item] and beam < widest:
                pending[item] = min(2 * beam, widest) if beam < SURE_BEAM else widest, is_vague
            else:
                del pending[item]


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

    Items that get different lattice beams are done apart, with the others' lengths set to 0.
    """

    tables: DecodingTables
    parts: Parts
    reader: Reader
    #: The search's, apart from the next.
    options: dict[str, Any]
    lattice_beam: float

    def _beams(self, log_probs: Tensor, lengths: Tensor, widest: float) -> list[float]:
        return lattice_beams(log_probs, lengths, len(self.tables.scores), widest)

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
            raise item_error(int(bad[0]), "expected log_probs without NaN or +inf, and a length from 0 to T")
        words = self.reader.read(path.pdfs, path.words)
        if confidences:
            words = rated_by_frames(words, log_probs, path.pdfs[:, None], self.parts.blank)
        return words.transcripts(path.score)

    def _best_by_lattice(self, log_probs: Tensor, lengths: Tensor, beam: float) -> list[Transcript]:
        if beam == VAGUE_BEAM < self.lattice_beam:
            return self._best_by_search(log_probs, lengths, True)
        edges, codes = self._edges(log_probs, lengths, beam)
        # Only stored scores are read, so codes can stand for pdfs.
        lattices = build_lattices(edges._replace(pdfs=codes))
        best = lattice.best_path(None, lattices)
        words = compacted(best.words)
        read = self.reader.read(best.pdfs, words, slot_posteriors(lattices, words, best.word_lengths))
        return rated_by_frames(read, log_probs, best.pdfs[:, None], self.parts.blank).transcripts(best.score)

    def best(self, log_probs: Tensor, lengths: Tensor, confidences: bool) -> list[Transcript]:
        if self.parts.by_frames or not confidences:
            return self._best_by_search(log_probs, lengths, confidences)
        beams = self._beams(log_probs, lengths, self.lattice_beam)
        found = {
            beam: self._best_by_lattice(log_probs, _only(lengths, [own == beam for own in beams]), beam)
            for beam in sorted(set(beams))
        }
        return [found[beam][item] for item, beam in enumerate(beams)]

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
        lists: list[list[Transcript]] = [[] for _ in range(len(log_probs))]

        def attempt(taken: list[bool], beam: float, is_vague: bool) -> list[bool]:
            by_frames = is_vague or self.parts.by_frames
            found = self._lists(log_probs, _only(lengths, taken), n, confidences, beam, by_frames)
            for item in compress(count(), taken):
                lists[item] = found[item]
            # A lattice has every path within its beam, so a full list that ends there is the exact one.
            return [bool(own) and (len(own) < n or own[0].score - own[-1].score > beam) for own in found]

        _widening(self._beams(log_probs, lengths, self.options["beam"]), self.options["beam"], attempt)
        return lists

    def _expected_errors(
        self, log_probs: Tensor, lengths: Tensor, references: list[list[str]], n: int, beam: float
    ) -> tuple[Tensor, Tensor]:
        """The losses, and whether each item's list is short."""
        edges, codes = self._edges(log_probs, lengths, beam)
        best, paths = n_best_paths(log_probs, self._by_spelling(edges, codes), n, sum_paths=True)
        paths = paths.flatten(0, 1)
        read = self.reader.read(_along(codes, paths, -1), compacted(_along(edges.words, paths, 0)))
        ids, sizes = self._numbered(read, references)
        cut = len(paths)
        hypotheses, their_sizes = (x[:cut].unflatten(0, best.score.shape) for x in (ids, sizes))
        losses = align.mwer_loss(
            best.score, hypotheses, ids[cut:], their_sizes, sizes[cut:], reduction="none"
        )
        return losses, best.score[:, -1] == -math.inf

    def expected_errors(
        self, log_probs: Tensor, lengths: Tensor, references: list[list[str]], n: int
    ) -> Tensor:
        widest = self.options["beam"]
        beams = self._beams(log_probs, lengths, widest)
        if all(beam == widest for beam in beams):
            return self._expected_errors(log_probs, lengths, references, n, widest)[0]
        losses = torch.zeros(len(beams), dtype=wide(log_probs.dtype), device=log_probs.device)

        def attempt(taken: list[bool], beam: float, _: bool) -> list[bool]:
            nonlocal losses
            found, short = self._expected_errors(log_probs, _only(lengths, taken), references, n, beam)
            losses = found.where(short.new_tensor(taken), losses)
            return short.tolist()

        _widening(beams, widest, attempt)
        return losses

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
