"""Text reads the same however it was saved, wherever it lies, and under any locale."""

import locale
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.io.htk_files import SAVED
from tests.io.readers import KALDI, READERS
from torchext.io import read_matrices, write_matrices


def saved(kind, habit):
    text = READERS[kind][0]
    if habit == "blank lines" and kind in ("lattices", "graphs"):
        # Inside one of these entries, an empty line ends it.
        return ("\n \n" + text.replace("\n\n", "\n\n\t\n\n")).encode()
    if habit == "everything":
        return text.replace(" ", " \t").replace("\n", " \r\n").rstrip().encode("utf-8-sig")
    return SAVED[habit](text)


def read(kind, folder, content=None):
    path = folder / "my files [1]" / "a file.txt"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(READERS[kind][0].encode() if content is None else content)
    return READERS[kind][1](path)


def read_all(folder):
    return [read(kind, folder, saved(kind, habit)) for kind in READERS for habit in ("crlf", "bom")]


@pytest.mark.parametrize("kind", READERS)
def test_every_reader(kind, tmp_path):
    clean = read(kind, tmp_path)
    assert clean and "Ã" not in repr(clean)
    for habit in [*SAVED, "everything"]:
        if not habit.startswith("utf-16") or kind not in KALDI:
            assert read(kind, tmp_path, saved(kind, habit)) == clean, habit


def test_words_are_split_at_ascii_spaces_only(tmp_path):
    assert read("transcripts", tmp_path) == {"clé": ["the", "café", "voilà"], "b": [], "c": ["one\xa0word"]}
    assert read("substitution", tmp_path) == ("Aé", [[4, -1], [-2, 9]])


def test_spaces_in_specifiers_and_scripts(tmp_path):
    (folder := tmp_path / "my  files").mkdir()
    write_matrices(f"ark,t,scp:{folder}/a b.ark,{folder}/a b.scp", {"é": torch.eye(2)})
    write_matrices(f"ark:| gzip -c > '{folder}/a b.gz'", {"é": torch.eye(2)})
    (folder / "edited.scp").write_bytes(b"\xef\xbb\xbf\xc3\xa9 \t a b.ark:3 \r\n\r\n")
    names = "{}/a b.ark", "ark:{}/a b.gz", "scp:{}/a b.scp", "{}/edited.scp", 'ark:gunzip -c "{}/a b.gz" |'
    for name in names:
        found = [(key, item.tolist()) for key, item in read_matrices(name.format(folder))]
        assert found == [("é", [[1, 0], [0, 1]])], name


def test_locale_with_a_decimal_comma(tmp_path, monkeypatch):
    command = ["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de_DE"]
    if not shutil.which("localedef") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("localedef cannot compile de_DE")
    clean, before = read_all(tmp_path), locale.setlocale(locale.LC_ALL)
    try:
        with monkeypatch.context() as patch:
            patch.setenv("LOCPATH", str(tmp_path))
            locale.setlocale(locale.LC_ALL, "de_DE")
        assert locale.localeconv()["decimal_point"] == ","
        assert read_all(tmp_path) == clean
        write_matrices(f"ark,t:{tmp_path}/ark", {"é": torch.tensor([[1234.5]])})
    finally:
        locale.setlocale(locale.LC_ALL, before)
    assert (tmp_path / "ark").read_bytes() == "é  [\n  1234.5 ]\n".encode()


UNDER_ASCII = """
import pathlib, sys
from tests.io.test_habits import read_all
assert sys.getfilesystemencoding() == sys.stdout.encoding == "ascii"
folder = pathlib.Path(sys.argv[1])
print(ascii(read_all(folder)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere file names are UTF-8 under any locale")
def test_ascii_locale(tmp_path):
    (folder := tmp_path / os.fsdecode("données".encode())).mkdir()
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    command, root = [sys.executable, "-c", UNDER_ASCII, folder], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | plain, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"{read_all(folder)!a}\n"


@pytest.mark.parametrize("kind", READERS)
def test_another_default_device(kind, tmp_path):
    clean = read(kind, tmp_path)
    with torch.device("meta"):
        assert read(kind, tmp_path) == clean
