"""ctc_graph has exactly the paths that it should."""

import functools
import itertools
import math
import random

import pytest
import torch

from tests.lm.samples import TINY, arpa_text, random_model, read, unigrams
from tests.reference import language_model as reference
from torchext import decode
from torchext.structures.decoding_graph import DecodingTables


def paths_of(graph):
    """A function from frames to every (words, score) that the graph has for them."""
    offsets, targets, pdfs, scores, words, finals = (x.tolist() for x in DecodingTables(*graph.tensors())[:6])

    @functools.cache
    def paths(frames, state=0):
        found = [((), finals[state])] if not frames and finals[state] > -math.inf else []
        for arc in range(offsets[2 * state], offsets[2 * state + 2]):
            if pdfs[arc] < 0 or frames[:1] == (pdfs[arc],):
                said = (graph.symbols[words[arc]],) if words[arc] else ()
                onward = paths(frames[pdfs[arc] >= 0 :], targets[arc])
                found += [(said + rest, scores[arc] + score) for rest, score in onward]
        return found

    return paths


def assert_paths(model, spellings, blank, sequences):
    paths = paths_of(decode.ctc_graph(read(arpa_text(model)), spellings, blank=blank))
    whole, meanings, total = reference.with_histories(model), {}, 0
    for word, own in spellings.items():
        for spelling in set(map(tuple, own)) if (word,) in model else ():
            meanings.setdefault(spelling, []).append(word)

    @functools.cache
    def expected(tokens):
        cuts = reference.partitions(tokens, lambda spelling: meanings.get(spelling, []))
        sentences = [tuple(word for word, _ in cut) for cut in cuts]
        return sorted(
            (x, score) for x in sentences for score in reference.routes(whole, x) if score > -math.inf
        )

    for frames in sequences:
        wanted = expected(tuple(token for token, _, _ in reference.spans(frames, blank)))
        found = sorted(paths(frames))
        assert [words for words, _ in found] == [words for words, _ in wanted], frames
        assert all(abs(a[1] - b[1]) < 1e-4 for a, b in zip(found, wanted, strict=True)), frames
        total += len(found)
    assert total > 50


@pytest.mark.parametrize("seed", range(12))
def test_one_path_for_each_reading_and_route(seed):
    rng, blank = random.Random(seed), seed % 3
    tokens = [token for token in range(3) if token != blank]
    # So few tokens make shared spellings, prefixes and doubled tokens common.
    spellings = {
        word: [rng.choices(tokens, k=rng.randint(1, 3)) for _ in range(rng.randint(1, 2))] for word in "abcz"
    }
    model = random_model(seed, [*"abc", "unspelt"], 1 + seed % 4)
    if seed >= 8:
        for ngram in rng.sample([x for x in model if x != ("</s>",)], 2):
            model[ngram] = rng.choice([(-math.inf, 0.0), (-1.0, -math.inf)])
    sequences = itertools.chain(*(itertools.product(range(3), repeat=size) for size in range(6)))
    assert_paths(model, spellings, blank, sequences)


@pytest.mark.parametrize(("size", "step"), [(90, 1), (300, 1), (100, 167_000)])
def test_states_with_many_tokens_allow_each_but_the_last(size, step):
    rng, tokens = random.Random(size), range(step, step * size, step)
    spellings = {f"w{token}": [[token]] for token in tokens}
    # One more wide state, inside words, and one that is a longer history.
    spellings |= {f"x{token}": [[tokens[5], token]] for token in tokens[:80]}
    model = {(word,): (rng.uniform(-5, -1), -0.5) for word in ("<s>", "</s>", *spellings)}
    spellings["many"] = [[token, token] for token in tokens[::9]]
    model |= {("many",): (-1.0, -0.25)} | {("many", f"w{token}"): (-0.5, 0.0) for token in tokens[:80]}
    some = [*tokens[:10], *rng.sample(tokens, 6), tokens[-1]]
    pairs = [(first, second) for first in some for second in tokens[:: size // 90]]
    longer = [(x, 0, x, *rng.choices([0, x, *some], k=2)) for x in some for _ in range(20)]
    assert_paths(model, spellings, 0, pairs + longer)


def test_a_thousand_word_pieces_make_no_square_of_arcs(device):
    spellings = {f"w{token}": [[token]] for token in range(1, 1000)}
    graph = decode.ctc_graph(unigrams(spellings), spellings).to(device)
    assert graph.num_arcs < 20_000 and graph.num_pdfs == 1000
    scores = (3 * torch.randn(1, 40, 1000)).to(device)
    scores[:, 1::3] = scores[:, :-1:3]
    best = decode.best_path(scores, graph, torch.tensor([40], device=device), graph_scale=0.0)
    tokens = [token for token, _, _ in reference.spans(scores[0].argmax(1).tolist(), 0)]
    assert [graph.symbols[word] for word in best.words[0].tolist()] == [f"w{token}" for token in tokens]


def test_symbols_are_the_words_that_both_have():
    spellings = {"cat": [[2, 1]], "dog": [[3]], "the": [torch.tensor([1])], "cab": [], "</s>": [[4]]}
    with torch.device("meta"):
        graph = decode.ctc_graph(read(TINY), spellings)
    assert graph.symbols == ["<eps>", "the", "cat"] and graph.num_pdfs == 3 and graph.device.type == "cpu"


@pytest.mark.parametrize(
    ("spellings", "error", "message"),
    [
        ({"CAT": [[1]]}, ValueError, "none of the language model's words can be spelt.*'CAT'"),
        ({"cat": [[1, 0]]}, ValueError, "'cat', and not the blank"),
        ({"cat": [[]]}, ValueError, "one or more tokens"),
        ({"cat": [[-1]]}, ValueError, r"got \[-1\]"),
        ({"cat": [[2**24]]}, ValueError, "2\\^24"),
        ({"cat": [1, 2]}, TypeError, "a list of lists of token ids for 'cat'"),
        ({"cat": ["cat"]}, TypeError, "token ids"),
        ([("cat", [[1]])], TypeError, "a mapping"),
    ],
)
def test_errors(spellings, error, message):
    with pytest.raises(error, match=message):
        decode.ctc_graph(read(TINY), spellings)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="lm: expected a LanguageModel"):
        decode.ctc_graph("lm.arpa", {})
    with pytest.raises(ValueError, match="blank"):
        decode.ctc_graph(read(TINY), {"cat": [[1]]}, blank=-1)
