"""Files and folders that are not what they seem."""

import bz2
import gzip
import io
import json
from dataclasses import replace

import pyarrow as pa
import pytest

from tests.support.archives import tar, zipped
from tests.support.hub import parquet
from tests.support.project import jsonl, sentences
from tests.support.reading import documents, texts
from tokenmill.inputs import listing
from tokenmill.inputs.units import InputFile, Unit
from tokenmill.recipe.model import Source
from tokenmill.sources.reading import Reading, unit_key
from tokenmill.sources.rows import SORT_KEY

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d7a' * 16}\nsize 12345\n"
WET = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 3\r\n\r\none\r\n\r\n"
LONG_TEXTS = {f"{n}.txt": " ".join(sentences(300, n)) for n in range(2)}


def listed(project, path, **keys):
    given = Source.model_validate({"path": path, **keys})
    return listing.list_paths(given.path, given, str(project.folder), [])


def arrow(rows, new=pa.ipc.new_stream):
    sink, table = io.BytesIO(), pa.table({"text": rows})
    with new(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


@pytest.mark.parametrize("name", ["changelog.jsonl", "LICENSE.json", "notice.ndjson"])
def test_data_that_is_named_like_a_note_is_read(project, name):
    for each, rows in {name: ["one"], "zz-news.jsonl": ["two"], "README.md": "no"}.items():
        project.write(f"d/{each}", rows)
    assert project.read("d/*.*json*").texts() == texts(project, "d") == ["one", "two"]
    assert listed(project, "d", format="jsonl").left_out == ["d/README.md"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv", "a.parquet", "a.arrow", "a.txt.gz", "a.zip"])
def test_a_git_lfs_pointer_of_any_name_is_an_error(project, hub, name):
    hub.files[name] = POINTER.replace("\n", "\r\n").encode()
    for path in (project.write(name, POINTER), f"{hub.url}/files/{name}"):
        message = project.error(project.read, path, on_bad_row="skip")
        assert f"{name} is a Git LFS pointer" in message
        assert "git lfs pull" in message


def test_a_text_about_pointers_or_warcs_is_a_text(project):
    for text in (POINTER + "is what a pointer looks like", "WARC/1.0 is a format", "x" * 257 + "ustar"):
        assert texts(project, "a.txt", text) == [text]


@pytest.mark.parametrize(
    ("name", "data", "keys", "fix"),
    [
        ("a.txt.bz2", bz2.compress(tar(LONG_TEXTS)), {}, "format: tar"),
        ("a.txt", tar(LONG_TEXTS), {}, "format: tar"),
        ("a.jsonl.gz", tar({"a.jsonl": sentences(9)}, "gz"), {"on_bad_row": "skip"}, "format: tar"),
        ("a.txt", zipped(LONG_TEXTS), {"encoding": "latin-1"}, "format: zip"),
        ("a.txt", gzip.compress(b"one"), {"encoding": "latin-1"}, "holds gzip data"),
        ("a.txt", WET, {}, "format: warc"),
        ("a.warc.wet.gz", gzip.compress(WET), {"format": "text"}, "format: warc"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_container_under_a_text_name_is_an_error(project, name, data, keys, fix):
    message = project.error(project.read, name, data, **keys)
    assert name in message
    assert fix in message


def test_a_misnamed_tar_is_read_once_format_says_so(project):
    assert texts(project, "a.txt.bz2", bz2.compress(tar(LONG_TEXTS)), format="tar") == list(LONG_TEXTS.values())


def test_of_many_text_files_the_listing_opens_the_doubtful(project, monkeypatch):
    monkeypatch.setattr(listing, "CHECKED_TEXT_FILES", 1)
    project.write("d/a.txt", WET)
    project.write("d/b.txt", "two")
    assert len(listed(project, "d").files) == 2
    assert "d/a.txt is a WARC" in project.error(texts, project, "d")
    project.write("d/c.txt", POINTER)
    assert "d/c.txt is a Git LFS" in project.error(listed, project, "d")


@pytest.mark.parametrize("path", ["d/train/*.arrow", "d/**/*.arrow", "d/train/*", "d/train"])
@pytest.mark.parametrize("saved", [True, False], ids=["save_to_disk", "the library's cache"])
def test_a_glob_over_a_saved_dataset_leaves_out_what_map_left(project, path, saved):
    project.write("d/train/data-00000-of-00001.arrow", arrow(["one"]))
    project.write("d/train/cache-12ab.arrow", arrow(["left by map"]))
    project.write("d/train/dataset_info.json", "{}")
    if saved:
        project.write("d/train/state.json", '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    assert texts(project, path) == ["one"]
    assert listed(project, path).left_out == ["d/train/cache-12ab.arrow"]
    assert texts(project, "d/train/cache-*.arrow") == ["left by map"]


def delta(folder, *commits):
    files = {f"{folder}/{name}.parquet": parquet({"text": [name]}) for name in ("old", "new")}
    for number, actions in enumerate(commits):
        log = [{action: {"path": f"{folder}/{name}.parquet".partition("/")[2]}} for action, name in actions]
        files[f"t/_delta_log/{number:020}.json"] = "\n".join(map(json.dumps, log)).encode()
    return files


OVERWRITTEN = [("add", "old")], [("remove", "old"), ("add", "new")]


@pytest.mark.parametrize(
    ("folder", "path"),
    [("t", "t/*.parquet"), ("t", "t"), ("t", "**/*.parquet"), ("t/lang=en", "t/lang=en/*.parquet"), ("t/a=1", "t/*/*")],
)
def test_a_delta_table_with_removed_rows_is_refused(project, folder, path):
    for name, data in delta(folder, *OVERWRITTEN).items():
        project.write(name, data)
    message = project.error(project.read, path)
    assert "/t is a Delta table" in message
    assert "file_uris()" in message
    assert texts(project, f"{folder}/new.parquet") == ["new"]


def test_a_delta_table_that_was_only_appended_to_is_read_and_one_with_an_orphan_is_not(project):
    for name, data in delta("t", [("add", "old")], [("add", "new")]).items():
        project.write(name, data)
    assert texts(project, "t/*.parquet") == ["new", "old"]
    project.write("t/uncommitted.parquet", parquet({"text": ["no"]}))
    assert "is a Delta table" in project.error(texts, project, "t/*.parquet")


def test_tables_and_saved_datasets_on_s3(project, s3, s3_server):
    files = delta("t", *OVERWRITTEN) | {"d/a.arrow": arrow(["one"]), "d/cache-1.arrow": arrow(["no"])}
    files |= {"d/dataset_info.json": b"{}", "d/state.json": b'{"_data_files": [{"filename": "a.arrow"}]}'}
    s3_server.fs.pipe(
        {f"{s3}/{name}": data for name, data in (files | {"data/a.parquet": files["t/new.parquet"]}).items()}
    )
    assert "is a Delta table" in project.error(texts, project, f"{s3}/t/*.parquet")
    assert texts(project, f"{s3}/d/*.arrow") == ["one"]
    assert texts(project, f"{s3}/data") == ["new"]


@pytest.mark.parametrize(
    ("marker", "kind"), [(".hoodie/hoodie.properties", "a Hudi"), ("metadata/v1.metadata.json", "an Iceberg")]
)
def test_other_table_formats_are_refused(project, marker, kind):
    project.write("t/data/a.parquet", parquet({"text": ["one"]}))
    project.write("t/metadata/notes.md", "no")
    assert texts(project, "t/data/*.parquet") == ["one"]
    project.write(f"t/{marker}", "{}")
    assert f"/t is {kind} table" in project.error(texts, project, "t/data/*.parquet")


WRITERS = {
    "parquet": lambda text: parquet({"text": [text], "n": [1]}),
    "jsonl": lambda text: jsonl([{"text": text, "n": 1}]),
    "csv": lambda text: f"text,n\n{text},1\n",
    "txt": str,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_partition_folder_is_a_column(project, kind):
    folders = ["lang=__HIVE_DEFAULT_PARTITION__/year=9", "lang=en/year=10", "lang=en/year=9", "lang=pt%2FBR/year=10"]
    for number, folder in enumerate(folders):
        project.write(f"d/{folder}/a.{kind}", WRITERS[kind](f"t{number}"))
    built = project.read("d", where="lang == en")
    assert (built.texts(), built.sources["data"]["dropped"]) == (["t2", "t1"], {"where": 2})
    assert texts(project, "d", where="Lang != en") == texts(project, "d", where='lang == "pt/BR"') == ["t3"]
    assert texts(project, "d/lang=en", where=["year > 9", "lang == en", *(["n == 1"] * (kind != "txt"))]) == ["t1"]
    assert documents(project, "d", score="year").column(SORT_KEY).argsort(kind="stable").tolist() == [0, 1, 2, 3]


def test_a_files_own_column_comes_before_its_folders(project):
    project.write("d/lang=en/a.jsonl", [{"text": "one", "lang": "en"}, {"text": "deux", "lang": "fr"}])
    assert texts(project, "d", where="lang == en") == ["one"]
    assert texts(project, "a.zip", zipped({"lang=en/a.txt": "one", "lang=fr/a.txt": "un"}), where="lang == fr") == [
        "un"
    ]


def test_the_same_hub_file_in_two_partitions_has_two_keys():
    english = InputFile("o/n/lang=en/a.jsonl", "hub://o%2Fn/c/a", 9, "blob", "a.jsonl", "jsonl", None)
    files, reading = [english, replace(english, name="o/n/lang=fr/a.jsonl")], Reading.of(Source(where="lang == en"))
    assert unit_key(Unit(files[:1]), reading) != unit_key(Unit(files[1:]), reading)
    assert unit_key(Unit(files[:1]), Reading()) == unit_key(Unit(files[1:]), Reading())


def test_binary_files_in_a_folder_of_code_stay_bad_rows(project):
    for name, data in {"a.py": "one", "b.parquet": parquet({"text": ["no"]}), "c.whl": zipped(LONG_TEXTS)}.items():
        project.write(f"repo/{name}", data)
    assert documents(project, "repo", format="text").tally.dropped == {"bad_row": 2}


@pytest.mark.parametrize("options", [{}, {"write_page_index": True}, {"compression": "none"}], ids=str)
def test_parquet_files_joined_by_cat_are_refused(project, options):
    one, two = (parquet({"text": [text]}, **options) for text in ("one", "two"))
    assert texts(project, "a.parquet", one) == ["one"]
    assert "several Parquet files joined" in project.error(texts, project, "a.parquet", one + two)


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files_joined_by_cat_are_refused(project, new):
    assert texts(project, "a.arrow", arrow(["ARROW1ARROW1"], new)) == ["ARROW1ARROW1"]
    assert "two files are joined" in project.error(texts, project, "a.arrow", arrow(["one"], new) + arrow(["two"], new))
