"""Every HTK reader on files that were saved differently, cut or damaged."""

import random

import pytest

from tests.io import htk_files as files
from tests.io.htk_files import SAVED, Trickle, file, hmm_content, lattice_content
from torchext import FormatError
from torchext.io import read_cntk_hmms, read_hmms, read_mlf, read_mlf_lattices, read_slf

HMMS = files.hmms()
READERS = {
    "slf": (files.SLF, lambda f: [(key, lattice_content(item)) for key, item in read_slf(f)]),
    "mlf": (files.MLF, lambda f: [(key, item.pdfs.tolist()) for key, item in read_mlf(f, HMMS)]),
    "mlf lattices": (
        files.MLF,
        lambda f: [(key, lattice_content(item)) for key, item in read_mlf_lattices(f, HMMS)],
    ),
    "mmf": (files.MMF, lambda f: hmm_content(read_hmms(f))),
    "tied list": (files.TIED, lambda f: hmm_content(read_hmms(file(files.MMF), tied_list=f))),
    "state list": (files.STATES, lambda f: hmm_content(read_hmms(file(files.MMF), state_list=f))),
    "tying": (
        files.TYING,
        lambda f: hmm_content(read_cntk_hmms(f, file(files.TRANSPROB), file(files.STATES))),
    ),
    "transprob": (
        files.TRANSPROB,
        lambda f: hmm_content(read_cntk_hmms(file(files.TYING), f, file(files.STATES))),
    ),
}


@pytest.mark.parametrize("kind", READERS)
def test_saved_differently(kind):
    text, read = READERS[kind]
    clean = read(file(text))
    for name, save in SAVED.items():
        assert read(file(save(text))) == read(Trickle(save(text))) == clean, name
    with pytest.raises(FormatError, match="text is not UTF-16"):
        read(file(text.encode("utf-16")[:-1]))


@pytest.mark.parametrize("ending", ["crlf", "cr", "crlf twice"])
def test_lines_are_counted_once(ending):
    with pytest.raises(FormatError, match="line 9:"):
        list(read_slf(Trickle(SAVED[ending](files.edited(files.SLF, "a=-7.0", "a=x")))))


def test_text_cut_between_lines_is_noticed():
    for kind in ("slf", "mlf"):
        text, read = READERS[kind]
        with pytest.raises(FormatError, match="the file is empty"):
            read(file("\n"))
        lines = text.splitlines(keepends=True)
        for count in range(2, len(lines)):
            with pytest.raises(FormatError, match="cut off"):
                read(file("".join(lines[:count])))


@pytest.mark.parametrize("kind", READERS)
def test_damage_gives_a_result_or_a_format_error(kind):
    text, read = READERS[kind]
    rng, refused = random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(text.encode())
        for _ in range(2):
            place = rng.randrange(len(damaged))
            damaged[place : place + rng.randint(0, 2)] = rng.choices(
                b"\n \\\"'=~<:,.-019e[\xff", k=rng.randint(0, 2)
            )
        try:
            read(file(bytes(damaged)))
        except FormatError as error:
            assert str(error).startswith("test")
            refused += 1
    assert 0 < refused < 400
