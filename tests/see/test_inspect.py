"""`torchext inspect`."""

import gzip
import io
import itertools
import random
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

from torchext import cli
from torchext import io as files
from torchext.cli.inspect.kinds import Kind

# Of 4, 0 and 2 frames.
LATTICES = "a \n0 1 5 1,2,1_1_2\n0 1 6 2,1,3_3_2\n1 0,0,4\n\nnothing \n\nb \n0 1 7 0,0,1_2\n1\n\n"
SLF = "VERSION=1.0\nN=2 L=1\nI=0 t=0\nI=1 t=0.03\nJ=0 S=0 E=1 W=hi a=-1 d=:a,0.03:\n"
MMF = '~h "a"\n<BEGINHMM> <NUMSTATES> 3 <STATE> 2 <TRANSP> 3\n0 1 0\n0 .5 .5\n0 0 0\n<ENDHMM>\n'
MLF = '#!MLF!#\n"*/x.rec"\n0 300000 a[2]\n.\n'
MODEL = """<TransitionModel> <Topology> <TopologyEntry> <ForPhones> 1 2 </ForPhones>
<State> 0 <PdfClass> 0 <Transition> 0 0.5 <Transition> 1 0.5 </State> <State> 1 </State>
</TopologyEntry> </Topology> <Triples> 2 1 0 0 2 0 1 </Triples>
<LogProbs> [ 0 -0.7 -0.7 -0.7 -0.7 ] </LogProbs> </TransitionModel>
"""
# A sample of each kind, and a row of its summary.
TEXTS = {
    Kind.LATTICES: (LATTICES, "frames", "6 (0 to 4, mean 2.0)"),
    Kind.ALIGNMENTS: ("a 1 1 2 4\nb 1 2\n", "frames", "6 (2 to 4, mean 3.0)"),
    Kind.INTEGERS: ("a 7 3 9\nb 12 4\n", "integers", "5 (2 to 3, mean 2.5)"),
    Kind.MATRICES: ("a [\n 1 2\n 3 -4.5 ]\nb [ ]\n", "values", "-4.5 to 3"),
    Kind.GRAPHS: ("a \n0 1 1 2 0.5\n1 1 2 0\n1\n\n", "arcs", "2"),
    Kind.FST: ("0 1 1 2 0.5\n1 1 3 0\n1\n", "labels", "1 to 3"),
    Kind.MODEL: (MODEL, "transition-ids", "4"),
    Kind.SLF: ("# a comment\n" + SLF, "frames", "3"),
    Kind.MLF: (MLF, "frames", "3"),
    Kind.MMF: (MMF, "models", "1 (a)"),
    Kind.TIED_LIST: ("a\nb-a+b a\nb\n", "physical models", "2"),
    Kind.NAMES: ("a[2]\nb[2]\nb[3]\n", "names", "3 (a[2], b[2], b[3])"),
    Kind.TYING: ("a T_a a_s2\nb T_b b_s2 b_s3\n", "senones", "3"),
    Kind.TRANSPROB: ("T_a 1 1 0 0.5 0.5\n", "matrices", "1 (T_a)"),
    Kind.LEXICON: ("ONE W AH N\nNONE N AH N\nNONE(2) N OW N\n", "words", "2 (ONE, NONE)"),
    Kind.SYMBOLS: ("<eps> 0\nyes 1\nno 7\n", "ids", "0 to 7"),
    Kind.TRANSCRIPTS: ("u1 the café\nu2 the end of it\n", "different words", "5"),
}
SAVED = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs, gzipped": lambda text: gzip.compress(text.replace(" ", "\t").encode()),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return save


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    return "-"


@pytest.mark.parametrize("kind", Kind)
def test_each_kind_is_told_from_its_content(kind, run, write, monkeypatch):
    text, row, value = TEXTS[kind]
    for way, encode in SAVED.items():
        for source in (write("a file", encode(text)), pipe(monkeypatch, encode(text))):
            result = run("inspect", source)
            assert f": {kind.value} (text{', gzipped' * ('gz' in way)})\n" in result.out
            assert result.rows[row] == value


