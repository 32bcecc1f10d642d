"""Conversations, and prompts with completions, in every format."""

import csv
import gzip
import io
import json
import random
import zipfile

import pyarrow as pa
import pytest

from tests.support.hub import card, parquet
from tests.support.project import jsonl
from tests.support.reading import documents
from tokenmill.chat.conversation import Conversation
from tokenmill.digest import cache_key
from tokenmill.inputs.hub import list_hub
from tokenmill.inputs.units import Unit
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Options
from tokenmill.recipe.model import Source
from tokenmill.sources import chats as chats_module
from tokenmill.sources.documents import Documents
from tokenmill.sources.formats.columns import Columns
from tokenmill.sources.read import read_unit
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import BATCH_BYTES, SORT_KEY
from tokenmill.storage.location import Location


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **kinds):
    properties = {key: {"type": kind} for key, kind in kinds.items()}
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


HELLO = [said("user", "hi"), said("assistant", 'Héllo,\n"you".')]
WEATHER = [
    said("system", "Be brief."),
    said("user", "Rain?"),
    said("assistant", "", reasoning_content="Look.", tool_calls=[{"id": "1", **call("weather", city="Oslo")}]),
    said("tool", "3 mm", tool_call_id="1"),
    said("assistant", "Yes."),
]
SUM = [said("user", "1+2"), said("assistant", "", tool_calls=[call("add", terms=[1, 2])])]
CHATS = [
    Conversation(HELLO),
    Conversation(WEATHER, [tool("weather", city="string")]),
    Conversation(SUM, [tool("add", terms="array")]),
]


def as_text(rows):
    return [{k: v if isinstance(v, str | int | None) else json.dumps(v) for k, v in row.items()} for row in rows]


def columns(rows):
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}


