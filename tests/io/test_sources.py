"""Every way to name what is read."""

import gzip
import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.io import files
from tests.io.files import AWKWARD, archive, edges
from torchext.io import FormatError, read_alignments, read_lattices, read_matrices, read_transition_model

VALUES = {"a": [1, 2], "b": list(range(5000)), "c": [3]}
ENTRIES = {key: files.alignment(ids) for key, ids in VALUES.items()}
STARTS = {key: start for key, (start, _) in files.offsets(ENTRIES).items()}


def read(source, **options):
    return [(key, item.pdfs.tolist()) for key, item in read_alignments(source, **options)]


def expected(keys):
    return [(key, VALUES[key]) for key in keys]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my data").mkdir()
    Path("my data/all.ark").write_bytes(archive(ENTRIES))
    Path("my data/all.zipped").write_bytes(gzip.compress(archive(ENTRIES)))
    for number, key in enumerate(ENTRIES, 1):
        Path(f"ali.{number}.gz").write_bytes(gzip.compress(archive({key: ENTRIES[key]})))


@pytest.mark.parametrize(
    "source",
    [
        "my data/all.ark",
        Path("my data/all.zipped"),
        "ark:my data/all.ark",
        "ark,s,cs:my data/all.zipped",
        "t,ark:my data/all.ark",
        "ali.*.gz",
        Path("ali.[123].gz"),
        ["ali.1.gz", Path("ali.2.gz"), "ark:ali.3.*"],
        "ark:gunzip -c ali.*.gz|",
        "ark,o: gunzip -c ali.1.gz ali.[23].gz | ",
        "ark:gunzip -c 'my data/all.zipped' |",
    ],
    ids=str,
)
def test_names(source, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert read(source) == expected("abc")


def test_a_name_that_exists_is_not_a_pattern():
    Path("ali.[1].gz").write_bytes(b"c 3\n")
    assert read("ali.[1].gz") == expected("c")


@pytest.mark.parametrize("source", ["none.*.gz", "ark:none", "ark:gunzip -c none.*|", ["ali.1.gz", "none"]])
def test_missing_files_raise_at_the_call(source):
    with pytest.raises(FileNotFoundError, match="none"):
        read_alignments(source)


def test_bad_sources():
    with pytest.raises(ValueError, match="unknown option 'x'"):
        read("ark,x:ali.1.gz")
    with pytest.raises(ValueError, match="either ark or scp"):
        read("ark,scp:a,b")
    for source in (3, b"ali.1.gz", [None], io.StringIO("a 1\n")):
        with pytest.raises(TypeError, match="binary file"):
            read(source)
    with pytest.raises(ValueError, match="expected one file, got 3"):
        read_transition_model("ali.*.gz")
    with pytest.raises(TypeError, match="model: expected"):
        read_alignments("ali.1.gz", 3)


class Trickle:
    def __init__(self, data):
        self.file = io.BytesIO(data)

    def read(self, size):
        return self.file.read(1)


def test_file_objects(monkeypatch):
    with open("my data/all.ark", "rb") as file:
        file.seek(STARTS["b"] - 2)
        assert read(file) == expected("bc") and not file.closed
    with gzip.open("ali.1.gz") as file:
        assert read([file, io.BytesIO(b""), io.BytesIO(gzip.compress(b""))]) == expected("a")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"c 3")))
    assert read("ark:-") == expected("c")
    data = archive({"t": AWKWARD.text().replace(b"\n", b"\r\n"), "b": AWKWARD.binary()})
    for given in (data, gzip.compress(data[:50]) + gzip.compress(data[50:])):
        found = [edges(item) for _, item in read_lattices(Trickle(given))]
        assert found == [AWKWARD.edges(True), AWKWARD.edges()]


def test_readers_stream():
    source = io.BytesIO(archive(ENTRIES) * 200)
    assert next(read_alignments(source))[0] == "a"
    assert source.tell() < 100_000


def test_an_entry_arrives_while_its_pipe_is_open():
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb", buffering=0) as sink:
        entries = read_alignments(source)
        for key, body in (("a", ENTRIES["a"]), ("c", b"3\n")):
            sink.write(archive({key: body}))
            assert next(entries)[1].pdfs.tolist() == VALUES[key]


@pytest.mark.parametrize("error", [OSError("disk fault"), KeyboardInterrupt()])
def test_a_files_own_errors_pass_through(error):
    class Failing(Trickle):
        def read(self, size):
            if self.file.tell() > 20:
                raise error
            return super().read(size)

    with pytest.raises(type(error)) as caught:
        read(Failing(archive(ENTRIES)))
    assert caught.value is error


def test_a_signal_during_native_parsing_is_not_lost():
    class Endless:
        def read(self, size):
            return b"1 " * (size // 2)

    def interrupt(*details):
        raise TimeoutError

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            read(Endless())
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def test_threads():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, ["ali.*.gz"] * 16)) == [expected("abc")] * 16


