"""`python -m torchext wer`."""

import argparse
import gzip
import json
import random
import re
import subprocess
import unicodedata

import pytest
import torch

from tests.align.samples import related_pairs
from torchext import FormatError, align, cli
from torchext.cli import wer

REFERENCE = "u1 the café is open\nu2 good day\nu3 yes\n"
HYPOTHESIS = "u2 good day\nu1 a café open now\nu3\n"
SUMMARY = """%WER 57.14 [ 4 / 7, 1 ins, 2 del, 1 sub ]
%SER 66.67 [ 2 / 3 ]
Scored 3 sentences, 0 not present in hyp.
"""


@pytest.fixture
def command(tmp_path, capsys):
    def run(reference, hypothesis, *options, prefix=""):
        options = [part for option in options for part in option.split()]
        for name, content in (("ref", reference), ("hyp", hypothesis)):
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        parser = argparse.ArgumentParser()
        wer.add_arguments(parser)
        wer.run(parser.parse_args([f"{prefix}{tmp_path}/ref", f"{prefix}{tmp_path}/hyp", *options]))
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "reference",
    [
        REFERENCE,
        REFERENCE.replace("\n", " \r\n\r\n").replace(" ", " \t"),
        REFERENCE.rstrip().encode("utf-8-sig"),
        REFERENCE.encode("utf-16"),
        gzip.compress(REFERENCE.encode(), mtime=0),
    ],
    ids=range(5),
)
def test_summary(command, reference):
    assert command(reference, HYPOTHESIS, prefix="ark:") == (SUMMARY, "")


def test_control_characters_are_escaped(command):
    out, err = command("u \x1b[2J\nv\x07", "u a", "--alignments")
    assert "REF: \\x1b[2J\nHYP: a\n" in out and "v\\x07 (counted" in err


def test_alignments(command):
    out, _ = command(REFERENCE, HYPOTHESIS, "--alignments")
    assert out.startswith(
        "u1\nREF: the café is open ***\nHYP: a   café ** open now\n     S        D       I\n\nu2\n"
    )
    assert out.endswith(SUMMARY)


def test_missing_keys(command):
    hypothesis = "u2 good day\nu9 what\n"
    out, err = command(REFERENCE, hypothesis)
    assert out.startswith("%WER 71.43 [ 5 / 7, 0 ins, 5 del, 0 sub ] [PARTIAL]") and "2 not present" in out
    assert "hyp lacks 2 keys: u1 u3 (counted as deleted)" in err and "ref lacks 1 key: u9" in err
    assert command(REFERENCE, hypothesis, "--mode=present").out.startswith("%WER 0.00 [ 0 / 2,")
    with pytest.raises(ValueError, match="hyp lacks 2 keys: u1 u3"):
        command(REFERENCE, hypothesis, "--mode=strict")
    with pytest.raises(ValueError, match="no key in common"):
        command(REFERENCE, "u9 what", "--mode=present")


def test_malformed_files(command):
    with pytest.raises(FormatError, match="hyp, line 4: expected each key once, got 'u2' again"):
        command(REFERENCE, HYPOTHESIS * 2)
    with pytest.raises(FormatError, match=r"ref, line \d: the gzip stream is cut off"):
        command(gzip.compress(REFERENCE.encode())[:-9], HYPOTHESIS)
    with pytest.raises(ValueError, match="ref: expected a transcript"):
        command("\n", HYPOTHESIS)


@pytest.mark.parametrize(("mode", "left_out"), [("strict", 0), ("all", 7), ("present", 7)])
def test_kaldi_gives_the_same_counts(command, peer, tmp_path, mode, left_out, device):
    a, b = related_pairs(torch.randint(90, (200, 2)).tolist(), range(5))
    hypothesis, reference = (
        "".join(f"u{key} {' '.join(map(str, words))}\n" for key, words in enumerate(side))
        for side in (a[: len(a) - left_out], b)
    )
    out, _ = command(reference, hypothesis, f"--mode={mode}")
    line = [peer("compute-wer"), "--text", f"--mode={mode}", f"ark:{tmp_path}/ref", f"ark:{tmp_path}/hyp"]
    kaldi = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert out == kaldi
    if not left_out:
        counts = align.error_counts(a, b, device=device)
        totals = [
            str(kind.sum().item()) for kind in (counts.insertions, counts.deletions, counts.substitutions)
        ]
        assert totals == re.findall(r"(\d+) (?:ins|del|sub)", kaldi)


def test_from_the_command_line(tmp_path, capsys):
    (tmp_path / "ref").write_text(REFERENCE, encoding="utf-8")
    (tmp_path / "hyp").write_text(HYPOTHESIS, encoding="utf-8")
    assert cli.main(["wer", str(tmp_path / "ref"), str(tmp_path / "hyp")]) == 0
    assert capsys.readouterr().out == SUMMARY


