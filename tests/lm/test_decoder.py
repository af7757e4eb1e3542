"""nn.CTCDecoder on small cases, against a list of every path."""

import copy
import gzip
import io
import math
import pickle
import random
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch

import torchext
from tests.lm.samples import LETTERS, TINY, arpa_text, random_model, read, saying, unigrams
from tests.reference import language_model as reference
from tests.reference.words import distance
from torchext import decode, lattice, nn
from torchext.nn._ctc_decoder.search import Search

PIECES = ["▁a", "▁", "b", "a", "<blank>"]
#: Tokens, the blank, and the words' spellings. "ab" and "twin" share one.
KINDS = {
    "letters": (["a", "-", "|", "b"], 1, {"a": (0,), "ab": (0, 3), "bb": (3, 3), "ba": (3, 0)}),
    "pieces": (PIECES, 4, {"a": (0,), "ab": (0, 2), "twin": (0, 2), "ba": (1, 2, 3)}),
    "unmarked": (["-", "a", "##b", "b"], 0, {"a": (1,), "ab": (1, 2), "twin": (1, 2), "ba": (3, 1)}),
}


class Problem:
    """A random decoder that prunes nothing, and what it should find."""

    def __init__(self, kind, seed, device, order=None):
        rng = random.Random(seed)
        self.tokens, self.blank, self.spellings = KINDS[kind]
        self.kind, self.device = kind, device
        model = random_model(seed, list(self.spellings), order or 1 + seed % 3)
        self.model = reference.with_histories(model)
        self.options = {
            "lm_weight": rng.choice([0.0, 0.5, 1.3] if kind == "letters" else [0.5, 1.3]),
            "word_bonus": rng.choice([0.0, 1.5, -1.0]),
            "hot_words": rng.choice([{}, {"ba": 2.5, "a": -1.0, "aa": 3.0}]),
            "open_vocabulary": seed % 4 != 3,
            "unknown_word_score": -2.0,
            "unknown_letter_score": -0.75,
        }
        self.spellings = self.spellings | {
            "aa": (0, 3) if kind == "pieces" else (self.tokens.index("a"),) * 2
        }
        spell = None if kind == "letters" else self.spellings.get
        lm = read(arpa_text(model))
        self.decoder = nn.CTCDecoder(
            self.tokens, lm, blank=self.blank, spell=spell, beam=200.0, **self.options
        )
        self.decoder.to(device)
        generator = torch.Generator().manual_seed(seed)
        self.scores = 2 * torch.randn(3, 5, len(self.tokens), dtype=torch.float64, generator=generator)
        self.lengths = [5, 3, 4]
        for row, length in zip(self.scores, self.lengths, strict=True):
            row[length:] = math.nan

    def meanings(self, tokens):
        """Each is a text, what the language model sees, and a bonus."""
        hot = self.options["hot_words"]
        is_open = self.options["open_vocabulary"] and self.kind != "unmarked"
        for word, spelling in self.spellings.items():
            if spelling == tokens:
                if (word,) in self.model:
                    yield word, word, hot.get(word, 0.0)
                if word in hot and ((word,) not in self.model or is_open):
                    yield word, -2.0 - 0.75 * len(word), hot[word]
        spelt = "".join(self.tokens[token] for token in tokens)
        text = spelt.removeprefix("▁")
        is_word = self.kind == "letters" or (spelt.startswith("▁") and text and "▁" not in text)
        if is_word and is_open and hot.get(text, 0) >= 0:
            yield text, -2.0 - 0.75 * len(text), 0.0

    def score_words(self, meant):
        bonus = sum(x[2] + self.options["word_bonus"] for x in meant)
        routes = reference.routes(self.model, [x[1] for x in meant])
        return [self.options["lm_weight"] * score + bonus for score in routes]

    def readings(self, item):
        rows = self.scores[item, : self.lengths[item]].tolist()
        delimiter = 2 if self.kind == "letters" else None
        return reference.readings(rows, self.blank, delimiter, self.meanings, self.score_words)


