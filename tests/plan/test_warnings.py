"""Builds that are legal and almost never meant. The key that a warning names settles it, with the same bytes."""

import json
import re
from pathlib import Path

import pytest

from tests.support.hub import parquet
from tests.support.project import sentences
from tokenmill.plan.warnings.warning import CODES
from tokenmill.tokenizer.resolve import bytes_tokenizer

ROOT = Path(__file__).parents[2]
TEXTS = sentences(200)
BYTES = json.loads(bytes_tokenizer())
BOS = BYTES["added_tokens"][0] | {"id": 257, "content": "<s>"}
TEMPLATE = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [257], "tokens": ["<s>"]}},
}
WITH_BOS = json.dumps(BYTES | {"added_tokens": [*BYTES["added_tokens"], BOS], "post_processor": TEMPLATE})
NO_X = {
    "version": "1.0",
    "added_tokens": [BOS | {"id": 2, "content": "</s>"}],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []},
}
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def case(files, says, source=None, settled=None, **keys):
    """`settled` holds the keys that settle it: the source's under "a", and the recipe's. By default, `accept`."""
    return files, says, {"path": next(iter(files)).partition("/")[0]} | (source or {}), settled, keys


def shards(*names):
    return {f"d/train-{name}.jsonl": [name] for name in names}