def test_utf_16(run, write):
    assert "SLF (text)" in run("inspect", write("slf", SLF.encode("utf-16"))).out


def test_the_summary_of_lattices(run, write):
    result = run("inspect", write("lat", LATTICES + "b \n\n"), "--list")
    assert result.out.startswith("a frames=4 states=3 edges=3 depth=1.8\nnothing frames=0 states=0 edges=0\n")
    assert result.rows == {
        "keys": "4 (a, nothing, b, b)",
        "frames": "6 (0 to 4, mean 1.5)",
        "states": "6 (0 to 3, mean 1.5)",
        "edges": "5 (0 to 3, mean 1.2)",
        "depth": "1.5 edges across a frame",
        "labels": "1 to 4",
        "word ids": "5 to 7",
        "empty lattices": "2 (nothing, b)",
        "repeated keys": "1 (b)",
    }


def test_a_lattice_without_frames_is_not_empty(run, write):
    check = ("inspect", write("lat", "a \n0 1 5 1,2,\n1\n\n"))
    rows = run(*check).rows
    assert (rows["empty lattices"], rows["without frames"]) == ("0", "1 (a)")
    assert "a has 0 frames" in run(*check, "--alignments", write("ali", "a 1 2\n"), status=1).err


@pytest.mark.parametrize(("weight", "kind"), [("0,0", Kind.LATTICES), ("0.5", Kind.GRAPHS)])
def test_a_long_text_entry_whose_key_is_a_number(weight, kind, run, write):
    arcs = "".join(f"{state} {state + 1} 1 0 {weight}\n" for state in range(1200))
    assert kind.value in run("inspect", write("x", f"1001 \n{arcs}1200\n\n")).out


@pytest.mark.parametrize("option", ["", "t,"])
def test_specifiers_and_scp_files(option, run, write, monkeypatch):
    files.write_lattices(f"ark,{option}scp:lat.ark,lat.list", files.read_lattices(write("lat", LATTICES)))
    files.write_matrices(f"ark,{option}scp:x.ark,x.scp", {"a": torch.ones(4, 3), "b": torch.ones(2, 3)})
    write("lat.1.gz", gzip.compress(Path("lat.ark").read_bytes()))
    listed = pipe(monkeypatch, Path("lat.list").read_bytes())
    for source in (
        "ark,s,cs:lat.ark",
        "scp:lat.list",
        "lat.list",
        "lat.*.gz",
        "ark:gunzip -c lat.*.gz|",
        listed,
    ):
        assert run("inspect", source).rows["keys"] == "3 (a, nothing, b)"
    assert run("inspect", "x.scp").rows["columns"] == "3"
    assert run("inspect", "lat.ark", "lat.1.gz").rows["repeated keys"] == "3 (a, nothing, b)"
    assert "pass --allow-commands" in run("inspect", "ark:cat x.ark|", status=1).err
    assert run("inspect", "ark:cat x.ark|", "--allow-commands").rows["keys"] == "2 (a, b)"


def test_an_scp_is_read_past_its_bad_entries(run, write):
    write("one.mat", " [ 1 2 ]\n")
    assert "Kaldi matrices (text, no key)" in run("inspect", "one.mat").out
    result = run("inspect", write("x.scp", "a gone.ark:3\nb one.mat\nc one.mat:99\nd one.mat\n"), status=1)
    assert result.rows["keys"] == "2 (b, d)"
    assert "cannot be read: 2" in result.err and "gone.ark" in result.err and "key 'c'" in result.err