def times(transcript):
    return [(word.start, word.end) for word in transcript.words]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_texts_times_and_scores_are_the_best_paths(kind, seed, device):
    problem = Problem(kind, seed, device)
    given = problem.scores.to(device), problem.lengths
    lists = problem.decoder.n_best(*given, 6)
    firsts = zip(problem.decoder(*given), problem.decoder(*given, confidences=False), strict=True)
    for item, (found, first) in enumerate(zip(lists, firsts, strict=True)):
        best = {text: max(paths, key=lambda path: path[0]) for text, paths in problem.readings(item).items()}
        expected = sorted((path[0] for path in best.values()), reverse=True)[:6]
        assert [x.score for x in found] == pytest.approx(expected, abs=1e-4)
        assert len({x.text for x in found}) == len(found)
        assert [x.score for x in first] == pytest.approx(2 * expected[:1], abs=1e-4)
        for transcript in (*found, *first):
            assert transcript.score == pytest.approx(best[transcript.text][0], abs=1e-4)
            assert times(transcript) == best[transcript.text][1]
            assert transcript.text == " ".join(word.text for word in transcript.words)
        assert all(0 <= word.confidence <= 1 for x in (*found, first[0]) for word in x.words)
        assert all(word.confidence is None for word in first[1].words)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_mwer_loss_is_the_expected_errors_over_summed_paths(kind, seed, device):
    problem, texts = Problem(kind, seed, device, order=1), ["AB a", "", "bab aa"]
    expected = []
    for item, text in enumerate(texts):
        readings = problem.readings(item)
        totals = [torch.tensor([x[0] for x in paths], dtype=torch.float64) for paths in readings.values()]
        errors = [distance(said.split(), text.lower().split()) for said in readings]
        expected.append(
            float(torch.stack([x.logsumexp(0) for x in totals]).softmax(0) @ torch.tensor(errors).double())
        )
    scores = problem.scores.to(device)
    found = problem.decoder.mwer_loss(scores, problem.lengths, texts, 600, reduction="none")
    assert found.tolist() == pytest.approx(expected, abs=1e-5)


def test_mwer_loss_has_the_true_gradient(device):
    problem, texts = Problem("letters", 1, device), ["ab a", "bb", "bab"]
    scores = problem.scores.nan_to_num(0).to(device).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: problem.decoder.mwer_loss(x, problem.lengths, texts, 3), scores, fast_mode=True
    )
    problem.decoder.mwer_loss(scores, problem.lengths, texts, 3).backward()
    assert scores.grad[0].abs().max() > 1e-3 and not scores.grad[1, 3:].any()


@pytest.fixture
def decoder(device):
    return nn.CTCDecoder(LETTERS, read(TINY)).to(device)


def test_spare_delimiters_case_and_unknown_words(decoder, device):
    (found,) = decoder(saying("|_|TTH_E_||_|BE_ETS|_CAT_").to(device))
    assert found.text == "the beets cat" and times(found) == [(3, 8), (13, 19), (21, 24)]
    assert min(word.confidence for word in found.words) > 0.98


def test_confidence_is_the_posterior_of_the_word(decoder, device):
    scores = saying([*"THE|CA", ("T", "B"), "|"], sureness=30).to(device)
    decoder.lattice_beam = 30.0
    model = {
        tuple(fields[1].split()): (float(fields[0]), float((*fields, 0)[2]))
        for fields in (line.split("\t") for line in TINY.splitlines() if "\t" in line)
    }
    unknown = (-8 - 3 * 1.5) / math.log(10)
    masses = [
        sum(10 ** (0.5 * x) for first in ("the", unknown) for x in reference.routes(model, [first, word]))
        for word in ("cat", "cab", unknown, unknown)
    ]
    first, second = decoder.n_best(scores, None, 2)[0]
    assert (first.text, second.text) == ("the cat", "the cab")
    for transcript, mass in ((decoder(scores)[0], masses[0]), (first, masses[0]), (second, masses[1])):
        assert transcript.words[1].confidence == pytest.approx(mass / sum(masses), abs=1e-3)


def test_a_lists_confidences_do_not_depend_on_how_its_ranks_are_grouped(device, monkeypatch):
    problem = Problem("letters", 1, device)
    given = problem.scores.to(device), problem.lengths, 5
    together = problem.decoder.n_best(*given)
    monkeypatch.setattr("torchext.nn._ctc_decoder.search._RATED_EDGES", 0)
    assert problem.decoder.n_best(*given) == together


