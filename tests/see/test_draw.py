"""Graphviz pictures: `torchext.plot.draw`, `torchext draw` and the notebook display."""

import math
import random
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from torchext import Graph, Lattice, WordLattice, io
from torchext.plot import _graphviz, draw
from torchext.structures.lattice import LatticeArrays

WORDS = ["<s>", "</s>", '"', "\\", 'a\\"b', "&amp;", "&#65;", "&", "\\N", "\\G\\n\\l", "<b>x</b>", "{a|b}"]
WORDS += ['"]; x -> y [label="', "café", "日本語", "😀", "$x$", "]]>", "-->", "%s"]


@pytest.fixture
def graphviz(peer, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(peer("dot")).parent))
    monkeypatch.setattr(_graphviz, "_NOTEBOOK_SECONDS", 600)  # a busy machine is no failure


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg.encode()).iterfind(".//{*}text")]


def lines(picture):
    """Each line's source, target, first edge and attributes."""
    found = re.findall(r'^  (\d+) -> (\d+) \[(.*tooltip="\w+ (\d+).*)\];$', picture.dot, re.M)
    return [(int(source), int(target), int(edge), text) for source, target, text, edge in found]


def paths(edges, state, end):
    if state == end:
        yield []
    for source, target, edge, *_ in edges:
        if source == state:
            yield from ([edge, *rest] for rest in paths(edges, target, end))


def test_words_stay_text(graphviz):
    count, ids = len(WORDS), list(range(1, len(WORDS) + 1))
    symbols = ["<eps>", *WORDS]
    spelt = WordLattice.from_edges([0] * count, [1] * count, [[("a", 1)]] * count, words=ids, symbols=symbols)
    models = WordLattice.from_units([(word, 1) for word in WORDS])
    graph = Graph.from_arcs([0] * count, [1] * count, ids, final={1: 0.0}, words=ids)
    for svg in (spelt._repr_svg_(), draw(graph, symbols)._repr_svg_()):
        assert set(WORDS) <= set(texts(svg))
    assert "[1] 0" in texts(graph._repr_svg_())
    assert {f"[{word}]" for word in WORDS} <= set(texts(models._repr_svg_()))

    odd = {1: "a\0\x1b\nb\udcff\uffff", 2: "x" * 50_000}
    shown = texts(draw(Lattice.from_paths([[0]] * 3, words=[1, 2, 3]), odd, title="\\N <i>")._repr_svg_())
    assert {"a\\x00\\x1b\\nb\\udcff\\uffff", "x" * 60 + "...", "3", "\\N <i>"} <= set(shown)


def test_line_weight_is_the_posterior():
    chances = [0.1, 0.6, 0.3]
    item = Lattice.from_edges(
        [0] * 3, [1] * 3, [[4, 4]] * 3, acoustic_scores=[2 * math.log(p) for p in chances]
    )
    for picture in (draw(item, acoustic_scale=0.5), draw(item, posteriors=torch.tensor(chances))):
        for (*_, text), chance in zip(lines(picture), chances, strict=True):
            assert f'label="[4]\\n{chance}", penwidth={0.4 + 4.6 * chance:.3f}' in text
        assert 'label="1\\nt=2", shape=doublecircle' in picture.dot
    with torch.inference_mode():
        assert ["royalblue" in text for *_, text in lines(draw(item))] == [False, True, False]


def random_lattice(rng):
    """Frameless, with states in any order and some dead edges."""
    order = [0, *rng.sample(range(1, 8), 7), 8]
    spans = [(i, i + 1) for i in range(8)] + [sorted(rng.sample(range(9), 2)) for _ in range(14)]
    pairs = [(order[a] + (order[a] == 8), order[b] + (order[b] == 8)) for a, b in spans] + [(order[3], 8)]
    rng.shuffle(pairs)
    scores, words = [rng.gauss(0, 1) for _ in pairs], [rng.choice([0, 0, 1]) for _ in pairs]
    return (
        pairs,
        scores,
        Lattice.from_edges(*zip(*pairs, strict=True), [[]] * len(pairs), scores, words=words),
    )


@pytest.mark.parametrize("seed", range(5))
def test_pruning_keeps_whole_paths_and_the_likeliest_edges(seed):
    pairs, scores, item = random_lattice(random.Random(seed))
    every = list(paths([(*pair, edge) for edge, pair in enumerate(pairs)], 0, 9))
    masses = [math.exp(sum(scores[edge] for edge in path)) for path in every]
    posteriors = [
        sum(mass for mass, path in zip(masses, every, strict=True) if edge in path) / sum(masses)
        for edge in range(len(pairs))
    ]
    assert len(lines(draw(item))) == len(pairs) and "style=dashed" in draw(item).dot
    for least in (0.01, 0.2, 0.9):
        drawn = lines(draw(item, min_posterior=least))
        routes, edges = list(paths(drawn, 0, 9)), {line[2] for line in drawn}
        assert every[masses.index(max(masses))] in routes
        assert {edge for route in routes for edge in route} == edges
        assert {edge for edge, chance in enumerate(posteriors) if chance >= least} <= edges
        assert len(edges) < len(pairs)
    for most in range(8, 22):
        picture = draw(item, max_edges=most)
        drawn = lines(picture)
        assert len(drawn) <= most
        assert {edge for route in paths(drawn, 0, 9) for edge in route} == {line[2] for line in drawn}
        runs = [int(run) for *_, text in drawn for run in re.findall(r"\((\d+) edges\)", text) or [1]]
        assert f"{sum(runs)} of 23 edges" in picture.dot


