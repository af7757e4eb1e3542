"""The text reader, transcripts and symbol tables."""

import io

import pytest
import torch

from tests.io.htk_files import Trickle, file
from torchext.io import (
    FormatError,
    read_alignments,
    read_lexicon,
    read_matrices,
    read_symbols,
    read_text,
    write_matrices,
)


def test_keys_and_words_keep_their_bytes():
    archive = b"caf\xe9  [\n  1.0 ]\ncaf\xc3\xa9  [\n  2.0 ]\n"
    matrices = dict(read_matrices(file(archive)))
    assert list(matrices) == ["caf\udce9", "café"]
    write_matrices(written := io.BytesIO(), dict.fromkeys(matrices, torch.empty(0, 0)))
    assert [entry[:5] for entry in written.getvalue().split(b"\4\0\0\0\0\4\0\0\0\0")[:2]] == [
        b"caf\xe9 ",
        b"caf\xc3\xa9",
    ]
    text = b"caf\xe9 th\xe9 a\xc2\xa0b\x1cc\n"
    assert list(read_text(file(text))) == [("caf\udce9", ["th\udce9", "a\xa0b\x1cc"])]
    assert read_lexicon(file(text)) == {"caf\udce9": [["th\udce9", "a\xa0b\x1cc"]]}


def test_joined_files_lose_their_marks():
    joined = "a x\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig")
    assert list(read_text(file(joined))) == [("a", ["x"]), ("b", [])]


@pytest.mark.parametrize("encoding", ["gbk", "utf-8", "utf-16-le", "shift_jis"])
def test_a_given_encoding(encoding):
    text = "a 上 中\r\nb 下\r\n"
    for saved in (text.encode(encoding), text.encode("utf-16"), text.encode("utf-8-sig")):
        for source in (file(saved), Trickle(saved)):
            assert dict(read_text(source, encoding=encoding)) == {"a": ["上", "中"], "b": ["下"]}


@pytest.mark.parametrize(
    ("encoding", "bad"),
    [("utf-8", b"\xe9 "), ("cp1252", b"\x81"), ("gbk", b"\xff"), ("utf-16-le", b"\0\xd8a\0")],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_the_line_that_cannot_be_decoded_is_named(encoding, bad, ending):
    good = "".join(f"key{index} word{ending}" for index in range(30_000))
    with pytest.raises(FormatError, match=f"test, line 30001: the text is not {encoding.upper()} "):
        list(read_text(file(f"{good}last ".encode(encoding) + bad), encoding=encoding))


def test_bad_transcripts():
    with pytest.raises(FormatError, match="second, line 2: expected each key once, got 'a' again"):
        list(read_text([file("a x\n"), file("b\na\n", "second")]))
    with pytest.raises(ValueError, match="got an scp"):
        read_text(file("a b\n", "wav.scp"))
    for encoding in ("klingon", "base64"):
        with pytest.raises(ValueError, match="encoding: expected a name"):
            list(read_text(file("a b\n"), encoding=encoding))


@pytest.mark.parametrize(
    ("text", "symbols"),
    [
        ('b 3\n<eps> 0\n"a\\ 1\n', ["<eps>", '"a\\', "", "b"]),
        ("1 0\n0 1\n", ["1", "0"]),
        ("  0\na 1\n", [" ", "a"]),
        ("-\n|\n \n7\n\n", ["-", "|", " ", "7"]),
        (" \na\nb\n", [" ", "a", "b"]),
        (" \na 0\n\nb 1\n", ["a", "b"]),
        ("", []),
    ],
)
def test_symbols(text, symbols):
    assert read_symbols(file(text)) == symbols


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 0\nb\n", "line 2: expected a symbol and its id"),
        ("a 0\nb -1\n", "line 2: expected a symbol and its id"),
        ("a\n\nb\n", "line 2: .* got a blank line"),
        ("a\n\t\nb\n", "line 2: .* got a blank line"),
        ("a\nb 1\n", "line 2: expected one symbol"),
        ("a 0\nb 0\n", "line 2: id 0 is given to both 'a' and 'b'"),
        ("a 4000000000\n", "ids are unused"),
    ],
)
def test_bad_symbols(text, message):
    with pytest.raises(FormatError, match=message):
        read_symbols(file(text))


def test_a_lexicons_comments():
    text = "#my new words\n;; more\n#HASH h a #h\nha h a #foreign word\nah a #1\n"
    assert read_lexicon(file(text)) == {"#HASH": [["h", "a", "#h"]], "ha": [["h", "a"]], "ah": [["a", "#1"]]}


def test_a_table_of_fsts_is_not_read_as_alignments():
    with pytest.raises(FormatError, match="expected an alignment, got an FST"):
        next(iter(read_alignments(file("u1 \n0\t1\t3\t3\n1\n\n"))))
    assert [len(row) for _, row in read_alignments(file("7\n8 1 3 3\n"))] == [0, 3]
