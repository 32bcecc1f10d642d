"""What people run today, each written as its users would. One peer a process.

    python benchmarks/peers.py PEER TOKENIZER_JSON EOS OUT_FOLDER FILE...

Each writes uint16 tokens with an EOS after every document, on all cores where it can, syncs them, and prints
the count.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
PLAIN = {"add_special_tokens": False, "encode_special_tokens": True, "padding": None, "truncation": None}


def text_column(file: str) -> str:
    import pyarrow.parquet as pq

    return "text" if "text" in pq.ParquetFile(file).schema.names else "content"


@contextmanager
def synced(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "wb") as sink:
        yield sink
        sink.flush()
        os.fsync(sink.fileno())


def _by_gigatoken(tokenizer: str, files: list[str]) -> Iterator[Any]:
    """Encode Parquet with a `text` column, or JSONL. Nothing but gigatoken and NumPy is imported."""
    import gigatoken

    definition = json.loads(Path(tokenizer).read_text())
    definition["added_tokens"] = [token for token in definition["added_tokens"] if not token["special"]]
    encoder = gigatoken.Tokenizer.from_json(json.dumps(definition))
    for file in files:
        source = gigatoken.ParquetFileSource if file.endswith(".parquet") else gigatoken.JsonlFileSource
        yield encoder.encode_files(source([file])).layout


def gigatoken_alone(tokenizer: str, eos: int, out: Path, files: list[str]) -> int:
    """Read and encode, and write nothing."""
    return sum(len(layout.content) + len(layout) for layout in _by_gigatoken(tokenizer, files))


def gigatoken_loop(tokenizer: str, eos: int, out: Path, files: list[str]) -> int:
    import numpy as np

    with synced(out / "train.bin") as sink:
        for layout in _by_gigatoken(tokenizer, files):
            sink.write(np.insert(np.asarray(layout.content.data).astype(np.uint16), layout.offsets.data[1:], eos))
        return sink.tell() // 2


def tokenizers_loop(tokenizer: str, eos: int, out: Path, files: list[str]) -> int:
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np
    import pyarrow.parquet as pq
    import tokenizers

    tokenizers.set_max_threads(1)
    encoder, end = tokenizers.Tokenizer.from_file(tokenizer).compile(), np.array([eos])

    def one_file(file: str) -> int:
        with synced(out / f"{Path(file).name}.bin") as sink:
            for batch in pq.ParquetFile(file).iter_batches(256, columns=[text_column(file)]):
                encodings = encoder.encode_batch(batch.column(0).to_pylist(), **PLAIN)
                pieces = [piece for each in encodings for piece in (np.from_dlpack(each.ids_dlpack), end)]
                sink.write(np.concatenate(pieces, dtype=np.uint16, casting="unsafe"))
            return sink.tell() // 2

    with ThreadPoolExecutor(CORES) as threads:
        return sum(threads.map(one_file, files))


def row_by_row(tokenizer: str, eos: int, out: Path, files: list[str]) -> int:
    import datasets
    import numpy as np
    import tokenizers

    encoder = tokenizers.Tokenizer.from_file(tokenizer).compile()
    with synced(out / "train.bin") as sink:
        for file in files:
            column = text_column(file)
            for row in datasets.load_dataset("parquet", data_files=file, split="train", streaming=True):
                sink.write(np.array([*encoder.encode(row[column], **PLAIN).ids, eos], np.uint16))
        return sink.tell() // 2


def _tiktoken_ranks(tokenizer: str) -> Iterator[tuple[bytes, int]]:
    """tiktoken would download GPT-2's vocabulary; this is the same one."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    byte_of = {chr(b): b for b in shown} | {chr(256 + n): b for n, b in enumerate(sorted({*range(256)} - {*shown}))}
    for token, rank in json.loads(Path(tokenizer).read_text())["model"]["vocab"].items():
        yield bytes(map(byte_of.__getitem__, token)), rank


