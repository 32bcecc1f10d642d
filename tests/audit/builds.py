"""Small real builds, and slow and obvious ways to say what they should hold."""

import hashlib
import io
import json
import random
import shutil
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rich.console import Console
from tokenizers import Tokenizer

import tokenmill
from tests.support.project import completed
from tokenmill.audit import rows
from tokenmill.inputs import units

WORDS = ["mill", "token", "the", "of", "grain", "wheel", "river,", "turns.", "naïve", "水車", "\n", "42"]
ROW = 64
STAGES = [
    {"name": "main", "mix": {"web": 9000, "code": 3000}},
    {"name": "anneal", "mix": {"web": 1000, "code": 4000}},
]
KINDS = {
    "plain": {},
    "sharded": {"shard_tokens": 5000},
    "packed": {"packing": {"best_fit": ROW}, "shard_tokens": 6400},
    "wide": {"dtype": "uint32"},
}


def texts(name, number, longest=40):
    rng = random.Random(name)
    return [f"{name} {i} " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for i in range(number)]


def write_jsonl(path, documents):
    path.write_text("".join(json.dumps({"text": row}) + "\n" for row in documents))
    return str(path)


@cache
def _tokenizer(data):
    tokenizer = Tokenizer.from_str(data.decode())
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


@dataclass
class Built:
    path: Path

    def __str__(self):
        return str(self.path)

    @property
    def manifest(self):
        return json.loads((self.path / "manifest.json").read_text())

    def __post_init__(self):
        self._rows = {}
        self._special = self.manifest["special_ids"]
        self._tokenizer = _tokenizer((self.path / "tokenizer.json").read_bytes())

    def tokens(self, split="train"):
        shards = self.manifest["splits"][split]["shards"]
        return np.concatenate([np.fromfile(self.path / s["file"], self.manifest["dtype"]) for s in shards])

    def text(self, source, file, row):
        """Straight from the input."""
        if (source, file) not in self._rows:
            (url,) = [each["url"] for each in self.manifest["sources"][source]["inputs"] if each["name"] == file]
            if url.endswith(".parquet"):
                self._rows[source, file] = pq.read_table(url)["text"].to_pylist()
            else:
                lines = Path(url).read_text().split("\n")
                self._rows[source, file] = [json.loads(line)["text"] if line else None for line in lines]
        return self._rows[source, file][row]

    def encode(self, text):
        head = [] if self._special["bos"] is None else [self._special["bos"]]
        return [*head, *self._tokenizer.encode(text, add_special_tokens=False).ids, self._special["eos"]]

    def origins(self, split="train"):
        return pq.read_table(self.path / f"{split}.docs.parquet").to_pylist()

    def documents(self, split="train"):
        """Each document's ids, encoded anew from its input."""
        return [self.encode(self.text(o["source"], o["file"], o["row"])) for o in self.origins(split)]

    def copy(self, folder):
        return Built(Path(shutil.copytree(self.path, folder / "copy")))

    def flip(self, name, byte=None):
        data = bytearray((self.path / name).read_bytes())
        data[len(data) // 2 if byte is None else byte] ^= 1
        (self.path / name).write_bytes(data)

    def forge(self, name, data):
        """Replace a file and make the manifest agree, as a faulty builder would have."""
        data, manifest = bytes(data), self.manifest
        (self.path / name).write_bytes(data)
        manifest["files"][name] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for shard in (shard for split in manifest["splits"].values() for shard in split["shards"]):
            shard["sha256"] = manifest["files"][shard["file"]]["sha256"]
        self.rewrite(manifest)

    def rewrite(self, manifest):
        (self.path / "manifest.json").write_text(json.dumps(manifest))


def build(folder, output="out", **recipe):
    """Build in `folder`; by default two stages of a Parquet and a JSONL source, with all three splits."""
    if "sources" not in recipe:
        if not (folder / "web.parquet").exists():
            pq.write_table(pa.table({"text": texts("web", 900)}), folder / "web.parquet", row_group_size=100)
            write_jsonl(folder / "code.jsonl", texts("code", 400, longest=90))
        sources = {"web": {"path": str(folder / "web.parquet")}, "code": {"path": str(folder / "code.jsonl")}}
        recipe = {"sources": sources, "stages": STAGES, "validation": 2000, "test": 1000, **recipe}
    defaults = {"tokenizer": "bytes", "validation": 0, "cache": str(folder / "cache")}
    tokenmill.build(completed(defaults | recipe | {"output": str(folder / output)}), direct=True)
    return Built(folder / output)


@cache
def _shared(folder, gpt2, kind):
    folder.mkdir(exist_ok=True)
    bos = {"bos": "<|endoftext|>"} if kind == "wide" else {}
    return build(folder, kind, tokenizer={"path": gpt2, "eos": "<|endoftext|>", **bos}, **KINDS[kind])


@pytest.fixture
def builds(tmp_path_factory, gpt2):
    """Gives the GPT-2 build of a kind, which tests only read. The `wide` one has a BOS too."""
    return partial(_shared, tmp_path_factory.getbasetemp() / "looked-at", gpt2)


@pytest.fixture
def ranged(tmp_path, monkeypatch):
    """A build of big.jsonl, which has blank lines and is read in byte ranges."""
    monkeypatch.setitem(units.RANGE_BYTES, "jsonl", 5000)
    monkeypatch.setattr(rows, "BLOCK_BYTES", 1000)
    path = tmp_path / "big.jsonl"
    write_jsonl(path, texts("big", 300, longest=12))
    path.write_text(path.read_text().replace('"}\n{"text": "big 1', '"}\n\n{"text": "big 1'))
    return build(tmp_path, sources={"big": {"path": str(path)}})


TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def conversation(row):
    """Of one to three exchanges. Its first words give its row."""
    turns = texts(f"chat {row}", 2 * (1 + row % 3), longest=25)
    return [{"role": ("user", "assistant")[i % 2], "content": turn + "."} for i, turn in enumerate(turns)]


def build_chat(folder, gpt2, output="out", **recipe):
    """Plain text, then text with conversations, in which each turn ends with the EOS."""
    folder.mkdir(exist_ok=True)
    (folder / "chat.jsonl").write_text("".join(json.dumps({"messages": conversation(i)}) + "\n" for i in range(80)))
    (folder / "chat.jinja").write_text(TEMPLATE)
    defaults = {
        "tokenizer": {"path": gpt2, "eos": "<|endoftext|>", "chat_template": str(folder / "chat.jinja")},
        "sources": {
            "web": {"path": write_jsonl(folder / "web.jsonl", texts("web", 300))},
            "chat": {"path": str(folder / "chat.jsonl"), "messages": "messages"},
        },
        "stages": [{"name": "text", "mix": {"web": 1500}}, {"name": "tune", "mix": {"web": 500, "chat": 4000}}],
        "validation": {"web": 200, "chat": 300},
    }
    return build(folder, output, **defaults | recipe)


@cache
def _shared_chat(folder, gpt2, kind):
    return build_chat(folder / kind, gpt2, **KINDS[kind])


@pytest.fixture
def chats(tmp_path_factory, gpt2):
    """Gives the chat build of a kind, which tests only read."""
    return partial(_shared_chat, tmp_path_factory.getbasetemp(), gpt2)


def labelled_documents(built, split="train"):
    """Each document's ids and its mask, encoded anew, turn by turn."""
    found = []
    for origin in built.origins(split):
        ids, mask = [], []
        for turn in conversation(origin["row"]) if origin["source"] == "chat" else ():
            head, body = built.encode(f"{turn['role']}:\n")[:-1], built.encode(turn["content"])
            ids, mask = ids + head + body, mask + [False] * len(head) + [turn["role"] == "assistant"] * len(body)
        ids = ids or built.encode(built.text(origin["source"], origin["file"], origin["row"]))
        found.append((ids, mask or [True] * len(ids)))
    return found


def printed(renderable):
    console = Console(file=io.StringIO(), width=300)
    console.print(renderable)
    return console.file.getvalue()
