"""Recipes whose ids and cache keys a release has fixed. They use the public surface alone, so any release runs them.

To record what a release gives: PYTHONPATH=ITS_CHECKOUT python tests/released/recipes.py > tests/released/recorded.json
"""

import gzip
import hashlib
import json
import tempfile
from pathlib import Path

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

import tokenmill


class Steady(MemoryFileSystem):
    """A file's URL and version enter its parts' keys, so these are the same on every machine."""

    protocol = "steady"
    store, pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("steady://"))

    def info(self, path, **options):
        return super().info(path, **options) | {"ETag": "first"}

    def find(self, path, detail=False, **options):
        found = super().find(path, **options)
        return {name: self.info(name) for name in found} if detail else found


fsspec.register_implementation("steady", Steady, clobber=True)


def text(number):
    noise = hashlib.shake_128(b"%d" % number).hexdigest(8 + number * 37 % 150)
    return f"é{number} " + noise.replace("a", " ").replace("b", " the ")


def lines(numbers):
    rows = ({"text": text(n), "score": n * 7919 % 101 / 4, "lang": "en" if n % 3 else "de"} for n in numbers)
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write_inputs():
    files = {f"web/{n:02}.jsonl": lines(range(n * 450, n * 450 + 500)) for n in range(30)}
    files |= {f"small/{n}.txt": (text(n) * 40).encode() for n in range(2000)}
    files["code.jsonl.gz"] = gzip.compress(lines(range(12_000, 15_000)), 0, mtime=0)
    files["dev.jsonl"], files["eval.jsonl"] = lines(range(0, 14_000, 90)), lines(range(5, 14_000, 11))
    files["table.csv"] = ("id,text\n" + "".join(f"{n},{text(n)}\n" for n in range(20_000, 20_400))).encode()
    files["array.json"] = json.dumps([{"text": text(n)} for n in range(21_000, 21_300)], indent=1).encode()
    files["table.parquet"] = (Path(__file__).parent / "table.parquet").read_bytes()
    files["tiny.jsonl"] = b"".join(b'{"text":"%d"}\n' % n for n in range(1_200_000))
    files["large.jsonl"] = b"".join(b'{"text":"%d %s"}\n' % (n, b"word " * 4000) for n in range(1800))
    Steady().pipe({f"/{name}": data for name, data in files.items()})


def at(name, **keys):
    return {"path": f"steady://{name}", **keys}


BOTH = {"web": at("web"), "code": at("code.jsonl.gz")}
STAGES = [{"mix": {"web": "1.2M", "code": "200k"}}, {"tokens": "400k", "mix": {"web": "70%", "code": "30%"}}]
MIX = {"sources": BOTH, "stages": STAGES, "validation": "2%", "test": "5k"}
RECIPES = {
    "many units": MIX,
    "in file order": MIX | {"shuffle": False},
    "a count divided by size": {"sources": BOTH | {"code": at("code.jsonl.gz", tokens="9k")}, "validation": "50k"},
    "grouped files": {"sources": {"small": at("small", tokens="9M")}},
    "ranges and several blocks": {"sources": {"large": at("large.jsonl")}},
    "a unit of two parts": {"sources": {"tiny": at("tiny.jsonl")}},
    "other formats": {"sources": {name: at(name) for name in ("table.csv", "array.json", "table.parquet")}},
    "epochs": {
        "sources": BOTH | {"code": at("code.jsonl.gz", max_epochs=5, min_length=60, max_length=300)},
        "stages": [{"mix": {"code": "300k", "web": "50k"}}, {"mix": {"code": "500k"}}, {"mix": {"code": "700k"}}],
    },
    "where": {"sources": {"web": at("web", where=["score >= 5.25", "lang == en"])}},
    "order_by": MIX
    | {"sources": {"web": at("web", order_by="-score"), "code": at("code.jsonl.gz", order_by="length")}},
    "dedup": MIX | {"dedup": "exact", "seed": 3},
    "decontamination": MIX | {"decontaminate": at("eval.jsonl", ngram=8)},
    "decontamination and a count": {"sources": BOTH, "validation": "50k", "decontaminate": at("eval.jsonl")},
    "best-fit": MIX | {"packing": {"best_fit": 256}},
    "shards": MIX | {"shard_tokens": "300k", "dtype": "uint32"},
    "validation_split": {"sources": BOTH | {"web": at("web", validation_split="steady://dev.jsonl")}},
    "many sources": {
        "sources": {f"s{n}": at(f"web/{n:02}.jsonl") for n in range(12)},
        "stages": [{"mix": {f"s{n}": 3000 + 1000 * n for n in range(12)}}] * 3,
        "dedup": "exact",
        "validation": "12k",
    },
    "BPE": {"sources": BOTH, "tokenizer": {"path": "openai-community/gpt2", "bos": 50256}},
}


def outcome(name, folder):
    """The build's id, its token files and tables, and the names of the parts and columns that it needs."""
    cache = Path(folder) / "cache"
    recipe = {"tokenizer": "bytes", "stages": "in_order"} | RECIPES[name]
    manifest = tokenmill.build(recipe, output=Path(folder) / "out", cache=cache, direct=True, workers=1)
    files = {name: file["sha256"][:16] for name, file in manifest["files"].items() if name.endswith(".bin")}
    figures = {name: [source["kept"], source["dropped"]] for name, source in manifest["sources"].items()}
    keys = sorted(path.name for path in cache.glob("parts/*/*") if path.suffix in (".part", ".sidecar"))
    return {"id": manifest["id"], "files": files, "rows": figures, "keys": keys}


if __name__ == "__main__":
    write_inputs()
    recorded = {}
    for case in RECIPES:
        with tempfile.TemporaryDirectory() as scratch:
            recorded[case] = outcome(case, scratch)
    print("{\n" + ",\n".join(f"{json.dumps(case)}: {json.dumps(each)}" for case, each in recorded.items()) + "\n}")
