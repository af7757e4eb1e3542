"""Seeded random lattices, with all the irregularities of real ones."""

import itertools
import random
from typing import NamedTuple

import torch

from tests.reference.lattice import Edge, cells
from torchext import Alignment, HmmSet, Lattice, LatticeBatch, WordLattice
from torchext.structures._build import FrameLattices

PDFS = 9
PHONES = 4


def random_edges(seed, frames, states=8, extra=14, pdfs=PDFS):
    """Unsorted, with parallel and frameless edges, dead ends that overrun, and an unreachable state."""
    rng = random.Random(seed)
    times = [0, *sorted(rng.randint(0, frames) for _ in range(states - 2)), frames]
    dead, unreachable = states, states + 1
    names = [*rng.sample(range(1, states + 1), states)]
    names = [0, *names[2:], states + 1, *names[:2]]

    def edge(source, target, length):
        runs = [rng.randrange(pdfs) for _ in range(length) for _ in range(rng.randint(1, 3))][:length]
        phones = [1 + (pdf + (rng.random() < 0.2)) % PHONES for pdf in runs]
        word = rng.choice([0, rng.randint(1, 50)])
        return Edge(names[source], names[target], runs, phones, -3 * rng.random(), -9 * rng.random(), word)

    pairs = [(state, state + 1) for state in range(states - 1)]
    pairs += [sorted(rng.sample(range(states), 2)) for _ in range(extra)]
    edges = [edge(source, target, times[target] - times[source]) for source, target in pairs]
    edges += [
        edge(rng.randrange(states), dead, rng.randint(0, 4)),
        edge(unreachable, rng.randrange(states), 2),
    ]
    rng.shuffle(edges)
    return edges


def build(edges, phones=True):
    sources, targets, pdfs, phone_lists, graph, stored, words = (
        zip(*edges, strict=True) if edges else [()] * 7
    )
    return Lattice.from_edges(
        sources,
        targets,
        pdfs,
        graph,
        acoustic_scores=stored,
        words=words,
        phones=phone_lists if phones else None,
    )


class Sample(NamedTuple):
    items: list
    lattices: LatticeBatch
    scores: torch.Tensor
    targets: Alignment

    def edges_of(self, values, item):
        first = sum(len(edges) for edges in self.items[:item])
        return values[first : first + len(self.items[item])]


def sample_of(items, device="cpu", dtype=torch.float64, pdfs=PDFS, seed=0):
    """Scores that are longer and wider than the lattices need, and targets that the lattices often match."""
    rng = random.Random(seed)
    alignments = []
    for edges in items:
        listed, length = cells(edges)
        frames = [[(rng.randrange(pdfs), 1 + rng.randrange(PHONES))] for _ in range(length)]
        for t, pdf, phone in (cell for row in listed for cell in row):
            frames[t].append((pdf, phone))
        chosen = [rng.choice(options) for options in frames]
        alignments.append(Alignment([pdf for pdf, _ in chosen], [phone for _, phone in chosen]))
    targets = Alignment.stack(alignments)
    generator = torch.Generator().manual_seed(seed)
    scores = 2 * torch.randn(
        len(items), targets.pdfs.shape[1] + 2, pdfs + 2, generator=generator, dtype=torch.float64
    )
    lattices = LatticeBatch.from_lattices(map(build, items), [f"utt{index}" for index in range(len(items))])
    return Sample(items, lattices.to(device), scores.to(device, dtype), targets.to(device))


def random_sample(seed, lengths=(7, 40, 1, 19), **options):
    return sample_of([random_edges(100 * seed + i, n) for i, n in enumerate(lengths)], seed=seed, **options)