def rate(result):
    """Errors and the reference's size, from a run that had nothing to remark."""
    assert not result.err
    return tuple(map(int, re.search(r"\[ (\d+) / (\d+),", result.out).groups()))


def json_lines(*entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


SAID = {"s-1": "the cat sat on the mat", "s-2": "it was warm there", "s-3": "yes"}
HEARD = {"s-1": "a cat sat on the mat", "s-2": "it was warm there", "s-3": ""}
KEYED = {
    "kaldi": lambda key, text: f"{key} {text}\n",
    "tsv": lambda key, text: f"{key}\t{text}\n",
    "trn": lambda key, text: f"{text} ({key})\n",
    "trn with comments": lambda key, text: f";; a comment\n{text}({key})  \n\n",
    "sphinx": lambda key, text: f"{text} ({key} -4821)\n",
    "id": lambda key, text: json_lines({"text": text, "id": key}),
    "path": lambda key, text: json_lines({"audio_filepath": key, "duration": 2.5, "text": text}),
}


def written(form, sentences):
    return "".join(KEYED[form](*item) for item in sentences)


@pytest.mark.parametrize("first", KEYED)
def test_any_two_forms_meet_by_key(command, first):
    for second in KEYED:
        assert rate(command(written(first, SAID.items()), written(second, reversed(HEARD.items())))) == (
            2,
            11,
        )


def test_json_lines(command):
    said, heard = ([{"text": text} for text in side.values()] for side in (SAID, HEARD))
    assert rate(command(json_lines(*said), json_lines(*heard))) == (2, 11)
    assert rate(command(written("id", SAID.items()), json_lines(*heard))) == (2, 11)
    # NeMo's output repeats the reference, and its segments share a recording.
    nemo = [
        {"audio_filepath": "a.wav", "offset": 2.5 * n, "text": SAID[key], "pred_text": HEARD[key]}
        for n, key in enumerate(SAID)
    ]
    assert rate(command(json_lines(*nemo), json_lines(*nemo[::-1]))) == (2, 11)
    with_ids = [entry | {"id": n} for n, entry in enumerate(nemo)]
    assert rate(command(json_lines(*with_ids), json_lines(*nemo[::-1]))) == (2, 11)
    assert rate(command(json_lines(*with_ids), "2\n0 the cat sat on the mat\n1 it was warm there")) == (1, 11)
    both = json_lines({"x": "a b", "y": "a"})
    assert rate(command(both, both, "--reference-field x --hypothesis-field y")) == (1, 2)


def test_plain_lines(command):
    assert rate(command("\n".join(SAID.values()), "\n".join(HEARD.values()) + "\n\n\n", "--no-keys")) == (
        2,
        11,
    )
    assert rate(command("a b\nc\nd (e)\n", "a b\n\nd (e)\n", "--no-keys")) == (1, 5)
    assert rate(command(json_lines({"id": 1, "text": "a b"}), "a c", "--no-keys")) == (1, 2)
    with pytest.raises(FormatError, match=r"ref has 3 lines and .*hyp has 2"):
        command("a\nb\nc\n", "a\nc\n", "--no-keys")


@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [
        ("the cat sat on the mat\nit was warm\n", "a cat sat on the mat\nit was warm\n"),
        ("the cat sat\nit was warm\n", "the cat sit\nit was warm\n"),
        ("the cat saw the dog\n", "the cat saw a dog\n"),
        ("we left\nwe came back\n", "we left\nwe came\n"),
        ("今天天气很好\n明天下雨\n", "今天天气很好\n明天下雨\n"),
        ("u1 the cat\nu2 it was\n", "the cat\nit was\n"),
        ("1990 was warm\nit rained\nwe left\n", "1990 was warm\nit rains\nhe left\n"),
    ],
)
def test_lines_without_keys_are_refused(command, reference, hypothesis):
    with pytest.raises(FormatError, match="--no-keys"):
        command(reference, hypothesis)


def test_no_keys_scores_none_of_trns_keys(command):
    assert rate(command("good day (u1)\nyes (u2)\n", "good day (a1)\nno (a2)\n", "--no-keys")) == (1, 3)


def test_lines_in_another_order_are_not_paired_by_place(command):
    first, second = {"utt_id": "u1", "text": "good day"}, {"utt_id": "u2", "text": "yes"}
    assert rate(command(json_lines(first, second), json_lines(first, second))) == (0, 3)
    for reference in (json_lines(first, second), "u1 good day\nu2 yes\n"):
        with pytest.raises(FormatError, match=r"'utt_id' .* orders differ"):
            command(reference, json_lines(second, first))


