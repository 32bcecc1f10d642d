"""Same recipe, same bytes; and each unit is tokenized once."""

import gzip
import json
import os
import shutil
import threading
import time

import pytest

from tests.support.hub import parquet
from tests.support.project import Project, jsonl, sentences
from tokenmill.packing import shards
from tokenmill.parts import prune
from tokenmill.run import steps
from tokenmill.storage.location import Location

KEYS = {"shuffle": True, "validation": "3k", "test": "1%"}


@pytest.fixture
def whole_files(project):
    project.write("data/a.jsonl", sentences(900, 1))
    project.write("data/b.parquet", parquet({"text": sentences(900, 2)}, row_group_size=50))
    project.write("c.jsonl.gz", gzip.compress(jsonl(sentences(1500, 3, (3, 200)))))
    return {"web": {"path": "data", "tokens": "150k"}, "code": {"path": "c.jsonl.gz", "tokens": "90k"}}


@pytest.fixture
def sources(whole_files, small_units):
    return whole_files


def contents(built):
    return built.id, {name: file for name, file in built.manifest["files"].items() if name != "report.html"}


def parts(project):
    return sorted(project.folder.glob("cache/parts/*/*.part"))


@pytest.mark.slow
def test_the_same_bytes_whatever_the_workers_the_cache_or_the_folder(project, sources, tmp_path):
    first = contents(project.build(sources, {"workers": 1}, **KEYS))
    assert contents(project.build(sources, {"workers": 4}, output="four", cache="cold", **KEYS)) == first
    project.build({name: each["path"] for name, each in sources.items()}, output="all")
    warm = project.build(sources, output="warm", **KEYS)
    assert (contents(warm), warm.tokenized) == (first, 0)
    shutil.copytree(project.folder, tmp_path / "moved", ignore=shutil.ignore_patterns("cache", "out"))
    assert contents(Project(tmp_path / "moved").build(sources, **KEYS)) == first


@pytest.mark.slow
def test_the_same_bytes_from_s3_to_s3_through_a_cache_on_s3(project, sources, s3, s3_server):
    local = project.build(sources, **KEYS)
    for name in ("data/a.jsonl", "data/b.parquet", "c.jsonl.gz"):
        s3_server.fs.pipe_file(f"{s3}/{name}", (project.folder / name).read_bytes())
    remote = {name: each | {"path": f"{s3}/{each['path']}"} for name, each in sources.items()}
    for output, cold in (("one", True), ("two", False)):
        result = project.build(remote, output=f"{s3}/{output}", cache=f"{s3}/cache", **KEYS)
        assert (result.manifest["id"], result.tokenized > 0) == (local.id, cold)
        assert s3_server.fs.cat_file(f"{s3}/{output}/train.bin") == local.data()
        assert len(s3_server.fs.find(f"{s3}/{output}")) == len(result.manifest["files"]) + 1
    assert project.build(remote, output=f"{s3}/two", cache=f"{s3}/cache", **KEYS).up_to_date

    victim = max(s3_server.fs.glob(f"{s3}/cache/parts/*/*.part"), key=s3_server.fs.size)
    s3_server.fs.pipe_file(victim, b"\xff" + s3_server.fs.cat_file(victim)[1:])
    mended = project.build(remote, output=f"{s3}/three", cache=f"{s3}/cache", **KEYS)
    assert (mended.manifest["id"], mended.tokenized) == (local.id, 1)


def test_short_and_long_documents_are_gathered_alike(project, sources, monkeypatch):
    """Also when few parts may be mapped at once. Packing cuts some pieces down to a token or two."""
    keys = KEYS | {"packing": {"best_fit": 256}}
    ids = set()
    for pages in (2, 256):
        monkeypatch.setattr(shards, "MAPPED_BYTES", pages * shards.PAGE_BYTES)
        ids.add(project.build(sources, output=f"out-{pages}", **keys).id)
    assert len(ids) == 1


