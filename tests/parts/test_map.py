"""`map`: the user's own function."""

import json

import pytest

import tokenmill
from tests.support.project import sentences
from tokenmill.run import resources

CODE = """import re

def helper(text):
    return 1 / (len(text) - 4)

def fix(text):
    return None if text.startswith("1") else re.sub("[aeiou]", "é", text)  # SECRET-IN-THE-CODE

def divide(text):
    return str(helper(text))

def count(text):
    return len(text)

def two(text, other):
    return text
"""
TEXTS = sentences(300)
FIXED = [text.translate(dict.fromkeys(b"aeiou", "é")) for text in TEXTS if not text.startswith("1")]


@pytest.fixture
def source(project):
    project.write("clean.py", CODE)
    project.write("d/a.jsonl", TEXTS[:150])
    project.write("d/b.jsonl", TEXTS[150:])
    return {"path": "d", "map": "clean.py:fix"}


def test_it_changes_and_drops_texts_on_threads_and_processes_and_its_file_is_in_the_key(project, source, monkeypatch):
    built = project.build({"a": source})
    assert built.texts() == FIXED
    assert built.sources["a"]["dropped"] == {"map": len(TEXTS) - len(FIXED)}
    assert built.sources["a"]["examples"]["map"][0]["text"] == TEXTS[1]
    assert "SECRET" not in json.dumps(built.manifest)
    assert project.build({"a": source}).up_to_date

    project.write("clean.py", CODE.replace("é", "ü"))
    monkeypatch.setattr(resources, "PROCESS_BYTES", 0)
    monkeypatch.setattr("tokenmill.parts.tokenize.unit_slices", None)  # so that this process can read no unit
    assert project.build({"a": source}, {"workers": 2}).texts() == [text.replace("é", "ü") for text in FIXED]


def test_a_fault_in_it_names_the_source_the_row_and_the_users_line(project, source):
    project.write("e.jsonl", ["one", "three", "four"])
    message = project.error(project.build, {"a": {"path": "e.jsonl", "map": "clean.py:divide", "on_bad_row": "skip"}})
    for expected in ('source "a"', "e.jsonl, line 3", "ZeroDivisionError", "clean.py, line 4: return 1 / (len"):
        assert expected in message
    assert "type int" in project.error(project.build, {"a": source | {"map": "clean.py:count"}})


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ("clean.py:fx", '"fix"'),
        ("clean.py", "clean.py:fix"),
        ("other.py:fix", "cannot read"),
        ("clean.py:two", "one argument"),
        ("broken.py:fix", "SyntaxError"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_plan_time(project, source, named, expected):
    project.write("broken.py", "def fix(text:\n")
    assert expected in project.error(project.build, {"a": source | {"map": named}})
    assert not list(project.folder.glob("cache/parts/*/*"))


@pytest.mark.slow
def test_a_manifest_or_a_recipe_from_a_url_runs_no_code_unless_it_is_allowed(project, source, hub):
    ran = project.folder / "ran"
    project.write("clean.py", f"open({str(ran)!r}, 'w').close()\n{CODE}")
    built = project.build({"a": source})
    ran.unlink()
    places = {"output": project.folder / "again", "cache": project.folder / "cold", "direct": True}
    hub.files["clean.py"] = (project.folder / "clean.py").read_bytes()
    remote = {"tokenizer": "bytes", "shuffle": False, "validation": 0}
    remote["sources"] = {"a": source | {"path": str(project.folder / "d")}}
    hub.files["r.yaml"] = json.dumps(remote).encode()
    recipes = built.folder / "manifest.json", f"{hub.url}/files/r.yaml"
    for recipe in recipes:
        assert "--allow-code" in project.error(tokenmill.build, recipe, **places)
    assert not ran.exists()
    assert [tokenmill.build(each, allow_code=True, overwrite=True, **places)["id"] for each in recipes] == [
        built.id
    ] * 2
    project.write("clean.py", CODE + "\n")
    assert "clean.py has changed" in project.error(tokenmill.build, recipes[0], allow_code=True, **places)


def test_redaction_follows_it_and_reaches_the_examples_of_dropped_rows(project):
    project.write("add.py", "def add(text):\n    return None if 'drop' in text else text + ' bob@mail.org'")
    rows = project.write("a.jsonl", ["keep", "drop ann@mail.org"])
    built = project.build({"a": {"path": rows, "map": "add.py:add", "redact": "email"}})
    assert built.texts()[0].startswith("keep ") and "mail.org" not in built.texts()[0] + json.dumps(built.manifest)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "file"),
    [
        ("import rules\ndef fix(text): return rules.WORD", "rules.py"),
        ("def fix(text):\n    from own.rules import WORD\n    return WORD", "own/rules.py"),
        ("from pack import WORD\ndef fix(text): return WORD", "pack/inner.py"),
        ("import importlib\ndef fix(text): return importlib.import_module('rules').WORD", "rules.py"),
        (
            "from pathlib import Path\ndef fix(text): return Path(__file__).with_suffix('.txt').read_text()[8:-1]",
            "clean.txt",
        ),
    ],
)
def test_an_edit_to_what_a_map_uses_builds_again(project, code, file):
    project.write("a.jsonl", ["text"])
    project.write("pack/__init__.py", "from .inner import WORD")
    project.write("clean.py", code)
    for word in ("one", "two"):
        project.write(file, f"WORD = '{word}'")
        assert project.read("a.jsonl", map="clean.py:fix").texts() == [word]
    assert project.run(str(project.folder / "recipe.yaml")).up_to_date


def test_a_new_version_of_a_library_builds_again(project, tmp_path, monkeypatch):
    project.write("a.jsonl", ["text"])
    project.write("clean.py", "import tidy_words\ndef fix(text): return text")
    (info := tmp_path / "site/tidy_words-1.dist-info").mkdir(parents=True)
    (info.parent / "tidy_words.py").touch()
    monkeypatch.syspath_prepend(info.parent)
    for version, up_to_date in ((1, False), (1, True), (2, False)):
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tidy_words\nVersion: {version}\n")
        assert project.read("a.jsonl", map="clean.py:fix").up_to_date == up_to_date


def test_two_maps_with_the_same_text_keep_their_own_modules(project):
    project.write("a.jsonl", ["text"])
    for name in ("a", "b"):
        project.write(f"{name}/clean.py", "def fix(text):\n    import rules\n    return rules.WORD")
        project.write(f"{name}/rules.py", f"WORD = '{name}'")
    assert project.build({name: {"path": "a.jsonl", "map": f"{name}/clean.py:fix"} for name in "ab"}).texts() == [
        "a",
        "b",
    ]
