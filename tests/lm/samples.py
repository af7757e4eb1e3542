"""Small language models, and scores that say given tokens."""

import io
import itertools
import math
import random

import torch

import torchext

TINY = """\
\\data\\
ngram 1=6
ngram 2=4
ngram 3=1

\\1-grams:
-99\t<s>\t-0.5
-1\t</s>
-0.7\tthe\t-0.25
-1.5\tcat\t-0.125
-1.25\tcab
-2\tsat\t0.1

\\2-grams:
-0.2\t<s> the\t-0.3
-0.3\tthe cat\t-0.4
-0.4\tcat sat
-0.1\tsat </s>

\\3-grams:
-0.05\tthe cat sat

\\end\\
"""
LETTERS = ["<pad>", "<unk>", "|", *"ABCEHST"]


def read(text, **options):
    return torchext.io.read_arpa(io.BytesIO(text.encode() if isinstance(text, str) else text), **options)


def random_model(seed, words, order, share=0.35):
    """As tests/reference/language_model.py takes it. Histories and suffixes are often missing."""
    rng = random.Random(seed)
    model = {}
    for size in range(1, order + 1):
        inner = itertools.product(["<s>", *words], *[words] * (size - 2), [*words, "</s>"])
        ngrams = [(word,) for word in ("<s>", "</s>", *words)] if size == 1 else list(inner)
        for ngram in rng.sample(ngrams, math.ceil(share ** (size - 1) * len(ngrams))):
            model[ngram] = rng.uniform(-4, -0.2), rng.choice([0.0, rng.uniform(-2, 0.3), rng.uniform(-2, 0)])
    return model


def arpa_text(model):
    orders = [[x for x in model if len(x) == size] for size in range(1, max(map(len, model)) + 1)]
    lines = ["\\data\\", *(f"ngram {size}={len(ngrams)}" for size, ngrams in enumerate(orders, 1))]
    for size, ngrams in enumerate(orders, 1):
        lines.append(f"\n\\{size}-grams:")
        for ngram in ngrams:
            score, backoff = (value / math.log(10) for value in model[ngram])
            lines.append(f"{score}\t{' '.join(ngram)}" + (f"\t{backoff}" if backoff else ""))
    return "\n".join([*lines, "\n\\end\\\n"])


def unigrams(words, score=-3.0):
    return read(arpa_text({(word,): (score, 0.0) for word in ("<s>", "</s>", *words)}))


def saying(frames, tokens=LETTERS, sureness=12.0):
    """`[1, T, V]`. A frame is a token, "_" for token 0, or a tuple of tokens that are equally likely."""
    logits = torch.zeros(1, len(frames), len(tokens))
    for index, frame in enumerate(frames):
        for token in frame if isinstance(frame, tuple) else [frame]:
            logits[0, index, 0 if token == "_" else tokens.index(token)] = sureness
    return logits.log_softmax(2)
