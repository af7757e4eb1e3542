"""An archive that is cut anywhere gives its whole entries, with their values, and then FormatError."""

import gzip
import io
import re
import zlib
from pathlib import Path

import pytest

import torchext
from tests.io import files, htk_files, test_graphs
from tests.io.files import archive, offsets
from tests.io.readers import HMMS, READERS
from tests.io.test_bad_input import BINARY, TEXT
from torchext import FormatError
from torchext.io import read_alignments, read_graphs, read_lattices, read_matrices, read_mlf, read_slf

CUT = "the gzip stream is (damaged or )?cut off"
CONTENT = {
    read_lattices: files.edges,
    read_graphs: test_graphs.content,
    read_alignments: lambda item: item.pdfs.tolist(),
    read_matrices: lambda item: item.tolist(),
}
BODIES = BINARY | {
    "graph": (read_graphs, test_graphs.binary()),
    "const graph": (read_graphs, test_graphs.binary(b"const")),
    "empty lattice": (read_lattices, files.Fst().binary()),
    "empty alignment": (read_alignments, files.alignment([])),
    "text matrix": (read_matrices, TEXT["text matrix"][1].rstrip()),
}
# These show a cut only when gzipped.
PLAIN = {
    "text lattice": TEXT["text lattice"],
    "text alignment": TEXT["text alignment"],
    "empty text alignment": (read_alignments, b"\n"),
    "text graph": (read_graphs, b"\n0 1 2 3 0.5\n1\n\n"),
}


def until_error(read, data, content=None):
    found = []
    try:
        for key, item in read(io.BytesIO(data)):
            found.append((key, (content or CONTENT[read])(item)))
    except FormatError as error:
        return found, str(error)
    return found, None


def two_entries(kind):
    """The reader, the archive, where its entries end, and their content."""
    read, body = (BODIES | PLAIN)[kind]
    entries = {"1": body, "22": body}
    whole, error = until_error(read, archive(entries))
    assert len(whole) == 2 and error is None
    return read, archive(entries), [end for _, end in offsets(entries).values()], whole


def unzipped(packed):
    size = 0
    while packed:
        member = zlib.decompressobj(31)
        size, packed = size + len(member.decompress(packed)), member.unused_data
    return size


@pytest.mark.parametrize("kind", BODIES)
def test_cut_at_every_byte(kind):
    read, data, ends, whole = two_entries(kind)
    for cut in range(len(data)):
        found, error = until_error(read, data[:cut])
        assert found == whole[: sum(end <= cut for end in ends)]
        assert error is None if cut in (0, *ends) else "cut off" in error, cut
        assert cut < ends[0] + len("22 ") or "key '22'" in error


@pytest.mark.parametrize("kind", BODIES | PLAIN)
def test_gzip_cut_at_every_byte(kind):
    read, data, ends, whole = two_entries(kind)
    # As `cat` joins them. The second member is stored, so its cuts fall at every byte of the entry too.
    first = gzip.compress(data[: ends[0]])
    packed = first + gzip.compress(data[ends[0] :], 0)
    for cut in range(1, len(packed)):
        found, error = until_error(read, packed[:cut])
        assert found == whole[: sum(end <= unzipped(packed[:cut]) for end in ends)], cut
        assert error is None if cut == len(first) else re.search(CUT, error), cut


@pytest.mark.parametrize(
    ("text", "read"),
    [(htk_files.SLF, read_slf), (htk_files.MLF, lambda f: read_mlf(f, HMMS))],
    ids=["slf", "mlf"],
)
def test_gzipped_htk_files_cut_at_every_byte(text, read):
    first = gzip.compress(text.encode())
    packed = first + gzip.compress(text.replace("utt", "uzz").encode(), 0)
    for cut in range(1, len(packed)):
        found, error = until_error(read, packed[:cut], repr)
        assert len(found) == unzipped(packed[:cut]) // len(text.encode()), cut
        assert error is None if cut == len(first) else re.search(CUT, error), cut


@pytest.mark.parametrize("kind", READERS)
def test_every_reader_notices_a_cut_gzip_stream(kind, tmp_path):
    text, read = READERS[kind]
    packed = gzip.compress(text.encode())
    for cut in (1, 2, 10, len(packed) // 2, len(packed) - 8, len(packed) - 1):
        (tmp_path / "file").write_bytes(packed[:cut])
        with pytest.raises(FormatError, match=CUT):
            read(tmp_path / "file")


def test_archive_that_spans_many_reads():
    packed = (Path(torchext.__file__).parent / "demo/corpus/dev/ali.1.gz").read_bytes()
    whole, _ = until_error(read_alignments, packed)
    entries = {key: files.alignment(ids) for key, ids in whole}
    assert archive(entries) == gzip.decompress(packed)
    ends = [end for _, end in offsets(entries).values()]
    for cut in range(1, len(packed), 199):
        found, error = until_error(read_alignments, packed[:cut])
        readable = unzipped(packed[:cut])
        assert found == whole[: sum(end <= readable for end in ends)] and "cut off" in error


def test_script_into_a_cut_archive(tmp_path):
    _, data, ends, whole = two_entries("CM")
    (tmp_path / "list.scp").write_text(f"1 ark:2\n22 ark:{ends[0] + 3}\n")
    for cut in range(len(data)):
        (tmp_path / "ark").write_bytes(data[:cut])
        found, error = until_error(
            lambda _: read_matrices(tmp_path / "list.scp"), b"", CONTENT[read_matrices]
        )
        assert found == whole[: cut >= ends[0]] and "cut off" in error