def chain(count, words):
    steps, zeros = torch.arange(count, dtype=torch.int32), torch.zeros(count, dtype=torch.float64)
    return Lattice(
        LatticeArrays(count + 1, steps, steps + 1, words.int(), zeros, zeros, steps + 1, steps * 0)
    )


def test_a_notebook_shows_a_small_part_of_a_huge_lattice(graphviz):
    count = 100_000
    shown = texts(chain(count, torch.ones(count))._repr_svg_())
    assert "..." in shown and any(text.startswith("100 of 100,000 edges") for text in shown)
    # Runs without a word or a branch are one line each.
    drawn = lines(draw(chain(1000, torch.arange(1000) % 500 == 0)))
    assert [line[:2] for line in drawn] == [(0, 500), (500, 1000)] and "(500 edges)" in drawn[0][3]


def test_empty_and_pathless_lattices(graphviz):
    for item in (Lattice.from_edges([], [], []), Lattice.from_edges([0, 2], [1, 3], [[0], [0]])):
        assert any("no complete path" in text for text in texts(item._repr_svg_()))


def test_a_graph_is_pruned_from_its_start():
    graph = Graph.from_arcs(
        [0, 1, 2, 2, 2], [1, 1, 0, 1, 2], range(5), [0, 0, -3, -1, -2], final={1: -0.5}, initial={2: 0.0}
    )
    assert [line[2] for line in lines(draw(graph, max_edges=2))] == [3, 4]
    picture = draw(graph, max_edges=4)
    assert [line[2] for line in lines(picture)] == [1, 2, 3, 4] and "4 of 5 arcs" in picture.dot
    assert 'label="1\\nend -0.5", shape=doublecircle' in picture.dot


def test_a_picture_replaces_the_old_one_at_once(tmp_path):
    path = tmp_path / "a.dot"
    path.write_text("old")
    with path.open() as reader:
        draw(Lattice.from_paths([[0]])).save(path)
        assert reader.read() == "old" and path.read_text().startswith("digraph")


def test_without_graphviz(tmp_path, monkeypatch, run, corpus):
    monkeypatch.setenv("PATH", str(tmp_path))
    item = Lattice.from_paths([[0]])
    draw(item).save(tmp_path / "a.dot")
    assert (tmp_path / "a.dot").read_text().startswith("digraph")
    with pytest.warns(UserWarning, match="needs Graphviz"):
        assert item._repr_svg_() is None
    error = run("draw", corpus / "dev/lat.1.gz", "-o", tmp_path / "a.svg", status=1).err
    assert "install graphviz" in error and not (tmp_path / "a.svg").exists()


def test_a_notebook_does_not_wait_for_a_slow_layout(graphviz, monkeypatch):
    monkeypatch.setattr(_graphviz, "_NOTEBOOK_SECONDS", 1e-4)
    with pytest.warns(UserWarning, match="lower max_edges"):
        assert Lattice.from_paths([[0]])._repr_svg_() is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_edges": 0}, "max_edges"),
        ({"min_posterior": math.nan}, "min_posterior"),
        ({"acoustic_scale": math.inf}, "acoustic_scale"),
        ({"posteriors": torch.ones(2)}, r"expected shape \[1\]"),
        ({"posteriors": torch.ones(1), "graph_scale": 1}, "graph_scale"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        draw(Lattice.from_paths([[0]]), **options)


def test_the_command(run, corpus, tmp_path, graphviz):
    path = corpus / "dev/lat.1.gz"
    items = io.read_lattices(path)
    (first, _), (key, item) = next(items), next(items)
    result = run("draw", path, "--key", key, "--words", corpus / "words.txt", "--max-edges", "all")
    assert result.out == draw(item, corpus / "words.txt", max_edges=None, acoustic_scale=0.1, title=key).dot
    assert result.err == f"{key}: drew {item.num_edges} edges\n"
    assert subprocess.run(["dot", "-Tplain"], input=result.out.encode(), capture_output=True).stderr == b""
    for name, start in (("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.svg", b"<?xml")):
        run("draw", path, "--max-edges", 8, "-o", tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    assert f"no key 'z' among its 100 ({first}, " in run("draw", path, "--key", "z", status=1).err
    assert "only lattices and graphs" in run("draw", corpus / "final.mdl", status=1).err
    assert "ends in .dot" in run("draw", path, "-o", tmp_path / "a.jpeg", status=1).err
    assert "a symbol and its id" in run("draw", path, "--words", corpus / "dev/text", status=1).err


def test_an_slf_file_is_drawn_under_its_own_scales(run, data):
    out = run("draw", data / "htk/cards/cards001.lat", "--max-edges", 20).out
    assert "acoustic scale 0.0833, graph scale 1, word penalty -0.417" in out
    best = re.findall(r'label="(.*?)\\n.*royalblue', out)
    assert sorted(best) == ["!ENTER", "!EXIT", "HEARTS", "OF", "TEN", "ε"]


def test_bytes_that_are_not_utf_8_are_drawn_as_escapes(run, tmp_path):
    (tmp_path / "lat").write_bytes(b"cl\xe9 \n0 1 1 0,0,1\n1\n\n")
    (tmp_path / "words").write_bytes(b"<eps> 0\ncaf\xe9 1\n")
    result = run("draw", tmp_path / "lat", "--words", tmp_path / "words", "--key", "cl\udce9")
    assert "caf\\\\udce9" in result.out and "cl\\udce9: drew" in result.err
    assert run("inspect", tmp_path / "lat").rows["keys"] == "1 (cl\\udce9)"
    assert run("inspect", tmp_path / "words").rows["symbols"] == "2 (<eps>, caf\\udce9)"
