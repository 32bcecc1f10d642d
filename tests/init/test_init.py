"""`tokenmill init`: what it writes must build, as it stands and with no warning."""

import gzip
import json
import random
import zipfile
from pathlib import Path

import pytest
import yaml

from tests.support.hub import card, parquet
from tests.support.project import jsonl, sentences
from tokenmill import api
from tokenmill.init import start
from tokenmill.init.start import write_recipe
from tokenmill.train_tokenizer.trainer import tokenizer_files

TEXTS = sentences(60, words=(10, 30))
CHAT = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "Hello."}]


@pytest.fixture(autouse=True)
def in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.folder)


def build(recipe, options):
    return api.run(recipe, options, direct=True)


def drafted(*inputs, to="recipe.yaml", tokenizer="bytes"):
    text = write_recipe(inputs, to, tokenizer, build, lambda doing: None)
    assert Path(to).read_text() == text
    return text, yaml.safe_load(text)


def built_texts(project, to="recipe.yaml"):
    built = project.run(to, strict=True)
    return sorted(text for split in built.manifest["splits"] for text in built.texts(split))


def test_the_command(project):
    project.write("data/train.jsonl", [{"id": str(n), "body": text} for n, text in enumerate(TEXTS)])
    project.write("data/test.jsonl", [{"id": "0", "body": "held out"}])
    project.write("data/load.py", "print(1)")
    shown = project.command("init", "data", "--tokenizer", "bytes").stdout
    text = Path("recipe.yaml").read_text()
    assert text in shown and "tokenmill build recipe.yaml" in shown
    assert yaml.safe_load(text)["sources"] == {"data": {"path": "data/train.jsonl", "text": "body"}}
    assert f"about {sum(len(each) + 1 for each in TEXTS) / 1000:.3g}k tokens" in text and "data/test.jsonl" in text
    assert sorted(each.name for each in project.folder.iterdir()) == ["data", "recipe.yaml"]
    assert built_texts(project) == sorted(TEXTS)
    assert "already exists" in project.error(drafted, "data") and Path("recipe.yaml").read_text() == text


@pytest.mark.parametrize("to", ["a b/c/mix.yaml", "data/mix.yaml", "data/more/{x}.yaml"])
def test_wherever_the_recipe_lies(project, to):
    project.write("data/a.txt", "one")
    project.write("data/more/b.md", "two")
    project.write("data/more/c.md", "three")
    drafted("data", to=to)
    assert built_texts(project, to) == ["one", "three", "two"]


def test_a_second_recipe_reads_neither_the_first_nor_its_build(project):
    project.write("a.txt", "one")
    drafted(".")
    built_texts(project)
    _, recipe = drafted(".", to="recipe.yml")
    assert recipe["output"] == "out/recipe_2" and built_texts(project, "recipe.yml") == ["one"]


@pytest.mark.parametrize("name", ["no", "~", "data [v2]", "a: b #c", "*", "007", "é 'x\" {y}, \\z", "a\nb: c"])
def test_awkward_names(project, name):
    for leaf in (f"train {name} 1.jsonl", f"train {name} 2.jsonl", "test.jsonl"):
        project.write(f"{name}/{leaf}", [{name: leaf * 9, f"x{name}": "label"}])
    text, recipe = drafted(f"./{name}")
    (source,) = recipe["sources"].values()
    assert source["text"] == name and "Other columns" in text
    assert built_texts(project) == [f"train {name} {n}.jsonl" * 9 for n in (1, 2)]


def test_random_folders_give_exactly_their_training_files(project):
    chance = random.Random(0)
    for number in range(6):
        wanted = []
        for n in range(12):
            folder, stem = (
                chance.choice(["", "a/", "a/b/", "c[1]/"]),
                chance.choice(["train-", "part", "test-", "val_"]),
            )
            name = f"d{number}/{folder}{stem}{n}" + chance.choice([".jsonl", ".jsonl.gz"])
            project.write(name, (gzip.compress if name.endswith("gz") else bytes)(jsonl([name])))
            wanted += [name] * stem.startswith(("train", "part"))
        project.write(f"d{number}/a/README.md", "notes")
        drafted(f"d{number}", to=f"{number}.yaml")
        assert built_texts(project, f"{number}.yaml") == sorted(wanted)