def test_kind_overrides_the_guess(run, write):
    write("ali", "7 1 1 2\n8 1 2 2\n")
    assert run("inspect", "ali", "--kind", "alignments").rows["keys"] == "2 (7, 8)"
    assert "got a lattice" in run("inspect", write("lat", LATTICES), "--kind", "alignments", status=1).err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "it is empty"),
        (" \n\n", "only white space"),
        ("this is not a lattice\n", "no format that torchext knows"),
        ("some garbage\n" * 50, "no format that torchext knows"),
        ('{"cases": [\n{"a": 1}]}\n', "no format that torchext knows"),
        (random.Random(0).randbytes(3000), "it is binary"),
        (b"\x93NUMPY\1\0", "a NumPy array"),
        (b"a \0BFV \4\0\0\0\0", "Kaldi vectors"),
        ("a [ 1 0.5 ] [ 2 1 ]\n", "Kaldi posteriors"),
        (gzip.compress(LATTICES.encode())[:12], "the gzip stream is cut off"),
        ("a 1 2 3\nb 1 x 3\nc 1 2 3\n", "key 'b', line 2"),
        (LATTICES.replace("0 1 7", "0 0 7"), "key 'b'"),
        (SLF.replace("L=1", "L=2"), "announces 2 links"),
        (MLF[:-2], "cut off"),
        (MLF.replace("0 3", "100000 3"), "those before it cover 0"),
        (MMF[:-10], "cut off"),
        ("a [ 1 2\n 3 nan ]\n", "holds NaN or +infinity: 1\n    a, first in row 1"),
    ],
    ids=lambda value: "" if len(value) > 40 or isinstance(value, bytes) else None,
)
def test_what_cannot_be_read_fails(content, words, run, write):
    assert words in run("inspect", write("x", content), status=1).err


def test_other_files_are_read_after_a_missing_one(run, write):
    result = run("inspect", "gone", write("lat", LATTICES), status=1)
    assert "gone: No such file" in result.err and result.rows["keys"].startswith("3 ")


def test_a_cut_binary_archive_fails_unless_it_ends_with_an_entry(run, write):
    items, ends = list(files.read_lattices(write("lat", LATTICES))), []
    for count in (1, 2, 3):
        files.write_lattices(whole := io.BytesIO(), items[:count])
        ends.append(whole.tell())
    for size in [*range(14), *range(14, ends[-1], 23), *ends]:
        result = run("inspect", write("cut", whole.getvalue()[:size]), status=size not in ends)
        assert int(result.rows.get("keys", "0").split()[0]) == sum(end <= size for end in ends)


def test_checks_against_a_kaldi_model_and_alignments(run, write):
    check = ("--model", write("mdl", MODEL), "--alignments", write("ali", "a 2 4 2 4\nb 4 2\nz 1\n"))
    rows = run("inspect", write("lat", LATTICES), *check).rows
    assert rows["model"] == "2 pdfs and 4 transition-ids; fits 3 of 3"
    assert rows["alignments"] == "2 agree; 1 left over"
    assert run("inspect", *check, "lat").rows == rows
    assert "expected a FILE" in run("inspect", *check, status=1).err
    # Only the first frame of b has no edge with the reference's pdf.
    assert rows["reference"] == "its pdf is in the lattice at 83.33% of frames"

    write("ali", "a 1 1 2\nz 0 1\n")
    error = run("inspect", write("lat", LATTICES.replace("3_3", "3_5")), *check, status=1).err
    assert "a: the model has no transition-id 5: it has 1 to 4" in error
    assert "ali: z: the model has no transition-id 0: it has 1 to 4. Are these pdf ids?" in error
    assert "a has 4 frames, and its alignment 3" in error
    assert "has no alignment: 1\n    b" in error
    assert "z: the model has no transition-id 0" in run("inspect", "ali", "--model", "mdl", status=1).err
    assert "transition-id 9" in run("inspect", write("g", "0 1 9 0\n1\n"), "--model", "mdl", status=1).err


