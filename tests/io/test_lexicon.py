"""Lexicons as Kaldi, CMUdict, the Montreal Forced Aligner and HTK keep them."""

import pytest

from tests.io.htk_files import file
from torchext.io import FormatError, read_lexicon


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# my new words\n####\n;;;old\nA a # rare\n#SIGN s\n", {"A": ["a"], "#SIGN": ["s"]}),
        ("A a\nA(2) b 1\n(1) p", {"A": ["a", "b 1"], "(1)": ["p"]}),
        ("yes 1 y eh s\nno 1e-3 n ow\nno .5 n aw\n", {"yes": ["y eh s"], "no": ["n ow", "n aw"]}),
        (
            "yes\t0.99\t0.1\t2\t1.0\ty 2\nno 1 0.3 n ow\nso s ow\n",
            {"yes": ["y 2"], "no": ["n ow"], "so": ["s ow"]},
        ),
        ("one 1 5 7\ntwo 0.5\n", {"one": ["1 5 7"], "two": ["0.5"]}),
        ("Öl 1.0 2 l\nÖse 2 z @\nschön S 2 n\n", {"Öl": ["2 l"], "Öse": ["2 z @"], "schön": ["S 2 n"]}),
        (
            "YES [YES] y eh s\nPAUSE [] sil\nNY [NEW YORK] 0.5 n y\n",
            {"YES": ["y eh s"], "PAUSE": ["sil"], "NY": ["n y"]},
        ),
        ("\\'EM ah m\n\"'TIS\" t ih z\nR r\\\n", {"'EM": ["ah m"], "'TIS": ["t ih z"], "R": ["r\\"]}),
        ('[noise] [noise]\n"a" a\nb\\c b\n', {"[noise]": ["[noise]"], '"a"': ["a"], "b\\c": ["b"]}),
    ],
)
def test_forms(text, expected):
    found = read_lexicon(file(text))
    assert {word: [" ".join(phones) for phones in ways] for word, ways in found.items()} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("A a\nB\n", "line 2: .* after 'B', got none"), ("A []", "got none"), ("A 0,5 a", "decimal comma")],
)
def test_bad_lines(text, message):
    with pytest.raises(FormatError, match=message):
        read_lexicon(file(text))
