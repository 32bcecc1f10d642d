"""Every row read is in the build or counted under a reason, whatever it is stored in."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from collections import Counter

import pyarrow as pa
import pytest

from tests.support.archives import ARCHIVES
from tests.support.hub import parquet
from tests.support.project import jsonl

BAD = b"\xff"  # no UTF-8
CODECS = {
    "": lambda data: data,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0) + bytes(4),
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
CONDITIONS = {
    None: lambda row: True,
    "n >= 5": lambda row: row["n"] is not None and row["n"] >= 5,
    "n != 3": lambda row: row["n"] not in (None, 3),
    "lang in [en, de]": lambda row: row["lang"] in ("en", "de"),
    "part == a": lambda row: row["part"] == "a",
}


def records(rows):
    """A bad row of JSON has a list for its text."""
    return [{"text": [1] if r["text"] == BAD else r["text"].decode(), "n": r["n"], "lang": r["lang"]} for r in rows]


def table(rows):
    kinds = {"text": pa.binary(), "n": pa.int64(), "lang": pa.string()}
    return pa.table({name: pa.array([row[name] for row in rows], kind) for name, kind in kinds.items()})


def delimited(rows, delimiter):
    sink = io.StringIO()
    cells = [(row["text"].decode("latin-1"), row["n"], row["lang"]) for row in rows]
    csv.writer(sink, delimiter=delimiter).writerows([("text", "n", "lang"), *cells])
    return sink.getvalue().encode("latin-1")


def arrow(rows, new):
    sink = io.BytesIO()
    with new(sink, table(rows).schema) as writer:
        writer.write_table(table(rows), max_chunksize=7)
    return sink.getvalue()


FORMATS = {
    "jsonl": lambda rows: jsonl(records(rows)),
    "json": lambda rows: json.dumps(records(rows), indent=1).encode(),
    "csv": lambda rows: delimited(rows, ","),
    "tsv": lambda rows: delimited(rows, "\t"),
    "parquet": lambda rows: parquet(table(rows).to_pydict(), row_group_size=9),
    "arrow": lambda rows: arrow(rows, pa.ipc.new_stream),
    "feather": lambda rows: arrow(rows, pa.ipc.new_file),
}


def random_file(chance, number):
    part, kind, codec = chance.choice("ab"), chance.choice([*FORMATS]), chance.choice([*CODECS])
    rows = [{"text": b"first of %d" % number, "n": 7, "lang": "en", "part": part}]
    for index in range(chance.choice([0, 5, 150])):
        text = chance.choices([b"%d.%d " % (number, index) * chance.randint(1, 30), b"", BAD, b"same"], [7, 1, 1, 1])[0]
        n, lang = chance.choice([None, *range(9)]), chance.choice(["en", "de", "fr"])
        rows.append({"text": text, "n": n, "lang": lang, "part": part})
    data = FORMATS[kind](rows)
    cut = chance.randrange(len(data))
    return f"part={part}/{number}.{kind}{codec}", CODECS[codec](data[:cut]) + CODECS[codec](data[cut:]), rows


def outcome(row, passes, longest):
    if row["text"] in (BAD, b""):
        return "bad_row" if row["text"] else "empty"
    return "where" if not passes(row) else "too_long" if len(row["text"]) > longest else "kept"


@pytest.mark.parametrize("seed", range(25))
def test_every_row_is_kept_or_counted_under_its_reason(project, small_units, seed):
    chance, stored = random.Random(seed), {}
    for folder in range(3):
        files = [random_file(chance, 10 * folder + number) for number in range(chance.randint(1, 4))]
        if archive := chance.choice([None, chance.choice([*ARCHIVES])]):
            project.write(f"d/{folder}/{archive}", ARCHIVES[archive]({name: data for name, data, _ in files}))
            stored |= {f"d/{folder}/{archive}/{name}": rows for name, _, rows in files}
        else:
            stored |= {project.write(f"d/{folder}/{name}", data): rows for name, data, rows in sorted(files)}
    where, longest = chance.choice([*CONDITIONS]), chance.choice([100, 1000])
    outcomes = [
        (name, n, outcome(row, CONDITIONS[where], longest)) for name in stored for n, row in enumerate(stored[name])
    ]
    kept = [(name, n) for name, n, each in outcomes if each == "kept"]

    built = project.read("d", where=where or [], max_length=longest, on_bad_row="skip")
    assert built.texts() == [stored[name][n]["text"].decode() for name, n in kept]
    for origin, (name, n) in zip(built.origins(), kept, strict=True):
        assert origin["file"] == name
        assert origin["row"] == n or origin["byte"]
    source = built.sources["data"]
    assert source["dropped"] == Counter(each for _, _, each in outcomes if each != "kept")
    assert source["rows_read"] == len(outcomes)
    assert len(source["bad_rows"]) == source["dropped"].get("bad_row", 0)
