"""SubstitutionMatrix."""

import base64
import gzip
import io
import pickle
import zlib

import pytest
import torch

from tests.align.samples import BLOSUM62
from torchext import FormatError, align
from torchext.align import SubstitutionMatrix

TEXT = "# A comment\n   A  C  *\nA  4 -1 -9\nC -2  9 -8\n* -7 -6  1\n"
SCORES = [[4, -1, -9], [-2, 9, -8], [-7, -6, 1]]
VERSION_1 = (
    "c${rfOHUL*5T2PGSXqP+ZhGQ4UM6A|fg^-?8BrdWzL?HD+TAwo^mca*0g_GDgG5c=C~o`!{u)04V$|B5^+p}4QeS`dbv-8W&0`qM"
    "%&&sB<xreMnkzY|(XXF2g#!r<NL?T1VC6Yp<Ew8t#>98egmr{t7W!wo8V&P80QzW;p<i^Rw!)!*K9fv2DJV+UxfMktRmDNnPFsHV"
    "h6EG8($XA-d?3)Tai#N$f42H7FD`(Tu5te*^*M=t_0;d%cMlt1?v7rhlj!iiLw;<6gsssGBdbA|TJd>vCL{t|p%*0ql;EPSWL}%-"
    "2kQ|C7bC%)ycEuK#wJeK0)cL*EtrKYVjaq44Q4TmSv=Ly^}uwqxM}FmgmtInwq+BPvk`jliE`RvJrlB3qU`o}wszk3H@CO9c3<~R"
    "D_f2l)5+owVB%vE`(%QrxM7~g?Qw$t@$cOJ%;VA=$M1N8S&&6pbcN)@EBxt~X%$M8)AP~xmp|G{SWz9w5~g=NL7<wZNdEzmZ>;t"
)


def read(tmp_path, content):
    (tmp_path / "matrix").write_bytes(content.encode() if isinstance(content, str) else content)
    return SubstitutionMatrix.read(tmp_path / "matrix")


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", " \r\n\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("  ", "\t").rstrip(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("comment", "café").encode("latin-1"),
        gzip.compress(TEXT.encode(), mtime=0),
        "A C *\n* -7 -6 1\na +4 -1.0 -9  # rows in any order\nC -2 9 -8\n",
        "A C *\n4 -1 -9\n-2 9 -8\n-7 -6 1\n",
    ],
    ids=range(10),
)
def test_forms_of_a_file(tmp_path, content):
    matrix = read(tmp_path, content)
    assert (matrix.alphabet, matrix.scores.tolist(), matrix["a", "C"]) == ("AC*", SCORES, -1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: expected a line of letters"),
        (TEXT.replace("A  C", "Ala Cys"), "line 2: expected single letters .* got 'Ala'"),
        (TEXT.replace("A  C", "A a"), "line 2: expected distinct letters"),
        (TEXT.replace("C -2", "G -2"), r"line 4: expected a row to begin with one of AC\*, got 'G'"),
        (TEXT.replace("C -2", "A -2"), "line 4: expected one row for 'A'"),
        (TEXT.replace(" -8", ""), "line 4: expected 3 scores for 'C', got 2"),
        (TEXT.replace("-8", "0.5"), "line 4: expected a whole number .* got '0.5'"),
        (TEXT[: TEXT.rindex("*")], r"line 4: expected a row for '\*'"),
        (b"A\nA \0", "line 2: expected text"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "cut off"),
    ],
    ids=range(10),
)
def test_malformed_files(tmp_path, content, message):
    with pytest.raises(FormatError, match=f"matrix.*{message}"):
        read(tmp_path, content)


def test_blosum62_is_ncbis(data):
    ncbi = SubstitutionMatrix.read(data / "alignment/blosum62.txt")
    assert ncbi.alphabet == BLOSUM62.alphabet and torch.equal(ncbi.scores, BLOSUM62.scores)