@pytest.mark.parametrize(
    "command",
    ["touch ran", "gunzip -c ali.1.gz; touch ran", "gunzip -c $(touch ran)", 'gunzip -c "`touch ran`"'],
)
def test_commands_need_permission(command):
    Path("list.scp").write_text(f"a {command} |\n")
    for source in (f"ark:{command} |", "scp:list.scp", "scp,p:list.scp"):
        with pytest.raises(ValueError, match="allow_commands=True"):
            read(source)
    assert not Path("ran").exists()


def test_commands():
    assert read("ark:cat ali.*.gz |", allow_commands=True) == expected("abc")
    assert read("scp:echo 'c echo 3 |' |", allow_commands=True) == expected("c")
    for source in (
        "ark:echo c 3; exit 4|",
        "ark:head -c 9 my*/all.ark; exit 4|",
        "scp:echo 'c echo 3; exit 4|'|",
    ):
        with pytest.raises(OSError, match="failed with status 4"):
            read(source, allow_commands=True)
    endless = read_alignments("ark:yes c 3|", allow_commands=True)
    assert next(endless)[0] == "c"
    endless.close()


@pytest.mark.parametrize("target", ["all.ark", "all.zipped"])
def test_scp_in_any_order_beside_its_archive(target):
    lines = "".join(f"{key}\t{target}:{STARTS[key]} \r\n\r\n" for key in "cabbca")
    Path("my data/list.scp").write_bytes(b"\xef\xbb\xbf" + lines.encode().rstrip())
    assert read("scp:my data/list.scp") == read("my data/list.scp") == expected("cabbca")


def test_scp_prefers_the_working_directory():
    Path("my data/list").write_text("c one\n")
    Path("my data/one").write_text("9\n")
    Path("one").write_text("3\n")
    assert read("scp:my data/list") == expected("c")


def test_scp_of_whole_files():
    Path("my data/a é").write_bytes(ENTRIES["a"])
    Path("b.gz").write_bytes(gzip.compress(ENTRIES["b"]))
    Path("c").write_bytes(b"\xef\xbb\xbf3")
    Path("list.scp").write_bytes("a my data/a é\nb b.gz\nb gunzip -c b.gz |\nc c\nc c\n".encode())
    assert read("list.scp") == expected("abbcc")


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("x none:3", FileNotFoundError, r"list.scp, key 'x', line 2: no such file.*'none'"),
        ("x", FormatError, "list.scp, key 'x', line 2: expected a path"),
        ("x my data/all.ark:999999", FormatError, "all.ark, key 'x', .*cut off"),
        ("x my data/all.zipped:999999", FormatError, "all.zipped, key 'x', .*cut off"),
        ("x my data/all.ark:4", FormatError, "all.ark, key 'x', byte 4"),
        ("x my data/all.ark:" + "9" * 30, FormatError, "expected an offset"),
        ("x my data/all.ark:2[0:1]", FormatError, "only matrices have ranges"),
    ],
)
def test_bad_scp_lines(line, error, message):
    Path("list.scp").write_text(f"a my data/all.ark:2\n{line}\nc my data/all.ark:{STARTS['c']}\n")
    with pytest.raises(error, match=message):
        read("scp:list.scp")
    with pytest.warns(UserWarning, match=message):
        assert read("scp,p:list.scp") == expected("ac")


def test_permissive_archive():
    Path("cut").write_bytes(archive(ENTRIES)[:-1])
    with pytest.warns(UserWarning, match="cut off"):
        assert read("ark,p:cut") == expected("ab")


def test_scp_ranges():
    values = np.arange(20, dtype="float32").reshape(5, 4)
    Path("m").write_bytes(b"m " + files.matrix(values))

    def part(text):
        Path("list.scp").write_text(f"m m:2[{text}]\n")
        return next(read_matrices("list.scp"))[1].tolist()

    assert part("1:2") == values[1:3].tolist()
    assert part("3:7,1:1") == values[3:, 1:2].tolist()
    assert part(":,2:3") == values[:, 2:].tolist()
    for text in ("3:8", "5:5", "2:1", "0:1,0:4", "1:", "0:1,0:1,0:1"):
        with pytest.raises(FormatError, match="range"):
            part(text)


@pytest.mark.parametrize("key", ["utt", "17"])
@pytest.mark.parametrize(
    ("read", "body"),
    [
        (read_matrices, files.matrix(np.ones((1, 2), "float32"))),
        (read_matrices, files.matrix([[1.5]], True)),
        (read_alignments, files.alignment([1, 2])),
        (read_alignments, files.alignment([1, 2], True)),
        (read_lattices, AWKWARD.binary()),
    ],
    ids=range(5),
)
def test_scp_line_without_an_offset_into_an_archive(read, body, key):
    Path("one.ark").write_bytes(archive({key: body, f"{key}1": body}))
    Path("list.scp").write_text(f"{key} one.ark\n")
    with pytest.raises(
        FormatError, match=f"one.ark, key '{key}', .*is an archive, so .* needs a byte offset"
    ):
        next(read("list.scp"))
