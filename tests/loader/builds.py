"""Write builds as docs/format.md describes them, with NumPy alone. A token's id is its position."""

import hashlib
import io
import json
import os
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from tokenmill.loader import Loader

PIECE = [("position", "<u8"), ("document", "<u8"), ("start", "<u4"), ("length", "<u4")]


def digest(data):
    return hashlib.sha256(data).hexdigest()


def counting(end, start=0):
    return np.arange(start, end)


def put(path, data):
    """Replace a file by rename, as a publish does."""
    Path(f"{path}.new").write_bytes(data)
    os.replace(f"{path}.new", path)


def provenance(sources, **options):
    """The one thing here that needs pyarrow."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"source": pa.array(sources, pa.string()).dictionary_encode(), "row": range(len(sources))})
    pq.write_table(table, written := io.BytesIO(), **{"row_group_size": 37} | options)
    return written.getvalue()


def describe_split(name, tokens, dtype, *, spans=None, offsets=None, shard_tokens=None, pieces=None, mask=None,
                   sources=None, parquet=None):  # fmt: skip
    """The files and the manifest's record of one split. `spans` maps each name to its end.

    `mask` goes by stored token, and `sources` by document.
    """
    tokens = np.asarray(tokens).astype(dtype)
    offsets = np.asarray([0, len(tokens)] if offsets is None else offsets, "<u8")
    if shard_tokens:
        starts = range(0, len(tokens), shard_tokens)
        shards = {f"{name}-{i:05}.bin": tokens[at : at + shard_tokens] for i, at in enumerate(starts)}
    else:
        shards = {f"{name}.bin": tokens}
    files = {file: ids.tobytes() for file, ids in shards.items()} | {f"{name}.offsets.bin": offsets.tobytes()}
    if pieces is not None:
        pieces = np.array(pieces, PIECE)
        files[f"{name}.pieces.bin"] = pieces.tobytes()
        order = np.lexsort((pieces["start"], pieces["document"]))
        files[f"{name}.piece_order.bin"] = order.astype("<u8").tobytes()
    if sources is not None:
        files[f"{name}.docs.parquet"] = provenance(sources, **parquet or {})
    trained = {}
    if sources is not None and parquet is None:  # or else as release 0.1 wrote it
        names, numbers = np.unique(sources, return_inverse=True)
        files[f"{name}.sources.bin"], trained = numbers.astype("<u2").tobytes(), {"sources": names.tolist()}
    if mask is not None:
        files[f"{name}.mask.bin"] = np.packbits(mask, bitorder="little").tobytes()
        trained |= {"trained": int(np.sum(mask))}
    spans = spans or {"main": len(tokens)}
    return files, trained | {
        "tokens": len(tokens),
        "padding": len(tokens) - int(offsets[-1]),
        "documents": len(offsets) - 1,
        "shards": [{"file": f, "tokens": len(ids), "sha256": digest(files[f])} for f, ids in shards.items()],
        "spans": [
            {"name": span, "start": start, "end": end, "hash": digest(tokens[start:end].tobytes())}
            for span, (start, end) in zip(spans, pairwise([0, *spans.values()]), strict=True)
        ],
    }


def write_build(folder, train, *, val=None, dtype="uint16", eos=0, bos=None, vocab_size=None,
                row_tokens=None, tokenizer=b"{}", **layout):  # fmt: skip
    """`layout` describes train; `val` is a dict of the same, with `tokens`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files, splits = {"tokenizer.json": tokenizer}, {}
    for name, split in {"train": {"tokens": train, **layout}, "val": val}.items():
        if split is not None:
            written, splits[name] = describe_split(name, dtype=dtype, **split)
            files |= written
    manifest = {
        "format": "tokenmill",
        "format_version": 2 if any("trained" in split for split in splits.values()) else 1,
        "status": "complete",
        "id": digest(json.dumps([split["spans"] for split in splits.values()]).encode()),
        "dtype": dtype,
        "vocab_size": vocab_size or int(np.max(train, initial=0)) + 1,
        "special_ids": {"eos": eos, "bos": bos},
        "packing": {"row_tokens": row_tokens} if row_tokens else None,
        "splits": splits,
        "sources": {name: {} for name in sorted(set(layout.get("sources", ())))},
        "files": {name: {"bytes": len(data), "sha256": digest(data)} for name, data in files.items()},
    }
    put(folder / "manifest.json", json.dumps(manifest | {"status": "publishing"}).encode())
    for name, data in files.items():
        put(folder / name, data)
    put(folder / "manifest.json", json.dumps(manifest).encode())
    return folder


