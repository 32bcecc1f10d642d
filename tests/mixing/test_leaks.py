"""No held-out or served document is trained on, whatever is done to its text or to its source's name."""

import random
import re
import shutil

import pytest

from tests.support.project import sentences

MAPS = """
def spaces(text):
    return text.replace(" ", "  ")
def upper(text):
    return text.upper()
def ending(text):
    return text + " and so on"
def number(text):
    return text.split()[0][:-1]
"""
TEMPLATE = (
    "A default system prompt of quite a few words, which every conversation has.\n{% for m in messages %}"
    "<|{{ m.role }}|>{% generation %}{{ m.content }}<|endoftext|>{% endgeneration %}{% endfor %}"
)
TEXTS = [f"{text} x@example.org" for text in sentences(100, words=(240, 260), prefix="row")]


def chat(text):
    return [{"role": "user", "content": text[:750]}, {"role": "assistant", "content": text[750:]}]


def rows_in(built, split="train"):
    return {int(re.search(r"(?i)row(\d+)", text)[1]) for text in built.texts(split)}


@pytest.fixture
def keys(project, monkeypatch):
    monkeypatch.setattr("tokenmill.run.resources._can_use_processes", lambda plan: False)  # each takes a second
    project.write("maps.py", MAPS)
    for name, ending in (("a", ""), ("near", " more")):
        project.write(f"{name}.jsonl", [{"text": text + ending, "messages": chat(text + ending)} for text in TEXTS])
    tokenizer = {"path": "bytes", "chat_template": project.write("chat.jinja", TEMPLATE)}
    return {"shuffle": True, "tokenizer": tokenizer, "packing": "concatenate"}


@pytest.mark.parametrize("seed", range(12))
def test_no_held_out_or_served_origin_is_trained_on(project, keys, seed):
    chance = random.Random(seed)
    is_chat, near = seed % 2, seed % 3 == 0

    def source(path, **more):
        change = chance.choice(
            [{}, {"redact": "email"}, *({"map": f"maps.py:{f}"} for f in ("spaces", "upper", "ending"))]
        )
        return {"path": path, **({"messages": "messages"} if is_chat else {}), **change, **more}

    first = project.build(
        {"one": source("a.jsonl", tokens="20k"), "two": source("a.jsonl", tokens="20k")},
        validation=chance.choice(["10%", "8k"]),
        test=chance.choice(["5%", "4k"]),
        output="0",
        **keys,
    )
    held, served = rows_in(first, "val") | rows_in(first, "test"), rows_in(first)
    assert held and not held & served and not rows_in(first, "val") & rows_in(first, "test")
    for link in (1, 2):
        names = [chance.choice(["one", "renamed"]), "other"]
        paths = ["near.jsonl" if near else "a.jsonl", "a.jsonl"]
        sources = {name: source(path, tokens="16k") for name, path in zip(names, paths, strict=True)}
        sources |= {"rest": source(paths[0])} if link == 2 else {}
        follows = "after" if seed % 4 else "splits_from"
        more = {follows: str(link - 1), "dedup": "near" if near else None, "seed": link, "output": str(link)}
        trained = rows_in(project.build(sources, validation=None, **keys | more))
        assert not trained & held
        assert follows != "after" or not trained & served
        served |= trained
        shutil.rmtree(project.folder / str(link - 1))
    assert len(served | held) > len(TEXTS) * 0.95


def test_a_share_holds_out_the_same_rows_under_a_map(project, keys):
    before = rows_in(project.build({"a": "a.jsonl"}, validation="10%", **keys), "val")
    mapped = project.build({"a": {"path": "a.jsonl", "map": "maps.py:upper"}}, validation="10%", **keys)
    assert rows_in(mapped, "val") == before


def test_rows_that_a_map_makes_alike_share_a_split(project, keys):
    built = project.build({"a": {"path": "a.jsonl", "map": "maps.py:number"}}, validation="30%", **keys)
    assert built.texts("val") and not set(built.texts("val")) & set(built.texts())


def test_near_copies_of_what_a_lost_build_served_cannot_be_known(project, keys):
    project.build({"a": {"path": "a.jsonl", "tokens": "30k"}}, output="0", **keys)
    project.build({"a": {"path": "a.jsonl", "tokens": "30k"}}, after="0", output="1", **keys)
    later = keys | {"after": "1", "dedup": "near"}
    assert len(project.build({"a": "near.jsonl"}, **later).texts()) < len(TEXTS) - 35
    shutil.rmtree(project.folder / "0")
    assert "accept: [earlier-inputs]" in project.error(project.build, {"a": "near.jsonl"}, output="2", **later)
