"""Conversations as people ship them: each shape trains its replies, and gives the same tokens however it is saved."""

import csv
import html
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from tests.chat.templates import CHATML, MARKED, TRIMMING
from tests.support.project import jsonl, library_encoder, sentences
from tokenmill import api
from tokenmill.init.start import write_recipe
from tokenmill.loader import TokenStore

EOS = "<|endoftext|>"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def shown(*turns):
    """Spell ChatML by hand. A reply that starts with ! is trained."""
    text = ""
    for role, content in turns:
        body = f"⟦{content[1:]}<|im_end|>⟧" if content.startswith("!") else f"{content}<|im_end|>"
        text += f"<|im_start|>{role}\n{body}\n"
    return text + EOS


ASKED, REPLY, BAD = said("user", "Sides?"), said("assistant", "Four."), said("assistant", "Five, or six if large.")
ONE = [("user", "Sides?"), ("assistant", "!Four.")]
EARLIER = [said("user", "Hi."), said("assistant", "Hello.")]
SHAPES = {
    "alpaca": (
        {"instruction": "Add", "input": "1 2", "output": "3", "system": "Be brief.", "history": [["Hi.", "Hello."]]},
        [
            ("system", "Be brief."),
            ("user", "Hi."),
            ("assistant", "!Hello."),
            ("user", "Add\n\n1 2"),
            ("assistant", "!3"),
        ],
    ),
    "a number": ({"question": "Add 48 and 12", "answer": 60}, [("user", "Add 48 and 12"), ("assistant", "!60")]),
    "a reply that is JSON": (
        {"instruction": "Mail it.", "output": '{"from": "ann", "text": "Hi."}'},
        [("user", "Mail it."), ("assistant", '!{"from": "ann", "text": "Hi."}')],
    ),
    "pair of texts": ({"prompt": "Sides?", "chosen": "Four.", "rejected": BAD["content"]}, ONE),
    "pair of lists": ({"prompt": [ASKED], "rejected": [BAD], "chosen": [REPLY]}, ONE),
    "pair that repeats its prompt": ({"prompt": "Sides?", "rejected": [ASKED, BAD], "chosen": [ASKED, REPLY]}, ONE),
    "pair with no prompt": ({"rejected": [ASKED, BAD], "chosen": [ASKED, REPLY]}, ONE),
    "sharegpt pair": (
        {
            "conversations": [{"from": "human", "value": "Sides?"}],
            "chosen": {"from": "gpt", "value": "Four."},
            "rejected": {"from": "gpt", "value": BAD["content"]},
        },
        ONE,
    ),
    "trl": ({"prompt": [*EARLIER, ASKED], "completion": [REPLY]}, [("user", "Hi."), ("assistant", "Hello."), *ONE]),
    "weights": (
        {"messages": [EARLIER[0], EARLIER[1] | {"weight": 0}, ASKED, REPLY | {"weight": 1}]},
        [("user", "Hi."), ("assistant", "Hello."), *ONE],
    ),
}


def saved(rows, name):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO())
        return sink.getvalue()
    if name.endswith(".csv"):
        cells = ([each if isinstance(each, str) else json.dumps(each) for each in row.values()] for row in rows)
        csv.writer(text := io.StringIO()).writerows([[key.title() for key in rows[0]], *cells])
        return text.getvalue().encode("utf-8-sig")
    return (
        json.dumps(rows, indent=1).encode("utf-8-sig")
        if name.endswith(".json")
        else jsonl(rows).replace(b"\n", b"\r\n")
    )


@pytest.fixture
def drafted(project, monkeypatch):
    """Runs `init` and builds. Gives the source, and each document with its trained text marked."""
    from tokenmill.train_tokenizer.trainer import tokenizer_files

    monkeypatch.chdir(project.folder)
    for name, data in tokenizer_files([], [EOS, "<|im_start|>", "<|im_end|>"]).items():
        project.write(f"tok/{name}", data)
    project.write("tok/chat_template.jinja", CHATML)

    def spelled(ids, mask):
        tokens = [*(bytes([byte]) for byte in range(256)), EOS.encode(), b"<|im_start|>", b"<|im_end|>"]
        pieces = (
            "⟦".encode() + tokens[id_] + "⟧".encode() if on else tokens[id_] for id_, on in zip(ids, mask, strict=True)
        )
        return b"".join(pieces).decode().replace("⟧⟦", "")

    def draft(name, rows):
        project.write(name, saved(rows, name))
        text = write_recipe([name], f"{name}.yaml", "tok", lambda *given: api.run(*given, direct=True), lambda _: None)
        store = TokenStore(project.run(f"{name}.yaml").folder)
        (source,) = yaml.safe_load(text)["sources"].values()
        return source, [spelled(store[n].tolist(), store.mask(n)) for n in range(len(store))]

    return draft


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_init_trains_the_right_replies_however_the_file_is_saved(drafted, shape):
    row, turns = SHAPES[shape]
    for name in ("a.jsonl", "b.json", "c.csv", "d.parquet"):
        assert drafted(name, [row])[1] == [shown(*turns)], name