def write_documents(folder, documents, *, trains=None, **options):
    """`trains` gives the mask from the stored ids."""
    offsets, tokens = np.cumsum([0, *map(len, documents)]), np.concatenate(documents)
    return write_build(folder, tokens, offsets=offsets, mask=trains and trains(tokens), **options)


def write_packed(folder, documents, row_tokens, *, eos=0, trains=None, **options):
    """First-fit rows, with long documents cut at odd places. Also returns each row's pieces, as id lists."""
    rows = []
    for number, document in enumerate(documents):
        cuts = [0] if len(document) <= row_tokens else [0, *range(1, len(document), row_tokens)]
        for start, end in pairwise([*cuts, len(document)]):
            fits = (row for row in rows if sum(len(ids) for *_, ids in row) + end - start <= row_tokens)
            if (row := next(fits, None)) is None:
                rows.append(row := [])
            row.append((number, start, list(document[start:end])))
    tokens, pieces = [], []
    for row in rows:
        for number, start, ids in row:
            pieces.append((len(tokens), number, start, len(ids)))
            tokens += ids
        tokens += [eos] * (-len(tokens) % row_tokens)
    offsets = np.cumsum([0, *map(len, documents)])
    options["mask"] = trains and trains(np.array(tokens))
    write_build(folder, tokens, offsets=offsets, pieces=pieces, row_tokens=row_tokens, eos=eos, **options)
    return Path(folder), [[ids for *_, ids in row] for row in rows]


def write_mixed(folder, chance, seq_len, *, first=1, packed=False, masked=True, **options):
    """Documents of a few sources, in which no id comes twice. Returns each id's document, source and mask bit."""
    lengths = [chance.choice([2, 3, 7, 30]) for _ in range(60)]
    ids = counting(first + sum(lengths), first)
    trained = {id: not masked or chance.random() < 0.6 for id in ids.tolist()}
    sources = [chance.choice(["web", "cöde", f"only-{first}"]) for _ in lengths]
    documents = np.split(ids, np.cumsum(lengths)[:-1])
    options |= {"sources": sources, "trains": np.vectorize(lambda id: trained.get(id, False)) if masked else None}
    if packed:
        write_packed(folder, documents, seq_len, **options)
    else:
        write_documents(folder, documents, spans={"a": len(ids) // 3, "b": len(ids)}, **options)
    return {id: (number, sources[number], trained[id]) for number, own in enumerate(documents) for id in own.tolist()}


def resumed(state, build, allow_new_build=False, **options):
    loader = Loader(build, **options)
    loader.load_state_dict(json.loads(json.dumps(state)), allow_new_build=allow_new_build)
    return loader


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    put(folder / "manifest.json", json.dumps(manifest).encode())


def upload(folder, url, fs):
    """Publish a build to S3: the mark, the files, then the manifest."""
    manifest = (folder / "manifest.json").read_bytes()
    fs.pipe_file(f"{url}/manifest.json", manifest.replace(b'"complete"', b'"publishing"'))
    fs.pipe({f"{url}/{f.name}": f.read_bytes() for f in folder.iterdir() if f.name != "manifest.json"})
    fs.pipe_file(f"{url}/manifest.json", manifest)
    return url


def first_ids(batches):
    """The first id of each row of each batch: where an id is its position, the window's start."""
    return [x[:, 0].tolist() for x, *_ in batches]


def global_batches(loaders, steps=None):
    """The same, with the ranks' batches of each step side by side."""
    ranks = [first_ids(islice(loader, steps)) for loader in loaders]
    return [[start for rank in step for start in rank] for step in zip(*ranks, strict=True)]