def test_keys_that_are_words(command):
    text = "bob good day\nalice yes\n"
    assert rate(command(text, "alice no\nbob good day\n")) == (1, 3)
    assert rate(command(text, text, "--format kaldi")) == rate(command(text, text, prefix="ark:")) == (0, 3)
    out, err = command("alice yes\nbob good day\n", "alice no\nbob good day\n")
    assert "[ 1 / 3," in out and "--no-keys" in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u1|good day\nu2|yes\n", r"`id\|text` lines"),
        ("u1 | good day\nu2 | yes\n", r"`id\|text` lines"),
        ("id,text\nu1,good day\n", "comma-separated"),
        ('"u1";"good day"\n', "semicolon-separated"),
        ("u1\tanna\tgood day\nu2\tben\tyes we can\n", "more than two columns"),
        ("u1\tgood day\t2.5\nu2\tyes we can\t1.0\n", "more than two columns"),
        ('"u1"\t"good day"\n', "quoted fields"),
        ('u1\t"good day"\n', "quoted fields"),
        ("u1\tspk1\tyes\nu2\tspk2\tno\n", "a column of speakers"),
        ("u1:good day\nu2:yes\n", "`id:text`"),
        ("u1=good day\nu2=yes\n", "`id=text`"),
        ("u1 , good day\n", "comma-separated"),
        ("u1\uff0c你好\n", "comma-separated"),
        ("u1:\tref=['good', 'day']\n", "Python's form"),
        ("rec1 part a.wav\tgood day\n", "keys have spaces"),
        ("wav_filename\ttranscript\nu1.wav\tgood day\n", "line 1: .* a heading"),
        ("1\n00:00:00,000 --> 00:00:02,000\ngood day\n", "subtitles"),
        ("WEBVTT\n\n00:00.000 --> 00:02.000\ngood day\n", "subtitles"),
        ("[00:00.000 --> 00:02.000]  good day\n", "subtitles"),
        ('// made today\n{"id": 1, "text": "a"}', "line 1: expected a JSON object"),
        ("utt_id\ttext\nu1\tgood day\n", "line 1: .* a heading"),
        ("Test set\n\nu1 good day\nu2 yes\n", "line 1: .* a heading"),
        ("u1 1 0.00 0.31 good\nu2 1 0.10 0.20 yes 0.9\n", "a CTM file"),
        ("talk1 A anna 0.00 2.50 good day\n", "an STM file"),
        ('#!MLF!#\n"*/u1.rec"\ngood\n.\n', "master label file"),
        ('[{"id": 1, "text": "good day"}]', "one JSON document"),
        ('{\n "u1": "good day"\n}', "one JSON document"),
        ('{"id": 1, "sentence": "good day"}', "line 1: expected the JSON field 'text', got 'id, sentence'"),
        ('{"id": 1, "text": null}', "line 1: expected text as 'text', got 'null'"),
        ('{"id": 1, "text": "a"}\n{"text": "b"}', "line 2: expected the JSON field 'id'"),
        ('{"id": 1, "text": "a"}\n{"id": 2, "te', "line 2: expected a JSON object"),
        ("{'id': 1, 'text': 'a'}", "line 1: expected a JSON object"),
        ("good day (u1)\nyes (u2)\nno\n", "line 3: expected a key in brackets"),
        ("good day (u1)\nyes (u1)\n", "line 2: expected each key once"),
        ("{ good / fine } day (u1)\n", "alternatives"),
        ("u1 good day (s1)\nu2 yes (s2)\n", "--format kaldi or --format trn"),
    ],
)
def test_other_forms_are_named(command, text, message):
    with pytest.raises(FormatError, match=message):
        command(text, text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("u1 good day (laughs)\nu2 (noise)\n", 4),
        ("u1 well, good day\nu2 yes, yes\n", 5),
        ("u1\tgood\tday\nu2\tyes\tno\n", 4),
        ("spk1:utt1 good day\nsw2:A yes\n", 3),
        ("u1 H I | Y O U |\n", 7),
        ("u1 {NOISE} [laughter] 1.5 2.5\n", 4),
        ("1st floor (u1)\nyes (u2)\n", 3),
        ("(u1)\n2 cats (u2)\n", 2),
    ],
)
def test_what_only_resembles_another_form(command, text, words):
    assert rate(command(text, text)) == (0, words)


