"""Sums over a graph's paths in float64, by dense matrices. It shares nothing with the product."""

import math
from typing import NamedTuple

import torch

# Stands for -inf, whose gradients would be NaN.
NEVER = -1e30


class Spec(NamedTuple):
    states: int
    #: (source, target, pdf, score, words, phone)
    arcs: list
    initial: dict
    final: dict


def dense(scores, states):
    return torch.tensor([scores.get(state, NEVER) for state in range(states)], dtype=torch.float64)


def forward(x, spec, leak=0.0, targets=None):
    """The log partition of the scaled scores x [T, V], and the expected frames whose pdf is the target."""
    sources, ends, pdfs = (
        torch.tensor([arc[:3] for arc in spec.arcs], dtype=torch.long).reshape(-1, 3).unbind(1)
    )
    scores = torch.tensor([arc[3] for arc in spec.arcs], dtype=torch.float64)
    entering = torch.where(ends == torch.arange(spec.states)[:, None], 0, NEVER).double()
    initial = dense(spec.initial, spec.states)

    def leaked(alpha):
        return torch.logaddexp(alpha, math.log(leak) + initial + alpha.logsumexp(0)) if leak else alpha

    alpha, mean = leaked(initial), torch.zeros_like(initial)
    for t, row in enumerate(x.clamp(min=NEVER)):
        paths = entering + (alpha[sources] + scores + row[pdfs])
        if targets is not None:
            mean = paths.softmax(1) @ (mean[sources] + (pdfs == targets[t]))
        alpha = leaked(paths.logsumexp(1))
    ending = alpha + dense(spec.final, spec.states) + x[:0].sum()
    if ending.max() < NEVER / 2:
        return x[:0].sum() - math.inf, x[:0].sum()
    return ending.logsumexp(0), ending.softmax(0) @ mean


def paths(x, spec):
    """Every path, as (score, arcs). For small graphs and few frames."""
    partial = [(score, state, []) for state, score in spec.initial.items()]
    for row in x.tolist():
        partial = [
            (score + arc[3] + row[arc[2]], arc[1], [*taken, arc])
            for score, state, taken in partial
            for arc in spec.arcs
            if arc[0] == state
        ]
    return [(score + spec.final[state], taken) for score, state, taken in partial if state in spec.final]


def ctc(x, labels, blank=0, best=False):
    """The log of the sum, or the maximum, over the timings of labels in the scores x [T, V]."""
    units = torch.full((2 * len(labels) + 1,), blank)
    units[1::2] = torch.as_tensor(labels, dtype=torch.long)
    skips = torch.where(units != units.roll(2), 0, NEVER).double()
    never = torch.full((2,), NEVER, dtype=torch.float64)
    alpha = dense({0: 0.0}, len(units)) + x[:0].sum()
    for row in x.clamp(min=NEVER)[:, units]:
        before = torch.cat([never, alpha])
        ways = torch.stack([alpha, before[1:-1], before[:-2] + skips])
        alpha = row + (ways.amax(0) if best else ways.logsumexp(0))
    total = alpha[-2:].amax(0) if best else alpha[-2:].logsumexp(0)
    return total if total > NEVER / 2 else x[:0].sum() - math.inf
