"""Build conversations with each stock chat template, and compare the ids and the masks with `transformers`'.

    python benchmarks/templates.py FOLDER [--only NAME...] [--show]

FOLDER is `trl/chat_templates` of the `trl` wheel. It needs `transformers`, and so `tokenizers` 0.23. Each template gets
GPT-2's vocabulary with its own markers added. It exits with 1 if ids differ, or if a mask is wrong.

A template's `_training` twin has `{% generation %}` marks, and a template with marks is its own twin. Twins differ on
what a reply is: some train the generation prompt, some the white space between turns. Any other difference is printed.
"""

import argparse
import json
import logging
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download
from measure import GPT2
from transformers import AddedToken, PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

import tokenmill
from tokenmill.chat.sandbox import TODAY
from tokenmill.loader import TokenStore

Row = dict[str, Any]
MARKER = re.compile(r"<[|｜/]?[A-Za-z_][^<>\s'\"{}=]{0,40}>|\[/?[A-Z][A-Z_]{2,30}\]")
ENDS = {"bos_token": "<|first|>", "eos_token": "<|endoftext|>"}
PLACE = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}, "required": ["place"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Gives the tide.", "parameters": PLACE}}]


def turns(*texts: str) -> list[Row]:
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def tool_use(*places: str) -> list[Row]:
    functions = {f"call{n:05}": {"name": "tide", "arguments": {"place": each}} for n, each in enumerate(places)}
    calls = [{"id": id_, "type": "function", "function": each} for id_, each in functions.items()]
    results = [{"role": "tool", "name": "tide", "tool_call_id": id_, "content": "ASK result"} for id_ in functions]
    return [*turns("ASK tide"), {"role": "assistant", "content": "", "tool_calls": calls}, *results, TWO[1]]


#: Whatever holds ASK must not be trained, and whatever holds SAY must be.
TWO = turns("ASK one", "SAY one.", "ASK two", "SAY two.")
THOUGHT = {"reasoning_content": "SAY why.", "thinking": "SAY why."}
CONVERSATIONS: dict[str, Row] = {
    "one turn": {"messages": TWO[:2]},
    "two turns": {"messages": TWO},
    "system": {"messages": [{"role": "system", "content": "ASK briefly"}, *TWO]},
    "ends with the user": {"messages": TWO[:3]},
    "repeats": {"messages": turns(*["again"] * 6)},
    "non-ASCII": {"messages": turns("ASK é 水", "😀 SAY 水", "ASK ß", "SAY ñ")},
    "white space": {"messages": turns(" ASK one\n", "\n SAY one \n", "\tASK two ", " SAY two\n\n")},
    "reasoning": {"messages": [each | THOUGHT if n % 2 else each for n, each in enumerate(TWO)]},
    "a tool call": {"messages": tool_use("SAY Brest"), "tools": TOOLS},
    "two tool calls": {"messages": tool_use("SAY Brest", "SAY Cork"), "tools": TOOLS},
}


def tokenizer_for(template: str, folder: Path) -> Any:
    peer = PreTrainedTokenizerFast(tokenizer_file=hf_hub_download(GPT2, "tokenizer.json"), **ENDS)
    peer.add_tokens([AddedToken(each, normalized=False) for each in sorted({*MARKER.findall(template)})], True)
    peer.chat_template = template
    peer.save_pretrained(folder)
    return peer


def built(folder: Path) -> dict[str, tuple[list[int], list[bool]]]:
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in CONVERSATIONS.values()))
    (folder / "recipe.yaml").write_text(
        "{tokenizer: tokenizer, output: out, cache: cache, validation: 0, packing: concatenate,"
        " sources: {chat: {path: chats.jsonl, messages: messages, on_bad_row: skip}}}"
    )
    tokenmill.build(folder / "recipe.yaml", direct=True)
    store, rows = TokenStore(folder / "out"), pq.read_table(folder / "out/train.docs.parquet")["row"].to_pylist()
    return {[*CONVERSATIONS][row]: (store[n].tolist(), store.mask(n).tolist()) for n, row in enumerate(rows)}


