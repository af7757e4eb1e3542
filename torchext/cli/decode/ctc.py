"""`torchext decode --lm`, on a CTC model's scores."""

import argparse
import json
import math
from pathlib import Path

from torchext import align, io
from torchext.cli.decode.batches import Batch, score_batches
from torchext.cli.decode.options import limits_of, scales_of
from torchext.cli.decode.output import Results, Utterance, naming, warned
from torchext.cli.options import chosen_device
from torchext.nn import CTCDecoder, Transcript

# --mbr chooses among so many texts, since a lattice has one id for all unknown words.
_MBR_TEXTS = 32


def _ctc_decoder(arguments: argparse.Namespace) -> CTCDecoder:
    commands = arguments.allow_commands
    if arguments.tokens.lower().endswith(".json"):
        try:
            tokens = json.loads(Path(arguments.tokens).read_bytes())
        except ValueError as error:
            raise ValueError(f"{arguments.tokens}: expected JSON ({error})") from None
        if not isinstance(tokens, dict) or not all(isinstance(index, int) for index in tokens.values()):
            raise ValueError(f"{arguments.tokens}: expected an object that gives each token's id")
        ids = tokens
    else:
        tokens = io.read_symbols(arguments.tokens, allow_commands=commands)
        ids = {token: index for index, token in enumerate(tokens)}
    spell = None
    if arguments.lexicon is not None:
        lexicon = io.read_lexicon(arguments.lexicon, allow_commands=commands)

        def spell(word: str) -> list[int]:
            """A KeyError leaves the word out."""
            return [ids[token] for token in lexicon[word][0]]

    elif any(token.startswith("▁") for token in ids):
        raise ValueError(f"{arguments.tokens}: the tokens are word pieces, so expected --lexicon")
    lm = io.read_arpa(arguments.lm, allow_commands=commands)
    decoder = CTCDecoder(tokens, lm, blank=arguments.blank or 0, spell=spell)
    settings = {"lattice_beam": arguments.lattice_beam, "word_bonus": 0 - arguments.word_ins_penalty}
    if arguments.lm_scale is not None:
        settings["lm_weight"] = arguments.lm_scale
    for name, value in (settings | limits_of(arguments)).items():
        setattr(decoder, name, value)
    return decoder


def _least_risk(candidates: list[Transcript]) -> list[Transcript]:
    if not candidates:
        return []
    ids: dict[str, int] = {}
    texts = [[ids.setdefault(word.text, len(ids)) for word in each.words] for each in candidates]
    distances = align.edit_distance(texts, texts, all_pairs=True).cpu().double()
    return [
        candidates[int((distances @ distances.new_tensor([x.score for x in candidates]).softmax(0)).argmin())]
    ]


def from_language_model(arguments: argparse.Namespace) -> Results:
    device = chosen_device(arguments)
    matrices = io.read_matrices(arguments.graph, allow_commands=arguments.allow_commands)
    decoder = _ctc_decoder(arguments).to(device)
    size, timing = len(decoder.tokens), arguments.ctm is not None

    def refuse(width: int) -> str | None:
        return None if width == size else f"expected a column for each of the {size} tokens, got {width}"

    def transcribe(batch: Batch) -> list[Utterance]:
        scores = batch.scores.mul_(scales_of(arguments)["acoustic_scale"])
        with naming(batch.keys):
            if arguments.mbr or arguments.n_best is not None:
                lists = decoder.n_best(
                    scores, batch.lengths, arguments.n_best or _MBR_TEXTS, confidences=timing
                )
            else:
                lists = [
                    [x] * (x.score > -math.inf) for x in decoder(scores, batch.lengths, confidences=timing)
                ]
        found = []
        for key, own in zip(batch.keys, map(_least_risk, lists) if arguments.mbr else lists, strict=True):
            sentences = [[word.text for word in each.words] for each in own]
            found.append(Utterance(key, sentences, own[0] if own and timing else None))
        return warned(found)

    return map(transcribe, score_batches(matrices, size, device, refuse))
