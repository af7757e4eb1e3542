"""Graphs from a lexicon, against lists of every path."""

import io
import itertools
import math
import pickle
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

from torchext import Graph, GraphBatch, graph, lattice
from torchext.graph import Lexicon, decoding_graph, denominator_graph, numerator_graph

#: "A BA" can be said as a b a in two ways, and NOISE sounds like the optional silence.
WORDS = {"A": [["a"], ["a", "b"]], "BA": [["b", "a"], ["a"]], "NOISE": [["SIL"]], "UNUSED": [["c"]]}
TEXT = ["A BA", "BA", "NOISE A", "BA", ""]
PHONES = {"SIL": 1, "a": 2, "b": 3, "c": 4}


def paths(item, frames):
    """(pdfs, words, probability) of each path."""
    arrays = item._arrays
    leaving = defaultdict(list)
    words = arrays.words.tensor_split(arrays.word_ends.tolist())
    columns = (column.tolist() for column in (arrays.sources, arrays.targets, arrays.pdfs, arrays.scores))
    for source, *arc in zip(*columns, words, strict=False):
        leaving[source].append(arc)
    starts = zip(arrays.initial_states.tolist(), arrays.initial_scores.tolist(), strict=True)
    found = [(state, (), (), score) for state, score in starts]
    for _ in range(frames):
        found = [
            (target, (*pdfs, pdf), (*said, *word.tolist()), total + score)
            for state, pdfs, said, total in found
            for target, pdf, score, word in leaving[state]
        ]
    final = dict(zip(arrays.final_states.tolist(), arrays.final_scores.tolist(), strict=True))
    return [(pdfs, said, math.exp(total + final[s])) for s, pdfs, said, total in found if s in final]


def sayings(words, chance):
    """(phones, probability) of each way to say the words."""
    pause = [([], 1 - chance), (["SIL"], chance)]
    choices = [pause]
    for word in words:
        choices += [[(phones, 1 / len(WORDS[word])) for phones in WORDS[word]], pause]
    for picks in itertools.product(*choices):
        if probability := math.prod(share for _, share in picks):
            yield tuple(PHONES[phone] for phones, _ in picks for phone in phones), probability


def timings(phones, frames):
    """The pdfs of each way to share the frames among the phones."""
    for lengths in itertools.product(range(1, frames - len(phones) + 2), repeat=len(phones)):
        if sum(lengths) == frames:
            yield tuple(2 * p - 2 + (t > 0) for p, n in zip(phones, lengths, strict=True) for t in range(n))


def assert_same(got, expected):
    got, expected = sorted(got), sorted(expected)
    assert expected and [path[:2] for path in got] == [path[:2] for path in expected]
    assert [path[2] for path in got] == pytest.approx([path[2] for path in expected], rel=1e-12)


def spoken(lexicon, words, chance, frames, weight=1.0):
    ids = tuple(map(lexicon.words.index, words))
    return [
        (pdfs, ids, weight * probability / 2**frames)
        for phones, probability in sayings(words, chance)
        for pdfs in timings(phones, frames)
    ]


def test_lexicon_numbers_words_and_phones():
    lexicon = pickle.loads(pickle.dumps(Lexicon(dict(reversed(WORDS.items())))))
    assert lexicon.words == ("<eps>", "A", "BA", "NOISE", "UNUSED")
    assert (lexicon.phones, lexicon.silence_phones, lexicon.num_pdfs) == (("<eps>", *PHONES), (1,), 8)
    plain = Lexicon({"A": [["a"], ("a",)]}, silence=None)
    assert (plain.phones, plain.silence_phones) == (("<eps>", "a"), ())
    assert paths(numerator_graph(plain, "A"), 2) == [((0, 1), (1,), 0.25)]


@pytest.mark.parametrize("chance", [0.0, 0.3])
@pytest.mark.parametrize("words", [["A", "BA"], ["NOISE"], ["A", "A"]], ids=" ".join)
def test_numerator(words, chance):
    lexicon = Lexicon(WORDS, silence_probability=chance)
    assert_same(paths(numerator_graph(lexicon, words), 5), spoken(lexicon, words, chance, 5))


