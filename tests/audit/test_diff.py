import numpy as np
import pytest

from tests.audit.builds import STAGES, build, printed, write_jsonl
from tokenmill.audit import diff as diff_module
from tokenmill.audit.diff import diff


def first_mismatch(a, b):
    shorter = min(len(a), len(b))
    return int(np.append(a[:shorter] != b[:shorter], True).argmax())


def test_a_copy_has_no_change(builds, tmp_path):
    shown = printed(diff(str(builds("plain")), str(builds("plain").copy(tmp_path))))
    assert shown.count("no change") == 3
    assert shown.count("identical") == 3


def test_sharding_changes_no_token(builds):
    shown = printed(diff(str(builds("plain")), str(builds("sharded"))))
    assert "shard_tokens: not set -> 5000" in shown
    assert "train: identical" in shown


@pytest.mark.parametrize("shard_tokens", [None, 3000])
def test_a_new_last_stage_parts_inside_it(tmp_path, monkeypatch, shard_tokens):
    monkeypatch.setattr(diff_module, "COMPARE_TOKENS", 100)
    options = {"validation": {"web": 500}, "test": 0, "shard_tokens": shard_tokens}
    a = build(tmp_path, "a", **options)
    b = build(tmp_path, "b", stages=[STAGES[0], {"name": "anneal", "mix": {"web": 4000, "code": 1000}}], **options)
    position = first_mismatch(a.tokens(), b.tokens())
    assert position >= a.manifest["splits"]["train"]["spans"][0]["end"]
    shown = printed(diff(str(a), str(b)))
    assert "stages[1].mix.web: 1000 -> 4000" in shown
    assert "stage anneal, web: " in shown
    assert "stage main" not in shown
    assert f"train: the builds part at token {position} " in shown
    assert f"B has id {b.tokens()[position]}, from stage anneal" in shown
    assert "val: identical" in shown


def test_an_edited_and_an_added_input(tmp_path):
    (tmp_path / "in").mkdir()
    recipe = {"sources": {"s": {"path": str(tmp_path / "in")}}, "shuffle": False}
    write_jsonl(tmp_path / "in/1.jsonl", ["mill", "river"])
    a = build(tmp_path, "a", **recipe)
    write_jsonl(tmp_path / "in/2.jsonl", ["wheel"])
    b = build(tmp_path, "b", **recipe)
    write_jsonl(tmp_path / "in/1.jsonl", ["mill", "rivet"])
    c = build(tmp_path, "c", **recipe)

    longer = printed(diff(str(a), str(b)))
    assert "2.jsonl is read only by B" in longer
    assert "part at token 11 " in longer
    assert "A ends there" in longer
    edited = printed(diff(str(b), str(c)))
    assert "1.jsonl was changed" in edited
    assert "part at token 9 " in edited
    assert "1.jsonl, row 1" in edited


def test_other_dtypes_and_packing(builds):
    for other in ("wide", "packed"):
        position = first_mismatch(builds("plain").tokens(), builds(other).tokens())
        shown = printed(diff(str(builds("plain")), str(builds(other))))
        assert f"train: the builds part at token {position} " in shown
        assert ("dtype: " if other == "wide" else "packing: not set") in shown


def test_a_new_file_that_the_budget_never_reaches(tmp_path):
    (tmp_path / "in").mkdir()
    recipe = {"sources": {"s": {"path": str(tmp_path / "in"), "tokens": 10}}, "shuffle": False}
    for number in (1, 2, 3):
        write_jsonl(tmp_path / f"in/{number}.jsonl", [f"mill {number}"])
    a = build(tmp_path, "a", **recipe)
    write_jsonl(tmp_path / "in/4.jsonl", ["wheel"])
    b = build(tmp_path, "b", **recipe)
    assert a.manifest["id"] == b.manifest["id"]
    assert "s: 2 of 4 files read; 1 new, unread" in printed(diff(str(a), str(b)))
    assert "s: 2 of 3 files read; 1 gone, unread" in printed(diff(str(b), str(a)))
