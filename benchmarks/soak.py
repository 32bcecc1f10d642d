"""Build random recipes under faults, and check after each that no reader can get a wrong byte.

    python benchmarks/soak.py [--faults 1000] [--seed 0]
    python benchmarks/soak.py --round SEED              # repeat the round that failed
    python benchmarks/soak.py --without fence           # take a guard out, to see it fail

Every server runs on loopback. S3 is SeaweedFS when TOKENMILL_TEST_S3=seaweedfs, or else moto.
"""

import argparse
import logging
import os
import shlex
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from soaking.actors import share_paths
from soaking.faults import FAULTS
from soaking.guards import GUARDS
from soaking.rounds import ROUND_FAULTS, Settings, play_round

from tests.support.servers import S3Server, wait_for
from tokenmill.machine import usable_cores
from tokenmill.storage.location import Location

#: A run's rounds have the seeds from `seed * ROUNDS_A_SEED` on.
ROUNDS_A_SEED = 100_000
EXECUTORS = ("threads", "processes", "dask")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000, help="stop once this many have landed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--round", type=int, nargs="+", metavar="SEED", help="play only these rounds")
    parser.add_argument("--lanes", type=int, default=2 * usable_cores(), help="rounds at a time")
    parser.add_argument("--per-round", type=int, default=ROUND_FAULTS, help="faults tried in a round")
    parser.add_argument("--storage", choices=["disk", "s3"])
    parser.add_argument("--executor", choices=EXECUTORS)
    parser.add_argument("--only", choices=FAULTS, help="one kind of fault")
    parser.add_argument("--without", choices=GUARDS, help="take this guard out of the builders")
    parser.add_argument("--s3-port", type=int, help="of a server of the tests' that is already running")
    return parser.parse_args()


def start_s3(folder: Path, port: int | None, stack: ExitStack) -> int:
    folder.mkdir()
    server = S3Server(folder)
    os.environ.update(server.environment, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port or server.port}")
    if port is None:
        server.start()
        stack.callback(server.kill)
        fs = Location("s3://tests").fs
        wait_for(lambda: fs.exists("tests") or fs.mkdir("tests"), "a bucket")
        wait_for(lambda: fs.pipe_file("tests/ready", b"1") or True, "a first write")
    return port or server.port


def repeating(seed: int, arguments: argparse.Namespace) -> str:
    words = ["python", "benchmarks/soak.py", "--round", str(seed)]
    for name in ("storage", "executor", "only", "without"):
        words += [f"--{name}", value] if (value := getattr(arguments, name)) else []
    return shlex.join([*words, "--per-round", str(arguments.per_round)])


def report(tally: Counter[tuple[str, ...]], seconds: float) -> None:
    settings = [f"{storage}, {executor}" for storage in ("disk", "s3") for executor in EXECUTORS]
    print(f"{'':18}" + "".join(f"{setting:>17}" for setting in settings))
    for fault in FAULTS:
        print(f"{fault:18}" + "".join(f"{tally['fault', fault, setting]:17}" for setting in settings))
    after = ", ".join(f"{name} {tally['after', name]:,}" for name in ("the old build", "a new build", "a refusal"))
    print(f"After a fault, a reader got: {after}.")
    print(f"A loader beside them finished {tally['pass', 'whole']:,} passes and refused {tally['pass', 'refused']:,}.")
    print(f"{landed(tally):,} faults in {tally['round',]:,} rounds and {seconds:.0f} s, and no wrong byte.")


def landed(tally: Counter[tuple[str, ...]]) -> int:
    return sum(number for key, number in tally.items() if key[0] == "fault")


def main() -> int:
    arguments, began = parse_arguments(), time.monotonic()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    logging.getLogger("tokenmill").setLevel(logging.ERROR)
    share_paths()
    sys.setswitchinterval(0.001)  # the proxies share this process with the readers
    seeds = iter(arguments.round or count(arguments.seed * ROUNDS_A_SEED))
    tally: Counter[tuple[str, ...]] = Counter()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenmill-soak-"))).resolve()
        port = None if arguments.storage == "disk" else start_s3(folder / "s3", arguments.s3_port, stack)
        chosen = {name: getattr(arguments, name) for name in ("per_round", "storage", "executor", "only", "without")}
        settings = Settings(folder, port, **chosen)
        lanes = stack.enter_context(ThreadPoolExecutor(arguments.lanes))
        playing: dict[Future[Counter[tuple[str, ...]]], int] = {}
        while True:
            while len(playing) < arguments.lanes:
                enough = not arguments.round and landed(tally) + arguments.per_round * len(playing) >= arguments.faults
                if enough or (seed := next(seeds, None)) is None:
                    break
                playing[lanes.submit(play_round, seed, settings)] = seed
            if not playing:
                break
            for future in wait(playing, return_when=FIRST_COMPLETED).done:
                seed = playing.pop(future)
                if error := future.exception():
                    traceback.print_exception(error)
                    print(f"Round {seed} failed. Repeat it with: {repeating(seed, arguments)}", flush=True)
                    return 1
                tally += future.result()
                print(f"{landed(tally):,} faults, {time.monotonic() - began:.0f} s", file=sys.stderr)
    report(tally, time.monotonic() - began)
    return 0


if __name__ == "__main__":
    sys.exit(main())
