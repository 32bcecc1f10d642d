"""A build with masks, as `inspect`, `trace`, `diff`, `verify` and the report see it."""

import html

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from tests.audit.builds import build, build_chat, conversation, labelled_documents, printed, write_jsonl
from tokenmill import TokenmillError
from tokenmill.audit import terminal
from tokenmill.audit import verify as verify_module
from tokenmill.audit.diff import diff
from tokenmill.audit.inspect import inspect
from tokenmill.audit.tracing.traced import as_text, with_steps
from tokenmill.audit.verify import verify


def squeezed(text):
    return "".join(text.split())


def expected_text(row):
    turns = [(turn["role"], turn["content"] + "<|endoftext|>") for turn in conversation(row)]
    return "".join(f"{role}:\n" + (f"⟦{text}⟧" if role == "assistant" else text) for role, text in turns)


def first_chat(built):
    return next((number, each["row"]) for number, each in enumerate(built.origins()) if each["source"] == "chat")


def decode_bytes(lists):
    return [bytes(ids).decode(errors="replace") for ids in lists]


@given(st.text("aé水⟦⟧😀 ", min_size=1, max_size=12), st.data())
def test_stretches_lose_no_character_and_no_text_forges_a_mark(text, data):
    ids = np.frombuffer(text.encode(), np.uint8)
    mask = np.array(data.draw(st.lists(st.booleans(), min_size=len(ids), max_size=len(ids))))
    parts = terminal.stretches(ids, mask, decode_bytes)
    assert "".join(part.text for part in parts) == text
    assert [part.trained for part in parts for _ in range(part.start, part.end)] == mask.tolist()
    shown = terminal.with_marks(parts, brief=False)
    assert shown.count("⟦") == shown.count("⟧") == sum(part.trained for part in parts)


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_a_conversation_is_marked_everywhere(chats, kind):
    built = chats(kind)
    number, row = first_chat(built)
    trained = sum(sum(mask) for _, mask in labelled_documents(built))
    inspected = printed(inspect(str(built)))
    assert f"{trained:,} trained" in inspected
    traced = printed(with_steps(tokenmill.trace(built.path, document=number), full=True))
    report = html.unescape((built.path / "report.html").read_text().replace("<mark>", "").replace("</mark>", ""))
    for shown in (inspected, traced):
        assert squeezed(expected_text(row)) in squeezed(shown)
        assert terminal.LEGEND in shown
    assert terminal.LEGEND in report
    assert any(expected_text(each) in report for each in range(80))


def test_a_traced_token_says_whether_it_is_trained(chats):
    built = chats("plain")
    mask = np.concatenate([mask for _, mask in labelled_documents(built)])
    reply = int(np.flatnonzero(mask[1:] & ~mask[:-1])[0]) + 1
    before, at = (
        printed(as_text(tokenmill.trace(built.path, token=n), one_token=True, full=False)) for n in (reply - 1, reply)
    )
    assert ", not trained" in before
    assert ", trained" in at
    assert "⟦▶chat" in at


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_verify_passes_an_eos_inside_a_conversation(chats, kind, monkeypatch):
    monkeypatch.setattr(verify_module, "TOKEN_BLOCK", 251)
    built = chats(kind)
    assert any(50256 in ids[:-1] for ids, _ in labelled_documents(built))
    trained = sum(sum(mask) for split in ("train", "val") for _, mask in labelled_documents(built, split))
    assert f"masks with {trained:,} trained tokens" in verify(str(built)).summary


def test_verify_refuses_an_eos_inside_its_plain_text(chats, tmp_path):
    built = chats("plain").copy(tmp_path)
    tokens = built.tokens()
    tokens[1] = 50256
    built.forge("train.bin", tokens)
    with pytest.raises(TokenmillError, match="token 1 is an EOS inside a document"):
        verify(str(built))


@pytest.mark.parametrize(
    ("kind", "pick", "said"),
    [
        ("plain", lambda mask: 1, "document 0 is plain text, and is not trained whole"),
        ("plain", lambda mask: mask.argmin(), r'trains [\d,]+ tokens of "tune", and manifest.json says'),
        ("packed", lambda mask: mask.argmin(), "pads a row, and is trained"),
    ],
)
def test_verify_finds_a_wrong_bit_under_a_right_checksum(chats, tmp_path, kind, pick, said):
    built = chats(kind).copy(tmp_path)
    mask = np.unpackbits(np.fromfile(built.path / "train.mask.bin", np.uint8), bitorder="little")
    mask[pick(mask)] ^= 1
    built.forge("train.mask.bin", np.packbits(mask, bitorder="little"))
    with pytest.raises(TokenmillError, match=said):
        verify(str(built))


def test_diff_finds_masks_that_differ_under_the_same_ids(chats, gpt2, tmp_path):
    a = chats("plain")
    sources = {name: {"path": source["path"][0]} for name, source in a.manifest["recipe"]["sources"].items()}
    sources["chat"] |= {"messages": "messages", "train_on": "all"}
    b = build_chat(tmp_path, gpt2, sources=sources)
    mask = np.concatenate([mask for _, mask in labelled_documents(a)])
    shown = printed(diff(str(a), str(b)))
    assert "train: the same ids" in shown
    assert f"train: the masks part at token {mask.argmin()}, which only B trains" in shown


def test_a_carried_split_is_held_to_its_own_sources(tmp_path, gpt2):
    tokenizer = {"path": gpt2, "eos": "<|endoftext|>"}
    rendered = write_jsonl(tmp_path / "a.jsonl", [f"a {i}<|endoftext|>b" for i in range(50)])
    plain = {"plain": {"path": write_jsonl(tmp_path / "b.jsonl", [f"some more words {i}" for i in range(50)])}}
    sources = plain | {"rendered": {"path": rendered, "special_tokens": "parse"}}
    base = build(tmp_path, "base", tokenizer=tokenizer, sources=sources, validation={"plain": 20, "rendered": 20})
    built = build(tmp_path, tokenizer=tokenizer, sources=plain, splits_from=str(base), validation=None)
    assert "is intact" in verify(str(built)).summary
    tokens = built.tokens("val")
    tokens[1] = 50256
    built.forge("val.bin", tokens)
    with pytest.raises(TokenmillError, match="token 1 is an EOS inside a document"):
        verify(str(built))
