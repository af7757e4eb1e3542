"""The transducer losses in float64, differentiated by autograd, and a search of one item at a time."""

import math

import numpy as np
import torch


def _log_sum(terms):
    """Over the first dimension, with a gradient of 0 where every term is -inf."""
    possible = (terms != -math.inf).any(0)
    return terms.where(possible, 0).logsumexp(0).where(possible, -math.inf)


def item_loss(
    logits, labels, blank, durations=None, sigma=0.0, fastemit=0.0, delay_penalty=0.0, normalise=True
):
    """Of unpadded [T, U + 1, V + D] logits."""
    frames, count = len(logits), len(labels)
    if frames == 0:
        return logits.sum() + (math.inf if count else 0)
    tokens = logits.shape[2] - len(durations or ())
    scores = logits[..., :tokens].log_softmax(2) if normalise else logits
    u = torch.arange(count + 1, device=logits.device)
    blanks = scores[..., blank]
    said = scores[:, u, [*labels, 0]]
    if fastemit:
        said = said + fastemit * (said - said.detach())
    said = said + delay_penalty * ((frames - 1) / 2 - torch.arange(frames).to(said))[:, None]
    # Each kind of arc: the frames and the labels that it passes, and its score at each node.
    arcs = [(1, 0, blanks), (0, 1, said)]
    if durations:
        chosen = logits[..., tokens:].log_softmax(2).unbind(2)
        arcs = [(d, 0, blanks + r) for d, r in zip(durations, chosen, strict=True) if d > 0]
        arcs += [(d, 1, said + r) for d, r in zip(durations, chosen, strict=True)]

    # diagonals[n][u] sums the paths to (n - u, u).
    diagonals = [logits.new_full((count + 1,), -math.inf).where(u > 0, 0)]
    for n in range(1, frames + count + 1):
        terms = [logits.new_full((count + 1,), -math.inf)]
        for step, said_more, score in arcs:
            if n >= step + said_more:
                t, before = n - u - step, (u - said_more).clamp(min=0)
                exists = (t >= 0) & (u >= said_more) & (n - u < frames + 1 - said_more)
                path = diagonals[n - step - said_more][before] + score[t.clamp(0, frames - 1), before] - sigma
                terms.append(path.where(exists, -math.inf))
        diagonals.append(_log_sum(torch.stack(terms)))
    return -diagonals[-1][count] + logits[:0].sum()


def losses(logits, targets, logit_lengths, target_lengths, blank=-1, **options):
    """[B], from padded tensors."""
    return torch.stack(
        [
            item_loss(logits[b, :frames, : count + 1].double(), targets[b, :count].tolist(), blank, **options)
            for b, (frames, count) in enumerate(
                zip(logit_lengths.tolist(), target_lengths.tolist(), strict=True)
            )
        ]
    )


def enumerated_loss(logits, labels, blank, durations=None):
    """The same from a walk along every path."""
    frames, tokens = len(logits), logits.shape[2] - len(durations or ())

    def onward(t, u):
        if t >= frames:
            return float(t == frames and u == len(labels))
        p, r = logits[t, u, :tokens].softmax(0).tolist(), logits[t, u, tokens:].softmax(0).tolist()
        total = 0.0
        for d, e, share in zip(durations, durations, r, strict=True) if durations else [(1, 0, 1.0)]:
            if d > 0:
                total += share * p[blank] * onward(t + d, u)
            if u < len(labels) and t + e < frames:
                total += share * p[labels[u]] * onward(t + e, u + 1)
        return total

    total = onward(0, 0)
    return -math.log(total) if total else math.inf


def joiner(encoded, predicted, weight, bias, activation="tanh", keep=1.0):
    hidden = getattr(torch, activation)(encoded.double()[:, :, None] + predicted.double()[:, None]) * keep
    return hidden @ weight.double().T + (0 if bias is None else bias.double())


def dropout_keep(seed, shape, p):
    """[B, T, U + 1, J]: the hash of docs/internals/transducer.md."""

    def mixed(x):
        x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> 31)

    b, t, u, j = np.ix_(*(np.arange(size, dtype=np.uint64) for size in shape))
    key = mixed(mixed(b + np.uint64(seed)) + (t << 32) + u)
    x = (key + j // 2 * 0x9E3779B9).astype(np.uint32)
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15) ^ (key >> 32).astype(np.uint32)) * np.uint32(0x846CA68B)
    bits = ((x ^ (x >> 16)) >> (j % 2 * 16)) & 0xFFFF
    return torch.from_numpy((bits >= round(p * 2**16)) / (1 - p))


def greedy(encoded, predict, joint, blank, durations=None, max_symbols=10):
    """The labels of one item's [T, J], and their frames."""
    found, t, at_frame = [], 0, 0
    predicted, state = predict(torch.tensor([blank], device=encoded.device), None)
    while t < len(encoded):
        logits = joint(encoded[t : t + 1], predicted)[0]
        tokens = len(logits) - len(durations or ())
        token = int(logits[:tokens].argmax())
        step = durations[int(logits[tokens:].argmax())] if durations else 0
        if token != blank:
            found.append((token, t))
            predicted, state = predict(torch.tensor([token], device=encoded.device), state)
            at_frame += 1
        if step == 0 and (token == blank or at_frame == max_symbols):
            step = 1
        if step:
            t, at_frame = t + step, 0
    return [token for token, _ in found], [frame for _, frame in found]
