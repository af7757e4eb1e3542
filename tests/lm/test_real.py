"""A real trigram and a real model's scores, beside KenLM's and Kaldi's results."""

import json

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from torchext import decode, io

KALDI_ARCS = 7_810_783


@pytest.fixture(scope="module")
def folder(data):
    return data / "decoding"


@pytest.fixture(scope="module")
def lm(folder):
    return io.read_arpa(folder / "lm20k.arpa.xz")


@pytest.fixture(scope="module")
def tokens(folder):
    return json.loads((folder / "vocab.json").read_text())


@pytest.fixture(scope="module")
def graph(lm, tokens):
    return decode.ctc_graph(
        lm, {x: [[tokens[letter] for letter in x + "|"]] for x in lm.words if x[0] != "<"}
    )


def expected(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


def batch(folder, keys, device):
    with np.load(folder / "test-other.npz") as stored:
        items = [torch.from_numpy(stored[key]) for key in keys]
    return pad_sequence(items, True).to(device), torch.tensor(list(map(len, items)), device=device)


def test_sentences_score_as_in_kenlm(folder, lm):
    assert (lm.order, len(lm.words)) == (3, 20_002)
    for sentence, score in expected(folder, "sentences").items():
        assert lm.score(sentence.split()) == pytest.approx(score, abs=2e-4)


def test_the_graph_gives_the_words_and_scores_of_kaldi(folder, graph, device):
    tlg = expected(folder, "tlg")
    assert graph.num_arcs < 1.1 * KALDI_ARCS
    scores, lengths = batch(folder, tlg["best"], device)
    best = decode.best_path(scores, graph.to(device), lengths, **tlg["search"])
    rows = zip(best.words.tolist(), best.word_lengths.tolist(), best.score.tolist(), strict=True)
    for (key, theirs), (words, count, score) in zip(tlg["best"].items(), rows, strict=True):
        assert " ".join(graph.symbols[word] for word in words[:count]) == theirs["words"]
        assert key in tlg["doubled_delimiter"] or score == pytest.approx(theirs["score"], abs=0.05)
