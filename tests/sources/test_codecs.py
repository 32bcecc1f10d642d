"""Each codec's reader is held to its own command-line tool."""

import gzip
import io
import lzma
import random
import shutil
import subprocess

import pytest

from tests.support.project import jsonl, sentences
from tests.support.reading import texts
from tokenmill.inputs import compression

TOOLS = {"gzip": "gzip", "bz2": "bzip2", "xz": "xz", "zstd": "zstd"}
SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x03\0\0\0abc"


def run(codec, data, *flags):
    if not shutil.which(TOOLS[codec]):
        pytest.skip(f"{TOOLS[codec]} is not installed")
    return subprocess.run([TOOLS[codec], "-c", *flags], input=data, capture_output=True)


def ours(codec, data):
    try:
        return compression.decompressed(io.BytesIO(data), codec).read()
    except (EOFError, ValueError):
        return None


def cases(codec, chance):
    """A file, and whether it may have lost a stream."""
    contents = [jsonl(sentences(count, count, (1, 4))) for count in (2, 0, 1, 30)]
    first, empty, short, long = streams = [run(codec, content, "-1").stdout for content in contents]
    for end in range(len(first + short)):
        yield (first + short)[:end], True
    for zeros in (1, 3, 4, 6, 512):
        yield first + bytes(zeros), False
        yield first + bytes(zeros) + short, True
        yield bytes(zeros) + first, True
    for junk in (b"\n", b"junk", short[:2], short[1:], bytes(4) + b"x", SKIPPABLE_FRAME, SKIPPABLE_FRAME[:-1]):
        yield first + junk, True
        yield first + junk + short, True
    for _ in range(10):
        yield b"".join(chance.choices(streams, k=chance.randint(1, 5))), False
    for at in [*range(6), *chance.sample(range(len(long)), 15)]:
        flipped = bytearray(long)
        flipped[at] ^= 1 << chance.randrange(8)
        yield first + empty + flipped + short, True


@pytest.mark.parametrize("codec", TOOLS)
def test_streams_padding_cuts_and_junk_are_read_as_the_tool_reads_them(monkeypatch, codec):
    chance = random.Random(codec)
    for data, doubtful in cases(codec, chance):
        monkeypatch.setattr(compression, "INPUT_BYTES", chance.choice([1, 7, 64, 1 << 18]))
        tool = run(codec, data, "-d")
        # Where the tool passes over bytes with a warning or with none, they may be a stream, so we stop.
        passed_over = tool.stderr and (doubtful or codec != "bz2")
        expected = None if tool.returncode or passed_over or not data else tool.stdout
        assert ours(codec, data) == expected, (data, tool.stderr)


@pytest.mark.parametrize("codec", TOOLS)
def test_content_comes_in_bounded_pieces(codec):
    content = b"a" * 70_000 + random.Random(0).randbytes(3000)
    pieces = list(compression.content_pieces(io.BytesIO(run(codec, content).stdout * 2), codec, 1000))
    assert b"".join(pieces) == content * 2
    assert max(map(len, pieces)) == 1000


def test_xz_streams_with_padding_between_are_both_read(project):
    data = lzma.compress(jsonl(["one"])) + bytes(4) + lzma.compress(jsonl(["two"]))
    assert project.read("a.jsonl.xz", data).texts() == ["one", "two"]


def test_a_later_xz_stream_with_a_damaged_magic_is_an_error(project):
    data = lzma.compress(jsonl(["one"])) + b"\xfc" + lzma.compress(jsonl(["two"]))[1:]
    assert "a.jsonl.xz is truncated, damaged" in project.error(project.read, "a.jsonl.xz", data, on_bad_row="skip")


def test_zstd_with_a_long_window(project):
    data = run("zstd", jsonl(rows := sentences(50)), "--long=31").stdout
    assert data[5] >> 3 == 31 - 10  # the frame asks for all of that window
    assert texts(project, "a.jsonl.zst", data) == rows
    assert "a.jsonl.zst is truncated" in project.error(texts, project, "a.jsonl.zst", data[:-5])


def test_gzip_padded_to_a_block(project):
    assert texts(project, "a.jsonl.gz", gzip.compress(jsonl(["one"])) + bytes(512)) == ["one"]