def test_a_mixed_folder_gets_a_source_for_each_way_of_reading(project):
    project.write("d/a.jsonl", TEXTS[:10])
    project.write("d/b.parquet", parquet({"content": TEXTS[10:20]}))
    project.write("d/c.txt", TEXTS[20])
    project.write("d/news.csv", "Export\n\nid;Story;tag\n" + "".join(f"1;{text};x\n" for text in TEXTS[21:40]))
    project.write("d/dump.json", json.dumps({"about": "a dump", "data": [{"text": each} for each in TEXTS[40:50]]}))
    project.write("d/wide.tsv", ("id\tbody\n" + "".join(f"1\t{text}\n" for text in TEXTS[50:])).encode("utf-16"))
    project.write("d/settings.json", '{"name": "x", "size": 3}')
    project.write("d/labels.csv", "id,label\n1,cat\n")
    text, recipe = drafted("d")
    assert len(recipe["sources"]) == 4 and "d/labels.csv, d/settings.json" in text
    assert built_texts(project) == sorted(TEXTS)


def test_what_the_shell_made_of_a_glob(project):
    names = [project.write(f"d/part-{n}.jsonl", [TEXTS[n]]) for n in range(6)]
    names += [project.write("d/README.md", "notes"), project.write("d/test.jsonl", ["held"])]
    assert drafted(*names)[1]["sources"] == {"part": {"path": "d/part-*.jsonl", "text": "text"}}
    assert drafted(*names[:5], to="b.yaml")[1]["sources"]["part"]["path"] == names[:5]
    assert list(drafted("d/test.jsonl", to="c.yaml")[1]["sources"]) == ["test"]


def test_validation_fits_the_size(project):
    project.write("tiny.txt", "a")
    project.write("a/small.jsonl", TEXTS)
    project.write("b/small.jsonl", sentences(4000, 1, (1, 2)))
    assert drafted("tiny.txt", to="1.yaml")[1]["validation"] == 0
    assert list(drafted("tiny.txt", "a/small.jsonl", "b/small.jsonl", to="2.yaml")[1]["validation"]) == [
        "small",
        "small_2",
    ]
    assert "validation" not in drafted("b/*.jsonl", to="3.yaml")[1]
    assert [len(built_texts(project, f"{n}.yaml")) for n in (1, 2, 3)] == [1, 4061, 4000]


def test_what_a_trial_shows_is_settled_and_said(project):
    project.write("stories.txt", "one<|endoftext|>two")
    project.write("spelled.jsonl", ["a <|endoftext|> b"])
    project.write("joined.csv", "id,text\n1,three\nid,text\n2,four\n")
    project.write("broken.jsonl", jsonl(["five"]) + b"oops\n")
    project.write("s/a-00000-of-00002.jsonl", ["six"])
    text, _ = drafted("stories.txt", "spelled.jsonl", "joined.csv", "broken.jsonl", "s")
    assert "broken.jsonl, line 2" in text and "a-00001-of-00002" in text
    assert built_texts(project) == ["a <|endoftext|> b", "five", "four", "one", "six", "three", "two"]


def test_a_large_input_is_sampled(project, monkeypatch):
    monkeypatch.setattr(start, "WHOLE_BYTES", 1000)
    project.write("book.txt", book := "\n\n".join(sentences(9000, words=(15, 25))))
    text, recipe = drafted("book.txt")
    assert recipe["sources"]["book"]["separator"] == "\n\n"
    assert float(text.partition("# about ")[2].partition("M tokens")[0]) == pytest.approx(len(book) / 1e6, rel=0.05)
    assert len(built_texts(project)) == 9000


def test_names_that_tell_no_format(project):
    for split in ("train", "valid", "test"):
        project.write(f"wiki/wiki.{split}.raw", f"{split} text")
    project.write("wiki/README.md", "notes")
    project.write("dump", [{"body": "a row"}])
    text, recipe = drafted("wiki", "dump")
    assert [each["format"] for each in recipe["sources"].values()] == ["text", "json"] and "wiki.valid.raw" in text
    assert built_texts(project) == ["a row", "train text"]


def test_what_is_not_read_or_cannot_be_left_out_is_said(project):
    project.write("d/book.txt", "word " * 20_000)
    project.write("d/scan.pdf", b"%PDF")
    project.write("lists.jsonl", [{"title": "A title", "paragraphs": TEXTS[:3]}])
    with zipfile.ZipFile("train.zip", "w") as archive:
        archive.writestr("x/train.jsonl", jsonl(["one"]))
        archive.writestr("x/test.jsonl", jsonl(["two"]))
    said = " ".join(drafted("d", "lists.jsonl", "train.zip")[0].replace("#", "").split())
    for words in (
        "is read: d/scan.pdf",
        "It is one document",
        "text in paragraphs",
    ):
        assert words in said
    assert "two" not in built_texts(project)