def test_empty_transcript_is_silence():
    item = numerator_graph(Lexicon(WORDS), "")
    assert paths(item, 0) == [((), (), 0.5)] and paths(item, 2) == [((0, 1), (), pytest.approx(0.125))]


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_denominator_is_the_ngram_of_expected_counts(order):
    def ngrams(phones):
        padded = (*["<s>"] * (order - 1), *phones, "</s>")
        return [padded[i : i + order] for i in range(len(phones) + 1)]

    counts, totals = Counter(), Counter()
    for phones, probability in (saying for line in TEXT for saying in sayings(line.split(), 0.3)):
        for ngram in ngrams(phones):
            counts[ngram] += probability
            totals[ngram[:-1]] += probability
    expected = [
        (pdfs, (), math.prod(counts[ngram] / totals[ngram[:-1]] for ngram in ngrams(phones)) / 2**4)
        for size in range(5)
        for phones in itertools.product(PHONES.values(), repeat=size)
        if all(counts[ngram] for ngram in ngrams(phones))
        for pdfs in timings(phones, 4)
    ]
    lexicon = Lexicon(WORDS, silence_probability=0.3)
    assert_same(paths(denominator_graph(lexicon, iter(TEXT), order), 4), expected)


@pytest.mark.parametrize("chunks", [False, True])
@pytest.mark.parametrize("line", ["A BA", "NOISE A", ""])
def test_numerator_has_the_denominators_paths_once(line, chunks):
    lexicon = Lexicon(WORDS)
    denominator = denominator_graph(lexicon, TEXT)
    denominator = denominator.for_chunks() if chunks else denominator
    allowed = {pdfs for pdfs, _, _ in spoken(lexicon, line.split(), 0.5, 5)}
    expected = [path for path in paths(denominator, 5) if path[0] in allowed]
    assert {path[0] for path in expected} == allowed
    assert_same(paths(numerator_graph(lexicon, line, denominator), 5), expected)


def test_a_numerator_leaves_out_the_denominators_useless_starts():
    lexicon = Lexicon(WORDS)
    arrays = numerator_graph(lexicon, "BA", denominator_graph(lexicon, TEXT, 4).for_chunks())._arrays
    finishing = set(arrays.final_states.tolist())
    for _ in range(arrays.num_states):
        arcs = zip(arrays.sources.tolist(), arrays.targets.tolist(), strict=True)
        finishing |= {source for source, target in arcs if target in finishing}
    assert finishing == set(range(arrays.num_states))


@pytest.mark.parametrize(("start", "arc"), [(-math.inf, 0.0), (0.0, -math.inf)])
def test_an_impossible_path_does_not_say_the_transcript(start, arc):
    denominator = Graph.from_arcs([0], [1], [0], [arc], initial={0: start}, final={1: 0.0})
    with pytest.raises(ValueError, match="has no path"):
        numerator_graph(Lexicon({"A": [["a"]]}, silence=None), "A", denominator)


def test_a_lexicon_loads_with_a_checkpoint():
    lexicon, file = Lexicon(WORDS, silence_probability=0.3), io.BytesIO()
    torch.save({"lexicon": lexicon}, file)
    file.seek(0)
    assert vars(torch.load(file, weights_only=True)["lexicon"]) == vars(lexicon)


def test_decoding_graph():
    lexicon = Lexicon(WORDS, silence_probability=0.3)
    shares = {"A": 2 / 11, "BA": 3 / 11, "NOISE": 1 / 11}
    expected = [
        path
        for size in range(4)
        for words in itertools.product(shares, repeat=size)
        for path in spoken(lexicon, words, 0.3, 3, 5 / 11 * math.prod(map(shares.get, words)))
    ]
    assert_same(paths(decoding_graph(lexicon, TEXT), 3), expected)


