"""`torchext decode`."""

import json
import math
import subprocess

import pytest
import torch

from tests.decode.samples import hybrid_scores
from tests.lm.samples import LETTERS, TINY, arpa_text, saying
from torchext import io
from torchext.cli import main

# Word 1 reads pdf 0 and word 2 pdf 1, for a frame each. Only word 1 may end a sentence.
GRAPH = "0 1 1 1 1\n0 0 2 2 2\n1 1 1 1 1\n1 0 2 2 2\n1\n"
SCORES = {"u1": [[0.0, 5.0], [0.0, 0.0]], "u2": [[0.0, 0.5], [0.0, 9.0], [0.0, 0.0]]}


@pytest.fixture
def run(tmp_path, monkeypatch, capsysbinary, device):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "graph.txt").write_text(GRAPH)
    (tmp_path / "words.txt").write_bytes(b"<eps> 0\ncaf\xe9 1\n<b> 2\n")

    def call(*words, scores=SCORES, files=("graph.txt", "scores.ark")):
        io.write_matrices("scores.ark", {key: torch.as_tensor(rows) for key, rows in scores.items()})
        status = main(["decode", "--device", device.type, *map(str, (*words, *files))])
        out, errors = capsysbinary.readouterr()
        return status, out, errors.decode()

    return call


def test_transcripts_and_a_progress_bar(run):
    status, out, errors = run()
    assert (status, out) == (0, b"u1 2 1\nu2 1 2 1\n")
    assert "2 utterances" in errors
    assert run("--word-symbol-table=words.txt")[1] == b"u1 <b> caf\xe9\nu2 caf\xe9 <b> caf\xe9\n"


def test_the_options_reach_the_search(run, tmp_path):
    assert run("--acoustic-scale=0.1")[1] == b"u1 1 1\nu2 1 1 1\n"
    assert run("--lm-scale", 0.1)[1] == b"u1 2 1\nu2 2 2 1\n"
    late = {"u": [[0.0, 5.0]]}
    assert run(scores=late)[1] == run("--beam=1", scores=late)[1] == b"u 1\n"
    for narrow in (["--beam=1", "--min-active=0"], ["--max-active=1", "--allow-partial"]):
        status, out, errors = run(*narrow, scores=late)
        assert (status, out) == (0, b"u 2\n") and "u: no path reached a final state" in errors
    status, out, errors = run("--max-active=1", "--allow-partial=false", scores=late)
    assert (status, out) == (1, b"u\n") and "no utterance has a path" in errors
    (tmp_path / "graph.txt").write_text("0 0 1 1\n0 0 1 0 1\n0\n")
    assert [run(f"--word-ins-penalty={cost}", scores=late)[1] for cost in (0.5, 2)] == [b"u 1\n", b"u\n"]


def test_archives_of_many_batches_with_an_item_that_has_no_path(run):
    scores = {f"u{index}": SCORES["u2"][index % 3 :] for index in range(40)} | {"none": torch.zeros(0, 0)}
    options = "--allow-partial=false", "--lattices", "lat.gz", "--alignments", "ark,t:ali", "--lattice-beam=0"
    status, out, _ = run(*options, scores=scores)
    assert status == 0 and [line.split()[0].decode() for line in out.splitlines()] == list(scores)
    expected = {f"u{index}": [0, 1, 0][index % 3 :] for index in range(40)}
    assert {key: item.pdfs.tolist() for key, item in io.read_alignments("ali")} == expected
    assert {
        key: [pdf for pdfs in item.pdfs for pdf in pdfs] for key, item in io.read_lattices("lat.gz")
    } == expected


def test_an_archive_on_standard_output_is_not_mixed_with_transcripts(run):
    status, out, errors = run("--alignments", "ark,t:-")
    assert (status, out.split()) == (0, b"u1 1 0 u2 0 1 0".split()) and "u2 1 2 1" in errors


@pytest.mark.parametrize(
    ("words", "scores", "message"),
    [
        ([], {"u": [[0.0]]}, "'u': expected at least 2 columns"),
        ([], SCORES | {"u": [[0.0] * 3]}, "'u': expected 2 columns"),
        ([], {"u": [[math.nan, 0.0]]}, "'u': expected finite scores"),
        ([], {}, "scores.ark"),
        (["--words", "graph.txt"], SCORES, "graph.txt"),
        (["--model", "missing.mdl"], SCORES, "missing.mdl"),
        (["--alignments", "missing/ali"], SCORES, "missing"),
    ],
)
def test_errors_name_their_cause_and_leave_no_archive(run, tmp_path, words, scores, message):
    status, _, errors = run(*words, "--lattices", "lat.ark", scores=scores)
    assert status == 1 and message in errors.splitlines()[-1]
    assert not (tmp_path / "lat.ark").exists()