def test_an_unknown_words_confidence_counts_its_spelling(decoder, device):
    scores = saying([*"THE|BE", ("A", "S", "H"), *"T|"], sureness=30).to(device)
    for found in (decoder(scores)[0], *decoder.n_best(scores, None, 3)[0]):
        assert found.words[1].confidence == pytest.approx(1 / 3, abs=1e-3)


@pytest.mark.parametrize("tokens", [LETTERS, ["_", "▁", "▁the", "▁c", "at", "s", "<unk>"]])
def test_without_a_language_model_it_is_greedy(tokens, device):
    scores = 4 * torch.randn(4, 30, len(tokens))
    scores[..., tokens.index("<unk>")] = -50
    if "▁" in tokens:
        scores[:, 0, 2], scores[..., 1] = 50, -50
    for row, found in zip(scores, nn.CTCDecoder(tokens, None).to(device)(scores.to(device)), strict=True):
        spelt = "".join(tokens[token] for token, _, _ in reference.spans(row.argmax(1).tolist(), 0))
        assert found.text.split() == spelt.replace("▁", " ").replace("|", " ").split()
        assert found.score == pytest.approx(float(row.amax(1).sum()), abs=1e-3)


def test_without_a_language_model_confidence_comes_from_the_frames(device):
    # Doubt about when a token begins or ends is none about the word.
    frames = ["T", ("T", "_", "H"), "H", ("_", "E"), *"E|", ("C", "H"), "A", ("T", "B", "S")]
    scores = saying(frames, sureness=30).to(device) + 3
    decoder = nn.CTCDecoder(LETTERS, None).to(device)
    for found in (decoder(scores)[0], *decoder.n_best(scores, None, 6)[0]):
        assert [word.confidence for word in found.words] == pytest.approx([1, 1 / 6], abs=1e-4)


def test_settings_change_without_a_new_graph(device):
    decoder = nn.CTCDecoder(LETTERS, read(TINY), hot_words={"CAB": 3.0, "Cas": 1.0}).to(device)
    plain = nn.CTCDecoder(LETTERS, read(TINY)).to(device)
    scores = saying([*"THE|CA", ("T", "B", "S")], sureness=40).to(device)
    for weight, text in ((0.5, "the cab"), (3.0, "the cat"), (0.0, "the cab")):
        decoder.lm_weight = plain.lm_weight = weight
        decoder.beam = plain.beam = 60.0
        hot, cold = ({x.text: x.score for x in each.n_best(scores, None, 20)[0]} for each in (decoder, plain))
        assert decoder(scores)[0].text == text
        gains = [hot[f"the {word}"] - cold[f"the {word}"] for word in ("cat", "cab", "cas")]
        assert gains == pytest.approx([0, 3, 1], abs=1e-4)


@pytest.mark.parametrize(
    ("tokens", "spell", "frames"),
    [
        (LETTERS, None, "CAB|CA|CABS|CAB"),
        (
            ["_", "▁", "▁ca", "▁c", "a", "b", "ab", "s"],
            {"cab": [2, 5]}.get,
            ["▁ca", "b", "▁ca", "▁c", "ab", "s", "▁ca", "b"],
        ),
    ],
)
def test_no_spelling_escapes_a_penalty(tokens, spell, frames, device):
    scores = saying(frames, tokens, 100).to(device)
    for lm in (read(TINY), unigrams(["cab"], -60.0), None):
        decoders = (
            nn.CTCDecoder(tokens, lm, spell=spell, hot_words=x, beam=90.0) for x in ({}, {"cab": -9.0})
        )
        plain, cold = (decoder.to(device)(scores)[0] for decoder in decoders)
        assert plain.text.lower() == cold.text.lower() == "cab ca cabs cab"
        assert cold.score == pytest.approx(plain.score - 18)


def test_a_rare_word_gets_its_whole_bonus(device):
    scores, lm = saying("CAB").to(device), unigrams(["cab"], -60.0)
    plain, hot = (nn.CTCDecoder(LETTERS, lm, hot_words=x).to(device)(scores)[0] for x in (None, {"cab": 2.0}))
    assert hot.text == "cab" and hot.score == pytest.approx(plain.score + 2)


def test_a_large_bonus_neither_hides_other_words_nor_is_pruned_away(device):
    decoder = nn.CTCDecoder(LETTERS, read(TINY), hot_words={"caebseht": 45.0}, beam=20.0).to(device)
    decoder.min_active = 0
    assert decoder(saying("THE|CAT|SAT", sureness=20).to(device))[0].text == "the cat sat"
    assert decoder(saying("THE|CATBTEHT", sureness=20).to(device))[0].text == "the caebseht"


