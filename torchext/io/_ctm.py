"""Words with their times, in NIST's CTM format."""

import math
from collections.abc import Mapping

from torchext._ops.arguments import number
from torchext.io._lines import encode
from torchext.io._targets import Items, Target, _key_bytes, _Outputs
from torchext.structures.transcript import TimedWord, Transcript


def _line(key: str, word: TimedWord, seconds_per_frame: float, digits: int) -> bytes:
    text = encode(word.text)
    if text.split() != [text] or not 0 <= word.start <= word.end:
        raise ValueError(
            f"items: expected words without spaces that do not end before they start, got {word} for {key!r}"
        )
    # Both ends are rounded, so that neighbours never overlap.
    start, end = (round(frame * seconds_per_frame, digits) for frame in (word.start, word.end))
    confidence = b"" if word.confidence is None else b" %.4f" % word.confidence
    return b" 1 %.*f %.*f %s%s\n" % (digits, start, digits, end - start, text, confidence)


def write_ctm(
    target: Target, items: Items[Transcript], seconds_per_frame: float, *, allow_commands: bool = False
) -> None:
    """Writes a line `key 1 start duration word confidence` for each word, with times in seconds.

    Args:
        target: A path, `"-"` for standard output, or a binary file. A name that ends in `.gz` is zipped.
        items: Pairs of a key and a transcript, such as `zip(keys, decoder(log_probs))`, or a mapping.
        seconds_per_frame: The time between the frames that were decoded, such as 0.02 for wav2vec 2.0.
        allow_commands: Whether `target` may be a shell command.
    """
    step = number(seconds_per_frame, "seconds_per_frame")
    if not 0 < step < math.inf:
        raise ValueError(f"seconds_per_frame: expected a positive number, got {step}")
    digits = next((count for count in range(2, 6) if round(step, count) == step), 6)
    with _Outputs(allow_commands) as outputs:
        file, _, script = outputs.target(target)
        if script is not None:
            raise ValueError(f"target: expected one file, as a CTM has no scp, got {target!r}")
        for key, transcript in items.items() if isinstance(items, Mapping) else items:
            if not hasattr(transcript, "words"):
                raise TypeError(f"items: expected a Transcript for {key!r}, got {type(transcript).__name__}")
            head = _key_bytes(key)
            file.write(b"".join(head + _line(key, word, step, digits) for word in transcript.words))