def test_a_word_without_a_symbol(run, tmp_path):
    (tmp_path / "words.txt").write_text("<eps> 0\na 1\n")
    assert "expected a symbol for the graph's word 2" in run("--words", "words.txt")[2]


def test_with_a_model_it_is_latgen_faster_mapped(run, data, peer, tmp_path):
    model, graph = data / "an4/final.mdl", data / "graphs/HCLG.fst"
    scores = hybrid_scores(data, io.read_transition_model(model), 3)
    assert "give --model" in run(scores=scores, files=(graph, "scores.ark"))[2]
    archives = "--lattices", "ark:lat", "--alignments", "ark:ali"
    status, out, _ = run("--model", model, *archives, scores=scores, files=(graph, "ark:scores.ark"))
    for program, *arguments in (
        (
            "latgen-faster-mapped",
            model,
            graph,
            "ark:scores.ark",
            "ark:/dev/null",
            "ark,t:words",
            "ark:their-ali",
        ),
        ("lattice-best-path", "--acoustic-scale=0.1", "ark:lat", "ark,t:best", "ark:best-ali"),
    ):
        subprocess.run([peer(program), *arguments], check=True, capture_output=True)
    assert (
        status == 0
        and out.split()
        == (tmp_path / "words").read_bytes().split()
        == (tmp_path / "best").read_bytes().split()
    )
    assert len({(tmp_path / name).read_bytes() for name in ("ali", "their-ali", "best-ali")}) == 1


def test_n_best_mbr_and_ctm_from_scores_and_from_their_lattices(run, tmp_path):
    # The best path says 1 1, with a posterior of 0.4. Each of the two that begin with 2 has 0.3.
    arcs = [(0, 1, 1, 0.4), (1, 3, 1, 1), (0, 2, 2, 0.6), (2, 3, 1, 0.51), (2, 3, 2, 0.49)]
    lines = (f"{source} {target} 1 {word} {-math.log(share)}\n" for source, target, word, share in arcs)
    (tmp_path / "graph.txt").write_text("".join(lines) + "3\n")
    scores = {"u": [[0.0], [0.0]], "none": [[0.0], [-math.inf]]}
    assert run("--lattices=lat.ark", scores=scores)[0] == 0
    for files, none in ((("graph.txt", "--beam=20", "scores.ark"), b"none"), (("lat.ark",), None)):
        for options, printed, written in (
            ([], b"u 1 1\n", b"u 1 0.00 0.01 1 0.4000\nu 1 0.01 0.01 1 0.7060\n"),
            (
                ["--n-best=5"],
                b"u-1 1 1\nu-2 2 1\nu-3 2 2\n",
                b"u 1 0.00 0.01 1 0.4000\nu 1 0.01 0.01 1 0.7060\n",
            ),
            (
                ["--mbr", "--words=words.txt", "--seconds-per-frame=0.5"],
                b"u <b> caf\xe9\n",
                b"u 1 0.00 0.50 <b> 0.6000\nu 1 0.50 0.50 caf\xe9 0.7060\n",
            ),
        ):
            status, out, _ = run(*options, "--ctm=out.ctm", scores=scores, files=files)
            assert (status, out.split(none)[0] if none else out) == (0, printed)
            assert (tmp_path / "out.ctm").read_bytes() == written
    status, out, errors = run("--ctm=-", files=["lat.ark"])
    assert out.startswith(b"u 1 0.00 0.01 1 ") and "u 1 1" in errors


def test_kaldis_lattices_give_kaldis_words(run, data, tmp_path):
    expected = json.loads((data / "decoding/expected.json").read_text())["lattices"]
    entry = next(x for x in expected if x["key"] == "fjlp-an419")
    model = data / "an4/final.mdl"
    items = (
        item for item in io.read_lattices(data / "decoding" / entry["file"], model) if item[0] == entry["key"]
    )
    io.write_lattices("lat.ark", [next(items)], model)
    out = run("--model", model, "--n-best=3", files=["lat.ark"])[1]
    assert [list(map(int, line.split()[1:])) for line in out.splitlines()] == [
        x[1] for x in entry["n_best"][:3]
    ]
    assert run("--acoustic-scale=0.1", "--mbr", "--ctm=out.ctm", files=["lat.ark"])[0] == 0
    rows = [line.split() for line in (tmp_path / "out.ctm").read_text().splitlines()]
    assert [int(row[4]) for row in rows] == entry["mbr"]["words"]
    assert [float(row[5]) for row in rows] == pytest.approx(entry["mbr"]["confidences"], abs=2e-3)
    assert [100 * float(row[2]) for row in rows] == pytest.approx(entry["mbr"]["starts"], abs=1)