def test_a_path_that_stops_inside_a_word(device):
    decoder = nn.CTCDecoder(LETTERS, read(TINY), open_vocabulary=False, beam=1.0).to(device)
    decoder.min_active = 0
    for frames, text in (("SAT|CA", "sat"), ("THE|SA", "the sat"), ("C", "")):
        scores = saying(frames, sureness=40).to(device)
        assert decoder(scores)[0].text == decoder.n_best(scores, None, 2)[0][0].text == text


def test_empty_items_and_items_without_a_path(decoder, device):
    scores = saying("CAT").repeat(3, 1, 1).to(device)
    scores[1, 1] = -math.inf
    for options in ({}, {"confidences": False}):
        found = decoder(scores, [3, 3, 0], **options)
        assert [x.text for x in found] == ["cat", "", ""] and found[1].score == -math.inf < found[2].score
        assert decoder(scores[:0], **options) == [] and decoder(scores[:, :0], **options)[2] == found[2]
    assert [len(x) for x in decoder.n_best(scores, [3, 3, 0], 2)] == [2, 0, 1]
    assert decoder.n_best(scores[:0], [], 2) == [] and decoder.n_best(scores[1:2], None, 2) == [[]]
    losses = decoder.mwer_loss(scores, [3, 3, 0], ["cat", "cat", "a b"], reduction="none")
    assert losses.tolist() == pytest.approx([0, 0, 2], abs=0.01)
    assert decoder.mwer_loss(scores[:0], None, []) == 0


def test_an_unsure_model_gets_narrow_lattices_and_the_same_lists(decoder, device, monkeypatch):
    generator, said = torch.Generator().manual_seed(0), 4 * "THE|CAT|SAT|"
    scores = torch.cat([saying(said, sureness=x) for x in (9.0, 4.5, 3.0)])
    scores = (scores + 0.1 * torch.randn(scores.shape, generator=generator)).to(device).requires_grad_()
    texts, sizes, search = 3 * [said.replace("|", " ")], [], Search._edges

    def counted(*given):
        edges, codes = search(*given)
        sizes.append(int(edges.edge_counts[2]))
        return edges, codes

    def results():
        sizes.clear()
        lists = decoder.n_best(scores, None, 5, confidences=False)
        losses = decoder.mwer_loss(scores, None, texts, 5, reduction="none")
        return lists, losses, torch.autograd.grad(losses.sum(), scores)[0], max(sizes)

    monkeypatch.setattr(Search, "_edges", counted)
    wide = results()
    monkeypatch.setattr("torchext.nn._ctc_decoder.frames._MANY_EDGES", 1000)
    narrow = results()
    assert narrow[0] == wide[0] and narrow[3] < wide[3] / 4
    assert narrow[1].tolist() == pytest.approx(wide[1].tolist(), rel=0.25)
    assert narrow[2].flatten(1).any(1).all() and torch.equal(narrow[2][0], wide[2][0])