def nanogpt(tokenizer: str, eos: int, out: Path, files: list[str]) -> int:
    import datasets
    import numpy as np
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    encoder = tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=dict(_tiktoken_ranks(tokenizer)), special_tokens={}
    )

    def process(text: str) -> dict[str, Any]:
        ids = [*encoder.encode_ordinary(text), eos]
        return {"ids": ids, "len": len(ids)}

    with synced(out / "train.bin") as sink:
        for column in {text_column(file) for file in files}:
            own = [file for file in files if text_column(file) == column]
            rows = datasets.load_dataset("parquet", data_files=own, split="train", cache_dir=str(out / "hf"))
            encoded = rows.map(process, input_columns=column, remove_columns=rows.column_names, num_proc=CORES)
            for batch in encoded.with_format("numpy").iter(1024):
                sink.write(np.concatenate(batch["ids"]).astype(np.uint16))
        return sink.tell() // 2


def datatrove(tokenizer: str, eos: int, out: Path, files: list[str]) -> int:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    eos_token = next(t["content"] for t in json.loads(Path(tokenizer).read_text())["added_tokens"] if t["id"] == eos)
    for column in {text_column(file) for file in files}:
        (listing := out / f"{column}.txt").write_text("\n".join(f[1:] for f in files if text_column(f) == column))
        steps = [
            ParquetReader("/", paths_file=str(listing), text_key=column),
            DocumentTokenizer(
                str(out / column), tokenizer, eos_token=eos_token, shuffle_documents=False, batch_size=1000
            ),
        ]
        LocalPipelineExecutor(steps, tasks=CORES, workers=CORES, logging_dir=str(out / f"log-{column}")).run()
    os.sync()
    return sum(path.stat().st_size for path in out.glob("*/*.ds")) // 2


def _extract_file(file: str) -> int:
    from fastwarc.warc import ArchiveIterator, WarcRecordType
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import bytes_to_str

    characters = 0
    with open(file, "rb") as stream:
        for record in ArchiveIterator(stream, record_types=WarcRecordType.response, auto_decode="all"):
            html = bytes_to_str(record.reader.read(), record.http_charset or "utf-8")
            characters += len(extract_plain_text(html, main_content=True, alt_texts=False, list_bullets=False))
    return characters


def resiliparse_loop(tokenizer: str, eos: int, out: Path, files: list[str]) -> int:
    """Read and extract, and neither tokenize nor write. It counts characters."""
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(CORES) as processes:
        return sum(processes.map(_extract_file, files))


def datatrove_crawl(tokenizer: str, eos: int, out: Path, files: list[str]) -> int:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.extractors import Trafilatura
    from datatrove.pipeline.readers import WarcReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    steps = [
        WarcReader(str(Path(files[0]).parent)),
        Trafilatura(),
        DocumentTokenizer(str(out / "tokens"), tokenizer, eos_token="<|endoftext|>"),
    ]
    LocalPipelineExecutor(steps, tasks=CORES, workers=CORES, logging_dir=str(out / "log")).run()
    os.sync()
    return sum(path.stat().st_size for path in out.glob("*/*.ds")) // 2


def decode_and_search(tokenizer: str, eos: int, out: Path, files: list[str]) -> int:
    """Decode every document of a token file on all cores, and count those that hold a text."""
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np
    import tokenizers

    (file, text), decoder = files, tokenizers.Tokenizer.from_file(tokenizer).compile()
    tokens = np.asarray(np.memmap(file, np.uint16, "r"))
    documents = np.split(tokens, np.flatnonzero(tokens == eos) + 1)

    def count(first: int) -> int:
        return sum(text in decoder.decode(ids.astype(np.uint32)) for ids in documents[first::CORES])

    with ThreadPoolExecutor(CORES) as threads:
        return sum(threads.map(count, range(CORES)))


def copy_with_sha256(tokenizer: str, eos: int, out: Path, files: list[str]) -> int:
    state = hashlib.sha256()
    with open(files[0], "rb") as source, synced(out / "train.bin") as sink:
        while block := source.read(4 << 20):
            state.update(block)
            sink.write(block)
        return sink.tell() // 2


if __name__ == "__main__":
    peer, tokenizer_json, eos_id, folder, *inputs = sys.argv[1:]
    print(json.dumps({"tokens": globals()[peer](tokenizer_json, int(eos_id), Path(folder), inputs)}))