def delimited(rows, delimiter=","):
    writer = csv.DictWriter(out := io.StringIO(), list(columns(rows)), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(as_text(rows))
    return out.getvalue().encode()


def unquoted(rows):
    table = columns(as_text(rows))
    lines = [table, *zip(*table.values(), strict=True)]
    return "".join("\t".join("" if cell is None else str(cell) for cell in line) + "\n" for line in lines).encode()


def arrow(table):
    with pa.ipc.new_stream(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return out.getvalue()


def zipped(rows):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", jsonl(rows[:1]))
        archive.writestr("b.parquet", parquet(columns(rows[1:] or rows)))
    return out.getvalue()


WRITERS = {
    "a.jsonl": jsonl,
    "text.jsonl.gz": lambda rows: gzip.compress(jsonl(as_text(rows))),
    "a.json": lambda rows: json.dumps(rows, indent=1).encode(),
    "a.parquet": lambda rows: parquet(columns(rows), row_group_size=2),
    "text.parquet": lambda rows: parquet(columns(as_text(rows))),
    "a.arrow": lambda rows: arrow(pa.table(columns(rows))),
    "a.csv": delimited,
    "a.tsv": lambda rows: delimited(rows, "\t"),
    "bare.tsv": unquoted,
    "a.zip": zipped,
}
every_format = pytest.mark.parametrize("name", WRITERS)


def rows_of(chats):
    return [{"n": n, "messages": messages, "tools": tools} for n, (messages, tools, *_) in enumerate(chats)]


def read(project, rows, name="a.jsonl", **keys):
    return documents(project, name, WRITERS[name](rows), **{"messages": "messages"} | keys)


def plan_error(project, name, data, **keys):
    project.write(name, data)
    return project.error(make_plan, project.recipe({"a": {"path": name, **keys}}), Options())


@every_format
def test_each_format_gives_the_same_conversations(project, name):
    found = read(project, rows_of(CHATS), name)
    assert list(found.conversations) == CHATS
    assert found.texts[1].as_py() == b'Be brief.\n\nRain?\n\nLook.\n\nweather {"city": "Oslo"}\n\n3 mm\n\nYes.'
    assert not found.tally.dropped and not found.tally.notes


@every_format
def test_where_and_order_by_work_beside_messages(project, name):
    found = read(project, rows_of(CHATS), name, where=["n >= 1", "messages not contains Oslo"], score="n")
    assert (list(found.conversations), len(found.column(SORT_KEY))) == (CHATS[2:], 1)
    assert found.tally.dropped == {"where": 2}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.arrow", "a.csv"])
def test_random_conversations_survive_in_order(project, name):
    chance = random.Random(1)
    pieces = ["", " ", "\n", "é", "日本", "🙂", '"', "\\", "a,b", "\t", "null", "[", "word " * 20]

    def message():
        text = "".join(chance.choices(pieces, k=chance.randint(0, 4)))
        if chance.random() < 0.2:
            return said("assistant", text, tool_calls=[call("f", **{chance.choice("abc"): text})])
        return said(chance.choice(["system", "user", "assistant", "tool"]), text)

    chats = [Conversation([message() for _ in range(chance.randint(0, 5))]) for _ in range(400)]
    table = columns(rows := rows_of(chats))
    found = documents(
        project, name, parquet(table) if name == "a.parquet" else WRITERS[name](rows), messages="messages"
    )
    assert list(found.conversations) == [each for each in chats if each.text()]
    assert found.places.tolist() == [n for n, each in enumerate(chats) if each.text()]
    assert found.tally.dropped == {"empty": 400 - len(found)}


@pytest.mark.parametrize(
    "messages",
    [
        [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "ab"}],
        [{"from": "human", "value": "hi", "weight": None}, {"from": "GPT ", "value": "ab", "images": []}],
        [{"Role": "USER", "Content": "hi"}, {"role": "Assistant", "text": "ab", "tool_calls": []}],
        [
            said("user", [{"type": "text", "text": "hi"}]),
            said("assistant", [{"text": "a"}, {"text": "b", "image": None}]),
        ],
        {"from": ["human", "gpt"], "value": ["hi", "ab"]},
        [json.dumps(said("user", "hi")), json.dumps(said("assistant", "ab"))],
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_shapes(project, name, messages):
    found = read(project, [{"Chat": {"Turns": messages}}], name, messages="chat.turns")
    assert list(found.conversations) == [Conversation([said("user", "hi"), said("assistant", "ab")])]


@pytest.mark.parametrize(
    "message",
    [
        {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
        {"from": "function_call", "value": '[{"name": "f", "arguments": "{\\"a\\": 1}"}]'},
        said("assistant", None, function_call={"name": "f", "arguments": '{"a": 1}'}),
        said("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": '{"a": 1}'}}]),
        {"role": "assistant", "tool_calls": '[{"name": "f", "parameters": {"a": 1}}]'},
    ],
)
def test_tool_calls_and_results(project, message):
    rows = [
        {"messages": [message, {"from": "observation", "value": {"type": "rain"}}], "Tools": json.dumps([tool("f")])}
    ]
    expected = [said("assistant", "", tool_calls=[call("f", a=1)]), said("tool", '{"type": "rain"}')]
    assert list(read(project, rows).conversations) == [Conversation(expected, [tool("f")])]


def test_json_keeps_its_own_nulls_and_long_numbers(project):
    messages = [said("assistant", "", tool_calls=[call("f", a=None, b=10**30 + 1)])]
    for name in ("a.jsonl", "a.json", "text.parquet"):
        assert list(read(project, [{"messages": messages}], name).conversations) == [Conversation(messages)]


def test_tools_may_first_appear_late_in_a_file(project):
    rows = [{"messages": [said("user", "x" * 100_000)]}] * 12 + rows_of(CHATS)
    assert list(read(project, rows).conversations[12:]) == CHATS


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([said("user", [{"type": "text", "text": "a"}, {"type": "image"}])], "message 0 has a part with 'image'"),
        ([said("user", [{"type": "image_url", "image_url": {"url": "x"}}])], "only text can be encoded"),
        ([said("tool", [{"type": "image", "source": "x"}])], "only text can be encoded"),
        ([said("user", [{"text": "a", "audio": "x"}])], "a part with 'audio'"),
        ([said("user", "a", images=["x.png"])], 'has "images"'),
        ([said("assistant", [{"type": "redacted_thinking", "data": "x"}])], "'redacted_thinking'"),
        ([said("user", "a"), said("narrator", "b")], "message 1 has the unknown role 'narrator'"),
        ([{"speaker": "user", "content": "a"}], "has no role. Its keys: 'speaker', 'content'"),
        ([{"role": "assistant", "parts": ["a"]}], 'no content, but has "parts"'),
        ([said("user", None)], "has no content"),
        ([said("assistant", 42)], "not text: 42"),
        (["hi", "hello"], "'hi', which is not an object"),
        ("hello", "is text but not JSON"),
        (str(HELLO), "json.dumps"),
        (7, "is not a list"),
        pytest.param("[" * 1_000_000, "nested too deeply", id="deep"),
        ([said("assistant", "", tool_calls=[{"name": "f", "arguments": "{a"}])], "is text but not JSON"),
        ([said("assistant", "", tool_calls=[{"name": "f", "arguments": [1]}])], "not an object"),
        ([said("assistant", "", tool_calls=[{"name": "f", "kwargs": {}}])], "under arguments"),
        ([said("assistant", "", tool_calls=[{"arguments": {}}])], "no name"),
        ([said("user", "", tool_calls=[call("f")])], "under the role user"),
        ([said("assistant", "a", weight=0.5)], "weight: 0.5"),
        ([said("assistant", "a", train_detail=[{"begin_offset": 0}])], "train_detail"),
        ([said("user", "a", train=True)], "is no reply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_would_be_lost_is_a_bad_row(project, messages, words):
    rows = [{"ok": True, "messages": HELLO}, {"ok": False, "messages": messages}]
    found = read(project, rows)
    ((_, place, why),) = found.tally.bad_rows
    assert words in why and place == 1 and list(found.conversations) == CHATS[:1]
    assert read(project, rows, where="ok == true").tally.dropped == {"where": 1}
    assert read(project, rows, where="messages contains hi").tally.dropped == {"bad_row": 1}


def test_weights_that_agree_with_train_on_are_no_fault(project):
    turns = [said("user", "a", weight=0.0), said("assistant", "b", weight=0), said("assistant", "c", weight=1)]
    assert len(read(project, [{"messages": turns}], train_on="last")) == 1
    assert len(read(project, [{"messages": turns[::2]}])) == 1
    assert read(project, [{"messages": turns}], train_on="all").tally.dropped == {"bad_row": 1}


def test_a_row_with_its_conversation_under_another_key_is_bad(project):
    rows = [{"messages": HELLO}, {"conversations": HELLO}, {"messages": None, "id": "x"}, {"messages": []}]
    found = read(project, rows)
    assert found.tally.dropped == {"bad_row": 1, "empty": 2}
    assert 'no "messages", but has "conversations"' in found.tally.bad_rows[0].text


@every_format
def test_a_system_column_is_read_unless_the_messages_have_another(project, name):
    rows = [{"system": "Rhyme.", "messages": WEATHER}, {"system": "Rhyme.", "messages": HELLO}]
    found = read(project, rows, name)
    assert found.conversations[1].messages == [{"role": "system", "content": "Rhyme."}, *HELLO]
    assert found.tally.notes["unread_column"] == (1, 0, 0, "system")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "text.parquet"])
