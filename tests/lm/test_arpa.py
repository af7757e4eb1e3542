"""Reading ARPA files, and scoring sentences."""

import bz2
import copy
import gzip
import io
import lzma
import math
import pickle
import random
from pathlib import Path

import pytest
import torch

import torchext
from tests.lm.samples import TINY, arpa_text, random_model, read
from tests.reference import language_model as reference
from torchext import FormatError

# In base 10.
SENTENCES = {
    "the cat sat": -0.2 + (-0.3 - 0.3) - 0.05 - 0.1,
    "": -0.5 - 1,
    "cab cat": (-0.5 - 1.25) - 1.5 + (-0.125 - 1),
    "the cat the": -0.2 + (-0.3 - 0.3) + (-0.4 - 0.125 - 0.7) + (-0.25 - 1),
}


def assert_tiny(lm):
    assert lm.order == 3 and lm.words == ["<s>", "</s>", "the", "cat", "cab", "sat"]
    for sentence, score in SENTENCES.items():
        assert lm.score(sentence.split()) == pytest.approx(score * math.log(10), abs=1e-5)


SAVED = {
    "plain": TINY,
    "gzip": gzip.compress(TINY.encode()),
    "xz": lzma.compress(TINY.encode()),
    "two xz streams": lzma.compress(TINY[:90].encode()) + lzma.compress(TINY[90:].encode()),
    "CRLF": TINY.replace("\n", "\r\n"),
    "byte order mark": TINY.encode("utf-8-sig"),
    "UTF-16": TINY.encode("utf-16"),
    "spaces": TINY.replace("\t", "  ").replace("\n", " \n "),
    "no blank lines": TINY.replace("\n\n", "\n").rstrip(),
    "text around": f"Made with a tool.\nThe \\data\\ mark is below.\nngram 1=2\n{TINY}The end.\n",
    "IRSTLM's counts": TINY.replace("ngram 2=4", "ngram  2=    4"),
    "counts a little off": TINY.replace("1=6", "1=5").replace("2=4", "2=7").replace("3=1", "3=0"),
    "unused backoff weights": TINY.replace("the cat sat", "the cat sat\t-3").replace("\t</s>", "\t</s>\t-2"),
    "exponents": TINY.replace("-0.05", "-5E-2").replace("0.1\n", "+1e-01\n").replace("-99", "-inf"),
    "a line twice": TINY.replace("-1.25\tcab\n", 2 * "-1.25\tcab\n"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(name, tmp_path):
    content = SAVED[name]
    (path := tmp_path / "model").write_bytes(content.encode() if isinstance(content, str) else content)
    assert_tiny(torchext.io.read_arpa(path))


@pytest.mark.parametrize("order", [1, 2, 3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_scores_with_missing_histories_and_lines_in_any_order(order, seed):
    words, rng = ["a", "7", "-1.5"], random.Random(seed)
    model = random_model(seed, words, order, 0.6)
    lm = read(arpa_text(model))
    assert lm.order == order and (order < 5 or len(reference.with_histories(model)) > len(model))
    for _ in range(60):
        sentence = rng.choices(words, k=rng.randrange(9))
        assert lm.score(sentence) == pytest.approx(reference.sentence_score(model, sentence), abs=1e-4)


def test_an_order_without_lines_keeps_the_backoff_weights_below_it():
    lm = read(TINY.replace("3=1", "3=0").replace("\\3-grams:\n-0.05\tthe cat sat\n", ""))
    assert lm.score(["the", "cat", "sat"]) == pytest.approx((-0.2 - 0.6 - 0.8 - 0.1) * math.log(10))


def test_unknown_words():
    for name in ("<unk>", "<UNK>"):
        assert read(TINY.replace("cab", name)).score(["dog", "cat"]) == read(TINY).score(["cab", "cat"])
    with pytest.raises(ValueError, match="neither 'dog' nor <unk>"):
        read(TINY).score(["dog"])
    for wrong in ("the cat", [2, 3]):
        with pytest.raises(TypeError, match="words: expected a list"):
            read(TINY).score(wrong)


def test_words_are_split_at_ascii_space_alone():
    word = "c\u00a0é\u2028\x85b"
    assert read(TINY.replace("cab", word)).words[4] == word
    latin = TINY.replace("cab", "café").encode("latin-1")
    assert read(latin).words[4] == "caf\udce9" and read(latin, encoding="latin-1").words[4] == "café"


def test_a_file_that_is_cut_anywhere_is_refused():
    for size in range(len("\\data\\"), len(TINY) - 1):
        with pytest.raises(FormatError, match="cut off"):
            read(TINY[:size])
    for name in ("gzip", "xz"):
        for size in range(12, len(SAVED[name]), 7):
            with pytest.raises(FormatError, match=f"{name} stream .*cut off"):
                read(SAVED[name][:size])
        with pytest.raises(FormatError, match=f"{name} stream is damaged"):
            read(SAVED[name][:-6] + b"\xff" + SAVED[name][-5:])


MALFORMED = [
    ("", r"no line \\data"),
    ("the 1\ncat 2\n", r"no line \\data"),
    (b"mmap lm http://kheafield.com/code format version 5\n\0\0\0", "KenLM binary"),
    (gzip.compress(b"mmap lm http://kheafield.com/code format version 5\n\0"), "KenLM binary"),
    (b"Trie Language Model\3\0\0", "Sphinx binary"),
    (b"\0B<ConstArpaLm> <LmInfo> ", "G.carpa"),
    ((2125659606).to_bytes(4, "little") + b"\6\0\0\0vector", "OpenFst"),
    (bz2.compress(TINY.encode()), "bzip2. Unpack"),
    (b"\1\0\2\0", "binary data"),
    ("iARPA\n" + TINY, "IRSTLM"),
    (TINY.replace("ngram 2", "ngram 4"), "line 3: expected 'ngram 2=COUNT'"),
    (TINY.replace("2=4", "2=-4"), "line 3: expected a count"),
    (TINY.replace("2=4", f"2={2**40}"), "from 0 to 1073741824"),
    (TINY.replace("2=4", f"2={2**30}"), "counts 1073741824 2-grams, but there are 4"),
    ("\\data\\\n" + "".join(f"ngram {n}=0\n" for n in range(1, 70)), "order above 64"),
    (TINY.replace("\\2-grams", "\\3-grams"), r"line 14: expected \\2-grams"),
    (TINY.replace("ngram 3=1\n", ""), r"expected \\end"),
    (TINY.replace("\\3-grams:\n-0.05\tthe cat sat\n", ""), r"expected \\3-grams"),
    (TINY.replace("-0.4\tcat sat", "-0.4\tcat"), "line 17: expected a log probability, 2 words"),
    (TINY.replace("-0.4\tcat sat", "-0.4\tcat sat the"), "line 17: expected a backoff weight, got 'the'"),
    (TINY.replace("-0.4\tcat sat", "-0.4\tcat dog"), "line 17: the word 'dog' is not among the 1-grams"),
    (TINY.replace("-0.4\tcat sat", "-0.4\tthe cat"), "line 17: the 2-gram 'the cat' came before"),
    (TINY.replace("-1.5", "nan"), "line 10: expected a log probability"),
    (TINY.replace("-1.5", "-1,5"), "line 10: expected a log probability"),
    (TINY.replace("-1.5", "0.03"), "line 10: expected a log probability of at most 0"),
    (TINY.replace("-0.125", "inf"), "line 10: expected a backoff weight"),
    (TINY.replace("</s>", "end"), "</s> among the 1-grams"),
    (TINY + TINY, "a second"),
]


@pytest.mark.parametrize(("content", "message"), MALFORMED, ids=range(len(MALFORMED)))
def test_errors_name_the_cause(content, message):
    with pytest.raises(FormatError, match=f"^<file object>.*{message}"):
        read(content)


def test_pickles():
    lm, saved = read(TINY), io.BytesIO()
    torch.save(lm, saved)
    for file in (io.BytesIO(saved.getvalue()), Path(__file__).with_name("language-model-1.pt")):
        assert_tiny(torch.load(file, weights_only=True))
    assert_tiny(pickle.loads(pickle.dumps(lm)))
    with pytest.raises(ValueError, match="version 99"):
        copy.copy(lm).__setstate__(lm.__getstate__() | {"version": 99})