CASES = {
    "empty-rows another key": case(
        {"a.jsonl": ["one", *({"content": "x"},) * 999]}, ["999 of 1,000 rows", '"content"', "a.jsonl, line 2 (row 1)"]
    ),
    "empty-rows nulls": case(
        {"a.parquet": parquet({"text": ["one", *[None] * 999]})}, ["999 of 1,000 rows", "a.parquet, row 1"]
    ),
    "stray-files": case(
        {"d/train.jsonl": ["a"], "d/test.jsonl": ["b"], "d/load.py": "pass"},
        ["1 held-out file (d/test.jsonl)", "1 script (d/load.py)", "give path a glob"],
        settled={"a": {"path": ["d/load.py", "d/test.jsonl", "d/train.jsonl"]}},
    ),
    "stray-files folders": case({"d/train/0.txt": "a", "d/Validation/0.txt": "b"}, ["d/Validation/0.txt"]),
    "bos": case(
        {"a.jsonl": ["a"], "t.json": WITH_BOS},
        ['bos: "<s>", or bos: false'],
        settled={"tokenizer": {"path": "t.json", "bos": False}},
        tokenizer="t.json",
    ),
    "eos": case(
        {"a.jsonl": ["a"]},
        ['eos: "<|endoftext|>"'],
        settled={"tokenizer": {"path": INSTRUCT, "eos": 2}},
        tokenizer=INSTRUCT,
    ),
    "special-tokens": case(
        {"a.jsonl": [*TEXTS, *(f"{n} <| <|endoftext|>" for n in range(7))]},
        ["7 of 207 rows", '"<|endoftext|>"', "(row 200)", "separator"],
        settled={"a": {"special_tokens": "text"}},
    ),
    "unknown-tokens": case(
        {"a.jsonl": ["Hello", "日本語の文章です"]},
        ['source "a": 1 of 3 tokens (33.3%)', "(row 1)"],
        tokenizer="google-t5/t5-small",
    ),
    "lost-text": case(
        {"a.jsonl": ["a b", "a XYZ b"], "t.json": json.dumps(NO_X)}, ["about 30%", '"X"', "(row 1)"], tokenizer="t.json"
    ),
    "missing-shards": case(
        shards("00000-of-00003", "00002-of-00003"), ["1 of 3 shards missing: d/train-00001-of-00003.jsonl"]
    ),
    "missing-shards from one": case(shards("1-of-3", "3-of-3"), ["d/train-2-of-3.jsonl"]),
    "missing-shards two sets": case(shards("00000-of-00001", "00000-of-00002", "00001-of-00002"), ["two sets"]),
    "repeated-header": case({"a.csv": "id,text\n1,one\nid,text\n2,two\n"}, ["1 of 3 rows", "a.csv, row 1", "where: "]),
    "file-order": case(
        {f"d/part-{n}.jsonl": [str(n)] for n in (1, 2, 10)},
        ["d/part-1.jsonl, d/part-10.jsonl, d/part-2.jsonl", "list of paths"],
        settled={"a": {"path": [f"d/part-{n}.jsonl" for n in (1, 10, 2)]}},
    ),
    "empty-stage": case(
        {"a.jsonl": ["123456789"]}, ["got nothing"], stages=[{"mix": {"a": 10}}, {"mix": {"a": "all"}}]
    ),
    "one-document": case({"a.txt": "word " * 300_000}, ["a.txt (1.5 MB) is one document", "separator"]),
    "empty-column": case(
        {"a.jsonl": [{"question": "q", "answer": "a" * (n % 2)} for n in range(20)]},
        ["10 of 20 rows", '"answer"', "(row 0)"],
        {"text": ["question", "answer"]},
    ),
    "white-space": case({"a.jsonl": ["one", *[" \n"] * 9]}, ["9 of 10 rows", "(row 1)"]),
    "epochs": case({"a.jsonl": ["123456789"]}, ["5.0 times"], {"tokens": 50, "max_epochs": 5}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_warning_says_what_and_where_and_its_key_settles_it(project, name):
    (files, says, source, settled, keys), code = CASES[name], name.split()[0]
    for file, data in files.items():
        project.write(file, data)
    built = project.build({"a": source}, **keys)
    (warning,) = built.manifest["warnings"]
    assert warning.startswith(f"[{code}] ")
    for expected in says:
        assert expected in warning
    assert project.build({"a": source}, output="from-the-cache", **keys).manifest["warnings"] == [warning]
    assert warning in project.error(project.build, {"a": source}, {"strict": True}, output="strict", **keys)
    assert not list(project.folder.glob("strict/*"))

    settled = dict(settled or {"a": {"accept": code}})
    quiet = project.build({"a": source | settled.pop("a", {})}, {"strict": True}, **keys | settled)
    assert (quiet.id, quiet.manifest["warnings"], quiet.up_to_date) == (built.id, [], False)


def test_the_where_that_a_warning_gives_drops_the_repeated_headers(project):
    (warning,) = project.read("a.csv", "id,text\n1,one\nid,text\n2,two\n").manifest["warnings"]
    built = project.read("a.csv", where=json.loads(re.search(r'where: (".*")', warning)[1]))
    assert (built.texts(), built.manifest["warnings"]) == (["one", "two"], [])


def test_counts_that_look_like_weights_and_shares_that_whole_documents_skew(project):
    sizes = {"a": 139, "b": 499, "c": 359}
    sources = {name: project.write(f"{name}.jsonl", [name * size]) for name, size in sizes.items()}
    counts = project.build(sources, stages=[{"mix": {"a": 3, "b": 1, "c": 1}}], accept="shares")
    assert "[counts]" in counts.manifest["warnings"][0] and "Shares end in %" in counts.manifest["warnings"][0]
    (warning,) = project.build(sources, stages=[{"tokens": 500, "mix": {"a": "20%", "b": "40%", "c": "40%"}}]).manifest[
        "warnings"
    ]
    assert "a 20% asked and 14% delivered, b 40% asked and 50% delivered, c 40% asked and 36% delivered" in warning


def test_sources_that_cannot_be_validated_are_named(project):
    sources = {"web": project.write("web.jsonl", TEXTS), "few": project.write("few.jsonl", ["one"])}
    sources["book"] = project.write("book.txt", "\n\n".join(TEXTS))
    few, book = project.build(sources, validation="10%").manifest["warnings"]
    assert few.startswith('[no-validation] source "few"')
    assert book.startswith('[one-document] source "book"')


def test_a_warning_shows_in_the_plan_the_terminal_and_the_report_and_again_when_up_to_date(project):
    for name in ("d/train.jsonl", "d/test.jsonl"):
        project.write(name, [name])
    recipe, wide = project.recipe({"a": "d"}), {"COLUMNS": "500"}
    (warning,) = json.loads(project.command("plan", recipe, "--json").stdout)["warnings"]
    for _ in range(2):
        assert warning in project.command("build", recipe, "--direct", environment=wide).stdout
    assert "d/test.jsonl" in (project.folder / "out/report.html").read_text().partition("<h2>")[0]
    assert warning in project.command("build", recipe, "--strict", ok=False).stderr


def test_uint32_is_settled_by_writing_it_out(project):
    vocab = {"a": 0, "b": 70_000, "<unk>": 1}
    definition = NO_X | {"model": {"type": "WordLevel", "vocab": vocab | {"</s>": 2}, "unk_token": "<unk>"}}
    sources, tokenizer = {"a": project.write("a.jsonl", ["a b"])}, project.write("t.json", json.dumps(definition))
    assert "dtype: uint32" in project.build(sources, tokenizer=tokenizer).manifest["warnings"][0]
    assert not project.build(sources, {"strict": True}, tokenizer=tokenizer, dtype="uint32").manifest["warnings"]


def test_sound_builds_are_quiet(project):
    for name in ("repo/train.py", "repo/tests/test_train.py", "repo/run.sh", "repo/README.md", "repo/package.json"):
        project.write(name, "text of some length\n")
    project.write("web/latest-contest.jsonl", [*TEXTS, "", " ", "it ends with <|endoftext|>"])
    for name, rows in shards("0-of-2", "1-of-2").items():
        project.write(name, rows)
    sources = {"code": {"path": "repo", "format": "text"}, "web": "web", "shards": "d"}
    assert not project.build(sources).manifest["warnings"]


@pytest.mark.parametrize("tokenizer", ["openai-community/gpt2", "bytes"])
def test_the_demo_is_quiet(project, tokenizer):
    from tokenmill.cli.demo import write_demo

    assert not project.run(str(write_demo(project.folder, tokenizer)), cache=str(project.folder / "cache")).manifest[
        "warnings"
    ]


def test_accept_takes_only_codes_and_the_manual_lists_them_all(project):
    project.write("a.jsonl", ["one"])
    assert 'Did you mean "white-space"' in project.error(project.read, "a.jsonl", accept="whitespace")
    assert set(re.findall(r"(?m)^\| `\[([\w-]+)\]`", (ROOT / "docs/recipe.md").read_text())) == set(CODES)