def test_half_a_surrogate_pair_is_repaired(project, name):
    def chat(half):
        return Conversation([said("assistant", f"a{half}", tool_calls=[call("f", a=half)])], [tool(half)])

    found = read(project, rows_of([chat("\ud83d"), chat("🙂")]), name)
    assert (list(found.conversations), found.tally.repaired) == ([chat("\ufffd"), chat("🙂")], 1)


def test_bytes_that_are_not_text_make_one_bad_row(project):
    contents = pa.array([b"fine", b"\xff"]).view(pa.string())
    turns = pa.StructArray.from_arrays([pa.array(["user"] * 2), contents], ["role", "content"])
    found = documents(project, "a.parquet", parquet({"m": pa.ListArray.from_arrays([0, 1, 2], turns)}), messages="m")
    assert found.texts.to_pylist() == [b"fine"] and "UTF-8" in found.tally.bad_rows[0].text


@pytest.mark.parametrize("kind", [pa.large_list, pa.list_view, lambda item: pa.list_(item, 2)])
def test_arrows_other_lists_and_strings(project, kind):
    turn = pa.struct([("role", pa.dictionary(pa.int8(), pa.string())), ("content", pa.string_view())])
    table = pa.table({"m": pa.array([HELLO, None, HELLO], kind(turn))})
    assert list(documents(project, "a.arrow", arrow(table), messages="m").conversations) == CHATS[:1] * 2


def test_the_document_limit_counts_tools_too(project, monkeypatch):
    monkeypatch.setattr(chats_module, "MAX_DOCUMENT_BYTES", 1000)
    rows = rows_of([CHATS[0], ([said("user", "x" * 1001)], None), (HELLO, [tool("x" * 1001)])])
    assert ["above the limit" in row.text for row in read(project, rows).tally.bad_rows] == [True, True]


def test_a_large_batch_of_conversations_is_read_in_slices():
    batch = pa.record_batch({"m": [[said("user", "x" * BATCH_BYTES)]] * 3 + [HELLO] * 5})
    assert [len(rows.places) for rows in Columns(batch.schema, Reading(messages=("m",))).rows(batch, 0)] == [1, 1, 6]


@every_format
def test_prompts_and_completions(project, name):
    rows = [{"Q": "1+1", "A": " 2"}, {"Q": None, "A": "x"}, {"Q": "why", "A": ""}, {"Q": "", "A": None}]
    found = documents(project, name, WRITERS[name]([{"n": 1} | row for row in rows]), prompt="q", completion="a")
    pairs = [("1+1", " 2"), ("", "x"), ("why", "")]
    assert list(found.conversations) == [Conversation([said("user", q), said("assistant", a)]) for q, a in pairs]
    assert [text.decode() for text in found.texts.to_pylist()] == [each.text() for each in found.conversations]
    assert found.tally.dropped == {"empty": 1}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_prompts_that_are_lists_of_messages_are_refused_as_text_with_the_keys(project, name):
    data = WRITERS[name]([{"prompt": HELLO[:1], "completion": HELLO[1:]}])
    assert "Set prompt: prompt and completion: completion" in plan_error(project, name, data)


