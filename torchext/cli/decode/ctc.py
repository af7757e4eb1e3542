"""`torchext decode --lm`, on a CTC model's scores."""

import argparse
import json
import math
import re
from pathlib import Path

from torchext import align, io
from torchext.cli.decode.batches import Batch, score_batches
from torchext.cli.decode.options import limits_of, scales_of
from torchext.cli.decode.output import Results, Utterance, naming, warned
from torchext.cli.options import chosen_device
from torchext.io._lines import lines, words
from torchext.io._sources import single
from torchext.nn import CTCDecoder, Transcript
from torchext.nn._ctc_decoder.alphabet import listed

# --mbr chooses among so many texts, since a lattice has one id for all unknown words.
_MBR_TEXTS = 32


def _tokens(arguments: argparse.Namespace) -> list[str]:
    if not arguments.tokens.lower().endswith(".json"):
        tokens = io.read_symbols(arguments.tokens, allow_commands=arguments.allow_commands)
        # As in icefall, a table may end with a graph's disambiguation symbols, which have no columns.
        while tokens and re.fullmatch(r"#\d+", tokens[-1]):
            tokens.pop()
        return tokens
    try:
        ids = json.loads(Path(arguments.tokens).read_bytes())
    except ValueError as error:
        raise ValueError(f"{arguments.tokens}: expected JSON ({error})") from None
    if not isinstance(ids, dict) or not all(isinstance(index, int) for index in ids.values()):
        raise ValueError(
            f"{arguments.tokens}: expected an object that gives each token's id, as vocab.json has"
        )
    return listed(ids)


def _spellings(arguments: argparse.Namespace, tokens: list[str]) -> dict[str, list[int]]:
    """Any field is a token here, where `read_lexicon` would see probabilities and comments."""
    ids = {token: index for index, token in enumerate(tokens)}
    spellings: dict[str, list[int]] = {}
    for _, line in lines(single(arguments.lexicon, arguments.allow_commands)):
        word, *fields = words(line)
        if fields and ids.keys() >= set(fields):
            spellings.setdefault(word, [ids[token] for token in fields])
    if not spellings:
        raise ValueError(
            f"{arguments.lexicon}: expected lines `word token ...` with tokens such as {tokens[:12]}"
        )
    return spellings


def _ctc_decoder(arguments: argparse.Namespace) -> CTCDecoder:
    tokens, commands = _tokens(arguments), arguments.allow_commands
    spell = None if arguments.lexicon is None else _spellings(arguments, tokens).get
    if spell is None and any(token.startswith("▁") for token in tokens):
        raise ValueError(f"{arguments.tokens}: the tokens are word pieces, so expected --lexicon")
    lm = io.read_arpa(arguments.lm, allow_commands=commands)
    decoder = CTCDecoder(tokens, lm, blank=arguments.blank or 0, spell=spell)
    settings = {"lattice_beam": arguments.lattice_beam, "word_bonus": 0 - arguments.word_ins_penalty}
    if arguments.lm_scale is not None:
        settings["lm_weight"] = arguments.lm_scale
    for name, value in (settings | limits_of(arguments)).items():
        setattr(decoder, name, value)
    return decoder


def _least_risk(candidates: list[Transcript]) -> int:
    """The rank of the one with the fewest expected errors."""
    if not candidates:
        return 0
    ids: dict[str, int] = {}
    texts = [[ids.setdefault(word.text, len(ids)) for word in each.words] for each in candidates]
    distances = align.edit_distance(texts, texts, all_pairs=True).cpu().double()
    return int((distances @ distances.new_tensor([x.score for x in candidates]).softmax(0)).argmin())


def _lists(decoder: CTCDecoder, batch: Batch, arguments: argparse.Namespace) -> list[list[Transcript]]:
    """Each item's transcripts to print. With --ctm, the first has confidences."""
    given, timing = (batch.scores, batch.lengths), arguments.ctm is not None
    if not arguments.mbr and arguments.n_best is None:
        return [[x] * (x.score > -math.inf) for x in decoder(*given, confidences=timing)]
    lists = decoder.n_best(*given, arguments.n_best or _MBR_TEXTS, confidences=False)
    ranks = [_least_risk(own) if arguments.mbr else 0 for own in lists]
    if timing:
        # Confidences take a pass for each rank, so only those up to the last chosen one get them.
        rated = decoder.n_best(*given, max(ranks) + 1)
        lists = [head + own[len(head) :] for head, own in zip(rated, lists, strict=True)]
    return [own[rank : rank + 1] for own, rank in zip(lists, ranks, strict=True)] if arguments.mbr else lists


def from_language_model(arguments: argparse.Namespace) -> Results:
    device = chosen_device(arguments)
    matrices = io.read_matrices(arguments.graph, allow_commands=arguments.allow_commands)
    decoder = _ctc_decoder(arguments).to(device)
    size, timing = len(decoder.tokens), arguments.ctm is not None

    def refuse(width: int) -> str | None:
        return None if width == size else f"expected a column for each of the {size} tokens, got {width}"

    def transcribe(batch: Batch) -> list[Utterance]:
        batch.scores.mul_(scales_of(arguments)["acoustic_scale"])
        with naming(batch.keys):
            lists = _lists(decoder, batch, arguments)
        found = []
        for key, own in zip(batch.keys, lists, strict=True):
            sentences = [[word.text for word in each.words] for each in own]
            found.append(Utterance(key, sentences, own[0] if own and timing else None))
        return warned(found)

    return map(transcribe, score_batches(matrices, size, device, refuse))
