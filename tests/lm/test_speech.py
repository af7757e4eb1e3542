"""From sound to words, with espeak-ng and wav2vec 2.0."""

import subprocess
import wave

import numpy as np
import pytest
import torch

from tests.lm.samples import unigrams
from torchext import nn

MODEL = "facebook/wav2vec2-base-960h"
SENTENCE = "she went home to see his mother in the morning"


@pytest.fixture(scope="module")
def heard(peer, tmp_path_factory):
    """The model's logits for the sentence, and its tokenizer."""
    transformers = pytest.importorskip("transformers")
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    subprocess.run([peer("espeak-ng"), "-v", "en-us", "-s", "140", "-w", path, SENTENCE], check=True)
    with wave.open(str(path)) as file:
        samples, rate = np.frombuffer(file.readframes(file.getnframes()), "<i2"), file.getframerate()
    sound = np.fft.irfft(np.fft.rfft(np.pad(samples, rate // 4)), (len(samples) + rate // 2) * 16000 // rate)
    try:
        processor = transformers.Wav2Vec2Processor.from_pretrained(MODEL)
        model = transformers.Wav2Vec2ForCTC.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be had: {error}")
    with torch.no_grad():
        return model(**processor(sound, sampling_rate=16000, return_tensors="pt")).logits, processor.tokenizer


def test_transcribes_speech(heard, device):
    logits, tokenizer = heard
    # The language model lacks "morning", which is spelt out. Greedy decoding hears "seek" for "see".
    lm = unigrams([*SENTENCE.split()[:-1], "he", "when", "two", "is", "other", "whom", "more"])
    decoder = nn.CTCDecoder(tokenizer.get_vocab(), lm, blank=tokenizer.pad_token_id).to(device)
    (found,) = decoder(logits.to(device))
    assert found.text == SENTENCE
    greedy = tokenizer.decode(logits[0].argmax(1), output_word_offsets=True).word_offsets
    theirs = {(x["word"].lower(), x["start_offset"], x["end_offset"]) for x in greedy}
    assert len(theirs & {word[:3] for word in found.words}) >= 6