def test_instructions_keep_their_input(project):
    project.write("a.json", json.dumps([{"instruction": "Add.", "input": "1 2", "output": "3, it is"}]))
    drafted("a.json")
    assert built_texts(project) == ["Add.\n\n1 2\n\n3, it is"]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("missing.jsonl", None, "does not exist"),
        ("a.csv", "x,y\n1,2\n", "no column of text. Its columns: x, y"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", json.dumps(CHAT) + "\n", "not a JSON object"),
        ("a.txt", "é".encode("cp1252"), "Set encoding"),
        ("a.txt", "é".encode("cp1252"), "    path: a.txt"),
        ("a.csv", "".join(f"1,{text * 3}\n" for text in TEXTS[:3]), "no header"),
        ("a.pdf", b"%PDF-1.4", "Extract their text"),
        ("a.jsonl", [{"prompt": CHAT[:1], "completion": CHAT[1:]}], "has no chat template"),
    ],
)
def test_no_recipe_is_written_that_would_not_build(project, name, data, words):
    if data is not None:
        project.write(name, data)
    assert words in project.error(drafted, name) and not Path("recipe.yaml").exists()


def test_the_default_tokenizer_and_what_stands_in_for_it(project, monkeypatch, gpt2):
    project.write("a.jsonl", ["hello world"])
    text, recipe = drafted("a.jsonl", tokenizer=None)
    assert recipe["tokenizer"] == "openai-community/gpt2" and "about 3 tokens" in text
    monkeypatch.setattr(start, "TEXT_TOKENIZER", "./absent/tokenizer.json")
    text, recipe = drafted("a.jsonl", to="b.yaml", tokenizer=None)
    assert recipe["tokenizer"] == "bytes" and "could not be downloaded" in text


def test_hub_datasets(project, hub, tmp_path, monkeypatch):
    hub.serve_this_process(tmp_path, monkeypatch)
    splits = {"test_sft": "test.parquet", "train_sft": "en.parquet"}
    files = {f"{name}.parquet": parquet({"story": [f"{name} story"]}) for name in ("de", "en", "test")}
    hub.push("o/tales", {"README.md": card(de={"train": "de.parquet"}, en=splits), **files})
    hub.push("o/lines", {"train.txt": b"one\ntwo\n"})
    text, recipe = drafted("o/tales", "hf://datasets/o/lines")
    assert recipe["sources"]["tales"] == {"hub": "o/tales", "config": "en", "split": "train_sft", "text": "story"}
    assert "Other configs: de." in text and "test_sft" in text
    assert built_texts(project) == ["en story", "one", "two"]
    assert "o/absent is no file or folder here" in project.error(drafted, "o/absent", to="b.yaml")


def test_conversations_and_pairs_in_a_folder_and_on_the_hub(project, hub, tmp_path, monkeypatch):
    project.write("tok/tokenizer.json", tokenizer_files([], ["<|endoftext|>", "<|end|>"])["tokenizer.json"])
    project.write("tok/tokenizer_config.json", '{"eos_token": "<|endoftext|>"}')
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    project.write("tok/chat_template.jinja", turns + "{% if add_generation_prompt %}assistant:{% endif %}")
    project.write("d/chat.json", json.dumps([{"id": 1, "conversations": CHAT}]))
    project.write("d/qa.csv", "Question;Answer\nWhy?;Because.\n")
    hub.serve_this_process(tmp_path, monkeypatch)
    rows = parquet({"prompt": ["hi"], "messages": [[*CHAT, *CHAT]]})
    splits = {"train_sft": "a.parquet", "test_sft": "b.parquet"}
    hub.push("o/sft", {"README.md": card(default=splits), "a.parquet": rows, "b.parquet": rows})
    hub.push("o/sums", {"data/train.jsonl.gz": gzip.compress(jsonl([{"problem": "1+1", "solution": "2 in all"}]))})
    assert drafted("d", "o/sft", "o/sums", tokenizer="tok")[1]["sources"] == {
        "d_chat": {"path": "d/chat.json", "messages": "conversations"},
        "d_qa": {"path": "d/qa.csv", "user": "Question", "assistant": "Answer"},
        "sft": {"hub": "o/sft", "split": "train_sft", "messages": "messages"},
        "sums": {"hub": "o/sums", "user": "problem", "assistant": "solution"},
    }
    chat = [*b"user:hi", 257, *b"assistant:Hello.", 257]
    expected = [chat, [*b"user:Why?", 257, *b"assistant:Because.", 257], chat * 2]
    expected.append([*b"user:1+1", 257, *b"assistant:2 in all", 257])
    documents = project.run("recipe.yaml", strict=True).documents()
    assert [each.tolist() for each in documents] == [[*each, 256] for each in expected]


@pytest.mark.parametrize(
    "other", [{"accepted": "in May", "rejected": "in April"}, {"mail": {"from": "ann", "text": "Hi."}}]
)
def test_columns_that_only_look_like_replies_leave_the_text_alone(project, other):
    project.write("a.jsonl", [{"text": text, **other} for text in TEXTS])
    drafted("a.jsonl")
    assert built_texts(project) == sorted(TEXTS)
