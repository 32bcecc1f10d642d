"""Write a release's fixtures: `PYTHONPATH=CHECKOUT python tests/released/record.py FOLDER`."""

import json
import os
import shutil
import sys
from pathlib import Path

import tokenmill
from tokenmill.loader import Loader, save_state

ROWS = [f"row{number} has  two spaces, and {'words ' * (number % 7)}" for number in range(60)]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
SHAPE = {"batch_size": 2, "seq_len": 16, "seed": 5}


def write_inputs(folder):
    chats = ([{"role": "user", "content": row}, {"role": "assistant", "content": "Yes."}] for row in ROWS)
    rows = ({"text": row, "messages": chat} for row, chat in zip(ROWS, chats, strict=True))
    Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path(folder, "chat.jinja").write_text(TEMPLATE)


def _build(name, source, **keys):
    recipe = {
        "tokenizer": "bytes",
        "output": name,
        "cache": "cache",
        "sources": {"a": {"path": "rows.jsonl", **source}},
    }
    tokenmill.build(recipe | keys, direct=True)


def _stopped(name, loader):
    for _ in range(7):
        loader.get_batch()
    state = loader.state_dict()
    save_state({"loader": state}, f"{name}.safetensors")
    batches = [[each.tolist() for each in loader.get_batch()] for _ in range(3)]
    Path(f"{name}.json").write_text(json.dumps({"state": state, "next": batches}))


def main():
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_inputs(".")
    _build("plain", {"tokens": 800}, validation=300)
    _stopped("plain", Loader("plain", **SHAPE))
    _stopped("val", Loader("plain", "val", **SHAPE | {"batch_size": 1}))
    if hasattr(tokenmill.Recipe, "carries_splits"):
        _build("after", {"tokens": 600}, after="plain")
        tokenizer = {"path": "bytes", "chat_template": "chat.jinja"}
        _build("chat", {"messages": "messages"}, tokenizer=tokenizer, validation=300)
        _stopped("blend", Loader({"plain": 2, "chat": 1}, skip_steps=[3], **SHAPE))
    shutil.rmtree("cache")
    for name in ("rows.jsonl", "chat.jinja"):
        os.remove(name)


if __name__ == "__main__":
    main()
