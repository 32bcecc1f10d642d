import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pytest

from tests.support.hub import parquet
from tests.support.project import jsonl, sentences

TEXTS = [
    "null",
    "NA",
    "007",
    "2020-01-01",
    'a "quoted", cell;\twith\nlines',
    "é\u2029中\x85😀",
    " lead ",
    *sentences(60),
]
CODECS = {
    "": bytes,
    ".gz": gzip.compress,
    ".ZST": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


def delimited(texts, delimiter=","):
    sink = io.StringIO()
    csv.writer(sink, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    return sink.getvalue().encode()


def arrow(texts, new):
    sink, table = io.BytesIO(), pa.table({"text": texts})
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return sink.getvalue()


STREAMS = {
    "a.jsonl": jsonl,
    "a.JSON": lambda texts: json.dumps([{"text": text} for text in texts], indent=1).encode(),
    "lines.json": jsonl,
    "objects.json": lambda texts: "\n".join(json.dumps({"text": text}, indent=2) for text in texts).encode(),
    "strings.json": lambda texts: json.dumps(texts).encode(),
    "a.csv": delimited,
    "a.tsv": lambda texts: delimited(texts, "\t"),
    "a.txt": lambda texts: "<>".join(texts).encode(),
    "a.arrow": lambda texts: arrow(texts, pa.ipc.new_stream),
    "a.feather": lambda texts: arrow(texts, pa.ipc.new_file),
    "a.parquet": lambda texts: parquet({"text": texts}),
}


def options(name):
    return {"separator": "<>"} if ".txt" in name else {}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("name", STREAMS)
def test_every_format_and_codec_gives_the_same_documents(project, name, codec):
    data = STREAMS[name](TEXTS)
    two_members = CODECS[codec](data[:101]) + CODECS[codec](data[101:])
    built = project.read(name + codec, two_members, **options(name))
    assert built.texts() == TEXTS
    assert [origin["row"] for origin in built.origins()] == list(range(len(TEXTS)))


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "brotli", "lz4"])
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), "dictionary"], ids=str)
def test_parquet_columns(project, kind, codec):
    column = pa.array(TEXTS).dictionary_encode() if kind == "dictionary" else pa.array(TEXTS).cast(kind)
    data = parquet({"url": ["x"] * len(TEXTS), "Content": column}, compression=codec)
    assert project.read("a.Parquet", data).texts() == TEXTS


def test_a_parquet_file_named_for_its_pages_codec(project):
    assert project.read("a.parquet.gzip", parquet({"text": TEXTS}, compression="gzip")).texts() == TEXTS


def test_saved_datasets(project):
    import datasets

    splits = {"train": {"text": TEXTS}, "test": {"text": ["held"]}}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict(rows) for name, rows in splits.items()})
    saved.save_to_disk(project.folder / "saved", num_shards={"train": 3, "test": 1})
    project.write("saved/train/cache-1234.arrow", arrow(["left by map"], pa.ipc.new_stream))
    built = project.read("saved")
    assert built.texts() == TEXTS
    assert built.sources["data"]["left_out"] == ["saved/test/data-00000-of-00001.arrow", "saved/train/cache-1234.arrow"]
    assert project.read("saved", split="test").texts() == ["held"]


@pytest.mark.parametrize("codec", [".gz", ".ZST", ".bz2", ".xz"])
@pytest.mark.parametrize("keep", [2 / 3, 0.999, 0])
def test_a_truncated_stream_is_an_error_and_nothing_of_it_is_cached(project, small_units, codec, keep):
    data = CODECS[codec](jsonl(sentences(10_000)))
    message = project.error(project.read, "a.jsonl" + codec, data[: int(len(data) * keep)], on_bad_row="skip")
    assert f"a.jsonl{codec} is truncated" in message
    assert not list(project.folder.glob("cache/parts/*/*"))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", jsonl(TEXTS)[:-9]),
        ("a.json", STREAMS["a.JSON"](TEXTS)[:-2]),
        ("a.json", STREAMS["a.JSON"](TEXTS)[:-20]),
        ("a.csv", b'id,text\n1,"cut\nhere'),
        ("a.csv", b"text,id,url\nwhole,1,u\ncut"),
        ("a.parquet", parquet({"text": TEXTS})[:-20]),
        ("a.arrow", arrow(TEXTS, pa.ipc.new_stream)[:-8]),
        ("a.arrow", arrow(TEXTS, pa.ipc.new_file)[:-30]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_truncated_file_stops_the_build_even_when_bad_rows_are_skipped(project, name, data):
    assert f"{name} is truncated" in project.error(project.read, name, data, on_bad_row="skip")


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.jsonl", '\ufeff{"Text": "one"}\r\n\r\n  \r\n{"text": "two, 2"}'),
        ("a.json", '\ufeff[\r\n{"TEXT": "one"},\r\n\r\n{"TEXT": "two, 2"}]\r\n'),
        ("a.csv", '\ufeffID,Text\r\n1,one\r\n\r\n,\r\n2,"two, 2"\r\n\r\n'),
        ("a.csv", "id;text \n1;one\n   \n2;two, 2"),
        ("a.csv", 'id, text\n1, one\n2, "two, 2"\n'),
        ("a.csv", "sep=;\rid;text\r1;one\r2;two, 2\r"),
        ("a.csv", 'My export, from Monday\n\nid,text\n1,one\n2,"two, 2"\n'),
        ("a.csv", 'Text,,\nid,url,text\n1,,one\n2,,"two, 2"\n'),
        ("a.csv", 'text\none\n"two, 2"\n'),
        ("a.csv", "text\tid\none\t1\ntwo, 2\t2\n"),
        ("a.txt", "\ufeffone\r\n\r\n\r\n\r\ntwo, 2\r\n\r\n"),
    ],
)
def test_files_as_people_save_them(project, name, saved):
    assert project.read(name, saved, **({"separator": "\n\n"} if name == "a.txt" else {})).texts() == ["one", "two, 2"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.jsonl", '{"text": "café"}\n'), ("a.json", '[{"text": "café"}]'), ("a.csv", "text\ncafé\n"), ("a.txt", "café")],
)
def test_another_encoding_is_an_error_until_it_is_named(project, name, text, encoding):
    message = project.error(project.read, name, text.encode(encoding))
    assert name in message
    assert "encoding" in message
    assert project.read(name, encoding=encoding).texts() == ["café"]


def test_encoding_applies_to_binary_columns_and_never_to_strings(project):
    data = parquet({"text": ["café"], "raw": ["café".encode("cp1252")]})
    assert "row 0: it is not valid UTF-8. Set encoding" in project.error(project.read, "a.parquet", data, text="raw")
    assert project.read("a.parquet", text=["text", "raw"], encoding="cp1252").texts() == ["café\n\ncafé"]


def test_a_5_mb_line_between_two_short_ones(project):
    texts = ["a", "b" * 5_000_000, "c"]
    assert project.read("a.jsonl", texts).texts() == texts


def test_format_overrides_the_name(project):
    assert "Set format" in project.error(project.read, "dump.dat", ["one"])
    assert project.read("dump.dat", format="JSONL").texts() == ["one"]
    assert project.read("package.json", '{"name": 1}', format="text").texts() == ['{"name": 1}']