def test_a_pair_that_was_cut_from_one_text_is_joined_as_it_is(drafted):
    row = {"prompt": "Sides of a square? ", "chosen": "Four.", "rejected": "It has five, or six if large."}
    assert drafted("a.jsonl", [row])[1] == [f"Sides of a square? ⟦Four.{EOS}⟧"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(("key", "good", "bad"), [("label", True, False), ("kto_tag", 1, 0)])
def test_init_leaves_out_bad_examples(drafted, name, key, good, bad):
    source, texts = drafted(name, [{"messages": [ASKED, BAD], key: bad}, {"messages": [ASKED, REPLY], key: good}])
    assert texts == [shown(*ONE)] and key in source["where"].lower()


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "Sides?", "response_0": "Four.", "response_1": "Five.", "better": 0}, "rival replies"),
        ({"question": "Sides?", "rejected": "Five.", "other": "Four."}, "rival replies"),
        ({"messages": [ASKED, REPLY | {"step_loss_mask": 0}]}, "train_flag: step_loss_mask"),
    ],
)
def test_init_writes_no_recipe_where_it_cannot_tell(project, drafted, row, words):
    assert words in project.error(drafted, "a.jsonl", [row]) and not (project.folder / "a.jsonl.yaml").exists()


@pytest.mark.parametrize("template", [CHATML, MARKED], ids=["derived", "marked"])
def test_flags_and_empty_replies_decide_the_mask(chat, template):
    parts = [{"type": "text", "text": "Hmm. ", "train": False}, {"type": "text", "value": "Four."}]
    rows = [
        [ASKED, BAD | {"loss": False}, ASKED, REPLY],
        [ASKED, REPLY, ASKED, BAD | {"Train": "false"}],
        [ASKED, said("assistant", ""), ASKED, REPLY],
        [ASKED, said("assistant", parts)],
        [REPLY, ASKED, REPLY],
        [ASKED, BAD | {"weight": 0}],
    ]
    built, wrong = chat(template, rows), [("user", "Sides?"), ("assistant", BAD["content"])]
    assert [each.replace("\n⟧", "⟧\n") for each in built.shown] == [  # the marks take in the line's end
        shown(*wrong, *ONE),
        shown(*ONE, *wrong),
        shown(("user", "Sides?"), ("assistant", ""), *ONE),
        shown(("user", "Sides?"), ("assistant", "Hmm. ⟦Four."))
        .replace("Four.<|im_end|>", "Four.<|im_end|>⟧")
        .replace(". ⟦", ".⟦ "),
        shown(ONE[1], *ONE),
    ]
    assert built.sources["chat"]["dropped"] == {"no_reply": 1}


def test_an_untrained_part_is_found_after_trimming_and_redaction(chat):
    parts = [{"text": " Write to\n"}, {"text": "ann@example.org", "weight": 0}, {"text": "\nsoon. "}]
    (text,) = chat(TRIMMING, [[ASKED, said("assistant", parts)]], redact="email").shown
    assert "⟦Write to\n⟧" in text and "⟦\nsoon.<|im_end|>⟧" in text and "ann@" not in text


@pytest.mark.parametrize("flag", ["step_loss_mask", "shouldLearn"])
def test_an_unknown_flag_stops_the_build_until_it_is_named(project, chat, flag):
    rows = [[ASKED, BAD | {flag: 0}, ASKED, REPLY | {flag: 1}]]
    assert f"train_flag: {flag}" in project.error(chat, CHATML, rows, on_bad_row="skip")
    assert chat(CHATML, rows, train_flag=flag).shown == [shown(("user", "Sides?"), ("assistant", BAD["content"]), *ONE)]


