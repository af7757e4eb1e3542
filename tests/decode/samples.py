"""Small graphs and scores for the search."""

import math
import random

import torch
from torch.nn.utils.rnn import pad_sequence

from torchext.decode import DecodingGraph

PDFS = 6


def random_graph(seed, states=30, whole=False, frameless=0.3):
    """Arcs and final scores. Whole scores make ties. Frameless arcs follow a hidden order of the states."""
    rng = random.Random(seed)
    order = rng.sample(range(states), states)

    def score():
        return (
            -math.inf if rng.random() < 0.02 else float(rng.randint(-3, 1)) if whole else rng.uniform(-3, 0.5)
        )

    arcs = []
    for place, state in enumerate(order):
        for _ in range(rng.choice([1, 2, 3, 3, 4, 12])):
            arcs.append(
                (state, rng.randrange(states), rng.randrange(PDFS), score(), rng.choice([0, 0, 1, 2, 3]))
            )
        while place + 1 < states and rng.random() < frameless:
            arcs.append((state, rng.choice(order[place + 1 :]), -1, score(), rng.choice([0, 0, 4])))
    rng.shuffle(arcs)
    return arcs, {
        state: score() for state in rng.sample(range(states), rng.choice([1, states // 3 + 1, states]))
    }


def build(arcs, final, **more):
    sources, targets, pdfs, scores, words = map(list, zip(*arcs, strict=True))
    return DecodingGraph.from_arcs(sources, targets, pdfs, scores, final=final, words=words, **more)


def random_scores(lengths, seed=0, whole=False):
    """With NaN as padding."""
    generator = torch.Generator().manual_seed(seed)
    items = [2 * torch.randn(length, PDFS, generator=generator, dtype=torch.float64) for length in lengths]
    scores = pad_sequence(items, batch_first=True, padding_value=math.nan)
    return scores.round() if whole else scores, torch.tensor(lengths)


def random_options(seed, whole=False):
    rng = random.Random(seed)
    return {
        "beam": rng.choice([0.0, 1.0, 3.0, 6.0, math.inf]),
        "max_active": rng.choice([1, 3, 10, 45, None]),
        "min_active": rng.choice([0, 2, 7, 40]),
        "allow_partial": rng.random() < 0.7,
        "acoustic_scale": rng.choice([1.0, 0.5] if whole else [1.0, 0.37, 30.0]),
        "graph_scale": rng.choice([1.0, 0.0, -1.0, 2.0] if whole else [1.0, 0.61]),
        "word_penalty": rng.choice([0.0, 1.0, -2.0]),
        "log_prior": rng.choice([None, torch.arange(PDFS, dtype=torch.float64) - 4]),
    }


def on(device, options):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}


def wide_graph(states, degree, seed=0, pdfs=PDFS, flat=False):
    """Too large for the reference. Every state is final, and every fifth has a frameless arc."""
    generator = torch.Generator().manual_seed(seed)

    def below(limit, count):
        return torch.randint(limit, (count,), generator=generator)

    count, skips = states * degree, torch.arange(0, states - 7, 5)
    total = count + len(skips)
    return DecodingGraph.from_arcs(
        torch.cat([torch.arange(count) // degree, skips]),
        torch.cat([below(states, count), skips + 7]),
        torch.cat([below(pdfs, count), torch.full_like(skips, -1)]),
        None if flat else -torch.rand(total, generator=generator),
        final=dict.fromkeys(range(states), 0.0),
        words=below(50, total),
    )


def hybrid_scores(data, model, count):
    """For AN4's held-out utterances: noise, in which the aligned pdfs stand out a little."""
    from torchext import io

    generator = torch.Generator().manual_seed(0)
    found = {}
    for key, alignment in list(io.read_alignments(data / "an4/dev/ali.1.gz", model))[:count]:
        noise = torch.randn(len(alignment), model.num_pdfs, generator=generator)
        found[key] = 10 * noise + 14 * torch.nn.functional.one_hot(alignment.pdfs, model.num_pdfs)
    return found


def padded(items, device):
    items = list(items)
    return pad_sequence(items, batch_first=True).to(device), torch.tensor(
        list(map(len, items)), device=device
    )


def words_of(best):
    return [row[:count] for row, count in zip(best.words.tolist(), best.word_lengths.tolist(), strict=True)]
