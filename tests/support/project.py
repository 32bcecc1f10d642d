"""A user's folder: write inputs, build a recipe, and read the result with NumPy and pyarrow alone."""

import json
import os
import random
import subprocess
import sys
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import yaml

import tokenmill
from tokenmill import api
from tokenmill.plan.plan import Options

BYTE_EOS = 256
COMMAND = [sys.executable, "-m", "tokenmill"]


def sentences(count, seed=0, words=(3, 40), prefix=""):
    """Distinct texts."""
    chance = random.Random(seed)
    vocabulary = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=chance.randint(2, 9))) for _ in range(500)]
    return [f"{prefix}{n} " + " ".join(chance.choices(vocabulary, k=chance.randint(*words))) for n in range(count)]


def jsonl(rows):
    return "".join(json.dumps(row if isinstance(row, dict) else {"text": row}) + "\n" for row in rows).encode()


@cache
def library_encoder(path, specials_as_text=True):
    """Texts to ids by the `tokenizers` library alone."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):
        compiled = tokenizer.compile()
        options = {"add_special_tokens": False, "padding": None, "truncation": None}
        options["encode_special_tokens"] = specials_as_text
        return lambda texts: [list(each.ids) for each in compiled.encode_batch(texts, **options)]
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = specials_as_text
    return lambda texts: [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def library(path):
    """The `tokenizers` library's own reading of a tokenizer.json."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


@cache
def library_decoder(path):
    return partial(library(path).decode, skip_special_tokens=False)


def completed(recipe):
    """The recipe without its empty keys, and with the plainest `stages` and `packing` where it needs them."""
    recipe = {key: value for key, value in recipe.items() if value is not None}
    if len(recipe["sources"]) > 1:
        recipe.setdefault("stages", "in_order")
    if any("messages" in each or "prompt" in each for each in recipe["sources"].values()):
        recipe.setdefault("packing", "concatenate")
    return recipe


class Built:
    def __init__(self, folder, result=None):
        self.folder = Path(folder)
        self.manifest = json.loads((self.folder / "manifest.json").read_text())
        self.id, self.sources = self.manifest["id"], self.manifest["sources"]
        if result:
            self.tokenized, self.cached, self.up_to_date = result.tokenized, result.cached, result.up_to_date

    def data(self, split="train"):
        return b"".join((self.folder / s["file"]).read_bytes() for s in self.manifest["splits"][split]["shards"])

    def tokens(self, split="train"):
        return np.frombuffer(self.data(split), self.manifest["dtype"])

    def offsets(self, split="train"):
        return np.fromfile(self.folder / f"{split}.offsets.bin", "<u8").tolist()

    def documents(self, split="train"):
        tokens = self.tokens(split)
        return [tokens[start:end] for start, end in pairwise(self.offsets(split))]

    def texts(self, split="train"):
        """Of a build with the `bytes` tokenizer."""
        documents = self.documents(split)
        assert all(document[-1] == BYTE_EOS for document in documents)
        return [document[:-1].astype(np.uint8).tobytes().decode() for document in documents]

    def origins(self, split="train"):
        return pq.read_table(self.folder / f"{split}.docs.parquet").to_pylist()


class Project:
    """Recipes default to the `bytes` tokenizer, file order, sources in order, no best-fit and no validation."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def write(self, name, data):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data if isinstance(data, bytes) else jsonl(data))
        return name

    def recipe(self, sources, file="recipe.yaml", **keys):
        sources = {name: {"path": each} if isinstance(each, str) else each for name, each in sources.items()}
        defaults = {"tokenizer": "bytes", "output": "out", "cache": "cache", "shuffle": False, "validation": 0}
        recipe = completed(defaults | keys | {"sources": sources})
        return str(self.folder / self.write(file, yaml.safe_dump(recipe, sort_keys=False)))

    def run(self, recipe, **options):
        result = api.run(recipe, Options(**options), direct=True)
        return result if "://" in result.output else Built(result.output, result)

    def build(self, sources, options=None, **keys):
        return self.run(self.recipe(sources, **keys), **(options or {}))

    def read(self, name, data=None, **source):
        """The build of one source."""
        if data is not None:
            self.write(name, data)
        return self.build({"data": {"path": name, **source}})

    def error(self, action, *arguments, **keys):
        try:
            action(*arguments, **keys)
        except tokenmill.TokenmillError as error:
            return str(error)
        raise AssertionError("it did not fail")

    def start(self, *arguments, environment=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        environment = os.environ | (environment or {})
        return subprocess.Popen([*COMMAND, *map(str, arguments)], cwd=self.folder, env=environment, **options)

    def command(self, *arguments, environment=None, ok=True):
        process = self.start(*arguments, environment=environment)
        return finish(process, ok)


def finish(process, ok=True):
    try:
        out, err = process.communicate(timeout=150)
    finally:
        process.kill()
    assert "Traceback" not in err, err
    assert (process.returncode == 0) == ok, err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)