def random_frame_edges(seed, frames, width=3, extra=4):
    """Edges of one frame or none, in any order and with chains of frameless ones, and each state's frame."""
    rng = random.Random(seed)
    layers, count = [[0]], 1
    for _ in range(frames + 1):
        size = rng.randint(1, width)
        layers.append(list(range(count, count + size)))
        count += size
    names = [0, *rng.sample(range(1, count), count - 1), count]
    layers.append([count])
    times = [0] * (count + 1)
    edges = []

    def add(source, target, timed):
        pdfs = [rng.randrange(PDFS)] * timed
        phones = [rng.randint(1, PHONES)] * timed
        word = rng.choice([0, 0, rng.randint(1, 50)])
        edges.append(Edge(names[source], names[target], pdfs, phones, -rng.random(), -rng.random(), word))

    for index, (before, after) in enumerate(itertools.pairwise(layers)):
        pairs = [(rng.choice(before), state) for state in after] + [
            (state, rng.choice(after)) for state in before
        ]
        for source, target in pairs + [(rng.choice(before), rng.choice(after)) for _ in range(extra)]:
            add(source, target, 0 < index <= frames)
            times[names[target]] = min(index, frames)
        for source, target in itertools.pairwise(after):
            if rng.random() < 0.8:
                add(source, target, False)
    rng.shuffle(edges)
    return edges, times


def frame_arrays(items, device="cpu"):
    """What `build_lattices` takes, from pairs of edges and their states' frames."""
    edges = [edge for listed, _ in items for edge in listed]
    sources, targets, pdfs, phones, graph, stored, words = zip(*edges, strict=True) if edges else [()] * 7

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int64, device=device)

    return FrameLattices(
        ints(len(times) for _, times in items),
        ints(len(listed) for listed, _ in items),
        ints(time for _, times in items for time in times),
        *map(ints, (sources, targets, words)),
        *(torch.tensor(scores, dtype=torch.float64, device=device) for scores in (graph, stored)),
        *(ints(row[0] if row else -1 for row in rows) for rows in (pdfs, phones)),
    )


def content(item):
    """All that a lattice or a word lattice says."""
    return {
        name: x.tolist() if isinstance(x, torch.Tensor) else x for name, x in item._arrays._asdict().items()
    }


def random_hmm(rng, senones, moves):
    """`moves` lists the steps that a state may take. Row 0 is the entry."""
    size = len(senones) + 2
    return senones, [
        [rng.uniform(0.1, 0.9) * (to - row in moves and to > 0 and row < size - 1) for to in range(size)]
        for row in range(size)
    ]


_rng = random.Random(0)
MODELS = {
    "a": random_hmm(_rng, [0, 1, 2], (0, 1)),
    "b": random_hmm(_rng, [3, 1, 3], (0, 1, 2)),
    "two": random_hmm(_rng, [4, 5], (0, 1)),
    "long": random_hmm(_rng, [0, 2, 4, 6, 5, 3], (0, 1, 2, 3)),
    "sil": random_hmm(_rng, [6, 7, 8], (-2, 0, 1, 2)),
    "sp": random_hmm(_rng, [7], (0, 1, 2)),
}
HMMS = HmmSet.from_models(MODELS)


def random_word_edges(seed, frames):
    """The edges of random_edges, each with units for its frames. Many durations are impossible."""
    rng = random.Random(seed)
    edges = random_edges(seed, frames, states=5, extra=12)
    edges.append(Edge(0, 6, [0] * frames, []))

    def units(length):
        if length == 0 and rng.random() < 0.5:
            return []
        cuts = [0, *sorted(rng.randint(0, length) for _ in range(rng.choice([0, 0, 1, 2]))), length]
        durations = [end - begin for begin, end in itertools.pairwise(cuts)]
        return [(rng.choice(["sp", "sp", "b"] if n < 1 else list(MODELS)), n) for n in durations]

    return [(edge, units(len(edge.pdfs))) for edge in edges[:-1]] + [(edges[-1], [("sp", frames)])]


def build_words(word_edges):
    edges, units = zip(*word_edges, strict=True)
    sources, targets, _, _, graph, stored, words = zip(*edges, strict=True)
    return WordLattice.from_edges(sources, targets, units, graph, acoustic_scores=stored, words=words)
