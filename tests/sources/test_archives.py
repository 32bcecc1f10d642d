import gzip
import io
import json
import os
import random
import subprocess
import tarfile
import zipfile

import pyarrow as pa
import pytest

import tokenmill
from tests.support.archives import ARCHIVES, tar, zipped
from tests.support.hub import parquet
from tests.support.project import jsonl, sentences
from tests.support.reading import documents, texts
from tokenmill.inputs import archives, compression, files, ranges, units
from tokenmill.inputs.listing import list_paths
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Options
from tokenmill.recipe.model import Input
from tokenmill.run import estimate
from tokenmill.sources.read import rows_of
from tokenmill.sources.reading import Reading

BOTH = {"a.tar.gz": ARCHIVES["a.tar.gz"], "a.zip": zipped}


def arrow(rows, new=pa.ipc.new_stream):
    sink, table = io.BytesIO(), pa.table({"text": rows})
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=20)
    return sink.getvalue()


MEMBERS = {
    "./README.md": "about",
    "./d/._a.jsonl": b"\0\5\26\7",
    "__MACOSX/d/._a.jsonl": b"\0\5\26\7",
    "./d/a.jsonl": ["one", "", "two"],
    "d/_SUCCESS": b"",
    "d/b.csv.gz": gzip.compress(b"id,text\n1,three\n"),
    "d/c.parquet": parquet({"text": ["four"]}),
    "d/e.feather": arrow(["five"], pa.ipc.new_file),
    "d/f.json": '[{"text": "six"}]',
    "d/logo.png": b"\x89PNG",
    f"../{'long/' * 30}é.txt": "seven",
}
PLACES = [
    ("d/a.jsonl", 0),
    ("d/a.jsonl", 2),
    ("d/b.csv.gz", 0),
    ("d/c.parquet", 0),
    ("d/e.feather", 0),
    ("d/f.json", 0),
]
PLACES += [(f"{'long/' * 30}é.txt", 0)]
TEXTS = ["one", "two", "three", "four", "five", "six", "seven"]


@pytest.mark.parametrize("name", ARCHIVES)
def test_each_member_is_read_by_its_own_name_and_what_a_folder_leaves_out_is_left_out(project, name):
    found = documents(project, name, ARCHIVES[name](MEMBERS))
    assert found.texts.to_pylist() == [text.encode() for text in TEXTS]
    assert [(found.members[number], row) for number, row in zip(found.files, found.places, strict=True)] == PLACES
    assert found.tally.left_out == [f"{name}/README.md", f"{name}/d/logo.png"]
    assert found.tally.dropped == {"empty": 1}


@pytest.mark.parametrize("name", BOTH)
def test_a_build_names_archive_and_member_and_is_made_again_from_its_manifest(project, name):
    project.write(f"crawl/{name}", BOTH[name](MEMBERS))
    built = project.read(f"crawl/*{name[1:]}")
    assert built.texts() == TEXTS
    expected = [(f"crawl/{name}/{path}", row) for path, row in PLACES]
    assert [(origin["file"], origin["row"]) for origin in built.origins()] == expected
    (traced,) = tokenmill.trace(built.folder, token=5)
    assert (traced.file, traced.row, traced.text) == (f"crawl/{name}/d/a.jsonl", 2, "two")
    left_out = [f"crawl/{name}/README.md", f"crawl/{name}/d/logo.png"]
    assert built.sources["data"]["left_out"] == left_out
    for cache in ("cache", "empty"):
        places = {"output": str(project.folder / f"from-{cache}"), "cache": str(project.folder / cache)}
        again = project.run(str(built.folder / "manifest.json"), **places)
        assert (again.id, again.origins(), again.sources["data"]["left_out"]) == (built.id, built.origins(), left_out)


@pytest.mark.parametrize("name", BOTH)
def test_a_bad_row_names_archive_and_member(project, name):
    data = BOTH[name]({"a.txt": "one", "b.jsonl": b'{"text": "two"}\nnot json\n'})
    assert f"{name}/b.jsonl, line 2 (row 1): it is not" in project.error(project.read, name, data)
    (listed,) = project.read(name, on_bad_row="skip").sources["data"]["bad_rows"]
    assert listed.startswith(f"{name}/b.jsonl, line 2 (row 1): ")


def test_a_build_of_an_archive_in_several_parts_cut_at_a_separator(project, small_units):
    rows = sentences(600)
    built = project.read(
        "a.tar", tar({f"{n}.txt": "<>".join(rows[n : n + 2]) for n in range(0, 600, 2)}), separator="<>"
    )
    assert built.texts() == rows
    assert len(list(project.folder.glob("cache/parts/*/*.part"))) > 1
    assert [(o["file"], o["row"]) for o in built.origins()] == [(f"a.tar/{n - n % 2}.txt", n % 2) for n in range(600)]


@pytest.mark.parametrize("name", BOTH)
def test_remote_archives(project, hub, s3, s3_server, name):
    hub.files[name] = data = BOTH[name](MEMBERS)
    s3_server.fs.pipe_file(f"{s3}/{name}", data)
    assert texts(project, s3) == TEXTS
    for hub.ranges in (True, False):
        hub.files[f"{hub.ranges}{name}"] = data
        assert texts(project, f"{hub.url}/files/{hub.ranges}{name}") == TEXTS


