"""Seeded random graphs."""

import random

from tests.reference.graph import Spec
from torchext import Graph

PDFS = 6


def random_spec(seed, states=5, extra=6):
    """With a path of every length, a dead end, an unreachable state, parallel arcs and lists of words."""
    rng = random.Random(seed)
    pairs = [(state, (state + 1) % states) for state in range(states)] + [
        (0, 0),
        (1, states),
        (states + 1, 2),
    ]
    pairs += [(rng.randrange(states), rng.randrange(states)) for _ in range(extra)]
    arcs = [
        (
            *pair,
            rng.randrange(PDFS),
            -2 * rng.random(),
            rng.sample(range(1, 99), rng.choice([0, 0, 1, 3])),
            rng.randint(1, 9),
        )
        for pair in pairs
    ]
    rng.shuffle(arcs)
    return Spec(
        states + 2, arcs, {0: -rng.random(), 2: -rng.random()}, {0: -rng.random(), states - 1: -rng.random()}
    )


def mixed_spec(seed, states=40):
    """With a hub, lists of many sizes, states that one pdf enters, and a pdf that no arc has."""
    rng = random.Random(seed)
    spec = random_spec(seed, states, 5 * states)
    for state, count in enumerate([1100, 70, 33, 17]):
        for _ in range(count):
            other, pdf, score = rng.randrange(states), rng.randrange(PDFS), -5 * rng.random()
            spec.arcs.extend([(other, state, pdf, score, [], 1), (state, other, pdf, score, [], 1)])
    arcs = [(r, s, s % PDFS if s % 3 == 1 else pdf, *rest) for r, s, pdf, *rest in spec.arcs]
    return spec._replace(arcs=[(r, s, PDFS if pdf == 2 else pdf, *rest) for r, s, pdf, *rest in arcs])


def build(spec):
    sources, targets, pdfs, scores, words, phones = zip(*spec.arcs, strict=True) if spec.arcs else [()] * 6
    return Graph.from_arcs(
        sources, targets, pdfs, scores, initial=spec.initial, final=spec.final, words=words, phones=phones
    )
