"""From a CTC model's scores to text. docs/internals/ctc-decoder.md has the method."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from torchext import io
from torchext._ops.arguments import REDUCTIONS, choice, integer, number, ranked
from torchext.io._sources import Path
from torchext.nn._ctc_decoder.alphabet import Alphabet, Spell, Tokens
from torchext.nn._ctc_decoder.frames import refuse_probabilities
from torchext.nn._ctc_decoder.graph import Parts, build, checked_score, with_bonuses
from torchext.nn._ctc_decoder.search import Search
from torchext.nn._ctc_decoder.text import Reader
from torchext.nn._graph import GraphBuffer
from torchext.structures._state import check_version
from torchext.structures.decoding_graph import DecodingGraph, DecodingTables
from torchext.structures.language_model import LanguageModel
from torchext.structures.transcript import Transcript

_FORMAT_VERSION = 1
_SETTINGS = ("lm_weight", "word_bonus", "beam", "lattice_beam", "max_active", "min_active")

Lengths = Tensor | Sequence[int] | None
Method = TypeVar("Method", bound=Callable[..., Any])


def _count(n: int) -> int:
    if (n := integer(n, "n")) < 1:
        raise ValueError(f"n: expected at least 1, got {n}")
    return n


def _untraced(method: Method) -> Method:
    """Inside compiled code, it runs as it is. `disable` as a decorator would slow down importing."""

    @wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        return (torch.compiler.disable(method) if torch.compiler.is_compiling() else method)(
            *args, **keywords
        )

    return cast(Method, call)


class CTCDecoder(torch.nn.Module):
    """Turns a CTC model's scores into text, with word times and confidences, by beam search.

    It builds its graph once, follows `to()`, and saves with `torch.save`. The attributes `lm_weight`,
    `word_bonus` and `beam` can change at any time, and so can `max_active`, `min_active` and `lattice_beam`
    (for confidences), which are those of `decode.make_lattices`.

    Args:
        tokens: the model's V symbols in order, the blank included, or a mapping from each to its id.
        lm: a `LanguageModel`, an ARPA file's path, or None to spell every word freely and at no cost.
        blank: the blank's id. -1 is the last.
        spell: for word pieces, a function from a word to its token ids, such as a tokenizer's `encode`. By
            default words are spelt in letters, in the tokens' case, and end with `|` or a space.
        lm_weight: multiplies the language model's natural log probabilities. It wants tuning.
        word_bonus: is added for each word.
        beam: how far below a frame's best score a path may be, and go on.
        hot_words: for a word, known or not, a bonus for each use, which `lm_weight` does not scale.
        open_vocabulary: whether words that the language model lacks are spelt out.
        unknown_word_score: such a word's score in the language model, before its letters.
        unknown_letter_score: is added to that for each letter.
    """

    def __init__(
        self,
        tokens: Tokens,
        lm: LanguageModel | Path | None,
        *,
        blank: int = 0,
        spell: Spell | None = None,
        lm_weight: float = 0.5,
        word_bonus: float = 0.0,
        beam: float = 16.0,
        hot_words: Mapping[str, float] | None = None,
        open_vocabulary: bool = True,
        unknown_word_score: float = -8.0,
        unknown_letter_score: float = -1.5,
    ) -> None:
        super().__init__()
        self.lm_weight, self.word_bonus, self.beam = lm_weight, word_bonus, beam
        self.lattice_beam, self.min_active = 8.0, 200
        self.max_active: int | None = 7000
        self._options()
        alphabet = Alphabet(tokens, blank, spell)
        per_word = checked_score(unknown_word_score, "unknown_word_score")
        per_letter = checked_score(unknown_letter_score, "unknown_letter_score")
        model = lm if lm is None or isinstance(lm, LanguageModel) else io.read_arpa(lm)
        hot_words = {} if hot_words is None else hot_words
        self._hold(*build(alphabet, model, hot_words, open_vocabulary, per_word, per_letter))

    def _hold(self, graph: DecodingGraph, parts: Parts) -> None:
        self._coded, self._parts = GraphBuffer(graph), parts
        self._reader = Reader(
            graph.symbols or [],
            parts.unknown,
            parts.texts,
            parts.case,
            parts.blank,
            parts.delimiter,
            "<0x80>" in parts.tokens,
        )
        # The last lm_weight, and the tables whose scores have it and the hot words' bonuses.
        self._weighted: tuple[float, DecodingTables] | None = None

    def _apply(self, *args: Any, **keywords: Any) -> "CTCDecoder":
        self._weighted = None
        super()._apply(*args, **keywords)  # type: ignore[no-untyped-call]
        return self

    @property
    def tokens(self) -> list[str]:
        """The model's symbols, by id."""
        return list(self._parts.tokens)

    @property
    def graph(self) -> DecodingGraph:
        """The graph on this module's device, unscaled and without hot words' bonuses. See its `symbols`."""
        coded = self._coded.graph
        tables = DecodingTables(*coded.tensors())
        return coded._with(list(tables._replace(phones=tables.transition_ids)))

    def _options(self) -> dict[str, Any]:
        return {
            "graph_scale": checked_score(self.lm_weight, "lm_weight", 0),
            "word_penalty": checked_score(self.word_bonus, "word_bonus"),
            "acoustic_scale": 1.0,
            "beam": number(self.beam, "beam"),
            "max_active": self.max_active,
            "min_active": self.min_active,
            "allow_partial": True,
        }

    def _search(self) -> Search:
        options, tables = self._options(), DecodingTables(*self._coded.graph.tensors())
        if len(self._parts.bonuses):
            weight, cached = options["graph_scale"], self._weighted
            if cached is None or cached[0] != weight or cached[1].offsets is not tables.offsets:
                cached = self._weighted = weight, with_bonuses(tables, self._parts, weight)
            tables, options["graph_scale"] = cached[1], 1.0
        return Search(tables, self._parts, self._reader, options, number(self.lattice_beam, "lattice_beam"))

    def _checked(self, log_probs: Tensor, lengths: Lengths) -> Tensor:
        """Gives the lengths as a tensor on the scores' device."""
        items, frames, width = ranked(log_probs, "log_probs", 3, "[B, T, V]").shape
        device = self._coded.graph.device
        if width != len(self._parts.tokens) or not log_probs.is_floating_point():
            raise ValueError(
                f"log_probs: expected floating [B, T, V] with a column for each of the decoder's "
                f"{len(self._parts.tokens)} tokens, the blank included, "
                f"got {log_probs.dtype} {list(log_probs.shape)}"
            )
        if log_probs.device != device:
            raise ValueError(
                f"log_probs: expected device {device}, where the decoder is, got {log_probs.device}. "
                "Move the decoder with to()"
            )
        given = torch.as_tensor([frames] * items if lengths is None else lengths, device=device)
        if given.shape != (items,):
            raise ValueError(f"lengths: expected shape [{items}], one for each item, got {list(given.shape)}")
        refuse_probabilities(log_probs, given)
        return given if items else given.long()

    @_untraced
    def forward(
        self, log_probs: Tensor, lengths: Lengths = None, *, confidences: bool = True
    ) -> list[Transcript]:
        """Each item's best transcript. It waits for the GPU, and has no gradient.

        Args:
            log_probs: `[B, T, V]`, log probabilities or logits, on the decoder's device.
            lengths: `[B]`, each item's frames, on any device or as a list. By default T.
            confidences: False leaves them None, and saves making lattices.
        """
        return self._search().best(log_probs, self._checked(log_probs, lengths), confidences)

    @_untraced
    def n_best(
        self, log_probs: Tensor, lengths: Lengths, n: int, *, confidences: bool = True
    ) -> list[list[Transcript]]:
        """For each item, up to n transcripts of distinct texts, best first, down to about `beam` behind.

        Args:
            log_probs: `[B, T, V]`, log probabilities or logits, on the decoder's device.
            lengths: `[B]`, each item's frames, or None for T.
            n: the most transcripts of an item.
            confidences: False leaves them None, and saves a pass over the lattices for each of the n.
        """
        return self._search().lists(log_probs, self._checked(log_probs, lengths), _count(n), confidences)

    @_untraced
    def mwer_loss(
        self,
        log_probs: Tensor,
        lengths: Lengths,
        texts: Sequence[str],
        n: int = 8,
        *,
        reduction: str = "mean",
    ) -> Tensor:
        """The expected word errors over each item's n best texts, each as likely as the sum of its paths.

        Args:
            log_probs: `[B, T, V]`, log probabilities or logits, which get the gradient.
            lengths: `[B]`, each item's frames, or None for T.
            texts: the B references. Case counts only if the tokens have both.
            n: the most texts of an item.
            reduction: "none", "sum", or the "mean" over items. An item without a path has a loss of 0.
        """
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise TypeError(f"texts: expected a str for each item, got {texts!r:.80}")
        lengths = self._checked(log_probs, lengths)
        if len(texts) != len(log_probs):
            raise ValueError(f"texts: expected one for each of the {len(log_probs)} items, got {len(texts)}")
        choice(reduction, REDUCTIONS, "reduction")
        losses = self._search().expected_errors(log_probs, lengths, [x.split() for x in texts], _count(n))
        if reduction == "none":
            return losses
        return losses.sum() / (max(len(losses), 1) if reduction == "mean" else 1)

    def __getstate__(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        # NumPy's numbers, as from a search over weights, would not load under weights_only.
        plain = {name: x.item() if isinstance(x, np.generic) else x for name, x in settings.items()}
        return {"version": _FORMAT_VERSION, "graph": self._coded.graph} | plain | self._parts._asdict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state, "CTCDecoder", _FORMAT_VERSION)
        super().__init__()
        for name in _SETTINGS:
            setattr(self, name, state[name])
        fields: list[Any] = [state[name] for name in Parts._fields]
        self._hold(state["graph"], Parts._make(x.cpu() if isinstance(x, Tensor) else x for x in fields))

    def extra_repr(self) -> str:
        settings = (f"{name}={getattr(self, name)!r}" for name in _SETTINGS[:3])
        return ", ".join([f"tokens={len(self._parts.tokens)}", *settings])


# Stored files name the class, so it goes by its public name, which never moves.
CTCDecoder.__module__ = "torchext.nn"
torch.serialization.add_safe_globals([CTCDecoder])
