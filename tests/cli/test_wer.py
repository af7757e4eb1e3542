"""`python -m torchext wer`."""

import argparse
import gzip
import re
import subprocess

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


def test_latin_1(command):
    out, _ = command("u café".encode("latin-1"), "u cafè".encode("latin-1"), "--alignments")
    assert "REF: café\nHYP: cafè" in out and "1 sub" in out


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