def test_what_the_tar_program_writes(project):
    project.write("d/a.txt", "one")
    project.write("d/sub/b.jsonl", ["two"])
    os.symlink("a.txt", project.folder / "d/link.txt")
    subprocess.run("tar czf a.tgz ./d", shell=True, cwd=project.folder, check=True)
    found = documents(project, "a.tgz")
    assert (sorted(found.texts.to_pylist()), found.tally.left_out) == ([b"one", b"two"], ["a.tgz/d/link.txt"])


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip", "stored.zip"])
def test_large_members_are_streamed_in_a_few_passes_with_nothing_on_disk(project, monkeypatch, name):
    passes, begin = [], ranges._Pass
    monkeypatch.setattr(ranges, "_Pass", lambda pieces: passes.append(1) or begin(pieces))
    monkeypatch.setattr(archives, "HELD_BYTES", 100)
    monkeypatch.setattr(ranges, "KEPT_BYTES", 2000)
    monkeypatch.setattr(compression, "INPUT_BYTES", 500)
    monkeypatch.setattr(files, "scratch_file", None)
    rows = sentences(300)
    kinds = {
        "json": json.dumps(rows).encode(),
        "parquet": parquet({"text": rows}, row_group_size=100),
        "jsonl.gz": gzip.compress(jsonl(rows)),
    }
    data = ARCHIVES[name]({f"{n}.{kind}": content for n in range(10) for kind, content in kinds.items()})
    assert texts(project, name, data) == rows * 30
    assert len(passes) <= (3 * 30 if "zip" in name else 4)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip", "stored.zip", "lzma.zip"])
def test_an_archive_that_is_cut_or_damaged_never_gives_other_documents(project, name):
    rows, chance = sentences(3, words=(80, 120)), random.Random(name)
    data = ARCHIVES[name]({f"{n}.txt": row for n, row in enumerate(rows)})
    end = len(data.rstrip(b"\0")) // 512 * 512 + 513 if name == "a.tar" else len(data)
    for cut in {*range(0, end, 512), *chance.sample(range(end), 25), end - 1}:
        assert f"{name}" in project.error(texts, project, name, data[:cut])
    # A plain tar's checksums cover its headers alone. A zip has none for names.
    headers = [data.index(b"%d.txt" % n) + at for n in range(3) for at in (0, 130)] if name == "a.tar" else None
    for at in headers or chance.sample(range(data.find(b"PK\1\2") % len(data)), 40):
        try:
            assert texts(project, name, data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]) == rows
        except tokenmill.TokenmillError as error:
            assert name in str(error)


def test_joined_tars_are_both_read_and_joined_zips_are_refused(project):
    one, two = {"a.txt": "one"}, {"b.txt": "two"}
    assert texts(project, "a.tar", tar(one) + tar(two)) == ["one", "two"]
    assert texts(project, "a.tgz", tar(one, "gz") + tar(two, "gz")) == ["one", "two"]
    assert "two zips are joined" in project.error(texts, project, "a.zip", zipped(one) + zipped(two))


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    ("inside", "message"),
    [
        ({"a.txt": "one", "b.zip": zipped({"c.txt": "two"})}, "holds another archive, b.zip"),
        ({"b.tgz": tar({"c.txt": "two"}, "gz")}, "holds another archive, b.tgz"),
        ({"b.txt": tar({"c.txt": "two"})}, "/b.txt is a tar archive"),
        ({"a.dat": "one"}, "To read files such as a.dat, set format"),
        ({"a.jsonl": [{"body": "one"}]}, '/a.jsonl has no column "text"'),
        ({"a.jsonl.gz": gzip.compress(jsonl(["one"]))[:-3]}, "/a.jsonl.gz is truncated"),
        ({"t/a.parquet": parquet({"text": ["old"]}), "t/_delta_log/0.json": "{}"}, "/t is a Delta table"),
    ],
    ids=["zip", "tgz", "misnamed", "unknown", "column", "cut", "delta"],
)
def test_refusals(project, name, inside, message):
    error = project.error(texts, project, name, BOTH[name](inside))
    assert message in error
    assert error.count(name) == 1


def test_a_name_that_comes_twice_is_refused(project):
    assert "holds a.txt twice" in project.error(texts, project, "a.tar", tar([("a.txt", "old"), ("./a.txt", "new")]))


def test_an_encrypted_or_unknown_zip_member_is_refused(project):
    data = zipped({"a.txt": "one"}, zipfile.ZIP_STORED)
    flags = data.index(b"PK\1\2") + 8
    assert "a.zip/a.txt is encrypted" in project.error(
        texts, project, "a.zip", data[:flags] + b"\1" + data[flags + 1 :]
    )
    assert "deflate64" in project.error(texts, project, "a.zip", data[: flags + 2] + b"\x09" + data[flags + 3 :])


