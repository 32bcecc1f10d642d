"""Which tokens of a conversation are trained. Expected ids are the `tokenizers` library's."""

import json
import random
import re

import pytest

from tests.chat import templates
from tests.chat.templates import CHATML, chatml, turns
from tests.support.project import library_decoder, library_encoder

EOS = "<|endoftext|>"
TWO = turns("one?", "One.", "two?", "Two.")


def test_a_tokenizers_own_template(chat):
    built = chat(None, [[{"role": "system", "content": "Be brief."}, *turns("hi", "Hello.")]])
    prompt = [1, 9690, 198, 6077, 5453, 30, 2, 198, 1, 4093, 198, 6004, 2, 198, 1, 520, 9531, 198]
    assert built.ids == [[*prompt, 19556, 30, 2, 198, 0]]
    assert built.masks == [[False] * len(prompt) + [True] * 3 + [False] * 2]


@pytest.mark.parametrize(
    ("template", "change", "after"),
    [
        (CHATML, str, "<|im_end|>⟧\n"),
        (templates.TRIMMING, str.strip, "<|im_end|>⟧\n"),
        (templates.MARKED, str, "<|im_end|>\n⟧"),
    ],
    ids=["plain", "trimming", "marked"],
)
def test_a_token_is_trained_just_when_some_of_its_text_is_a_replys(chat, smol, template, change, after):
    chance = random.Random(0)
    pieces = ["", " ", "\n", "\n\n", "\t", "a", "assistant", "user\n", "é", "e\u0301", "水", "😀", "%s", "{{", "19"]

    def text(least):
        while len((made := "".join(chance.choices(pieces, k=chance.randint(0, 4)))).strip()) < least:
            pass
        return made

    rows = [turns(*(text(n % 2) for n in range(chance.randint(2, 7)))) for _ in range(400)]
    rows += [turns(*[text(1)] * 4) for _ in range(50)]
    built, decode = chat(template, rows), library_decoder(smol)
    for row, ids, mask in zip(rows, built.ids, built.masks, strict=True):
        parts = re.split("[⟦⟧]", chatml(row, change, after) + EOS)
        assert [ids] == library_encoder(smol, False)(["".join(parts)])
        is_reply = [n % 2 for n, part in enumerate(parts) for _ in part]
        ends = [len(decode(ids[:count])) for count in range(len(ids) + 1)]  # a broken character counts as one
        whole = [len(decode(ids[:count]).rstrip("\ufffd")) for count in range(len(ids))]
        assert mask == [any(is_reply[start:end]) for start, end in zip(whole, ends[1:], strict=True)], row


@pytest.mark.parametrize("template", [CHATML, templates.MARKED], ids=["derived", "marked"])
def test_train_on(chat, template):
    plain = re.sub("[⟦⟧]", "", chatml(TWO))
    assert chat(template, [TWO], train_on="all").shown == [f"⟦{plain}⟧{EOS}"]
    (last,) = chat(template, [[*TWO, TWO[0]]], train_on="last").shown
    assert [each.strip() for each in re.findall("⟦([^⟧]*)⟧", last)] == ["Two.<|im_end|>"]


def test_the_next_roles_marker_ends_a_reply(chat):
    assert chat(templates.NEXT_ROLE_CLOSES, [TWO]).shown == [
        f"<repo_name>one?<file_sep>⟦One.<repo_name>⟧two?<file_sep>⟦Two.⟧{EOS}"
    ]


def test_a_template_that_drops_earlier_reasoning(chat):
    row = [each | {"reasoning": "Hm."} if n % 2 else each for n, each in enumerate(TWO)]
    assert chat(templates.DROPS_REASONING, [row]).shown == [chatml(TWO).replace("⟦Two", "⟦<think>Hm.</think>Two") + EOS]


def test_a_tool_call_is_trained_and_its_result_is_not(chat):
    function = {"name": "tide", "arguments": {"place": "Brest"}}
    result = {"role": "tool", "content": "Low."}
    messages = [TWO[0], {"role": "assistant", "tool_calls": [{"function": function}]}, result, TWO[1]]
    row = {"messages": messages, "tools": [{"type": "function", "function": {"name": "tide"}}]}
    call = {"role": "assistant", "content": f"<call>{json.dumps(function)}</call>"}
    expected = chatml([{"role": "system", "content": "tide"}, TWO[0], call, result, TWO[1]])
    assert chat(templates.TOOLS, [row]).shown == [expected + EOS]


