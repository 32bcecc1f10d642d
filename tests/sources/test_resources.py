"""What reading takes of memory, disk and descriptors, and what it says when they run out."""

import bz2
import errno
import json
import os
import subprocess
import sys
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.archives import tar, zipped
from tests.support.hub import parquet
from tests.support.project import sentences
from tests.support.reading import texts
from tokenmill.inputs import files
from tokenmill.inputs.units import InputFile
from tokenmill.sources.formats.columns import Columns
from tokenmill.sources.read import rows_of
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import BATCH_BYTES

# Reads each file in a process whose memory may grow by only so much, and which may write no file of over 1 MB.
CAPPED = """
import json, resource, sys
import psutil
from tokenmill import TokenmillError
from tokenmill.recipe.model import Input
from tokenmill.inputs.listing import list_paths
from tokenmill.sources.read import read_unit
from tokenmill.sources.read import rows_of
from tokenmill.sources.reading import Reading
from tokenmill.inputs.units import InputFile
from tokenmill.inputs.units import cut_units
import pandas, pyarrow.parquet

memory = psutil.Process().memory_info().data + (int(sys.argv[1]) << 20)
for limit, most in (("DATA", memory), ("CPU", 90), ("FSIZE", 1 << 20), ("NOFILE", 16)):
    resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (most, most))
for name in sys.argv[2:]:
    try:
        units = cut_units(list_paths([name], Input(), ".", []).files, "utf-8")
        print(json.dumps(sum(len(batch) for unit in units for batch in read_unit(unit, Reading()))))
    except TokenmillError as error:
        print(json.dumps(str(error)))
"""


