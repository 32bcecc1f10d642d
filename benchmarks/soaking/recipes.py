"""Small random inputs, and recipes over them that give different builds, often with files of the same sizes."""

import gzip
import json
import random
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from soaking.guards import REQUEST_BYTES

VARIANTS = 3


def _write_file(chance: random.Random, stem: Path, kind: str, texts: list[str]) -> None:
    if kind == "parquet":
        pq.write_table(pa.table({"text": texts}), f"{stem}.parquet", row_group_size=chance.randint(10, 60))
    elif kind == "csv":
        Path(f"{stem}.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts)))
    else:
        data = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        Path(f"{stem}.{kind}").write_bytes(gzip.compress(data) if kind.endswith(".gz") else data)


def _write_source(chance: random.Random, folder: Path, large: bool) -> int:
    """Returns its characters."""
    folder.mkdir(parents=True)
    words = ["".join(chance.choices("abcdefghijklmnop", k=chance.randint(2, 9))) for _ in range(200)]
    kind, characters = chance.choice(["jsonl", "jsonl.gz", "parquet", "csv"]), 0
    for number in range(chance.randint(1, 2)):
        texts = [" ".join(chance.choices(words, k=chance.randint(3, 60))) for _ in range(chance.randint(40, 120))]
        texts += chance.sample(texts, 3)
        if large and not number:  # as uint32, these take more than one request
            texts += [f"{n} {texts[n]} " + "z" * (REQUEST_BYTES // 100) for n in range(32)]
        _write_file(chance, folder / str(number), kind, texts)
        characters += sum(map(len, texts))
    return characters


def random_recipes(chance: random.Random, folder: Path, large: bool) -> list[dict[str, Any]]:
    """Each lacks only its output and its cache."""
    names = ["web", "code"][: chance.randint(1, 2)]
    characters = {name: _write_source(chance, folder / name, large and name == "web") for name in names}
    common: dict[str, Any] = {
        "tokenizer": "bytes",
        "sources": {name: {"path": str(folder / name)} for name in names},
        "stages": "in_order",
        "dtype": "uint32" if large else chance.choice(["auto", "uint32"]),
        "validation": 0 if large else chance.choice([0, 0, "10%", 500]),
    }
    if chance.random() < 0.3:
        common["dedup"] = "exact"
    if chance.random() < 0.25:
        common["packing"] = {"best_fit": 128}
    if chance.random() < 0.3:
        first = {name: size // 5 for name, size in characters.items()}
        common["stages"] = [{"mix": first}, {"mix": dict.fromkeys(names, "all")}]
    sharded = not large and chance.random() < 0.5
    recipes = [common | {"seed": seed} for seed in chance.sample(range(1000), VARIANTS)]
    for recipe in recipes:
        if sharded and chance.random() < 0.8:
            recipe["shard_tokens"] = sum(characters.values()) // chance.randint(2, 4)
    return recipes
