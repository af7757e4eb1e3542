"""What all commands share."""

import argparse
import io
import sys

import pytest
import torch

from torchext import cli
from torchext.cli import options


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_each_command_has_its_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*name.split(), "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith(f"usage: torchext {name} ") and "default: None" not in text
    assert all(summary in text for other, (_, summary) in cli.COMMANDS.items() if other.startswith(name))


def test_a_subcommand_takes_its_own_options():
    arguments = cli._parse(["demo", "translate", "--seed", "3"])
    assert (arguments.command, arguments.seed) == ("demo translate", 3)
    assert cli._parse(["demo", "--seed", "3"]).command == "demo"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("demo --seed 3 translate", "expected the options after `demo translate`"),
        ("demo translate --checkpoint x", "unrecognized arguments"),
        ("demo other", "invalid choice"),
        ("", "required: COMMAND"),
    ],
)
def test_misplaced_words(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.split())
    assert message in capsys.readouterr().err


def test_what_the_locale_lacks_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "text").write_text("u café 好\n", encoding="utf-8")
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, encoding="ascii"))
    assert cli.main(["wer", str(tmp_path / "text"), str(tmp_path / "text"), "--alignments"]) == 0
    assert b"REF: caf\\xe9 \\u597d\n" in written.getvalue()


def test_devices(capsys):
    parser = argparse.ArgumentParser()
    options.add_device(parser)
    assert options.chosen_device(parser.parse_args(["--device", "cpu"])) == torch.device("cpu")
    with pytest.raises(ValueError, match="expected cpu, cuda or cuda:N, got 'meta'"):
        options.chosen_device(parser.parse_args(["--device", "meta"]))
    with pytest.raises(SystemExit):
        parser.parse_args(["--device", "gpu"])
    assert "expected cpu, cuda or cuda:N, got 'gpu'" in capsys.readouterr().err