def test_an_untrained_models_items_get_no_large_lattice(decoder, device, monkeypatch):
    scores, lengths = torch.randn(3, 240, len(LETTERS), device=device) / 2, [240, 240, 230]
    scores[1] = saying(30 * "THE|CAT|")
    sizes, search, texts = [], Search._edges, ["a", "the cat", "b"]

    def counted(*given):
        edges, codes = search(*given)
        sizes.append(int(edges.edge_counts[::2].max()))
        return edges, codes

    exact = decoder.n_best(scores[:1, :30], None, 40, confidences=False)
    monkeypatch.setattr("torchext.nn._ctc_decoder.frames._MANY_EDGES", 1000)
    assert decoder.n_best(scores[:1, :30], None, 40, confidences=False) == exact
    monkeypatch.setattr(Search, "_edges", counted)
    found, lists = decoder(scores, lengths), decoder.n_best(scores, lengths, 3)
    losses = decoder.mwer_loss(scores, lengths, texts, reduction="none")
    assert max(sizes) < 240 * 30
    for item, plain in enumerate(decoder(scores, lengths, confidences=False)):
        alone = scores[item : item + 1, : lengths[item]]
        singles = [*decoder(alone), *decoder.n_best(alone, None, 3)[0]]
        for one, single in zip([found[item], *lists[item]], singles, strict=True):
            assert (one.text, times(one)) == (single.text, times(single))
            assert [x.confidence for x in one.words] == pytest.approx(
                [x.confidence for x in single.words], 1e-3
            )
        assert float(losses[item]) == pytest.approx(
            float(decoder.mwer_loss(alone, None, [texts[item]])), 1e-4
        )
        assert plain.text == found[item].text == lists[item][0].text and len(lists[item]) == 3
        assert (np.mean([word.confidence for word in found[item].words]) > 0.5) == (item == 1)
    scores[2, 1] = math.nan
    with pytest.raises(ValueError, match="item 2"):
        decoder(scores, lengths)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_logits_dtypes_and_strides(decoder, device, dtype):
    scores = saying([*"THE|CA", ("T", "B"), *"|HAT"]).to(device)
    logits = (scores + 5 * torch.randn(1, 11, 1, device=device)).to(dtype).mT.contiguous().mT
    with torch.inference_mode(), torch.device("meta"):
        (found,), (expected,) = decoder(logits, torch.tensor([11], device="cpu")), decoder(scores)
    assert found.text == expected.text == "the cat hat" and times(found) == times(expected)


@pytest.mark.filterwarnings("error:Dynamo")
def test_it_runs_untraced_inside_compiled_code(decoder, device):
    graphs, scores = [], saying([*"THE|CA", ("T", "B")]).to(device)

    def step(x):
        return 2 * decoder.mwer_loss(x.log_softmax(2), None, ["the cab"]), decoder(x)

    loss, found = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)(scores)
    assert (loss, found) == step(scores) and len(graphs) == 2


def test_the_graph_is_unscaled_and_names_its_unknown_word(decoder, device):
    scores, lengths = saying("THE|HAT").to(device), torch.tensor([7], device=device)
    graph = decoder.graph
    best = lattice.best_path(
        None, decode.make_lattices(scores, graph, lengths, graph_scale=0.5), graph_scale=0.5
    )
    assert [graph.symbols[word] for word in best.words[0, : best.word_lengths[0]]] == ["the", "<unk>"]
    assert float(best.score) == pytest.approx(decoder(scores)[0].score)


@pytest.mark.parametrize(
    ("tokens", "words", "frames", "text"),
    [
        ("_ abß", ["AB", "SS"], "ab ba", "AB BA"),
        ("_|ABSß", ["aß", "ab"], "Aß|BA", "aß ba"),
        ("_|ABS", ["aß", "ab"], "AS_S", "aß"),
        ("_|aAb", ["Ab", "ab"], "Ab|ab|bA", "Ab ab bA"),
        ("_|ΟΔΣ", ["οδος"], "ΟΔΟΣ|ΔΟΣ", "οδος δος"),
        ("_|你好吗", ["你好"], "你好|吗", "你好 吗"),
    ],
)
def test_letters_and_their_case(tokens, words, frames, text):
    ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
    assert nn.CTCDecoder(ids, unigrams(words))(saying(frames, list(tokens), 30))[0].text == text


def test_words_that_a_tokenizer_cannot_spell_are_left_out():
    tokens = ["<unk>", "▁the", "▁ca", "t", "<0x62>", "<blank>"]
    ids = {"the": [1], "cat": [2, 3], "cab": [2, 4]}
    for text in (TINY, TINY.replace("the", "THE").replace("ca", "CA")):
        decoder = nn.CTCDecoder(tokens, read(text), blank=-1, spell=lambda word: ids.get(word, [2, 0]))
        assert " ".join(decoder.graph.symbols).lower() == "<eps> the cat cab <unk>"


def test_spell_may_end_words_with_the_delimiter():
    def spell(word):
        return [LETTERS.index(letter) for letter in word.upper() + "|"]

    (found,) = nn.CTCDecoder(LETTERS, read(TINY), spell=spell)(saying("|THE||CAT"))
    assert found.text == "the cat" and times(found) == [(1, 4), (6, 9)]