def test_an_unchanged_recipe_touches_nothing(project, sources):
    def stamps():
        return {path: path.stat().st_ctime_ns for path in project.folder.rglob("*")}

    recipe = project.recipe(sources, **KEYS)
    first = project.run(recipe)
    before = stamps()
    again = project.run(recipe)
    assert (again.up_to_date, again.tokenized, again.id, stamps()) == (True, 0, first.id, before)
    (first.folder / "val.bin").unlink()
    assert contents(project.run(recipe)) == contents(first)


def test_a_new_mix_tokenizes_nothing_and_more_tokenizes_only_the_difference(project, sources):
    project.build(sources, **KEYS)
    cached = parts(project)
    mix = {"renamed": {"path": "data", "max_length": 250}, "code": "c.jsonl.gz"}
    stages = [{"mix": {"renamed": "50k", "code": "80k"}}, {"mix": {"renamed": "30k"}}]
    assert project.build(mix, stages=stages, dedup="exact", **KEYS).tokenized == 0
    assert parts(project) == cached

    written = {path: path.stat().st_mtime_ns for path in cached}
    larger = project.build({"web": "data", "code": {"path": "c.jsonl.gz", "tokens": "400k"}}, **KEYS)
    assert larger.cached > 0
    assert {path: path.stat().st_mtime_ns for path in cached} == written
    project.write("data/new.jsonl", ["new"])
    assert project.build({"web": "data"}, **KEYS).tokenized == 1


def test_an_input_or_a_tokenizer_edited_in_place_is_tokenized_again(project):
    from tokenmill.tokenizer.resolve import bytes_tokenizer

    tokenizer = project.write("t.json", bytes_tokenizer())
    sources = {"a": project.write("a.jsonl", ["ab"]), "b": project.write("b.jsonl", ["b"])}
    project.build(sources, tokenizer=tokenizer)
    before = (project.folder / "a.jsonl").stat()
    project.write("a.jsonl", ["aa"])
    os.utime(project.folder / "a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    built = project.build(sources, tokenizer=tokenizer)
    assert (built.texts(), built.tokenized) == (["aa", "b"], 1)

    definition = json.loads(bytes_tokenizer())
    definition["model"]["vocab"] |= {"a": 98, "b": 97}
    project.write("t.json", json.dumps(definition))
    assert project.build(sources, tokenizer=tokenizer).texts() == ["bb", "a"]


def test_an_input_edited_while_it_is_read_is_refused(project, monkeypatch):
    from tokenmill.sources import read

    honest = read.documents_of
    monkeypatch.setattr(read, "documents_of", lambda *rows: project.write("a.jsonl", ["edited"]) and honest(*rows))
    assert "a.jsonl has changed" in project.error(project.read, "a.jsonl", ["original"])
    assert not parts(project)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: flip(path, 10),
        lambda path: flip(path, -1),
        lambda path: flip(path.with_suffix(".receipt"), 120),
    ],
    ids=["deleted", "shortened", "token", "index", "receipt"],
)
def test_a_damaged_part_alone_is_rebuilt(project, small_units, damage):
    sources = {"a": project.write("a.jsonl", sentences(500))}
    first = project.build(sources, **KEYS)
    damage(max(parts(project), key=lambda path: path.stat().st_size))
    again = project.build(sources, output="again", **KEYS)
    assert (contents(again), again.tokenized, again.cached) == (contents(first), 1, first.tokenized - 1)


def test_a_part_damaged_between_two_splits_is_checked_again(project, monkeypatch):
    sources = {"a": project.write("a.jsonl", sentences(500))}
    expected, pack = contents(project.build(sources, **KEYS)), steps.pack_split

    train_is_packed = threading.Event()

    def then_damage(plan, layout, split, *rest):
        if split != "train":
            assert train_is_packed.wait(60)
        packed = pack(plan, layout, split, *rest)
        if not train_is_packed.is_set():
            time.sleep(0.05)  # some kernels keep a file's times to the tick
            with parts(project)[0].open("r+b") as file:
                file.write(bytes(50_000))
            train_is_packed.set()
        return packed

    monkeypatch.setattr(steps, "pack_split", then_damage)
    assert contents(project.build(sources, output="again", **KEYS)) == expected


