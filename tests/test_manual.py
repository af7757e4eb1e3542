"""The examples of every page run, and the links lead somewhere.

A page's `python` blocks run in order in one namespace, in a folder with the demo's corpus and the files of
manual_files.py. `network` is given, and without a GPU "cuda" means the CPU. A block fenced as
`python title="NAME"` is a whole script, and is only compiled. In a `console` block, `$ torchext ...` must
print what follows it, where a line of `...` stands for any lines, and `$ cat FILE` writes what follows it.
"""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from tests import manual_files
from tests.conftest import NO_CUDA
from torchext import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    """Each block's first line, the rest of its fence, and its text."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^( *)```{language}\b(.*)\n((?s:.*?))^\1```$", text, re.M)
    return [
        (text.count("\n", 0, block.start(3)), block[2], re.sub(f"(?m)^{block[1]}", "", block[3]))
        for block in found
    ]


def pages_with(language):
    return pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, language)], ids=lambda x: x.name)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    manual_files.write(folder := tmp_path_factory.mktemp("manual"))
    shutil.copytree(manual_files.CORPUS, folder / "torchext" / "demo" / "corpus")
    return folder


@pytest.fixture
def folder(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setenv("TORCHEXT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MPLBACKEND", "agg")


@pages_with("python")
@pytest.mark.filterwarnings("ignore:.*(pin_memory|worker processes)")
def test_examples(page, folder):
    layer = torch.nn.Linear(13, 87)
    names = {"network": lambda features: layer.to(features.device)(features)}
    for line, fence, text in blocks(page, "python"):
        if "plot_" in text:
            pytest.importorskip("matplotlib")
        code = compile(
            "\n" * line + (text.replace('"cuda"', '"cpu"') if NO_CUDA else text), str(page), "exec"
        )
        if "title=" not in fence:
            exec(code, names)
    # An example fails by raising, or by a result that is NaN.
    results = {name: value for name, value in names.items() if torch.is_tensor(value)}
    assert not [name for name, value in results.items() if value.is_floating_point() and value.isnan().any()]


@pages_with("console")
def test_commands(page, folder, capsys, peer, monkeypatch):
    for _, _, text in blocks(page, "console"):
        for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
            program, *words = shlex.split(line.replace("python -m torchext", "torchext"), comments=True)
            if program == "cd":
                os.chdir(*words)
            elif program == "cat":
                Path(*words).write_text(shown, encoding="utf-8")
            elif program == "torchext":
                if line.endswith((".svg", ".png", ".pdf")):
                    monkeypatch.setenv("PATH", str(Path(peer("dot")).parent), prepend=os.pathsep)
                status = cli.main(words)
                printed = "".join(capsys.readouterr())
                pattern = "(?:.*\n)*".join(map(re.escape, re.split(r"(?m)^ *\.\.\.\n", shown)))
                assert re.fullmatch(pattern, printed), f"{line}\n{printed}"
                assert bool(status) == (f"torchext {words[0]}: " in shown)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
