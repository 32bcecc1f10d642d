"""Sources behind a slow network, and Dask workers. Every server runs on loopback, on the same cores.

    python benchmarks/remote.py FILE... [--only latency,requests,dask]

It uses the tests' servers: the Hub stand-in, and SeaweedFS when TOKENMILL_TEST_S3=seaweedfs, or else moto.
"""

import argparse
import asyncio
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Thread

import numpy as np
import pyarrow as pa
from huggingface_hub import hf_hub_download
from measure import EOS, GPT2, Bench, Run, in_turns, print_table, require_equal, scratch, timed

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.hub import Hub, parquet
from tests.support.servers import BIN, S3Server, free_port, stop, wait_for

LATENCY = 0.05


def slow_proxy(port: int) -> int:
    """Its port. Each request waits `LATENCY` before it goes on to `port`."""

    async def connect(client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=1 << 22)
        answered = True

        async def relay(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            nonlocal answered
            with suppress(ConnectionError):
                while data := await source.read(1 << 22):
                    if source is client and answered:
                        await asyncio.sleep(LATENCY)
                    answered = source is server
                    sink.write(data)
                    await sink.drain()
            sink.close()

        await asyncio.gather(relay(client, to_server), relay(server, to_client))

    loop = asyncio.new_event_loop()
    listener = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    Thread(target=loop.run_forever, daemon=True).start()
    return listener.sockets[0].getsockname()[1]


def latency(bench: Bench, files: list[str], rounds: int) -> None:
    import s3fs

    (bench.folder / "s3").mkdir()
    s3, hub, tokenizer = S3Server(bench.folder / "s3"), Hub(), hf_hub_download(GPT2, "tokenizer.json")
    s3.start()
    try:
        os.environ.update(s3.environment)
        fs, contents = s3fs.S3FileSystem(), {Path(file).name: Path(file).read_bytes() for file in files}
        wait_for(lambda: fs.exists("bench") or fs.mkdir("bench"), "a bucket")
        for name, data in contents.items():
            wait_for(partial(lambda name, data: fs.pipe_file(f"bench/{name}", data) or True, name, data), "an upload")
        hub.push("bench/text", {f"data/train-{name}": data for name, data in contents.items()})
        hub.latency = LATENCY
        slow_s3 = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{slow_proxy(s3.port)}"}
        build = partial(bench.build, tokenizer=tokenizer)
        cases = {
            "local files": partial(build, files, "--direct"),
            "S3, +50 ms": partial(build, "s3://bench", "--direct", environment=slow_s3),
            "the Hub, +50 ms": partial(
                build, {"hub": "bench/text"}, "--direct", environment=hub.environment(bench.folder)
            ),
        }
        runs = in_turns(cases, rounds)
    finally:
        s3.kill()
        hub.close()
    require_equal("token counts", {name: run.tokens for name, run in runs.items()})
    print_table(runs, dict.fromkeys(list(cases)[1:], "local files"))


def requests(bench: Bench, files: list[str], rounds: int) -> None:
    """English Wikipedia's shape: 41 files of 283 MB, in 157 row groups each. The text is filler."""
    rows, size = 157_000, 1750
    filler = np.random.default_rng(0).integers(ord("a"), ord("z"), rows * size, np.uint8)
    text = pa.Array.from_buffers(
        pa.string(), rows, [None, pa.py_buffer(np.arange(rows + 1, dtype=np.int32) * size), pa.py_buffer(filler)]
    )
    names = [f"{number:012}" for number in range(rows)]
    # `where` keeps a row in a thousand, so that every byte of text is fetched and few are tokenized.
    columns = {"id": names, "url": names, "title": ["keep", *["drop"] * 999] * (rows // 1000), "text": text}
    data, hub = parquet(columns, row_group_size=1000, compression="none", use_dictionary=False), Hub()
    hub.blob = lambda view: f"{id(view):040x}"  # so that the 41 copies do not pass for one file
    hub.push("bench/wikipedia", {f"20231101.en/train-{n:05}-of-00041.parquet": memoryview(data) for n in range(41)})
    source = {"hub": "bench/wikipedia", "where": "title == keep"}
    bench.build(source, "--direct", tokenizer="bytes", environment=hub.environment(bench.folder))
    hub.close()
    require_equal("rows", {"expected": 41 * rows, "read": bench.manifest()["sources"]["text"]["rows_read"]})
    stored = 41 * len(data)
    print(f"\nWikipedia: {len(hub.requests):,} requests, {hub.bytes_sent / 1e9:.1f} GB sent of {stored / 1e9:.1f}.")


@contextmanager
def cluster(bench: Bench, cores: list[int]) -> Iterator[str]:
    """Each worker is pinned to a core."""
    from distributed import Client

    address, quiet = f"tcp://127.0.0.1:{free_port()}", {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        stack.callback(
            stop, subprocess.Popen([BIN / "dask", "scheduler", "--port", address.split(":")[-1], *local], **quiet)
        )
        for core in cores:
            command = [
                "taskset",
                "-c",
                str(core),
                BIN / "dask",
                "worker",
                address,
                "--nthreads",
                "1",
                "--no-nanny",
                *local,
            ]
            stack.callback(stop, subprocess.Popen(command, cwd=bench.folder, **quiet))
        with Client(address) as client:
            client.wait_for_workers(len(cores))
        yield address


def bare_loops(bench: Bench, files: list[str], cores: list[int]) -> Run:
    """A pinned gigatoken loop on each core, each with a like share of the files: what the machine allows."""
    shares: list[list[str]] = [[] for _ in cores]
    for file in sorted(files, key=os.path.getsize, reverse=True):
        min(shares, key=lambda share: sum(map(os.path.getsize, share))).append(file)
    loop = sys.executable, Path(__file__).with_name("peers.py"), "gigatoken_loop"
    tokenizer = hf_hub_download(GPT2, "tokenizer.json"), EOS[GPT2]

    def on_core(core: int, share: list[str]) -> Run:
        (folder := bench.folder / f"peer/{core}").mkdir(parents=True)
        return timed(["taskset", "-c", core, *loop, *tokenizer, folder, *share])

    bench.clear("peer")
    with ThreadPoolExecutor(len(cores)) as threads:
        runs = list(threads.map(on_core, cores, shares))
    tokens = sum(run.tokens for run in runs)
    return Run(max(run.seconds for run in runs), max(run.peak_bytes for run in runs), {"tokens": tokens})


def dask(bench: Bench, files: list[str], rounds: int) -> None:
    cores = sorted(os.sched_getaffinity(0))

    def on_workers(count: int, started: bool) -> Run:
        with cluster(bench, cores[:count]) as address:
            if started:  # as on a standing cluster: the imports are done and the encoder is loaded
                bench.build(files[:4], "--direct", "--dask", address, shard_tokens="32M")
            return bench.build(files, "--direct", "--dask", address, shard_tokens="32M")

    cases, against = {}, {}
    for label, started in (("fresh", False), ("standing", True)):
        one, two = f"one {label} worker", f"two {label} workers"
        cases |= {one: partial(on_workers, 1, started), two: partial(on_workers, 2, started)}
        against[one] = two
    loops = {"one bare loop": cores[:1], "two bare loops": cores[:2]}
    runs = in_turns(cases | {name: partial(bare_loops, bench, files, own) for name, own in loops.items()}, rounds)
    require_equal("builds", {name: runs[name].printed["id"] for name in cases})
    require_equal("token counts", {name: run.tokens for name, run in runs.items()})
    print_table(runs, against | {"one bare loop": "two bare loops"})


def main() -> None:
    groups = {group.__name__: group for group in (latency, requests, dask)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--only", default=",".join(groups))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    files = sorted(str(Path(file).resolve()) for file in arguments.files)
    for name in arguments.only.split(","):
        with scratch(arguments.scratch) as bench:
            groups[name](bench, files, arguments.rounds)


if __name__ == "__main__":
    main()