def test_mmi_loss_falls_to_zero_and_no_further(device):
    lexicon = Lexicon(WORDS)
    denominator = denominator_graph(lexicon, TEXT).to(device)
    numerators = GraphBatch.from_graphs([numerator_graph(lexicon, "A BA", denominator)] * 2).to(device)
    scores = torch.randn(2, 4, lexicon.num_pdfs, dtype=torch.float64)
    scores[0, range(4), [2, 4, 5, 2]] += 60  # a b b a, which is the transcript twice over
    lengths = torch.tensor([4, 4], device=device)
    loss = graph.mmi_loss(scores.to(device), denominator, numerators, lengths, reduction="none")
    assert abs(loss[0]) < 1e-9 and loss[1] > 0.1


def test_lattices_have_the_words_and_phones(device):
    lexicon = Lexicon({"UP": [["a", "b"]], "DOWN": [["b", "a"]]})
    pdfs = torch.tensor([[0, 1, 4, 2, 3, 2, 4, 0]], device=device)
    scores = 20.0 * torch.nn.functional.one_hot(pdfs, lexicon.num_pdfs)
    decoder = decoding_graph(lexicon, ["UP DOWN"]).to(device)
    assert decoder._arrays.phones.tolist() == [pdf // 2 + 1 for pdf in decoder._arrays.pdfs.tolist()]
    lattices = graph.make_lattices(scores, decoder, torch.tensor([8], device=device))
    path = lattice.best_path(scores, lattices)
    assert [lexicon.words[word] for word in path.words[0, : path.word_lengths[0]]] == ["DOWN", "UP"]
    assert path.word_frames[0, :2].tolist() == [2, 5] and path.pdfs.equal(pdfs)


def test_manuals_example():
    page, names = Path(__file__).parents[2] / "docs/graph-builders.md", {}
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.S)[1], names)
    assert 0 < names["loss"] < math.inf and names["lattices"].lengths.tolist() == [20, 30]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: Lexicon("lexicon.txt"), TypeError, "read_lexicon"),
        (lambda _: Lexicon({"TWO": ["T", "UW"]}), ValueError, r"\['TWO'\]: expected lists of phones"),
        (lambda _: Lexicon({"TWO": [[]]}), ValueError, "expected lists of phones"),
        (lambda _: Lexicon({"TWO": []}), ValueError, "expected lists of phones"),
        (lambda _: Lexicon({"TWO": 2}), ValueError, "expected lists of phones"),
        (lambda _: Lexicon({"TWO": [2]}), ValueError, "expected lists of phones"),
        (lambda _: numerator_graph(WORDS, "A"), TypeError, "lexicon: expected .*Lexicon.*got dict"),
        (lambda _: denominator_graph(WORDS, TEXT), TypeError, "lexicon: expected"),
        (lambda _: decoding_graph(WORDS, TEXT), TypeError, "lexicon: expected"),
        (
            lambda x: numerator_graph(x, [["A"]]),
            TypeError,
            "transcript: expected a string or a list of words",
        ),
        (lambda x: decoding_graph(x, ["A", None]), TypeError, r"transcripts\[1\]: .*got None"),
        (lambda _: Lexicon(WORDS, silence_probability=1), ValueError, "silence_probability"),
        (
            lambda x: numerator_graph(x, "A Z"),
            ValueError,
            "transcript: expected words of the lexicon, got 'Z'",
        ),
        (lambda x: numerator_graph(x, "A", 2), TypeError, "denominator"),
        (lambda x: numerator_graph(x, "UNUSED", denominator_graph(x, TEXT)), ValueError, "has no path"),
        (lambda x: denominator_graph(x, ["A", "Z"]), ValueError, r"transcripts\[1\]"),
        (lambda x: denominator_graph(x, TEXT, 0), ValueError, "order"),
        (lambda x: denominator_graph(x, "A A"), TypeError, "a list of transcripts"),
        (lambda x: decoding_graph(x, {"A": "BA"}), TypeError, "a list of transcripts"),
        (lambda x: decoding_graph(x, []), ValueError, "at least one"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(Lexicon(WORDS))
