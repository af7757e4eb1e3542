"""A real trigram and a real model's scores, beside KenLM's and Kaldi's results."""

import difflib
import json

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.reference.words import distance
from torchext import decode, io, nn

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


@pytest.fixture(scope="module")
def decoder(lm, tokens):
    return nn.CTCDecoder(tokens, lm)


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


def test_word_errors_and_confidences_with_the_defaults(folder, decoder, device):
    references = dict(io.read_text(folder / "test-other.txt"))
    scores, lengths = batch(folder, references, device)
    found = decoder.to(device)(scores, lengths)
    errors, right, wrong = 0, [], []
    for transcript, words, length in zip(found, references.values(), lengths.tolist(), strict=True):
        errors += distance(transcript.text.split(), words)
        blocks = difflib.SequenceMatcher(None, transcript.text.split(), words).get_matching_blocks()
        matched = {block.a + offset for block in blocks for offset in range(block.size)}
        for index, word in enumerate(transcript.words):
            (right if index in matched else wrong).append(word.confidence)
        bounds = [0, *(frame for word in transcript.words for frame in (word.start, word.end)), length]
        assert bounds == sorted(bounds) and all(x.end - x.start >= len(x.text) for x in transcript.words)
    assert errors <= 0.102 * sum(map(len, references.values()))
    assert np.mean(right) > 0.95 and np.greater.outer(right, wrong).mean() > 0.85

    logits = scores[:12].float() + 10 * torch.randn(12, scores.shape[1], 1, device=device)
    for transcripts, first in zip(decoder.n_best(logits, lengths[:12], 4), found, strict=False):
        assert [word[:3] for word in transcripts[0].words] == [word[:3] for word in first.words]
        assert len({x.text for x in transcripts}) == 4


def test_fine_tuning_a_head_lowers_the_expected_errors(folder, decoder, device):
    references = dict(io.read_text(folder / "test-other.txt"))
    keys = sorted(references, key=lambda key: len(references[key]))[10:22]
    features, lengths = batch(folder, keys, device)
    texts = [" ".join(references[key]) for key in keys]
    # It starts as the model, with a fault: it hears too many of one letter.
    head = torch.nn.Linear(32, 32).to(device)
    torch.nn.init.eye_(head.weight)
    torch.nn.init.zeros_(head.bias)
    head.bias.data[decoder.tokens.index("S")] = 9.0
    optimiser, losses = (
        torch.optim.Adam([{"params": head.weight}, {"params": head.bias, "lr": 0.3}], 0.003),
        [],
    )
    for _ in range(10):
        optimiser.zero_grad()
        loss = decoder.to(device).mwer_loss(head(features.float()).log_softmax(2), lengths, texts)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0], losses
