"""The operators that turn lattices into words, for test_promises.py."""

import torch

from tests.lattice.cases import case, scoring, single


def listing(ids):
    return scoring(ids) | {"n": 4}


def summing(ids):
    return listing(ids) | {"sum_paths": True}


def referring(ids):
    rows = [single(item)[0].words[: 2 + item % 4] for item in ids]
    return {
        "lattices": scoring(ids)["lattices"],
        "references": torch.nn.utils.rnn.pad_sequence([torch.ones(7), *rows], batch_first=True)[1:].long(),
        "reference_lengths": torch.tensor(list(map(len, rows)), dtype=torch.long),
    }


def list_of(outputs, inputs, item):
    score, words, lengths = (output[item] for output in outputs)
    return [score, words[:, : lengths.max()], lengths]


def transcript_of(outputs, inputs, item):
    *by_word, count, errors = (output[item] for output in outputs)
    return [errors, count, *(row[:count] for row in by_word)]


def beyond_references(inputs):
    return {"references": torch.arange(7) >= inputs["reference_lengths"].cpu()[:, None]}


def spoil_length(inputs):
    inputs["reference_lengths"][0] = 2**40


CASES = [
    case("n_best", summing, item_of=list_of, capturable=False),
    case("mbr_decode", scoring, item_of=transcript_of, differentiable=(), capturable=False),
    case("oracle_errors", referring, differentiable=(), padding=beyond_references, spoil=spoil_length),
]