def test_prompts_that_are_messages_as_json_text(project):
    rows = [{"q": HELLO[:1], "a": HELLO[1:]}, {"q": "[1]", "a": "[2]"}]
    found = documents(project, "a.csv", delimited(rows), prompt="q", completion="a")
    assert len(found) == 1 and "a source of their own" in found.tally.bad_rows[0].text


@every_format
def test_conversations_with_no_messages_key_are_refused_with_the_line(project, name):
    rows = [{"id": "a", "the turns": HELLO}] * 3
    data = WRITERS[name](rows)
    assert 'Add this line to the source: messages: "the turns"' in plan_error(project, name, data)
    assert 'line to: messages: "the turns"' in plan_error(project, name, data, messages="turns")


def test_other_hints_and_what_stays_plain_text(project):
    error = plan_error(project, "a.csv", "id,Question,Answer\n1,why,because\n")
    assert "Set text to one of them" in error and "set user: Question and assistant: Answer." in error
    assert "messages: messages" in plan_error(project, "a.jsonl", [{"messages": HELLO}], text="messages")
    assert "messages: c" in plan_error(project, "a.parquet", parquet({"c": [{"from": ["human"], "value": ["a"]}]}))
    assert "Set format" in plan_error(project, "a.txt", jsonl([{"messages": HELLO}]), messages="messages")
    assert project.read("b.jsonl", [{"text": "rendered", "messages": HELLO}]).texts() == ["rendered"]


def test_many_small_files_keep_conversations_in_step(project):
    for number in range(260):
        project.write(f"d/{number:03}.jsonl", [{"messages": [said("user", str(number))]}] if number % 9 else b"{}\n")
    found = documents(project, "d", messages="messages")
    assert [each.text() for each in found.conversations] == [str(number) for number in range(260) if number % 9]


@pytest.mark.parametrize("options", ["", "  columns: [messages, tools]\n"], ids=["files", "datasets"])
def test_on_the_hub(hub, tmp_path, monkeypatch, options):
    hub.serve_this_process(tmp_path, monkeypatch)
    readme = card(default={"train": "*.parquet"}).decode().replace("  data_files", options + "  data_files")
    hub.push("o/chat", {"README.md": readme.encode(), "a.parquet": parquet(columns(rows_of(CHATS)))})
    source = Source(hub="o/chat", messages="messages")
    (file,) = list_hub(source, ["train"], Location(str(tmp_path))).files
    assert file.format == ("datasets" if options else "parquet")
    assert list(Documents.joined(list(read_unit(Unit((file,)), Reading.of(source)))).conversations) == CHATS


def test_the_keys_tell_the_kinds_of_source_apart():
    readings = [Reading(), Reading(messages="a"), Reading(prompt="a", completion="b"), Reading(text=("a", "b"))]
    assert len({cache_key(each) for each in readings}) == 4


def test_with_texts_changes_all_that_is_said():
    changed = CHATS[1].with_texts(str.upper)
    assert changed.text() == 'BE BRIEF.\n\nRAIN?\n\nLOOK.\n\nweather {"city": "OSLO"}\n\n3 MM\n\nYES.'
    assert CHATS[1].with_texts(lambda text: None if text == "Oslo" else text) is None
    assert CHATS[1].with_texts(str) == CHATS[1]


def test_dropped_rows_are_tallied_alike_however_they_are_batched(project):
    rows = [{"n": n, "messages": [said("user", f"{n:02}" + "é" * 400)] if n % 4 else []} for n in range(40)]
    found = read(project, rows, where="n != 1", score="n")
    found = found.with_field("own", found.places.tolist())

    def thinned(batch):
        places = dict(enumerate(batch.places.tolist()))
        dropped = {index: "empty" if place % 2 else "map" for index, place in places.items() if place % 3 == 0}
        return batch.without(dropped, {index: "no" for index, place in places.items() if place == 5})

    whole = thinned(found)
    assert whole.tally == Documents.joined([thinned(each) for each in found.split(4)]).tally
    assert whole.tally.dropped == {"empty": 17, "map": 3, "where": 1, "bad_row": 1}
    assert whole.tally.dropped_bytes == {"empty": 7 * 802, "map": 3 * 802, "where": 802}
    assert [row.place for row in whole.tally.examples["empty"]] == [0, 3, 4, 8, 9]
    assert whole.tally.examples["where"] == [(0, 1, "01" + "é" * 298)]
    assert [int(each.text()[:2]) for each in whole.conversations] == list(whole.column("own")) == whole.places.tolist()
    assert len(whole.column(SORT_KEY)) == len(whole) == 18
