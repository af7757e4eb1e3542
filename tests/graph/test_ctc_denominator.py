"""CTC's denominator and its numerators, against lists of all paths."""

import itertools
import math
import pickle
from collections import Counter

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.checks import assert_near, assert_same_bits
from torchext import Graph, graph

SENTENCES = [[1, 2], [2, 2, 3], [], [1, 2, 3, 1], [3], [1, 2]]


def log_probability(sentence, sentences, order, added):
    """Three tokens and the end can follow a history."""

    def ngrams(tokens):
        padded = [*["start"] * (order - 1), *tokens, "end"]
        return [tuple(padded[at : at + order]) for at in range(len(tokens) + 1)]

    counts = Counter(ngram for tokens in sentences for ngram in ngrams(tokens))
    totals = Counter(ngram[:-1] for ngram in counts.elements())
    shares = [(counts[x] + added, totals[x[:-1]] + 4 * added) for x in ngrams(sentence)]
    return sum(math.log(own / total) if own else -math.inf for own, total in shares)


def padded(sentences, device):
    rows = [torch.tensor(tokens, dtype=torch.long) for tokens in sentences]
    return pad_sequence(rows, True, -1).to(device), torch.tensor(list(map(len, rows)), device=device)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize(("blank", "added"), [(0, 0), (2, 0), (2, 0.5)])
def test_both_graphs_against_all_paths(device, order, blank, added):
    def renamed(tokens):
        return [(token + blank) % 4 for token in tokens]

    sentences, frames = list(map(renamed, SENTENCES)), 5
    scores = torch.randn(frames, 4, dtype=torch.float64)
    sums = Counter()
    for path in itertools.product(range(4), repeat=frames):
        said = tuple(unit for unit, _ in itertools.groupby(path) if unit != blank)
        prior = log_probability(said, sentences, order, added)
        sums[said] += math.exp(scores[range(frames), path].sum() + prior)

    denominator = graph.ctc_denominator(iter(sentences), 4, blank=blank, order=order, smoothing=added)
    denominator = pickle.loads(pickle.dumps(denominator)).to(device)
    numerators = graph.ctc_graphs(*padded(list(sums), device), blank, denominator=denominator)
    scores, lengths = (
        scores.to(device).expand(len(sums), -1, -1),
        torch.full((len(sums),), frames, device=device),
    )
    expected = torch.tensor(list(sums.values()), dtype=torch.float64)
    assert_near(graph.log_partition(scores, denominator, lengths)[0], expected.sum().log(), 1e-12)
    assert_near(graph.log_partition(scores, numerators, lengths), expected.log(), 1e-12)
    assert_near(graph.posteriors(scores, numerators, lengths).sum(2)[:, 0], (expected > 0).double(), 1e-12)
    made = graph.make_lattice_list(scores, numerators, lengths, beam=0)
    best = graph.best_path(scores, numerators, lengths).score
    sums = [
        item.graph_scores.sum() + item.acoustic_scores.sum() if item.num_edges else -math.inf for item in made
    ]
    assert_near(best, sums, 1e-12)


def test_mmi_falls_to_zero_and_no_further(device):
    denominator = graph.ctc_denominator(map(torch.tensor, SENTENCES), 5).to(device)
    numerators = graph.ctc_graphs(*padded(SENTENCES, device), denominator=denominator)
    scores = torch.zeros(len(SENTENCES), 9, 5, device=device, requires_grad=True)
    lengths = torch.full((len(SENTENCES),), 9, device=device)
    optimiser = torch.optim.Adam([scores], lr=0.5)
    for _ in range(60):
        losses = graph.mmi_loss(scores, denominator, numerators, lengths, reduction="none")
        assert losses.min() >= 0
        optimiser.zero_grad()
        losses.sum().backward()
        optimiser.step()
    assert losses.max() < 0.01


@pytest.mark.parametrize("order", [1, 2, 3])
def test_held_out_transcripts_have_a_loss_by_default(device, order):
    held_out = [[3, 3, 2, 1], [4], [2, 4, 4, 1]]  # no training transcript has a 4
    denominator = graph.ctc_denominator(SENTENCES, 5, order=order).to(device)
    numerators = graph.ctc_graphs(*padded(held_out, device), denominator=denominator)
    scores, lengths = torch.randn(3, 9, 5, device=device), torch.full((3,), 9, device=device)
    losses = graph.mmi_loss(scores, denominator, numerators, lengths, reduction="none")
    assert ((losses > 0) & losses.isfinite()).all()


@pytest.mark.parametrize(("num_tokens", "order"), [(513, 1), (513, 2), (65, 3)])
def test_a_large_vocabulary_keeps_only_what_occurs(num_tokens, order):
    assert_same_bits(
        graph.ctc_denominator(SENTENCES, num_tokens, order=order).tensors(),
        graph.ctc_denominator(SENTENCES, 4, order=order, smoothing=0).tensors(),
    )


def test_numerators_compile_whole(device):
    denominator, arguments = graph.ctc_denominator(SENTENCES, 4).to(device), padded(SENTENCES, device)
    wanted = graph.ctc_graphs(*arguments, denominator=denominator).tensors()
    torch.compiler.reset()
    compiled = torch.compile(graph.ctc_graphs, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*arguments, denominator=denominator).tensors(), wanted)
    assert_same_bits(
        torch.ops.torchext.graph_ctc_graphs(*arguments, denominator=denominator.tensors()), wanted
    )


def test_another_denominator_is_refused(device, monkeypatch):
    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    for denominator in (
        graph.ctc_denominator(SENTENCES, 5, blank=4),
        graph.ctc_denominator(SENTENCES, 5).for_chunks(),
        Graph.from_arcs([0] * 4, [0] * 4, [0, 1, 2, 2], final={0: 0.0}),
        Graph.from_arcs([0, 0, 1, 1], [0, 1, 0, 0], [0, 1, 0, 2], final={0: 0.0}),
    ):
        with pytest.raises(ValueError, match="denominator: expected a graph as ctc_denominator makes it"):
            graph.ctc_graphs(*padded([[1, 2]], device), denominator=denominator.to(device))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([[1], [2, 0]], 3), {}, r"transcripts\[1\]: expected tokens below 3 that are not the blank, got 0"),
        (([[3]], 3), {}, r"transcripts\[0\]: expected tokens below 3 .* got 3"),
        (([[-100]], 3), {}, r"transcripts\[0\]: expected integers from 0"),
        ((["ab"], 3), {}, r"transcripts\[0\]: expected a flat list of numbers"),
        (([], 3), {}, "transcripts: expected at least one"),
        (([[1]], 3), {"blank": 3}, "blank: expected a class from 0 to 2, got 3"),
        (([[1]], 3), {"order": 0}, "order: expected 1 to 16, got 0"),
        (([[1]], 3), {"order": 10**9}, "order: expected 1 to 16"),
        (([[1]], 3), {"smoothing": math.nan}, "smoothing: expected a finite count"),
        (([[1]], 2049), {"smoothing": 1}, "smoothing: expected 0, as 2049 tokens at order 2"),
        (([range(1, 6000)], 6000), {"order": 1}, r"transcripts: expected .* at most 2\^25 arcs"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        graph.ctc_denominator(*arguments, **options)