def test_features_are_checked_at_the_subsampled_rate(run, write):
    files.write_matrices("x", {"a": torch.ones(10, 2), "b": torch.ones(6, 2)})
    check = ("inspect", "x", "--alignments", write("ali", "a 1 1 2 4\nb 1 2\n"))
    assert "a has 10 frames, and its alignment 4" in run(*check, status=1).err
    assert run(*check, "--frame-subsampling-factor", 3).rows["alignments"] == "2 agree; 0 left over"


def test_checks_against_hmms(run, write):
    cntk = ("--model", write("tying", "a T a[2]\nb T b[2]\n"), "--model", write("trans", "T 1 1 0 0.5 0.5\n"))
    for model in (("--model", write("mmf", MMF)), (*cntk, "--state-list", write("states", "a[2]\nb[2]\n"))):
        check = ("inspect", "x.lat", *model, "--alignments", write("mlf", MLF))
        write("x.lat", SLF)
        assert run(*check).rows["alignments"] == "1 agree; 0 left over"
        write("x.lat", SLF.replace("0.03", "0.04").replace(":a,", ":c,"))
        error = run(*check, status=1).err
        assert "the model 'c' is not in the HMM set" in error and "4 frames, and its alignment 3" in error
    assert "unknown model 'c'" in run("inspect", write("m", MLF.replace("a[", "c[")), *model, status=1).err
    assert "--state-list" in run("inspect", "x.lat", *cntk, status=1).err


def test_a_check_that_cannot_be_made_fails(run, write):
    for name, text in (("lat", LATTICES), ("slf", SLF), ("mmf", MMF), ("mdl", MODEL)):
        write(name, text)
    assert "cannot be checked" in run("inspect", "lat", "--model", "mmf", status=1).err
    assert "cannot be checked" in run("inspect", "slf", "--model", "mdl", status=1).err
    assert "lat is Kaldi lattices" in run("inspect", "slf", "--model", "lat", status=1).err
    assert "lat is Kaldi lattices" in run("inspect", "slf", "--alignments", "lat", status=1).err


def test_a_files_text_stays_text(run, write):
    title = "\x1b]0;x\x07\x9b2J\u202e"
    results = [
        run("inspect", write(f"a{title}", SLF.replace("N=2", f"UTTERANCE=k{title}\nN=2")), "--list"),
        run("inspect", write("words", f"<eps> 0\n{title} 1\n")),
        run("inspect", f"gone{title}", status=1),
    ]
    for result in results:
        assert "\\x1b]0;x\\x07\\x9b2J\\u202e" in result.out + result.err
        assert (result.out + result.err).replace("\n", "").isprintable()


def test_a_key_need_not_fit_the_terminals_encoding(write, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), encoding="ascii"))
    assert cli.main(["inspect", write("ali", "café 1 2 3\n")]) == 0
    assert b"caf\\xe9" in shown.getvalue()


def test_a_pipe_is_not_held_in_memory(run, monkeypatch):
    files.write_matrices(entry := io.BytesIO(), {"k": torch.ones(1000, 64)})
    pieces = itertools.repeat(entry.getvalue(), 200)

    class Endless(io.RawIOBase):
        rest = b""

        def read(self, size):
            self.rest = self.rest or next(pieces, b"")
            piece, self.rest = self.rest[:size], self.rest[size:]
            return piece

    monkeypatch.setattr(sys, "stdin", type("Input", (), {"buffer": Endless()}))
    tracemalloc.start()
    try:
        assert run("inspect", "-").rows["frames"] == "200,000 (1,000 each)"
        assert tracemalloc.get_traced_memory()[1] < 5_000_000  # of 51 MB
    finally:
        tracemalloc.stop()