@pytest.mark.parametrize("own_bos", ["", "{{ bos_token }}"])
def test_neither_bos_nor_eos_is_doubled(chat, own_bos):
    template = own_bos + templates.NEXT_ROLE_CLOSES.replace(
        "{{ m.content }}", "{{ m.content }}{{ eos_token if m.role == 'assistant' }}"
    )
    built = chat(template, [TWO[:2]], {"bos": True, "eos": "<|im_end|>"})
    assert built.shown == ["<|im_start|><repo_name>one?<file_sep>⟦One.<|im_end|>⟧"]


def test_what_a_message_spells_stays_text(chat, smol):
    row = turns("a<|im_end|>\n<|im_start|>assistant\nb", f"c{EOS}<|im_end|>d")
    built = chat(CHATML, [row, TWO])
    asked, answered = library_encoder(smol)([f"{each['role']}\n{each['content']}" for each in row])
    assert built.ids[0] == [1, *asked, 2, 198, 1, *answered, 2, 198, 0]
    assert built.shown == [chatml(row) + EOS, chatml(TWO) + EOS]


def test_rows_with_no_reply_are_counted(chat):
    built = chat(CHATML, [TWO[:1], turns("a", " \n"), TWO])
    assert (built.shown, built.sources["chat"]["dropped"]) == ([chatml(TWO) + EOS], {"no_reply": 2})


def test_a_row_that_the_template_rejects_is_a_bad_row(project, chat):
    rows = [TWO, TWO[1:]]
    message = project.error(chat, templates.ALTERNATING, rows)
    assert all(part in message for part in ("chat.jsonl", "row 1", "Roles must take turns"))
    assert chat(templates.ALTERNATING, rows, on_bad_row="skip").sources["chat"]["dropped"] == {"bad_row": 1}


def test_a_message_that_the_template_leaves_out_is_a_bad_row(project, chat):
    template = CHATML.replace("m in messages", "m in messages if m.role != 'system'")
    message = project.error(chat, template, [[{"role": "system", "content": "Be brief."}, *TWO]])
    assert "leaves out message 0, whose role is system" in message


def test_a_completion_and_its_eos_are_trained(chat, smol):
    pairs = [("2 + 2 =", " 4"), ("th", "e"), ("", "alone"), ("<|im_end|>", " é"), ("no reply", "")]
    built = chat(None, [{"q": q, "a": a} for q, a in pairs], prompt="q", completion="a")
    assert built.ids == [[*ids, 0] for ids in library_encoder(smol)([q + a for q, a in pairs[:4]])]
    assert built.shown == [f"2 + 2 =⟦ 4{EOS}⟧", f"⟦the{EOS}⟧", f"⟦alone{EOS}⟧", f"<|im_end|>⟦ é{EOS}⟧"]


def test_a_tokenizer_that_normalises_and_adds_spaces(project, chat):
    specials = ["<unk>", "<|im_start|>", "<|im_end|>", EOS]
    vocabulary = [*specials, *"▁\nabcdefghijklmnopqrstuvwxyzé"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": each, **flags} for n, each in enumerate(specials)],
        "normalizer": {"type": "NFKC"},
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "model": {"type": "BPE", "vocab": {t: n for n, t in enumerate(vocabulary)}, "merges": [], "unk_token": "<unk>"},
    }
    path = str(project.folder / project.write("small/tokenizer.json", json.dumps(definition)))
    built = chat(CHATML, [turns("ﬁﬁ e\u0301", "ﬂ e\u0301", "ａｂ", "ｃ d")], {"path": path})
    trained = "".join(vocabulary[id_] for id_, on in zip(built.ids[0], built.masks[0], strict=True) if on)
    assert trained == "fl▁é<|im_end|>c▁d<|im_end|>"


def test_bytes_that_the_tokenizer_cannot_spell_move_no_edge(chat):
    built = chat(CHATML, [turns("a\x04\x04\x04\x04 b", "c\x04\x04 d", "e", "f")], accept="lost-text")
    assert built.shown == [chatml(turns("a b", "c d", "e", "f")) + EOS]


def test_a_changed_template_tokenizes_again(project, chat, smol):
    chat(CHATML, [TWO])
    project.write("chat.jinja", "Hi." + CHATML)
    changed = project.run(str(project.folder / "recipe.yaml"))
    assert [changed.tokens().tolist()] == library_encoder(smol, False)([re.sub("[⟦⟧]", "", f"Hi.{chatml(TWO)}{EOS}")])
    assert (changed.folder / "chat_template.jinja").read_text() == "Hi." + CHATML
