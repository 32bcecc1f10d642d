"""Random recipes that join the keys which choose documents. What each key promises must hold beside all the others."""

import random
import shutil
from collections import Counter

import pytest

import tokenmill
from tests.support.project import sentences


def random_rows(chance, name):
    texts = sentences(600, chance.random(), prefix=name)
    rows = [{"text": text, "repo": f"{name}{chance.randrange(60)}", "edu": chance.randrange(100)} for text in texts]
    return chance.sample(rows + rows[:30], len(rows) + 30)


def random_source(chance):
    keys = {"keep": ">= 20", "repeat": {">= 80": 3}, "split_by": "repo", "unique_tokens": 9_000, "max_length": 220}
    keys["order_by"] = chance.choice(["score", "-score", "length"])
    return {"score": "edu", "max_epochs": 4} | {key: value for key, value in keys.items() if chance.random() < 0.5}


def check(built, rows, sources, earlier):
    """Hold a build to its recipe. `earlier` counts what an earlier run has trained on."""
    by_text = {row["text"]: (name, row) for name, own in rows.items() for row in own}
    trained, held = Counter(built.texts()), built.texts("val")
    assert not (trained + earlier).keys() & set(held)
    held_repos = {by_text[text][1]["repo"] for text in held}
    copies = Counter(row["text"] for own in rows.values() for row in own)
    for text, times in trained.items():
        name, row = by_text[text]
        source = sources[name]
        assert "keep" not in source or row["edu"] >= 20
        assert "split_by" not in source or row["repo"] not in held_repos
        assert len(text) <= source.get("max_length", len(text))
        a_pass = (3 if "repeat" in source and row["edu"] >= 80 else 1) * (
            1 if built.manifest["recipe"].get("dedup") else copies[text]
        )
        assert times + earlier[text] <= 4 * a_pass
    for name, record in built.sources.items():
        assert record["rows_read"] == sum(record["kept"].values()) + sum(record["dropped"].values())
        assert record["delivered"]["train"] == sum(
            n * (len(t) + 1) for t, n in trained.items() if by_text[t][0] == name
        )
        if "unique_tokens" in sources[name] and not earlier:
            assert sum(len(text) + 1 for text in trained if by_text[text][0] == name) < 9_000 + 400
    for span in built.manifest["splits"]["train"]["spans"]:
        assert all(0 <= span["delivered"][name] - asked < 3 * 400 for name, asked in span["asked"].items())
    return trained


@pytest.mark.parametrize("seed", range(6))
def test_the_keys_hold_together_in_a_first_build_and_in_the_next(project, small_units, seed):
    chance = random.Random(seed)
    rows = {name: random_rows(chance, name) for name in "ab"}
    sources = {
        name: {"path": project.write(f"{name}.jsonl", own)} | random_source(chance) for name, own in rows.items()
    }
    keys = {"shuffle": chance.random() < 0.8, "seed": seed, "dedup": chance.choice([None, "exact"])}
    keys["stages"] = [{"mix": {name: chance.randrange(2_000, 16_000) for name in rows}} for _ in range(2)]
    validation = chance.choice(["10%", 3_000, {"a": 1_000, "b": 2_000}])

    first = project.build(sources, {"workers": 2}, validation=validation, **keys)
    trained = check(first, rows, sources, Counter())
    shutil.rmtree(project.folder / "cache")
    again = tokenmill.build(first.folder / "manifest.json", output=project.folder / "again", direct=True, workers=1)
    assert again["id"] == first.id

    following = project.build(sources, output="next", validation=None, after="out", **keys)
    assert following.data("val") == first.data("val")
    check(following, rows, sources, trained)