def test_encodings(command):
    text = "u1 yes\nu2 it\u2019s a café\n"
    with pytest.raises(FormatError, match=r"ref, line 2: the text is not UTF-8.*--encoding cp1252,utf-8"):
        command(text.encode("cp1252"), text)
    assert rate(command(text.encode("cp1252"), text.encode("cp1252"), "--encoding cp1252")) == (0, 4)
    assert rate(command(text.encode("cp1252"), text, "--encoding cp1252,utf-8")) == (0, 4)
    assert rate(command(text.encode("cp1252"), text.encode("utf-8-sig"), "--encoding cp1252")) == (0, 4)
    assert rate(command("u1 一些".encode("gbk"), "u1 一些".encode("gbk"), "--encoding gbk")) == (0, 1)
    assert rate(command("u1 今天 天气".encode("gbk"), "u1 今天 天".encode("gbk"), "--encoding gbk")) == (1, 2)
    with pytest.raises(SystemExit):
        command(text, text, "--encoding base64")


def test_words_are_those_of_word_error_rate(command):
    said, heard = "kot śpi w\N{NO-BREAK SPACE}domu", unicodedata.normalize("NFD", "kot śpi w\u3000domu")
    assert rate(command(f"é1 {said}", f"e\u03011 {heard}")) == (0, 4)
    assert align.word_error_rate([heard], [said]) == 0


def test_ignoring(command):
    said, heard = "u1 Die Straße <UNK> École\n", "u1 die STRASSE e\u0301cole !SENT_END\n"
    assert rate(command(said, heard)) == (4, 4)
    assert rate(command(said, heard, "--ignore-case")) == (2, 4)
    assert rate(command(said, heard, "--ignore-case --ignore <unk> !SENT_END")) == (0, 3)
    assert rate(command(said, heard, "--ignore <unk> --ignore !SENT_END")) == (4, 4)


def test_ignore_may_precede_the_files(tmp_path, capsys):
    (tmp_path / "text").write_text("u1 <unk> yes")
    assert cli.main(["wer", "--ignore", "<unk>", str(tmp_path / "text"), str(tmp_path / "text")]) == 0
    assert rate(capsys.readouterr()) == (0, 1)
    assert cli.main(["wer", str(tmp_path / "text")]) == 1


def test_characters(command):
    said, heard = "u1 a  café <unk>\n", "u1 acafe\u0301\n"
    assert command(said, heard, "--characters --ignore <unk>").out.startswith(
        "%CER 16.67 [ 1 / 6, 0 ins, 1 del"
    )
    assert rate(command(said, heard, "--characters --spaces drop --ignore <unk>")) == (0, 5)
    said, heard = "u1 今天 天气 很 好\n", "u1 今天天气不好\n"
    assert rate(command(said, heard, "--characters")) == (1, 6)
    assert rate(command(said, heard, "--characters --spaces count")) == (4, 9)
    assert "REF: a ␣ b\nHYP: a * b\n       D\n" in command("u1 a b", "u1 ab", "--characters --alignments").out


@pytest.mark.parametrize(("word", "columns"), [("วันนี้", 3), ("天气", 4), ("q\u0323", 1), ("\x07", 4)])
def test_marks_stand_under_their_words(command, word, columns):
    out = command(f"u1 {word} yes", f"u1 {word} no", "--alignments").out
    assert out.splitlines()[3] == " " * (len("REF: ") + columns + 1) + "S"


def test_only_alignments_need_paths(command, monkeypatch):
    monkeypatch.delattr(wer, "traceback")
    assert command(REFERENCE, HYPOTHESIS).out == SUMMARY


def test_jiwer_gives_the_same_rates(command):
    jiwer = pytest.importorskip("jiwer")
    draw = random.Random(0)
    words = ["a", "the", "café", "naïve", "day", "it's", "1990"]
    said, heard = (
        [" ".join(draw.choices(words, k=draw.randint(1, 40))) for _ in range(60)] for _ in range(2)
    )
    for options, measure in (("", jiwer.wer), ("--characters", jiwer.cer)):
        errors, total = rate(command("\n".join(said), "\n".join(heard), "--no-keys", options))
        assert errors / total == measure(said, heard)


def test_real_files(command, data):
    def files(*names):
        return [(data / "faults" / name).read_bytes() for name in names]

    assert rate(command(*files("ref.trn", "hyp.trn"))) == (1, 10)
    assert rate(command(*files("ref.jsonl", "hyp.jsonl"))) == (1, 10)
    assert rate(command(*files("keyless.ref", "keyless.hyp"), "--no-keys")) == (1, 10)
    assert rate(command(*files("no_break.ref", "no_break.hyp"))) == (0, 4)
    for name in ("cp1252", "gbk"):
        assert rate(command(*files(f"{name}.ref", f"{name}.hyp"), f"--encoding {name},utf-8"))[0] == 0