def capped(project, megabytes, *names):
    """Each file's count of documents, or its error."""
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "2"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", CAPPED, str(megabytes), *names]
    done = subprocess.run(command, cwd=project.folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def zstd(head, unit, megabytes=3072):
    block = pa.compress(unit * (16 << 20), "zstd", asbytes=True)
    return pa.compress(head, "zstd", asbytes=True) + block * (megabytes // 16)


def test_long_parquet_rows_after_short_ones_take_little_memory(project):
    """Each file holds 300 MB of text in one row group."""
    long = pa.array([f"{n:03}" + "x" * 50_000 for n in range(100)])
    layouts = {
        "dictionary.parquet": (5000, {}),
        "many-rows.parquet": (40_000, {}),
        "plain.parquet": (40_000, {"use_dictionary": False, "write_batch_size": 64}),
        "prefixes.parquet": (40_000, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    }
    for name, (short, options) in layouts.items():
        column = pa.chunked_array([pa.repeat("a", short), *[pa.repeat(long[0], 100) if "pre" in name else long] * 60])
        options = {"compression": "zstd", "dictionary_pagesize_limit": 8 << 20, "write_statistics": False} | options
        pq.write_table(pa.table({"text": column}), project.folder / name, **options)
    assert capped(project, 200, *layouts) == [short + 6000 for short, _ in layouts.values()]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_binary(), pa.string_view(), "dictionary"], ids=str)
def test_an_arrow_batch_is_sliced_by_its_rows_own_sizes(kind):
    column = pa.array(["skipped", None, *["a"] * 30_000, *["x" * 1_000_000] * 30, "b"])
    column = (column.dictionary_encode() if kind == "dictionary" else column.cast(kind))[1:]
    batch = pa.record_batch({"text": column})
    slices = [rows.texts[0].cast(pa.large_binary()) for rows in Columns(batch.schema, Reading()).rows(batch, 0)]
    assert pa.concat_arrays(slices) == column.cast(pa.large_binary())
    assert max(sum(len(text or b"") for text in each.to_pylist()) for each in slices) <= 2 * BATCH_BYTES
    assert len(slices) < 6


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def zip_of_bzip2(name, megabytes):
    """Written as stored, and then marked as packed."""
    packer = bz2.BZ2Compressor(1)
    packed = b"".join(packer.compress(b"a" * (1 << 20)) for _ in range(megabytes)) + packer.flush()
    data = bytearray(zipped({name: packed}, zipfile.ZIP_STORED))
    entry = data.index(b"PK\1\2")
    data[entry + 10], data[entry + 24 : entry + 28] = zipfile.ZIP_BZIP2, (megabytes << 20).to_bytes(4, "little")
    return bytes(data)


@pytest.mark.slow
def test_small_files_that_unpack_to_gigabytes_are_refused_with_nothing_written(project):
    bombs = {
        "x.parquet.zst": (zstd(b"", b"\0"), "does not begin as that format does"),
        "magic.parquet.zst": (zstd(b"PAR1", b"\0"), "does not begin as that format does"),
        "magic.feather.zst": (zstd(b"ARROW1\0\0", b"\0"), "does not begin as that format does"),
        "text.tar.zst": (
            zstd(header("a.txt", 3 << 30), b"a"),
            "text.tar.zst/a.txt: row 0: it is above the limit of 64",
        ),
        "line.tar.zst": (zstd(header("a.jsonl", 3 << 30), b"a"), "limit of 64 MiB"),
        "name.tar.zst": (zstd(header("n", 3 << 30, tarfile.GNUTYPE_LONGNAME), b"a"), "limit of 1 MiB"),
        "a.zip": (zip_of_bzip2("a.txt", 140), "a.zip/a.txt: row 0: it is above the limit of 64 MiB"),
        "sound.parquet.zst": (zstd(b"PAR1\x15", b"a"), "no room for its copy in"),
    }
    names = [project.write(name, data) for name, (data, _) in bombs.items()]
    for (name, (_, expected)), message in zip(bombs.items(), capped(project, 600, *names), strict=True):
        assert name in message
        assert expected in message


def test_many_files_take_few_descriptors_and_a_lack_of_memory_is_not_damage(project):
    for number in range(300):
        project.write(f"d/{number}.parquet", parquet({"text": ["one"]}))
        project.write(f"d/{number}.json", '["one"]')
        project.write(f"d/a{number}.tgz", tar({"a.txt": "one"}, "gz"))
    frame = b"\x28\xb5\x2f\xfd\0" + bytes([21 << 3]) + b"\x09\0\0a"  # one byte, in a window of 2 GiB
    project.write("page.parquet", parquet({"text": ["x" * 60_000_000]}, compression="zstd", write_statistics=False))
    count, *messages = capped(project, 50, "d", project.write("window.txt.zst", frame), "page.parquet")
    assert count == 900
    assert [message.partition(". ")[0] for message in messages] == [
        f"cannot read {name}: there is not enough memory" for name in ("window.txt.zst", "page.parquet")
    ]
    assert texts(project, "window.txt.zst") == ["a"]


def test_a_lack_of_descriptors_is_not_damage(project, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(files, "open_bytes", refuse)
    message = project.error(texts, project, "a.jsonl", ["one"])
    assert "a.jsonl: too many files are open. Raise the limit with `ulimit -n`" in message
    assert "damaged" not in message


def test_a_scratch_copy_goes_where_spills_go(project, monkeypatch):
    folders, rows, real = [], sentences(5), files.TemporaryFile
    monkeypatch.setenv("TOKENMILL_HOME", str(project.folder / "home"))
    monkeypatch.setattr(files, "TemporaryFile", lambda dir: folders.append(dir) or real(dir=dir))
    assert texts(project, "a.parquet.zst", pa.compress(parquet({"text": rows}), "zstd", asbytes=True)) == rows
    assert folders == [str(project.folder / "home")]


def test_a_column_that_is_one_large_dictionary_is_decoded_in_few_steps(project):
    """Each step costs a copy of the dictionary."""
    column = pa.array([f"{n:04}" * 1500 for n in range(1000)]).dictionary_encode()
    project.write("a.parquet", parquet({"text": column}))
    file = InputFile("a", str(project.folder / "a.parquet"), 1 << 30, "", "a", "parquet", None)
    sizes = [len(rows.places) for rows in rows_of(file, 0, None, Reading())]
    assert sum(sizes) == 1000
    assert len(sizes) < 6
