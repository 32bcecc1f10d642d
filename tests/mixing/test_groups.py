"""`split_by`, and the columns that a file's path gives."""

import random
from collections import defaultdict

import pytest
import yaml

from tests.support.hub import parquet
from tests.support.project import sentences
from tokenmill.audit.verify import verify


def repositories(seed, count=1200):
    chance = random.Random(seed)
    return [{"text": text, "repo": f"r{int(chance.random() ** 2 * 60)}"} for text in sentences(count, seed)]


def groups_by_split(built, rows):
    repo = {row["text"]: row["repo"] for row in rows}
    return {split: {repo[text] for text in built.texts(split)} for split in built.manifest["splits"]}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("validation", "test"), [("10%", "10%"), (5000, 3000), (5000, "10%")])
def test_no_group_is_in_two_splits(project, seed, validation, test):
    rows = repositories(seed)
    project.write("a.jsonl", rows[:700])
    project.write("b.parquet", parquet({key: [row[key] for row in rows[700:]] for key in rows[0]}))
    sources = {name: {"path": name, "split_by": "repo"} for name in ("a.jsonl", "b.parquet")}
    built = project.build(sources, shuffle=True, seed=seed, validation=validation, test=test)
    found = groups_by_split(built, rows)
    assert sum(map(len, found.values())) == len(set().union(*found.values())) and all(found.values())
    assert len(found["train"]) >= 35
    if validation == 5000:
        assert 5000 <= len(built.tokens("val")) < 5600
    assert not verify(str(built.folder)).warnings


def test_a_count_takes_the_same_groups_at_any_budget_and_nothing_is_tokenized_again(project, small_units):
    rows = sorted(repositories(0, 4000), key=lambda row: row["repo"])
    project.build({"a": project.write("a.jsonl", rows)}, shuffle=True)
    source = {"path": "a.jsonl", "split_by": "repo"}
    builds = [
        project.build({"a": source | {"tokens": tokens}}, shuffle=True, validation=3000, output=f"o{tokens}")
        for tokens in (2000, 200_000, "all")
    ]
    assert len({each.data("val") for each in builds}) == 1 and not any(each.tokenized for each in builds)
    assert all(not (found := groups_by_split(each, rows))["val"] & found["train"] for each in builds)


def test_a_text_that_two_groups_share_is_in_one_split_and_rows_with_no_value_stand_alone(project):
    rows = [{"text": "the licence", "repo": number} for number in range(40)]
    rows += [{"text": text, "repo": None} for text in sentences(200)]
    built = project.build({"a": {"path": project.write("a.jsonl", rows), "split_by": "repo"}}, validation="50%")
    assert not set(built.texts()) & set(built.texts("val"))
    assert 70 < len(set(built.texts("val"))) < 130


@pytest.mark.parametrize("key", ["splits_from", "after"])
def test_new_files_of_a_held_out_group_stay_out_of_later_builds(project, key):
    rows, new = repositories(1), repositories(2)
    first = project.build({"a": {"path": project.write("a.jsonl", rows), "split_by": "repo"}}, validation="20%")
    held, source = groups_by_split(first, rows)["val"], {"path": project.write("b.jsonl", new), "split_by": "repo"}
    keys = {"validation": None, "seed": 5}
    later = project.build({"renamed": source}, output="second", **keys, **{key: "out"})
    assert later.texts() == [row["text"] for row in new if row["repo"] not in held]
    assert project.build({"again": source}, output="third", splits_from="second", **keys).texts() == later.texts()
    assert "Set split_by: repo" in project.error(project.build, {"a": "b.jsonl"}, output="x", **keys, **{key: "out"})


def test_groups_cannot_follow_a_build_that_had_none(project):
    project.build({"a": project.write("a.jsonl", repositories(1))}, validation="20%")
    sources, keys = {"a": {"path": "a.jsonl", "split_by": "repo"}}, {"validation": None, "splits_from": "out"}
    assert "was split without the split_by" in project.error(project.build, sources, output="b", **keys)


@pytest.mark.slow
def test_a_folder_of_repositories_builds_by_its_first_folders(project):
    for number, text in enumerate(sentences(150)):
        project.write(f"code/r{number % 30}/src/{number}.js", text)
    for number in range(30):
        project.write(f"code/r{number}/.git/HEAD", "ref")
        project.write(f"code/r{number}/package.json", '{"name": "a", "description": "' + "long " * 400 + '"}')
    project.write("code/r0/test/cases.csv", "a,b\n1,2\n")
    project.command("init", "code", "--tokenizer", "bytes")
    assert yaml.safe_load((project.folder / "recipe.yaml").read_text())["sources"]["code"]["split_by"] == "folder"
    built, splits = project.build({"a": {"path": "code", "split_by": "folder"}}, validation="30%"), defaultdict(set)
    for split in ("train", "val"):
        for origin in built.origins(split):
            splits[origin["file"].split("/")[1]].add(split)
    assert sorted(map(len, splits.values())) == [1] * 30 and len(built.origins("val")) >= 15
    assert len(built.sources["a"]["left_out"]) == 31


def test_init_sets_split_by_for_a_column_of_repositories(project):
    project.write("a.jsonl", [{"content": row["text"], "max_stars_repo_name": row["repo"]} for row in repositories(0)])
    project.command("init", "a.jsonl", "--tokenizer", "bytes")
    assert "split_by: max_stars_repo_name" in (project.folder / "recipe.yaml").read_text()


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_a_map_takes_columns_and_the_file_by_name(project, name):
    data = {
        "a.jsonl": [{"text": "one", "path": "x.py"}, {"text": "two", "path": "y.py"}],
        "a.parquet": parquet({"text": ["one", "two"], "path": ["x.py", "y.py"]}),
        "a.csv": "text,Path\none,x.py\ntwo,y.py\n",
    }
    project.write("m.py", "def fix(text, file, path):\n    return f'{file} {path} {text}'\n")
    keys = {"function": "m.py:fix", "columns": ["path", "file"]}
    assert project.read(name, data[name], map=keys).texts() == [f"{name} x.py one", f"{name} y.py two"]
    assert "and then path by name" in project.error(project.read, name, map=keys | {"columns": "path"})