def test_names_and_construction():
    assert SubstitutionMatrix.named("blosum62")["W", "w"] == 11
    with pytest.raises(ValueError, match="name: expected one of BLOSUM62, got 'PAM1'"):
        SubstitutionMatrix.named("PAM1")
    with pytest.raises(KeyError, match="no symbol 'é'"):
        BLOSUM62["A", "é"]
    with pytest.raises(ValueError, match=r"scores: expected shape \[2, 2\]"):
        SubstitutionMatrix("AC", SCORES)
    with pytest.raises(ValueError, match="alphabet: expected distinct letters"):
        SubstitutionMatrix("ACa", SCORES)


def test_it_loads_under_weights_only():
    file = io.BytesIO()
    torch.save(BLOSUM62, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)["y", "F"] == 3


def test_case_is_ignored_only_with_a_matrix(device):
    assert (
        align.global_score(["WcA"], ["wCa"], matrix=BLOSUM62, gap_open=9, device=device).item() == 11 + 9 + 4
    )
    assert align.global_score(["WcA"], ["wCa"], device=device).item() == -3
    cyrillic = SubstitutionMatrix("ЖЯ", [[2**40, -1], [-2, 5]])
    assert (
        align.global_score(["жЯж"], ["Жяя"], matrix=cyrillic, gap_open=1, device=device).item() == 2**40 + 4
    )


def test_a_missing_symbol_is_named(device, monkeypatch):
    with pytest.raises(
        ValueError, match=r"b: the matrix has no symbol 'é' \(233\), found in item 1 at position 2"
    ):
        align.local_score(["AC"], ["A", "ACéA"], matrix=BLOSUM62, gap_open=9, device=device)
    codes = torch.tensor([list(b"AAAAAAAAAW"), list(b"AAAAAAAAA?")], device=device)
    assert align.local_score(codes, codes, [10, 9], [10, 9], matrix=BLOSUM62, gap_open=9).tolist() == [47, 36]
    if device.type == "cuda":
        assert align.local_score(codes, codes[:1], matrix=BLOSUM62, gap_open=9).tolist() == [47, -(2**40)]
        monkeypatch.setenv("TORCHEXT_CHECK", "1")
    with pytest.raises(
        ValueError, match=r"a: the matrix has no symbol '\?' \(63\), found in item 1 at position 9"
    ):
        align.local_score(codes, codes[:1], matrix=BLOSUM62, gap_open=9)


def test_rare_amino_acids_are_scored_as_x(device):
    options = {"matrix": BLOSUM62, "gap_open": 12, "gap_extend": 1, "device": device}
    assert align.global_score(["WUWoW", "WXWXW"], ["WCWKW"], **options).tolist() == [31, 31]
    assert align.traceback(["WUuOXW"], ["WXUUxW"], mode="global", **options)[0].operations == "=X=X=="
    own = SubstitutionMatrix("XU", [[1, 2], [3, 4]])
    assert (own["U", "u"], own["O", "U"]) == (4, 2)
    with pytest.raises(ValueError, match="no symbol 'U'"):
        align.local_score(["U"], ["A"], matrix=SubstitutionMatrix("AC*", SCORES), gap_open=1)


@pytest.mark.parametrize("gaps", [{}, {"gap_extend": 1}])
def test_a_matrix_needs_gap_costs(gaps):
    codes = torch.tensor([[0]])
    calls = [
        lambda: align.local_score(["W"], ["W"], matrix=BLOSUM62, **gaps),
        lambda: align.global_score(codes, codes, matrix=BLOSUM62.scores, **gaps),
        lambda: align.traceback(["W"], ["W"], mode="local", matrix=BLOSUM62, **gaps),
        lambda: torch.ops.torchext.global_score(codes, codes, matrix=BLOSUM62.scores, **gaps),
        lambda: torch.ops.torchext.local_score(
            codes, codes, matrix=BLOSUM62.scores, letters=BLOSUM62.letters, **gaps
        ),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="gap_open=12, gap_extend=1"):
            call()


def test_a_matrix_that_version_1_stored():
    stored = base64.b85decode(VERSION_1)
    matrix = pickle.loads(zlib.decompress(stored))
    assert (matrix.alphabet, matrix.scores.tolist(), matrix["U", "a"]) == ("AX", [[4, -1], [-2, 9]], -2)
