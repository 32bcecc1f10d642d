"""Each doubtful build has its outcome: the right thing, a stop with the line to add, or news."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.hub import parquet
from tests.support.project import Project, sentences
from tokenmill.plan.warnings import NEWS as NEWS_CODES
from tokenmill.plan.warnings import STOPS as STOP_CODES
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
CHAT = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def case(files, says, source=None, settled=None, **keys):
    """`settled` holds the keys that settle it: the source's under "a", and the recipe's. By default, `accept`."""
    return files, says, {"path": next(iter(files)).partition("/")[0]} | (source or {}), settled, keys


def shards(*names):
    return {f"d/train-{name}.jsonl": [name] for name in names}


TURNS = {"t/tokenizer.json": json.dumps(NO_X | {"added_tokens": [BOS | {"id": 2, "content": "<|im_end|>"}]})}
STOPS = {
    "empty-rows another key": case(
        {"a.jsonl": ["one", *({"content": "x"},) * 999]}, ["999 of 1,000 rows", '"content"', "a.jsonl, line 2 (row 1)"]
    ),
    "eos": case(
        {"a.jsonl": ["a"], **TURNS},
        ["ends a chat's turns"],
        settled={"tokenizer": {"path": "t", "eos": 2}},
        tokenizer="t",
    ),
    "special-tokens": case(
        {"a.jsonl": [*TEXTS, *(f"{n} <| <|endoftext|>" for n in range(200))]},
        ["200 of 400 rows", '"<|endoftext|>"', "(row 200)", "separator"],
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
    "lost-text indents": case(
        {"a.jsonl": ["Hello", "if this:\n    that"]}, ["erases line breaks", "(row 1)"], tokenizer="google-t5/t5-small"
    ),
    "missing-shards": case(
        shards("00000-of-00003", "00002-of-00003"), ["1 of 3 shards missing: d/train-00001-of-00003.jsonl"]
    ),
    "missing-shards from one": case(shards("1-of-3", "3-of-3"), ["d/train-2-of-3.jsonl"]),
    "missing-shards two sets": case(shards("00000-of-00001", "00000-of-00002", "00001-of-00002"), ["two sets"]),
    "one-document": case({"a.txt": "word " * 300_000}, ["a.txt (1.5 MB) would be one document", "separator"]),
    "one-document with stories": case(
        {"a.txt": "One.<|endoftext|>Two."},
        ['Set separator: "<|endoftext|>"'],
        settled={"a": {"separator": "<|endoftext|>"}},
    ),
    "one-document uncut": case({"a.txt": "word " * 300_000}, ['"---" never occurs'], {"separator": "---"}),
    "unread-column": case(
        {"a.jsonl": [{"messages": CHAT, "images": ["cat.png"]}]},
        ['"images"'],
        {"messages": "messages"},
        tokenizer=INSTRUCT,
    ),
    "unread-column documents": case(
        {"a.jsonl": [{"messages": CHAT, "documents": [{"text": "A cat."}]}]},
        ['"documents"'],
        {"messages": "messages"},
        tokenizer=INSTRUCT,
    ),
}
NEWS = {
    "special-tokens": case({"a.jsonl": ["a", "<|endoftext|>"]}, ["1 of 2 rows"]),
    "empty-rows nulls": case(
        {"a.parquet": parquet({"text": ["one", *[None] * 999]})}, ["999 of 1,000 rows", "a.parquet, row 1"]
    ),
    "empty-stage": case(
        {"a.jsonl": ["123456789"]}, ["got nothing"], stages=[{"mix": {"a": 10}}, {"mix": {"a": "all"}}]
    ),
    "empty-column": case(
        {"a.jsonl": [{"question": "q", "answer": "a" * (n % 2)} for n in range(20)]},
        ["10 of 20 rows", '"answer"', "(row 0)"],
        {"text": ["question", "answer"]},
    ),
    "epochs": case({"a.jsonl": ["123456789"]}, ["5.0 times"], {"tokens": 50, "max_epochs": 5}),
}


@pytest.mark.parametrize("name", STOPS)
def test_a_stop_says_what_and_where_and_its_line_lifts_it(project, name):
    (files, says, source, settled, keys), code = STOPS[name], name.split()[0]
    for file, data in files.items():
        project.write(file, data)
    for _ in ("cold", "from the cache"):
        error = project.error(project.build, {"a": source}, **keys)
        assert all(expected in error for expected in (f"[{code}] ", *says)), error
    assert not list(project.folder.glob("out/*"))
    settled = dict(settled or {"a": {"accept": code}})
    assert not project.build({"a": source | settled.pop("a", {})}, **keys | settled).manifest["warnings"]


@pytest.mark.parametrize("name", NEWS)
def test_a_warning_says_what_and_where_and_accept_settles_it(project, name):
    (files, says, source, _, keys), code = NEWS[name], name.split()[0]
    for file, data in files.items():
        project.write(file, data)
    built = project.build({"a": source}, **keys)
    (warning,) = built.manifest["warnings"]
    assert all(expected in warning for expected in (f"[{code}] ", *says)), warning
    assert project.build({"a": source}, output="from-the-cache", **keys).manifest["warnings"] == [warning]
    assert warning in project.error(project.build, {"a": source}, {"strict": True}, output="strict", **keys)
    assert not list(project.folder.glob("strict/*"))
    quiet = project.build({"a": source | {"accept": code}}, {"strict": True}, **keys)
    assert (quiet.id, quiet.manifest["warnings"], quiet.up_to_date) == (built.id, [], False)


@pytest.mark.parametrize("packed", ["d", "d.zip", "d.tar"])
def test_held_out_files_and_scripts_beside_data_are_left_out_and_listed(project, packed):
    for name in ("train.jsonl", "test.jsonl", "Validation/0.jsonl"):
        project.write(f"d/{name}", [name])
    project.write("d/load.py", "pass")
    if packed != "d":
        shutil.make_archive(project.folder / "d", packed[2:], project.folder / "d")
    built = project.read(packed)
    assert built.texts() == ["train.jsonl"]
    assert sorted(built.sources["data"]["left_out"]) == [
        f"{packed}/{name}" for name in ("Validation/0.jsonl", "load.py", "test.jsonl")
    ]
    assert len(project.read(packed, accept="stray-files").texts()) == 4
    assert project.read(["d", "d/test.jsonl"]).texts() == ["train.jsonl", "test.jsonl"]
    checked = project.build(
        {"a": project.write("a.jsonl", ["test jsonl", "x"])}, decontaminate={"path": packed, "ngram": 2}
    )
    assert checked.texts() == ["x"]


def test_numbered_files_are_read_by_number(project):
    for number in (10, 2, 1):
        project.write(f"d/part-{number}.jsonl", [str(number)])
    assert project.read("d").texts() == ["1", "2", "10"]


def test_repeated_headers_and_white_space_are_dropped_and_counted(project):
    built = project.read("a.csv", 'id,text\n1,one\nid,text\n2," \n"\n3,text\n', where="id > 0")
    assert (built.texts(), built.sources["data"]["dropped"]) == (["one", "text"], {"empty": 1, "repeated_header": 1})


def test_documents_get_the_bos_and_the_eos_that_a_base_model_expects(project):
    sources, path = {"a": project.write("a.jsonl", ["a"])}, project.write("t.json", WITH_BOS)
    assert project.build(sources, tokenizer=path).tokens().tolist() == [257, 97, 256]
    without = project.build(sources, tokenizer={"path": path, "bos": False})
    assert without.tokens().tolist() == [97, 256]
    assert project.run(str(without.folder / "manifest.json")).id == without.id
    assert project.build(sources, tokenizer=INSTRUCT).manifest["special_ids"] == {"eos": 0, "bos": None}


def test_a_system_prompt_and_documents_beside_the_messages_are_read(project):
    template = (
        "{{ documents[0].text }}{% for m in messages %}|{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    )
    tokenizer = {
        "path": "bytes",
        "chat_template": project.write(
            "t.jinja", template.replace("documents[0].text", "documents[0].text if documents")
        ),
    }
    project.write(
        "a.jsonl", [{"messages": CHAT, "system": "Be brief.", "documents": [{"text": "<|endoftext|> x@corp.org"}]}]
    )
    (text,) = project.build(
        {"a": {"path": "a.jsonl", "messages": "messages", "redact": "email"}}, tokenizer=tokenizer
    ).texts()
    assert text.startswith("<|endoftext|> ") and text.endswith("|Be brief.|Hi.|Hello.") and "corp.org" not in text


def test_counts_that_look_like_weights_and_shares_that_whole_documents_skew(project):
    sizes = {"a": 139, "b": 499, "c": 359}
    sources = {name: project.write(f"{name}.jsonl", [name * size]) for name, size in sizes.items()}
    assert "Shares end in %" in project.error(project.build, sources, stages=[{"mix": {"a": 3, "b": 1, "c": 1}}])
    built = project.build(sources, stages=[{"tokens": 500, "mix": {"a": "20%", "b": "40%", "c": "40%"}}])
    (warning,) = built.manifest["warnings"]
    assert "a 20% asked and 14% delivered, b 40% asked and 50% delivered, c 40% asked and 36% delivered" in warning


def test_sources_that_cannot_be_validated_are_named(project):
    sources = {"web": project.write("web.jsonl", TEXTS), "few": project.write("few.jsonl", ["one"])}
    (few,) = project.build(sources, validation="10%").manifest["warnings"]
    assert few.startswith('[no-validation] source "few"')


@pytest.mark.slow
def test_a_warning_shows_in_the_plan_the_terminal_and_the_report_and_again_when_up_to_date(project):
    sources = dict.fromkeys(("a", "spare"), project.write("a.jsonl", ["one"]))
    recipe, wide = project.recipe(sources, stages=[{"mix": {"a": "all"}}]), {"COLUMNS": "500"}
    (warning,) = json.loads(project.command("plan", recipe, "--json").stdout)["warnings"]
    for _ in range(2):
        assert warning in project.command("build", recipe, "--direct", environment=wide).stdout
    assert "unused-source" in (project.folder / "out/report.html").read_text().partition("<h2>")[0]
    assert warning in project.command("build", recipe, "--strict", ok=False).stderr


def test_another_recipes_build_is_replaced_only_with_overwrite(project, tmp_path):
    first = project.build({"a": project.write("a.jsonl", ["one"])})
    other = project.recipe({"b": project.write("b.jsonl", ["two"])}, "other.yaml")
    assert "pass --overwrite" in project.error(project.run, other)
    assert first.texts() == ["one"]
    moved = Project(shutil.copytree(project.folder, tmp_path / "moved"))
    assert moved.build({"a": "b.jsonl"}).texts() == ["two"]
    assert project.run(other, overwrite=True).texts() == ["two"]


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
    from tokenmill.cli.start import write_demo

    assert not project.run(str(write_demo(project.folder, tokenizer)), cache=str(project.folder / "cache")).manifest[
        "warnings"
    ]


def test_accept_takes_only_codes_and_the_manual_lists_them_all(project):
    project.write("a.jsonl", ["one"])
    assert 'Did you mean "lost-text"' in project.error(project.read, "a.jsonl", accept="losttext")
    assert set(re.findall(r"(?m)^\| `\[([\w-]+)\]`", (ROOT / "docs/recipe.md").read_text())) == {
        *STOP_CODES,
        *NEWS_CODES,
    }