def test_spell_may_be_a_tokenizers_plain_encode():
    # One of letters gives no delimiter, and many put brackets around a text.
    tokens = [*LETTERS, "<s>", "</s>"]

    def encode(text):
        return map(tokens.index, ["<s>", *text.upper().replace(" ", "|"), "</s>"])

    decoder = nn.CTCDecoder(tokens, read(TINY), spell=encode)
    scores = saying("THE|CAT|", tokens)
    assert decoder(scores) == nn.CTCDecoder(tokens, read(TINY), open_vocabulary=False)(scores)
    # Text without spaces, such as Chinese, needs none.
    decoder = nn.CTCDecoder(tokens, read(TINY), spell=lambda word: map(tokens.index, word.upper()))
    assert decoder(saying("THECAT", tokens))[0][:2] == ("the cat", [("the", 0, 3, ANY), ("cat", 3, 6, ANY)])


def test_pieces_that_fall_back_on_bytes():
    tokens = ["_", "▁", "▁the", "▁ca", "t", *(f"<0x{code:02X}>" for code in range(256))]

    def spell(word):
        return {"the": [2], "cat": [3, 4]}.get(word, [1, *(5 + code for code in word.encode())])

    decoder = nn.CTCDecoder(tokens, unigrams(["THE", "CAT"]), spell=spell)
    (known,) = decoder(saying(["▁the", "▁ca", "t"], tokens, 30))
    assert known.text == "THE CAT" and known.score == pytest.approx(0.5 * 3 * -3.0, abs=1e-4)
    frames = ["▁ca", "<0x66>", "<0xC3>", "<0xA9>", "▁the", "▁ca", "<0xC3>"]
    assert decoder(saying(frames, tokens, 30))[0].text == "CAFÉ THE CA\ufffd"


def test_an_open_vocabulary_of_a_thousand_pieces(device):
    tokens = ["_", *(f"▁{n}" for n in range(500)), *(f"x{n}" for n in range(499))]
    decoder = nn.CTCDecoder(tokens, unigrams(map(str, range(500))), spell=lambda word: [1 + int(word)])
    assert decoder.graph.num_arcs < 40_000
    frames = ["▁7", "▁7", "_", "▁7", "x3", "x3", "x498", "_", "x498", "▁499"]
    (found,) = decoder.to(device)(saying(frames, tokens, 30).to(device))
    assert found.text == "7 7x3x498x498 499" and times(found) == [(0, 2), (3, 9), (9, 10)]


def test_saving_and_copying(device, tmp_path):
    (path := tmp_path / "tiny.arpa").write_text(TINY)
    decoder = nn.CTCDecoder(LETTERS, path, hot_words={"cab": 3.0}).to(device)
    decoder.lm_weight = np.float64(0.25)
    scores = saying([*"THE|CA", ("T", "B"), *"|HAT"]).to(device)
    expected = decoder(scores)
    torch.save({"decoder": decoder, "found": expected}, tmp_path / "saved.pt")
    saved = torch.load(tmp_path / "saved.pt", weights_only=True)
    stored = torch.load(Path(__file__).with_name("decoder-1.pt"), weights_only=True)
    assert saved["found"] == expected and expected[0].text == stored["found"][0].text == "the cab hat"
    for other in (saved["decoder"], pickle.loads(pickle.dumps(decoder))):
        assert other.graph.device.type == "cpu" and other.to(device)(scores) == expected
    assert stored["decoder"].to(device)(scores)[0].score == pytest.approx(expected[0].score)
    assert copy.deepcopy(decoder).half()(scores) == expected and not decoder.state_dict()
    with pytest.raises(ValueError, match="version 99"):
        copy.copy(decoder).__setstate__(decoder.__getstate__() | {"version": 99})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tokens": list("_ABC")}, ValueError, "delimiter"),
        ({"tokens": list("|ABC")}, ValueError, "delimiter"),
        ({"tokens": list("_|XYZ")}, ValueError, "none of the language model's words can be spelt"),
        ({"tokens": ["A", "|", "[PAD]"]}, ValueError, "blank: expected 2"),
        ({"tokens": [" ", "A", ""]}, ValueError, "blank: expected 2"),
        ({"tokens": ["<unk>", "A", "|", "<blk>"]}, ValueError, "blank: expected 3"),
        ({"tokens": ["<unk>", "A", "|", "<pad>"]}, ValueError, "blank: expected 3"),
        ({"tokens": ["?", "A", "|", "[PAD]"]}, ValueError, "blank: expected 3"),
        ({"tokens": ["_", "|", "t", "the", "##at"]}, ValueError, "spell: most tokens have several letters"),
        ({"tokens": ["_", "the", "Ġthe"], "spell": {"the": [1]}.get}, ValueError, "Put a space before"),
        ({"tokens": PIECES, "blank": 4}, ValueError, "spell: the tokens are word pieces"),
        ({"tokens": {"_": 0, "|": 2}}, ValueError, "each id from 0 to 1"),
        ({"tokens": [0, 1]}, TypeError, "tokens: expected a list of str"),
        ({"blank": 10}, ValueError, "blank: expected the id of one of the 10 tokens"),
        ({"spell": lambda word: [3, 1]}, ValueError, "can be spelt.*special tokens"),
        ({"spell": lambda word: [10]}, ValueError, "spell: expected ids of the 10 tokens"),
        ({"spell": list}, TypeError, "spell: expected a list of token ids"),
        ({"hot_words": ["cat"]}, TypeError, "hot_words: expected a mapping"),
        ({"hot_words": {"dog": 1}}, ValueError, "hot_words.*can spell, got 'dog'"),
        ({"hot_words": {"the cat": 1}}, ValueError, "single words"),
        ({"hot_words": {"cat": math.nan}}, ValueError, r"hot_words\['cat'\]"),
        ({"hot_words": {"cat": 1, "CAT": 2}}, ValueError, "two bonuses"),
        ({"lm_weight": -1}, ValueError, "lm_weight"),
        ({"unknown_word_score": math.inf}, ValueError, "unknown_word_score"),
        ({"lm": None, "open_vocabulary": False}, ValueError, "open_vocabulary=True"),
        ({"lm": "absent.arpa"}, FileNotFoundError, "absent.arpa"),
    ],
)
def test_errors_in_building(change, error, message):
    with pytest.raises(error, match=message):
        nn.CTCDecoder(**{"tokens": LETTERS, "lm": read(TINY)} | change)


