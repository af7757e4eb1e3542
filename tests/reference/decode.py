"""The beam search of docs/decode.md, with dictionaries, in float64.

A graph is a list of arcs (source, target, pdf, score, word) and a mapping of final scores.
"""

import math
from collections import defaultdict
from typing import NamedTuple


class Result(NamedTuple):
    score: float
    reached_final: bool
    #: (frames consumed before it, position in the list) for each arc of the best path.
    path: list
    #: (frames consumed before it, position in the list or None for a final score, source): slack.
    slacks: dict


NOTHING = Result(-math.inf, False, [], {})


def times(value, scale):
    return value if value == -math.inf else value * scale


def search(
    arcs,
    final,
    scores,
    *,
    beam=16.0,
    max_active=7000,
    min_active=200,
    allow_partial=True,
    acoustic_scale=1.0,
    graph_scale=1.0,
    word_penalty=0.0,
    log_prior=None,
):
    """`scores` is one item's `[T, V]`."""
    x = (scores.double() - (0 if log_prior is None else log_prior.double())).tolist()
    leaving = defaultdict(list)
    for index, arc in enumerate(arcs):
        leaving[arc[0], arc[2] < 0].append(index)

    def after(score, index, t):
        _, _, pdf, weight, word = arcs[index]
        score += times(weight, graph_scale) + (word_penalty if word else 0)
        return score if pdf < 0 else score + times(x[t][pdf], acoustic_scale)

    def close(active, cutoff, t):
        pending = set(active)
        while pending:
            state = pending.pop()
            for index in leaving[state, True]:
                score, target = after(active[state], index, t), arcs[index][1]
                if score >= cutoff and score > active.get(target, -math.inf):
                    active[target] = score
                    pending.add(target)
        return active

    frames, kept = [close({0: 0.0}, -beam, 0)], [{0}]
    for t in range(len(x)):
        reached = {}
        for state, before in frames[-1].items():
            for index in leaving[state, False]:
                score, target = after(before, index, t), arcs[index][1]
                if not score < math.inf:
                    return NOTHING._replace(score=math.nan)
                if score > reached.get(target, -math.inf):
                    reached[target] = score
        if not reached:
            return NOTHING
        ranked = sorted(reached.items(), key=lambda pair: (-pair[1], pair[0]))
        cutoff = ranked[0][1] - beam
        within = sum(score >= cutoff for _, score in ranked)
        ranked = ranked[: min(max(within, min_active), max_active or len(ranked))]
        frames.append(close(dict(ranked), cutoff if len(ranked) == within else ranked[-1][1], t + 1))
        kept.append(dict(ranked).keys())

    length = len(x)
    ends = {
        state: times(final[state], graph_scale)
        for state in frames[-1]
        if final.get(state, -math.inf) > -math.inf
    }
    reached_final = bool(ends)
    if not ends and not allow_partial:
        return NOTHING
    ends = ends or dict.fromkeys(frames[-1], 0.0)
    state = min(ends, key=lambda state: (-(frames[-1][state] + ends[state]), state))
    best = frames[-1][state] + ends[state]

    # Every arc between active states, and the best score from each state to the end.
    links = [
        (t, index, (t, source), (t + (not frameless), arcs[index][1]))
        for t, active in enumerate(frames)
        for source in active
        for frameless in ([True] if t == length else [False, True])
        for index in leaving[source, frameless]
        if arcs[index][1] in frames[t + (not frameless)]
    ]
    onward = defaultdict(lambda: -math.inf, {(length, state): score for state, score in ends.items()})
    changed = True
    while changed:
        changed = False
        for t, index, source, target in reversed(links):
            if (score := after(0.0, index, t) + onward[target]) > onward[source]:
                onward[source], changed = score, True
    slacks = {(length, None, state): best - (frames[-1][state] + score) for state, score in ends.items()}
    entering = defaultdict(list)
    for t, index, (_, source), target in links:
        score = after(frames[t][source], index, t)
        slacks[t, index, source] = best - (score + onward[target])
        if score == frames[target[0]][target[1]] and (t == target[0] or target[1] in kept[target[0]]):
            entering[target].append((source, t == target[0], index, t))

    # Of equal ways in: the lower source, then an arc that takes a frame, then the earlier arc.
    path, node = [], (length, state)
    while node != (0, 0):
        source, _, index, t = min(entering[node])
        path.append((t, index))
        node = (t, source)
    return Result(best, reached_final, path[::-1], slacks)