@pytest.mark.parametrize("name", BOTH)
def test_format_is_that_of_the_members_and_code_keeps_its_readme(project, name):
    assert texts(project, name, BOTH[name]({"README": "no", "part-0": ["one"]}), format="jsonl") == ["one"]
    assert texts(project, name, BOTH[name]({"README.md": "one", "a.py": "two"})) == ["one", "two"]
    assert texts(project, "download", BOTH[name]({"a.jsonl": ["one"]}), format=name.split(".")[1]) == ["one"]


@pytest.mark.parametrize("name", BOTH)
def test_a_saved_dataset_in_an_archive_gives_only_its_rows(project, monkeypatch, name):
    saved = {
        "d/cache-12.arrow": arrow(["left by map"]),
        "d/data-0.arrow": arrow(["one"]),
        "d/dataset_info.json": "{}",
        "d/state.json": '{"_data_files": [{"filename": "data-0.arrow"}]}',
    }
    assert texts(project, name, BOTH[name](saved)) == ["one"]
    monkeypatch.setattr(archives, "SURVEY_BYTES", 600)
    assert name == "a.zip" or "holds a saved dataset" in project.error(texts, project, name)


def test_a_folder_reads_its_archives_but_not_one_that_is_unpacked_beside_it(project, monkeypatch):
    monkeypatch.setattr(units, "UNGROUPED_FILES", 1)
    for name, data in {
        "a.txt": "one",
        "b.tar": tar({"x.txt": "two"}),
        "c/x.txt": "three",
        "c.tar.gz": tar({"c/x.txt": "three"}, "gz"),
        "e.jsonl": ["four"],
        "e.jsonl.zip": zipped({"e.jsonl": ["four"]}),
        "pictures.zip": zipped({"a.png": b"\x89PNG"}),
    }.items():
        project.write(f"d/{name}", data)
    assert texts(project, "d") == ["one", "two", "three", "four"]


def test_a_remote_zip_in_name_order_is_fetched_in_blocks_only_if_it_is_stored_so(project, hub, monkeypatch):
    for module in (archives, ranges):
        monkeypatch.setattr(module, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(ranges, "UNPLANNED_BYTES", 500)
    fetched, fetch = [], ranges.RangeReader.__init__
    monkeypatch.setattr(
        ranges.RangeReader,
        "__init__",
        lambda self, get, *rest: fetch(self, lambda start, end: fetched.append(end - start) or get(start, end), *rest),
    )
    inside = {f"{'z' if n < 50 else 'a/'}{n:03}.txt": f"{n:03}" * 130 for n in range(100)}
    for name, order in {"in-order.zip": inside, "shuffled.zip": random.Random(0).sample([*inside], 100)}.items():
        hub.files[name] = zipped({path: inside[path] for path in order}, zipfile.ZIP_STORED)
        (file,) = list_paths([f"{hub.url}/files/{name}"], Input(), ".", []).files
        fetched.clear()
        rows = rows_of(file.with_options(sorted=True), 0, None, Reading())
        assert [text.decode() for batch in rows for text in batch.texts[0]] == [*inside.values()]
        assert sum(fetched) < 3 * file.size
        assert (len(fetched) < 50) == (name == "in-order.zip")


def test_names_as_other_programs_write_them(project):
    unmarked = zipped({"d\\XX.txt": "one"}).replace(b"XX", "é".encode())
    assert documents(project, "a.zip", unmarked).members == {0: "d/é.txt"}
    latin = tar({"é.txt": "one"}, format=tarfile.GNU_FORMAT, encoding="latin-1")
    assert documents(project, "a.tar", latin).members == {0: "\\xe9.txt"}


@pytest.mark.parametrize("name", BOTH)
def test_an_archive_is_estimated_from_its_head(project, monkeypatch, name):
    monkeypatch.setattr("tokenmill.run.estimate.FILE_TEXT_BYTES", 300_000)
    monkeypatch.setattr(compression, "INPUT_BYTES", 4000)
    monkeypatch.setattr("tokenmill.sources.read.BATCH_BYTES", 50_000)
    rows = sentences(10_000)
    project.write(name, BOTH[name]({f"{n}.jsonl": rows[n : n + 100] for n in range(0, 10_000, 100)}))
    found = estimate.estimate(make_plan(project.recipe({"a": name}), Options(), for_writing=False))
    assert found.sources["a"].available == pytest.approx(sum(len(row) + 1 for row in rows), rel=0.1)


def test_a_build_decontaminates_with_an_archive_and_orders_its_members_rows(project):
    rows = sentences(3, words=(20, 30))
    project.write("eval.zip", zipped({"a.txt": "short", "b.jsonl": rows[:1]}))
    project.write("a.tar", tar({f"{n}.jsonl": [{"text": row, "n": n}] for n, row in enumerate(rows)}))
    built = project.build({"a": {"path": "a.tar", "order_by": "-n"}}, decontaminate={"path": "eval.zip"})
    assert built.texts() == [rows[2], rows[1]]
    assert [origin["file"] for origin in built.origins()] == ["a.tar/2.jsonl", "a.tar/1.jsonl"]