@pytest.fixture
def run_ctc(run, tmp_path):
    (tmp_path / "lm.arpa").write_text(TINY)
    (tmp_path / "tokens.txt").write_text("\n".join(LETTERS))
    (tmp_path / "vocab.json").write_text(
        json.dumps({token: LETTERS.index(token) for token in sorted(LETTERS)})
    )
    (tmp_path / "lexicon.txt").write_text("the T H E |\ncab C A T |\nsat S A D |\n")
    heard = {"u": saying([*"THE|CA", ("B", "T"), *"|BEST"])[0], "empty": torch.zeros(0, 0)}
    heard["u"][6, LETTERS.index("B")] += 0.5
    given = "--lm=lm.arpa", "--tokens=tokens.txt"
    return lambda *words, scores=heard: run(*given, *words, scores=scores, files=["scores.ark"])


def test_a_ctc_models_scores(run_ctc, tmp_path):
    for options in ([], ["--tokens=vocab.json"], ["--mbr"], ["--ctm=out.ctm", "--seconds-per-frame=0.02"]):
        assert run_ctc(*options)[:2] == (0, b"u the cat best\nempty\n")
    rows = [line.split()[:5] for line in (tmp_path / "out.ctm").read_text().splitlines()]
    assert rows[1:] == [["u", "1", "0.08", "0.06", "cat"], ["u", "1", "0.16", "0.08", "best"]]
    for options in ("--lm-scale=0.05", "--acoustic-scale=10"):
        assert run_ctc(options)[1].startswith(b"u the cab best\n")
    assert run_ctc("--n-best=2")[1] == b"u-1 the cat best\nu-2 the cab best\nempty-1\n"
    assert run_ctc("--lexicon=lexicon.txt", scores={"u": saying("THE|CAT")[0]})[1] == b"u the cab\n"


def test_any_field_of_a_lexicon_is_a_token(run_ctc, tmp_path):
    tokens = ["<blk>", "1", "9", "th", "#", "[", "]"]
    table = [*tokens, "#0", "#1"]
    (tmp_path / "tokens.txt").write_text("".join(f"{token} {index}\n" for index, token in enumerate(table)))
    (tmp_path / "lexicon.txt").write_text("the 1 th\ncat C A T\ncat 9 # 9\nsat [ ] 9\n")
    scores = {"u": saying(["1", "th", "9", "#", "9", "[", "]", "9"], tokens, 30)[0]}
    assert run_ctc("--lexicon=lexicon.txt", scores=scores)[:2] == (0, b"u the cat sat\n")


def test_mbr_with_a_language_model_is_not_the_best_path(run_ctc, tmp_path):
    # "a a" has a posterior of 0.4, and each of the two that begin with "b" has about 0.3.
    shares = {("<s>", "a"): 0.4, ("<s>", "b"): 0.6, ("a", "a"): 1, ("b", "a"): 0.51, ("b", "b"): 0.49}
    model = {(word,): (-40.0, 0.0) for word in ("<s>", "a", "b")} | {("</s>",): (0.0, 0.0)}
    (tmp_path / "lm.arpa").write_text(arpa_text(model | {k: (math.log(x), 0.0) for k, x in shares.items()}))
    scores = {
        "u": saying([("A", "B"), "|", ("A", "B")], sureness=30)[0],
        "none": torch.full((1, 10), -math.inf),
    }
    options = "--lm-scale=1", "--ctm=out.ctm", "--seconds-per-frame=1"
    for choice, printed, first in (
        ("--mbr", b"u b a\nnone\n", ("b", 0.6)),
        ("--n-best=3", b"u-1 a a\nu-2 b a\nu-3 b b\nnone-1\n", ("a", 0.4)),
    ):
        assert run_ctc(choice, *options, scores=scores)[1] == printed
        word, confidence = (tmp_path / "out.ctm").read_text().split()[4:6]
        assert (word, round(float(confidence), 2)) == first


def test_options_that_do_not_go_together(run, run_ctc):
    for (status, _, errors), message in (
        (run_ctc("graph.txt"), "no GRAPH"),
        (run_ctc("--ctm=out.ctm"), "needs --seconds-per-frame"),
        (run_ctc("--lattices=lat.ark"), "--lattices does not go with --lm"),
        (run_ctc("--blank=2"), "blank: expected 0"),
        (
            run_ctc(scores={"u": torch.zeros(2, 11)}),
            "'u': expected a column for each of the 10 tokens, got 11",
        ),
        (run_ctc(scores={"u": torch.full((2, 10), math.nan)}), "'u': expected log_probs without NaN"),
        (run_ctc("--lexicon=words.txt"), "words.txt: expected lines `word token ...`"),
        (run("--lattices=ark,t:out", "--alignments=./out"), "'out' for only one of"),
        (run("--lattices=ark:-", "--ctm=/dev/stdout"), "'-' for only one of"),
        (run("--tokens=tokens.txt"), "--tokens needs --lm"),
        (run("--alignments=ali", files=["scores.ark"]), "need GRAPH and SCORES"),
    ):
        assert status == 1 and message in errors
