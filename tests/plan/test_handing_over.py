"""A build that replaces another, and one that is made again on a colleague's machine."""

import shutil

import pytest

import tokenmill
from tests.support.project import sentences


@pytest.mark.slow
def test_inputs_says_where_a_manifests_files_are_now(project, tmp_path):
    for name in ("x/a", "y/a"):
        project.write(f"data/{name}.jsonl", sentences(200, prefix=name))
    project.write("clean.py", "def fix(text):\n    return text.upper()")
    evaluation = {"path": project.write("evals/e.jsonl", sentences(200, prefix="x/a")[:20]), "ngram": 8}
    built = project.build({"a": {"path": "data", "map": "clean.py:fix"}}, shuffle=True, decontaminate=evaluation)
    theirs = shutil.move(project.folder, tmp_path / "theirs")
    manifest, keys = theirs / "out/manifest.json", {"output": tmp_path / "again", "direct": True, "allow_code": True}
    assert "--inputs" in project.error(tokenmill.build, manifest, **keys)
    again = tokenmill.build(manifest, inputs=theirs, cache=tmp_path / "cache", **keys)
    assert again["id"] == built.id and again["evaluations"][0]["dropped"]

    changed = theirs / "data/y/a.jsonl"
    changed.write_bytes(changed.read_bytes().replace(b"y/a7 ", b"y/b7 "))
    assert "y/a.jsonl has changed" in project.error(tokenmill.build, manifest, inputs=theirs, **keys)


def test_a_copied_recipe_says_whose_build_it_replaces(project):
    source = {"a": project.write("a.jsonl", sentences(300))}
    first = project.run(project.recipe(source, "first.yaml", validation="1k"))
    said = project.command(
        "build", project.recipe(source, "copy.yaml", validation="2k"), "--direct", "--overwrite"
    ).stdout
    for expected in (first.id, 'another recipe, "first"', "val.bin has changed"):
        assert expected in " ".join(said.split())


def test_every_source_that_runs_dry_is_named(project):
    sources = {name: {"path": project.write(f"{name}.jsonl", sentences(9)), "tokens": "1M"} for name in "ab"}
    message = project.error(project.build, sources)
    assert 'source "a" runs dry' in message and 'source "b" runs dry' in message
