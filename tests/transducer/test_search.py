"""greedy_search, and a transducer that learns."""

from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import torchext
from tests.reference import transducer as reference
from torchext import align, io, nn
from torchext.transducer import greedy_search

CORPUS = Path(torchext.__file__).parent / "demo" / "corpus"


@pytest.mark.parametrize("max_symbols", [1, 3])
@pytest.mark.parametrize(("blank", "durations"), [(-1, None), (0, None), (-1, (0, 1, 2, 4)), (2, (3, 1))])
def test_it_equals_a_loop_over_items(device, blank, durations, max_symbols):
    lengths = torch.tensor([23, 0, 1, 30, 11, 17], device=device)
    joint = nn.TransducerJoint(8, 5, durations=durations, device=device, dtype=torch.float64).requires_grad_(
        False
    )
    joint.weight *= 5
    joint.bias[blank % 5] += 1
    embedding, cell = torch.nn.Embedding(5, 8).to(joint.weight), torch.nn.LSTMCell(8, 8).to(joint.weight)
    encoded = torch.randn(6, 31, 8).to(joint.weight)
    encoded[torch.arange(31, device=device) >= lengths[:, None]] = torch.nan
    calls = []

    def predict(tokens, state):
        calls.append(tokens)
        state = cell(embedding(tokens), state)
        return 4 * state[0], state

    options = {"durations": durations, "max_symbols": max_symbols}
    found = greedy_search(encoded, lengths.int(), predict, joint, blank=blank, **options)
    assert (calls[0] == blank % 5).all() and len(calls) <= found.lengths.max() + 1
    assert found.tokens.shape == (6, found.lengths.max()) and found.lengths.sum() > 10
    for b, count in enumerate(found.lengths.tolist()):
        expected = reference.greedy(encoded[b, : lengths[b]], predict, joint, blank % 5, **options)
        for row, wanted in zip((found.tokens[b], found.frames[b]), expected, strict=True):
            assert row.tolist() == wanted + [-100] * (len(row) - count)


def search(**changes):
    arguments = {
        "encoded": torch.zeros(2, 3, 4),
        "lengths": torch.tensor([3, 2]),
        "predict": lambda tokens, state: (torch.zeros(len(tokens), 4), state),
        "joint": lambda encoded, predicted: encoded + predicted + torch.eye(4)[1],
    }
    return greedy_search(**arguments | changes)


def test_a_model_that_never_stops_or_never_speaks():
    assert search(max_symbols=2).frames.tolist() == [[0, 0, 1, 1, 2, 2], [0, 0, 1, 1, -100, -100]]
    assert search(blank=1).tokens.shape == (2, 0)
    assert search(blank=1, durations=(0, 1)).lengths.tolist() == [0, 0]  # a blank of duration 0 moves on
    assert search(encoded=torch.zeros(2, 0, 4), lengths=torch.tensor([0, 0])).lengths.tolist() == [0, 0]
    assert search(encoded=torch.zeros(0, 3, 4), lengths=torch.zeros(0).long()).tokens.shape == (0, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"encoded": torch.zeros(3, 4)},
        {"lengths": torch.tensor([3, 4])},
        {"lengths": torch.tensor([3])},
        {"lengths": torch.tensor([3.0, 2.0])},
        {"blank": 4},
        {"blank": -5},
        {"durations": (1, 1)},
        {"durations": range(65)},
        {"max_symbols": 0},
        {"joint": lambda encoded, predicted: encoded[:, None]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_arguments_are_named(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))}.*: expected"):
        search(**change)


def test_a_predictor_of_another_size_needs_the_blanks_number():
    other = {
        "predict": lambda tokens, state: (torch.ones(len(tokens), 6), state),
        "joint": lambda encoded, predicted: encoded + predicted @ torch.eye(4)[[1] * 6],
    }
    assert search(**other, blank=3, max_symbols=1).tokens.tolist() == [[1, 1, 1], [1, 1, -100]]
    with pytest.raises(
        ValueError, match=r"^blank: expected a class from 0 up, as joint fails on two \[2, 4\]"
    ):
        search(**other)


def test_a_batch_of_two_predictions_is_not_taken_for_a_prediction_and_a_state():
    with pytest.raises(TypeError, match=r"predict's result: expected \(predicted, state\)"):
        search(predict=lambda tokens, state: torch.zeros(2, 4))


@pytest.mark.parametrize("durations", [None, (0, 1)])
def test_nan_is_not_taken_for_a_label_or_a_duration(durations):
    encoded = torch.zeros(2, 3, 4)
    encoded[1, 1, 3] = torch.nan
    with pytest.raises(ValueError, match="got NaN for item 1"):
        search(encoded=encoded, blank=0, durations=durations)


class Recogniser(torch.nn.Module):
    """Convolutions down to every eighth frame, and a predictor that knows the last word. The blank is 0."""

    def __init__(self, words, size=64):
        super().__init__()
        layers = []
        for shape in [(13, size, 8, 4, 2), (size, size, 4, 2, 1), (size, size, 5, 1, 2)]:
            layers += [torch.nn.Conv1d(*shape), torch.nn.BatchNorm1d(size), torch.nn.ReLU()]
        self.encoder = torch.nn.Sequential(*layers[:-1])
        self.predictor = torch.nn.Embedding.from_pretrained(0.1 * torch.randn(words, size), freeze=False)
        self.joint = nn.TransducerJoint(size, words, "relu", dropout=0.1)
        self.joint.bias.data[0] = 3

    def encode(self, features):
        encoded = self.encoder(pad_sequence(features, batch_first=True).mT).mT
        return encoded, torch.tensor([len(x) // 8 for x in features])

    def loss(self, features, said):
        encoded, lengths = self.encode(features)
        targets = pad_sequence(said, batch_first=True)
        predicted = self.predictor(torch.nn.functional.pad(targets, (1, 0)))
        return self.joint.loss(
            encoded, predicted, targets, lengths, torch.tensor(list(map(len, said))), blank=0
        )

    def error_rate(self, features, said):
        self.eval()
        found = greedy_search(
            *self.encode(features), lambda tokens, _: (self.predictor(tokens), None), self.joint, blank=0
        )
        self.train()
        heard = [row[:count] for row, count in zip(found.tokens, found.lengths, strict=True)]
        return float(align.edit_distance(heard, said).sum()) / sum(map(len, said))


def test_a_small_transducer_learns_to_recognise_held_out_speech():
    words = io.read_symbols(CORPUS / "words.txt")

    def load(part):
        features, text = (
            dict(io.read_matrices(CORPUS / part / "feats.ark")),
            dict(io.read_text(CORPUS / part / "text")),
        )
        return [x / 10 for x in features.values()], [
            torch.tensor(list(map(words.index, text[key]))) for key in features
        ]

    train, dev = load("train"), load("dev")
    model = Recogniser(len(words))
    before = model.error_rate(*dev)
    steps = 600
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        chosen = torch.randperm(len(train[0]))[:16].tolist()
        optimizer.zero_grad()
        varied = [train[0][i][int(torch.randint(8, ())) :] + 0.1 * torch.randn(13) for i in chosen]
        model.loss(varied, [train[1][i] for i in chosen]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        schedule.step()
    # About a third of the words stay wrong: the voices are new, and the training set is seven minutes.
    assert before > 0.9 and model.error_rate(*dev) < 0.5