def test_errors_in_calling(decoder, device):
    scores = saying("CAT").to(device)
    for options in ({}, {"confidences": False}):
        for arguments, message in (
            ([scores[..., :-1]], "each of the decoder's 10 tokens"),
            ([scores.repeat(1, 1, 2)], "10 tokens.*\\[1, 3, 20\\]"),
            ([scores[0]], r"\[B, T, V\]"),
            ([scores.to("meta")], "where the decoder is"),
            ([scores * math.nan], "NaN"),
            ([torch.cat([scores, scores.exp()])], "item 1: .* got probabilities"),
            ([scores, [4]], "length"),
            ([scores, [3, 3]], "lengths"),
        ):
            with pytest.raises(ValueError, match=message):
                decoder(*arguments, **options)
    with pytest.raises(ValueError, match="n: expected at least 1"):
        decoder.n_best(scores, None, 0)
    with pytest.raises(ValueError, match="texts: expected one for each"):
        decoder.mwer_loss(scores, None, ["a", "b"])
    with pytest.raises(TypeError, match="texts"):
        decoder.mwer_loss(scores, None, "a")


def test_write_ctm(tmp_path):
    words = [nn.TimedWord('%s"é', 3, 10, 0.98765), nn.TimedWord("b", 10, 12, None)]
    items = {"one": nn.Transcript("", words, 0.0), "none": nn.Transcript("", [], 0.0)}
    torchext.io.write_ctm(path := tmp_path / "words.ctm.gz", items, 0.02)
    expected = 'one 1 0.06 0.14 %s"é 0.9877\none 1 0.20 0.04 b\n'.encode()
    assert gzip.decompress(path.read_bytes()) == expected
    torchext.io.write_ctm(file := io.BytesIO(), items.items(), 0.0125)
    assert file.getvalue().endswith(b"one 1 0.1250 0.0250 b\n")

    spaced = nn.Transcript("", [nn.TimedWord("a\nb", 0, 1, 1.0)], 0.0)
    for wrong, step, message in (
        ({"a b": items["one"]}, 1, "key"),
        ({"a": spaced}, 1, "spaces"),
        (items, 0, "seconds"),
    ):
        with pytest.raises(ValueError, match=message):
            torchext.io.write_ctm(path, wrong, step)
    assert gzip.decompress(path.read_bytes()) == expected