def test_a_failing_source_leaves_no_output_and_the_others_cached(project):
    sources = {name: project.write(f"{name}.jsonl", [name]) for name in "abc"}
    project.write("b.jsonl", jsonl(["b"]) + b"broken\n")
    assert 'source "b"' in project.error(project.build, sources)
    assert not (project.folder / "out").exists()
    project.write("b.jsonl", ["b"])
    assert project.build(sources).cached == 2


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
def test_pruning_everything_under_a_running_build_changes_nothing(project, monkeypatch, request, remote):
    sources = request.getfixturevalue("whole_files" if remote else "sources")
    cache = Location.of(request.getfixturevalue("s3") if remote else project.folder / "cache")
    evaluation = project.write("eval.jsonl", sentences(3, 3, (3, 200)))
    keys = KEYS | {"cache": cache.url, "decontaminate": {"path": evaluation}}
    expected = contents(project.build(sources, output="calm", **keys))
    removed, lock = [], threading.Lock()

    def after_pruning(step):
        once = [step]

        def pruned_first(*arguments):
            with lock:
                if once and once.pop():
                    removed.append(items := prune.to_prune(prune.list_cache(cache), None, 0))
                    prune.remove(items)
            return step(*arguments)

        return pruned_first

    for name in ("choose", "pack_split", "take_samples"):
        monkeypatch.setattr(steps, name, after_pruning(getattr(steps, name)))
    assert contents(project.build(sources, **keys)) == expected
    assert all(removed[:2])


def test_a_manifest_rebuilds_the_same_bytes_or_names_the_input_that_changed(project, sources, tmp_path):
    first = project.build(sources, **KEYS)
    shutil.copy(first.folder / "manifest.json", tmp_path / "manifest.json")
    manifest, options = (
        str(tmp_path / "manifest.json"),
        {"output": str(tmp_path / "again"), "cache": str(tmp_path / "cold")},
    )
    project.write("data/added-later.jsonl", sentences(5000, 9))
    original = (project.folder / "data/a.jsonl").read_bytes()
    project.write("data/a.jsonl", original)  # a copy: new times, the same texts
    assert contents(project.run(manifest, **options)) == contents(first)

    flip(first.folder / "train.bin", 0)
    assert project.run(str(first.folder / "manifest.json")).data() == (tmp_path / "again/train.bin").read_bytes()

    for edited in (original.replace(b" a", b" b"), original + b"\n"):
        project.write("data/a.jsonl", edited)
        assert "data/a.jsonl has changed" in project.error(project.run, manifest, **options)
    (project.folder / "data/a.jsonl").unlink()
    assert "data/a.jsonl is gone" in project.error(project.run, manifest, **options)


def test_passing_faults_are_retried_and_permanent_ones_are_not(project, hub, quick_retries, caplog):
    texts = sentences(500)
    hub.files["a.parquet"] = parquet({"text": texts})
    sources, faults = {"a": f"{hub.url}/files/a.parquet"}, [503, "drop", 520, 503, "drop", 503, 503]
    hub.fault = lambda path, start, end: faults.pop() if start == 4 and faults else None
    assert project.build(sources).texts() == texts
    assert "HTTP 503. Retry 1" in caplog.text
    assert "Starting the step again" in caplog.text

    refusals = []
    hub.fault = lambda path, start, end: (refusals.append(1) or 401) if start == 4 else None
    assert "access denied (HTTP 401)" in project.error(project.build, sources, output="other", cache="cold")
    assert len(refusals) == 1
