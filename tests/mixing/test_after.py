"""`after`: a build of what a run has not seen."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from tests.support.project import Built, sentences
from tokenmill.audit.verify import verify
from tokenmill.loader import Loader, save_state

RELEASED = Path(__file__).parents[1] / "released"
WORDS = 600
EOS = WORDS


def numbered(project):
    """A tokenizer under which document k is token k, several times over, so that any piece of it tells its number."""
    vocabulary = {f"w{number}": number for number in range(WORDS)} | {"</s>": EOS, "?": EOS + 1}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    return {"path": project.write("words.json", json.dumps(definition)), "eos": "</s>"}


def words_in(number):
    return 1 + number * 7 % 40


def documents(numbers):
    return [" ".join([f"w{number}"] * words_in(number)) for number in numbers]


def numbers(built, split="train"):
    lengths, tokens = np.diff(built.offsets(split)), built.tokens(split)
    found = Counter(tokens[tokens != EOS].tolist())
    own = Counter({number: count // words_in(number) for number, count in found.items()})
    assert own.total() == len(lengths)
    return own


def train(built, steps, world_size=1, **keys):
    """The documents of which a run saw a word, those of which it may have seen only the EOS, and its state."""
    seen, edges, tokens = set(), set(), built.tokens()
    ends = np.flatnonzero(tokens[:-1] == EOS)
    before = dict(zip(tokens[ends + 1].tolist(), tokens[ends - 1].tolist(), strict=True))
    if built.manifest["packing"]:  # an EOS that does not fit its document's last row is a piece of its own
        edges = {number for number in range(WORDS) if words_in(number) % keys["seq_len"] == 0}
    for rank in range(world_size):
        with Loader(built.folder, rank=rank, world_size=world_size, **keys) as loader:
            for _ in range(steps):
                x, y = loader.get_batch()
                seen |= {*x.ravel().tolist(), *y.ravel().tolist()}
                edges |= {before[row[1]] for row in x.tolist() if row[0] == EOS and not built.manifest["packing"]}
            state = loader.state_dict()
    return seen - {EOS, -100}, edges, state


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_no_served_document_comes_again_and_no_other_is_lost(project, small_units, seed):
    chance = random.Random(seed)
    project.write("a/0.jsonl", documents(range(200)))
    project.write("b.jsonl", documents(range(200, 300)))
    seq_len = chance.choice([8, 24, 64])
    keys = {"tokenizer": numbered(project), "shuffle": True, "packing": {"best_fit": seq_len} if seed % 2 else None}
    keys["accept"] = "unread-tokens"
    stages = [{"mix": {"a": 1500, "b": 500}}, {"mix": {"a": 1000, "b": "all"}}]
    shards = chance.choice([None, 700])
    built = project.build({"a": "a", "b": "b.jsonl"}, stages=stages, validation="5%", shard_tokens=shards, **keys)
    held, left = set(numbers(built, "val")), set(range(300))
    for link in range(2):
        order = ("curriculum", "sequential", "shuffled", "stages")[(seed // 2 + link) % 4]
        run = {"batch_size": chance.randint(1, 3), "world_size": chance.randint(1, 3), "seed": chance.randrange(99)}
        most = len(built.tokens()) // seq_len // run["batch_size"] // run["world_size"]
        seen, edges, state = train(built, chance.randint(0, most * 3 // 4), seq_len=seq_len, order=order, **run)
        added = range(300 + 100 * link, 400 + 100 * link)
        project.write(f"a/{link + 1}.jsonl", documents(added))
        after = {"build": str(built.folder), "state": project.write("state.json", json.dumps(state))}
        earlier, left = built, left | set(added)
        built = project.build(
            {"renamed": "b.jsonl", "a": "a"}, output=f"next-{link}", seed=link + 1, after=after, validation=None, **keys
        )
        found = numbers(built)
        assert set(found.values()) == {1}
        assert left - held - seen - edges <= found.keys() <= left - held - seen
        assert built.data("val") == earlier.data("val")
        verify(str(built.folder))
        left = set(found) | held


@pytest.fixture
def run(project):
    """A build of 200 documents, and a run that has read the first half of it in order."""
    project.write("a.jsonl", documents(range(200)))
    keys = {"tokenizer": numbered(project)}
    built = project.build({"a": "a.jsonl"}, **keys)
    seen, edges, state = train(built, 20, batch_size=2, seq_len=50, order="sequential")
    save_state({"step": 20, "weights": np.ones(3), "loader": state}, project.folder / "run.safetensors")
    return built, seen | edges, keys | {"output": "next", "after": {"build": "out", "state": "run.safetensors"}}


def test_it_tokenizes_nothing_and_says_what_was_served_and_what_is_left(project, run):
    first, seen, keys = run
    built = project.build({"a": "a.jsonl"}, **keys)
    served = sum(len(first.documents()[number]) for number in seen)
    left = len(first.tokens()) - served
    assert (built.tokenized, len(built.tokens()), built.manifest["warnings"]) == (0, left, [])
    assert built.sources["a"]["dropped"] == {"served": len(seen)}
    assert built.sources["a"]["served"] == {"documents": len(seen), "tokens": served, "left": left, "read_whole": True}
    assert built.manifest["after"]["served"] == {"a": {"documents": len(seen), "tokens": served, "left": left}}
    assert project.build({"a": "a.jsonl"}, **keys).up_to_date

    _, _, further = train(first, 25, batch_size=2, seq_len=50, order="sequential")
    save_state(further, project.folder / "run.safetensors")
    again = tokenmill.build(built.folder / "manifest.json", output=project.folder / "again", direct=True)
    assert again["id"] == built.id != project.build({"a": "a.jsonl"}, **keys).id
    assert project.build({"a": "a.jsonl"}, **keys | {"after": {"build": "out", "state": further}}).id != built.id


def test_being_served_counts_as_one_of_a_documents_passes(project, run):
    first, seen, keys = run
    whole, served = len(first.tokens()), sum(len(first.documents()[number]) for number in seen)
    source = {"path": "a.jsonl", "max_epochs": 2, "tokens": 2 * whole - served}
    built = project.build({"a": source}, **keys)
    assert numbers(built) == {number: 1 if number in seen else 2 for number in range(200)}
    assert not seen & {document[0] for document in built.documents()[: 200 - len(seen)]}
    assert built.sources["a"]["kept"] == {"train": 200} and built.sources["a"]["dropped"] == {}
    assert "max_epochs: 3" in project.error(project.build, {"a": source | {"tokens": 2 * whole}}, **keys)

    third = {"output": "third", "after": "next"}
    assert numbers(project.build({"a": source | {"max_epochs": 3, "tokens": whole}}, **keys | third)) == dict.fromkeys(
        range(200), 1
    )


def test_a_run_that_went_round_its_build_has_used_two_passes_of_some(project, run):
    first, _, keys = run
    _, _, state = train(first, len(first.tokens()) // 50 + 10, batch_size=1, seq_len=50, order="sequential")
    keys["after"]["state"] = state
    built = project.build({"a": {"path": "a.jsonl", "max_epochs": 2, "tokens": 3000}}, **keys)
    twice = set(first.tokens()[:450].tolist())
    assert len(twice) > 10 and not twice & numbers(built).keys()


def test_with_no_state_the_whole_build_was_served(project, run):
    keys = run[2] | {"after": "out"}
    assert "served them all" in project.error(project.build, {"a": "a.jsonl"}, **keys)
    built = project.build({"a": "a.jsonl", "b": project.write("b.jsonl", documents(range(190, 210)))}, **keys)
    assert list(numbers(built)) == list(range(200, 210))


def test_a_build_and_a_state_of_the_first_release(project):
    old = Built(shutil.copytree(RELEASED / "build", project.folder / "old"))
    state = json.loads((RELEASED / "loader-state.json").read_text())["state"]
    with Loader(old.folder, batch_size=1, seq_len=16, seed=5) as loader:
        rows = [loader.get_batch() for _ in range(state["windows"])]
    windows = [[*x[0].tolist(), int(y[0, -1])] for x, y in rows]
    tokens, offsets = old.tokens().tolist(), old.offsets()
    source = project.write("a.jsonl", old.texts() + old.texts("val"))
    built = project.build({"a": source}, after={"build": "old", "state": state}, validation=None)
    left = set(built.texts())
    assert 0 < len(left) < len(old.texts()) and left < set(old.texts())
    kept = {
        at
        for text, start, end in zip(old.texts(), offsets, offsets[1:], strict=False)
        for at in range(start, end)
        if text in left
    }
    for window in windows:  # some occur twice in so plain a text
        places = [at for at in range(0, len(tokens), 16) if tokens[at : at + 17] == window]
        assert any(kept.isdisjoint(range(at, at + 17)) for at in places)


def test_what_cannot_be_followed_is_refused_before_any_work(project, run):
    first, _, keys = run
    other = project.build({"a": {"path": "a.jsonl", "tokens": 999}}, output="other", tokenizer=keys["tokenizer"])
    drawn = train(first, 1, batch_size=1, seq_len=8, order="random")[2]
    for changed, expected in [
        ({"after": {"build": "other", "state": "run.safetensors"}}, "from another build"),
        ({"after": {"build": "out", "state": drawn}}, 'order="random"'),
        ({"after": {"build": "out", "state": "nowhere.json"}}, "no loader's state"),
        ({"after": "nowhere"}, "nowhere"),
        ({"tokenizer": "bytes"}, "another tokenizer"),
        ({"output": "./out/"}, "would replace"),
        ({"validation": "1%"}, "validation cannot stand with after"),
    ]:
        assert expected in project.error(project.build, {"a": "a.jsonl"}, cache="unused", **keys | changed)
    assert Built(other.folder).id == other.id and not list(project.folder.glob("unused/parts/*/*"))


def test_a_damaged_earlier_build_is_not_trusted(project, run):
    first, _, keys = run
    (first.folder / "train.bin").write_bytes(b"\x05\x00" + first.data()[2:])
    assert "train.bin" in project.error(project.build, {"a": "a.jsonl"}, **keys)


def test_a_run_that_touched_most_long_documents_is_refused_and_pointed_to_a_blend(project):
    sources = {"a": project.write("a.jsonl", sentences(60, words=(400, 500)))}
    built = project.build(sources)
    for order, stops in (("shuffled", True), ("sequential", False)):
        with Loader(built.folder, batch_size=10, seq_len=32, order=order) as loader:
            for _ in range(20):
                loader.get_batch()
            keys = {"after": {"build": "out", "state": loader.state_dict()}, "output": order}
        if stops:
            assert "a blend of both builds" in project.error(project.build, sources, **keys)
        assert project.build(sources, accept="unread-tokens" if stops else None, **keys).texts()