def test_roles_names_an_unknown_role(project, chat):
    rows = [[ASKED, REPLY, said("FuncResponse", "4"), REPLY]]
    assert "roles: {funcresponse: tool}" in project.error(chat, CHATML, rows)
    assert chat(CHATML, rows, roles={"funcresponse": "tool"}).shown == [shown(*ONE, ("tool", "4"), ONE[1])]


def test_prompt_and_completion_may_be_messages_or_several_texts(chat, smol):
    keys = {"prompt": "prompt", "completion": "completion"}
    row, turns = SHAPES["trl"]
    assert chat(CHATML, [row], **keys).shown == [shown(*turns)]
    built = chat(
        None, [{"context": "A square.", "q": "Sides?", "a": " Four."}], prompt=["context", "q"], completion="a"
    )
    assert built.ids == [[*library_encoder(smol)(["A square.\n\nSides? Four."])[0], 0]]
    assert built.shown == [f"A square.\n\nSides?⟦ Four.{EOS}⟧"]


EVERYTHING = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.reasoning_content }}{{ m.name }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_anthropics_shape_gives_the_tokens_of_openais(chat):
    schema, call = {"type": "object"}, {"name": "count", "arguments": {"of": "sides"}}
    openai = {
        "tools": [{"type": "function", "function": {"name": "count", "parameters": schema}}],
        "messages": [
            said("system", "Be brief."),
            ASKED,
            said("assistant", "Wait.", reasoning_content="Count.", tool_calls=[{"function": call}]),
            said("tool", "4"),
            said("user", "So?"),
            REPLY,
        ],
    }
    calling = [
        {"type": "thinking", "thinking": "Count.", "signature": "x"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "1", "name": "count", "input": call["arguments"]},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "4"}]}
    anthropic = {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "count", "input_schema": schema}],
        "messages": [
            ASKED,
            said("assistant", calling),
            said("user", [result, {"type": "text", "value": "So?"}]),
            REPLY,
        ],
    }
    first, second = chat(EVERYTHING, [openai, anthropic]).shown
    assert first == second and '⟦Count.Wait.{"name": "count"' in first and "tool\n4<|im_end|>" in first


def test_redact_reaches_every_string_and_keeps_json_whole(chat):
    result = json.dumps({"ip": "a\n10.9.8.7", "x@corp.org": ["line\nx@corp.org"]})
    call = {"name": "mail", "arguments": {"x@corp.org": 1, "y@corp.org": 2}}
    messages = [
        said("user", "Hi.", name="x@corp.org"),
        said("assistant", "", tool_calls=[call]),
        said("tool", result),
        REPLY,
    ]
    row = {"tools": [{"name": "mail", "description": "Writes to x@corp.org"}], "messages": messages}
    (text,) = chat(EVERYTHING, [row], redact=["email", "ip"]).shown
    assert "corp.org" not in text and "10.9.8.7" not in text and ": 1, " in text and ": 2}" in text
    redacted = json.loads(text.partition("tool\n")[2].partition("<|im_end|>")[0])
    assert redacted["ip"].startswith("a\n") and len(redacted) == 2


@pytest.mark.parametrize("reply", [None, "Yes."], ids=["own replies", "one reply"])
def test_near_duplicates_need_both_the_prompt_and_the_reply(project, smol, reply):
    system, *texts = sentences(15, words=(120, 120))
    chats = [
        [said("system", system), said("user", f"Is {n} prime?"), said("assistant", reply or f"I say {n}.")]
        for n in range(6)
    ]
    long = [said("user", texts[0]), said("assistant", texts[1])]
    chats += [long, [long[0], said("assistant", texts[2])], [long[0], said("assistant", texts[1] + " too")]]
    source = {"path": project.write("a.jsonl", [{"messages": each} for each in chats]), "messages": "messages"}
    built = project.build({"a": source}, tokenizer={"path": smol, "eos": EOS}, dedup="near")
    assert [each["row"] for each in built.origins()] == list(range(8))


@pytest.mark.parametrize("exchanges", [1, 7])
def test_a_long_conversation_in_the_report_keeps_its_headers(chat, exchanges):
    long = "word " * 200
    built = chat(CHATML, [[said("system", long), *[said("user", long), said("assistant", long)] * exchanges]])
    page = html.unescape((built.folder / "report.html").read_text()).partition("<h2>Samples")[2]
    roles = re.findall(r"<\|im_start\|>(\w+)\n", page)
    assert roles == ["system", *["user", "assistant"] * min(exchanges, 4)] and " … " in page