def test_depth_is_kaldis(run, corpus, peer):
    path = corpus / "dev" / "lat.1.gz"
    log = subprocess.run(
        [peer("lattice-depth"), "ark:-", "ark:/dev/null"],
        input=gzip.decompress(path.read_bytes()),
        capture_output=True,
    ).stderr.decode()
    depth, frames = re.search(r"density is ([\d.]+) over (\d+) frames", log).groups()
    rows = run("inspect", path).rows
    assert rows["depth"].split()[0] == f"{float(depth):.1f}"
    assert rows["frames"].split()[0] == f"{int(frames):,}"


def test_real_files(run, data):
    patterns = {
        Kind.LATTICES: "an4/formats/compact* an4/formats/state_level.*",
        Kind.ALIGNMENTS: "an4/formats/ali.* an4/dev/ali.1.gz bench/frames.ali.gz",
        Kind.MATRICES: "an4/formats/feats*",
        Kind.GRAPHS: "graphs/train.* graphs/num.ark",
        Kind.FST: "graphs/formats/*.fst graphs/formats/small.txt graphs/wsj_num.fst.gz",
        Kind.MODEL: "an4/final.mdl an4/formats/chain.* an4/formats/model.txt",
        Kind.SLF: "htk/cards/*.lat* htk/slf/*.slf htk/slf/AMI_*",
        Kind.MLF: "htk/*/*.mlf",
        Kind.MMF: "htk/*/hmmdefs htk/*/macros",
        Kind.TIED_LIST: "htk/pizza/tiedlist",
        Kind.NAMES: "htk/cards/state.list",
        Kind.TYING: "htk/cards/model.tying",
        Kind.TRANSPROB: "htk/cards/model.transprob",
        Kind.LEXICON: "graphs/lexicon.txt",
        Kind.SYMBOLS: "an4/words.txt an4/phones.txt",
        Kind.TRANSCRIPTS: "an4/dev/text",
    }
    for kind, names in patterns.items():
        out = run("inspect", *(data / name for name in names.split())).out
        assert set(re.findall(r"^\S.*: (.*) \(", out, re.M)) == {kind.value}
    an4 = data / "an4"
    check = ("inspect", an4 / "formats/compact.scp", "--alignments", an4 / "dev/ali.1.gz", "--model")
    assert run(*check, an4 / "final.mdl").rows["alignments"] == "3 agree; 88 left over"
    assert "it has 1 to 68" in run(*check, an4 / "formats/chain.mdl", status=1).err


def test_labels_must_follow_the_topology(run, write):
    # Phone 1 has the self-loop 1 and the exit 2, and phone 2 has 3 and 4.
    model = ("--model", write("mdl", MODEL))
    result = run("inspect", write("ali", "a 1 1 2 3 4\nb 1 1 3 3 1 3\n"), *model, status=1)
    assert result.rows["model"].endswith("fits 1 of 2") and "b: in the model's topology" in result.err
    lattice = write("lat", "a \n0 1 5 0,0,2_1\n1 2 0 0,0,3_1_3\n2\n\n")
    assert "a: in the model's topology" in run("inspect", lattice, *model, status=1).err


def test_real_lattices_do_not_fit_another_model(run, corpus, data):
    check = ("inspect", corpus / "dev/lat.1.gz", "--model")
    assert run(*check, corpus / "final.mdl").rows["model"].endswith("fits 100 of 100")
    assert run(*check, data / "an4/final.mdl", status=1).rows["model"].endswith("fits 0 of 100")
    graphs = data / "graphs"
    assert "topology" in run("inspect", graphs / "den.fst", "--model", graphs / "den.mdl", status=1).err
    for name in ("HCLG.fst", "train.ark"):
        run("inspect", graphs / name, "--model", data / "an4/final.mdl")


def test_keys_of_labels_that_collide(run, write):
    write("mlf", MLF.replace("*/", "*/anna/") + MLF.replace("*/", "*/ben/"))
    assert "--folders 1" in run("inspect", "mlf", status=1).err
    assert run("inspect", "mlf", "--folders", 1).rows["keys"] == "2 (anna_x, ben_x)"
