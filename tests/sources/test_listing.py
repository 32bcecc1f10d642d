import os

import pytest

from tests.support.hub import parquet
from tests.support.project import jsonl, sentences
from tokenmill.inputs.ranges import merged_blocks
from tokenmill.inputs.units import InputFile, cut_units


def test_a_folder_passes_over_markers_and_reports_what_it_leaves_out(project):
    for name in ("_SUCCESS", ".hidden.jsonl", ".git/x.jsonl", "README.md", "logo.png"):
        project.write(f"data/{name}", ["no"])
    project.write("data/b/two.jsonl", ["two"])
    project.write("data/a.txt", "one")
    os.symlink(project.folder / "data", project.folder / "data/b/loop")
    built = project.read("data")
    assert built.texts() == ["one", "two"]
    assert [origin["file"] for origin in built.origins()] == ["data/a.txt", "data/b/two.jsonl"]
    assert built.sources["data"]["left_out"] == ["data/README.md", "data/logo.png"]


def test_a_folder_of_code_keeps_its_readme_and_underscored_files(project):
    for name in ("README.md", "__init__.py", "_impl.PY"):
        project.write(f"repo/{name}", name)
    assert project.read("repo").texts() == ["README.md", "__init__.py", "_impl.PY"]


@pytest.mark.parametrize(
    "path",
    ["my data [v2]", "my data [v2]/a [1].jsonl", "my data [v2]/*.jsonl", "**/*.jsonl", "my*", "~/my data [v2]/", "."],
)
def test_paths_as_people_type_them(project, monkeypatch, path):
    monkeypatch.setenv("HOME", str(project.folder))
    project.write("my data [v2]/a [1].jsonl", ["one"])
    recipe = project.recipe({"a": path}, file=".recipe.yaml")
    assert project.run(recipe).texts() == ["one"]
    assert project.run(recipe).up_to_date  # its own output and cache are no input


def test_a_file_named_twice_is_read_once(project):
    project.write("data/a.jsonl", ["one"])
    assert project.build({"a": {"path": ["data", "data/a.jsonl"]}}).texts() == ["one"]


@pytest.mark.slow
def test_many_small_files_share_parts_and_a_new_one_redoes_only_its_group(project):
    texts = sentences(5000, words=(1, 3))
    for number, text in enumerate(texts):
        project.write(f"data/{number:05}.txt", text)
    built = project.read("data")
    assert built.texts() == texts
    assert [origin["file"] for origin in built.origins()] == [f"data/{n:05}.txt" for n in range(5000)]
    assert 1 < built.tokenized < 20
    project.write("data/02500b.txt", "new")
    again = project.read("data")
    assert (again.tokenized, again.cached) == (1, built.tokenized - 1)


def test_100000_small_files_make_about_100_units():
    files = [InputFile(f"{n}.py", f"/{n}.py", 2000, "", f"{n}.py", "text", None) for n in range(100_000)]
    cut = cut_units(files, "utf-8")
    assert 70 < len(cut) < 150
    assert [file for unit in cut for file in unit.files] == files


def test_near_ranges_merge_and_long_ones_are_cut():
    megabyte = 1 << 20
    blocks = merged_blocks([(100, 200), (0, 50), (50 * megabyte, 80 * megabyte)])
    assert blocks == [(0, 200), (50 * megabyte, 74 * megabyte), (74 * megabyte, 80 * megabyte)]


@pytest.mark.parametrize("ranges", [True, False])
def test_http_sources_with_and_without_ranges(project, hub, small_units, ranges):
    texts, hub.ranges = sentences(400), ranges
    hub.files = {"a.jsonl": jsonl(texts[:200]), "b.parquet": parquet({"text": texts[200:]}, row_group_size=20)}
    sources = {"a": {"path": [f"{hub.url}/files/{name}" for name in hub.files]}}
    assert project.build(sources).texts() == texts
    assert project.build(sources).up_to_date
    assert "does not exist" in project.error(project.read, f"{hub.url}/files/gone.jsonl")


def test_s3_folders_globs_and_an_input_overwritten_in_one_process(project, s3, s3_server, monkeypatch):
    monkeypatch.setattr("tokenmill.inputs.units.UNGROUPED_FILES", 2)
    texts = sentences(20)
    s3_server.fs.pipe({f"{s3}/data/{n:02}.jsonl": jsonl([text]) for n, text in enumerate(texts)})
    s3_server.fs.pipe_file(f"{s3}/data/_SUCCESS", b"")
    assert project.read(f"{s3}/data").texts() == texts
    assert project.read(f"{s3}/data/0*.jsonl").texts() == texts[:10]
    s3_server.fs.pipe_file(f"{s3}/data/00.jsonl", jsonl([texts[0].upper()]))
    assert project.read(f"{s3}/data/0*.jsonl").texts() == [texts[0].upper(), *texts[1:10]]


@pytest.mark.parametrize("note", ["README_zh.md", "Readme.zh-CN.md", "LICENSE-DATA.txt"])
def test_a_note_in_another_language_is_left_out_beside_data(project, note):
    project.write(f"data/{note}", "About the data.")
    project.write("data/a.jsonl", ["one"])
    assert project.read("data").texts() == ["one"]