def applied(peer: Any, row: Row, **options: Any) -> Iterator[Any]:
    """For each way of handing it over that the template takes. Some want parts, some arguments as JSON text."""
    as_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in row["messages"]]
    as_text = json.loads(json.dumps(row["messages"]))
    for call in (call["function"] for each in as_text for call in each.get("tool_calls", ())):
        call["arguments"] = json.dumps(call["arguments"])
    for messages in (row["messages"], as_text, as_parts):
        try:
            yield peer.apply_chat_template(messages, tools=row.get("tools"), **options)
        except Exception:  # a template may raise anything
            continue


def runs(peer: Any, ids: list[int], labels: list[Any]) -> Iterator[tuple[Any, str]]:
    for label, group in groupby(zip(ids, labels, strict=True), lambda each: each[1]):
        yield label, peer.decode([id_ for id_, _ in group])


def against_twin(peer: Any, row: Row, ids: list[int], mask: list[bool], theirs: list[int]) -> str:
    asked = [each["role"] for each in row["messages"]].index("assistant")
    prompts = applied(peer, row | {"messages": row["messages"][:asked]}, tokenize=False, add_generation_prompt=True)
    prompt = next(prompts, "").rpartition(row["messages"][asked - 1]["content"].strip())[2]
    kinds = set()
    for (ours, twin), text in runs(peer, ids, [*zip(mask, map(bool, theirs), strict=True)]):
        if ours != twin:
            kinds.add(
                f"{'the twin' if twin else 'tokenmill'} alone trains {text!r}"
                if text.strip() and not (twin and text.strip() in prompt)
                else "the twin trains the generation prompt"
                if text.strip()
                else "white space between turns"
            )
    return "; ".join(sorted(kinds)) or "the twin's mask"


def verdict(peer: Any, twin: str | None, row: Row, ids: list[int], mask: list[bool]) -> str:
    expected = [each["input_ids"] for each in applied(peer, row)]
    if ids not in expected:
        if ids[:-1] not in expected or mask[-1]:
            return "WRONG ids"
        ids, mask = ids[:-1], mask[:-1]
    if any(("ASK" if trained else "SAY") in text for trained, text in runs(peer, ids, mask)):
        return "WRONG mask"
    marked = applied(peer, row, chat_template=twin, return_assistant_tokens_mask=True) if twin else ()
    same = [each["assistant_masks"] for each in marked if each["input_ids"] == ids]
    return against_twin(peer, row, ids, mask, same[0]) if same else "right words; no twin with this text"


def compare(file: Path, folder: Path, show: bool) -> Iterator[str]:
    peer = tokenizer_for(text := file.read_text(), folder / "tokenizer")
    twin = file if "endgeneration" in text else file.with_stem(f"{file.stem}_training")
    documents = built(folder)
    for name, row in CONVERSATIONS.items():
        if name not in documents:
            yield f"a bad row ({name})" if any(applied(peer, row)) else "a bad row, as in transformers"
            continue
        yield verdict(peer, twin.read_text() if twin.exists() else None, row, *documents[name])
        if show:
            print(name, repr("".join(f"⟦{text}⟧" if on else text[-90:] for on, text in runs(peer, *documents[name]))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", help="templates, by their files' stems")
    parser.add_argument("--show", action="store_true", help="print each conversation, with its trained text marked")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    chat_template_utils.datetime = SimpleNamespace(now=lambda: TODAY)
    files = [file for file in sorted(given.folder.glob("*.jinja")) if not file.stem.endswith("_training")]
    files = [file for file in files if file.stem in (given.only or [file.stem])]
    totals: Counter[str] = Counter()
    refused = 0
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdicts = Counter(compare(file, Path(folder), given.show))
            except tokenmill.TokenmillError as error:
                refused += 1
                print(f"{file.stem}: refused: {error}", flush=True)
                continue
        totals += verdicts
        print(f"{file.stem}: {dict(verdicts)}", flush=True)
    print(f"\n{len(files) - refused} of {len(files)} templates are accepted.\n\n| conversations | |\n|---|---|")
    for kind, count in totals.most_common():
        print(f"| {count} | {kind} |")
    sys.exit(any("WRONG" in kind for kind in totals))


if __name__ == "__main__":
    main()
