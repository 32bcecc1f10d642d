"""Each adapter's tokens a second beside those of the bare loader with the same options. No model runs.

python benchmarks/trainers.py BUILD [--batch-size 32] [--seq-len 1024]
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

from tokenmill.loader import Loader

BATCHES, ROUNDS = 3000, 5
Feed = Callable[[], Iterable[Any]]


def hugging_face(build: str, batch_size: int, seq_len: int) -> Feed:
    import transformers

    from tokenmill.trainers.huggingface import Trainer

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    args = transformers.TrainingArguments(tempfile.gettempdir(), per_device_train_batch_size=batch_size, use_cpu=True)
    return Trainer(model=model, args=args, build=build, seq_len=seq_len, loader={"epochs": None}).get_train_dataloader


def lightning(build: str, batch_size: int, seq_len: int) -> Feed:
    from lightning import Trainer

    from tokenmill.trainers.lightning import DataModule

    data = DataModule(build, batch_size=batch_size, seq_len=seq_len, epochs=None, isolate=True)
    data.trainer = Trainer(accelerator="cpu", logger=False)
    return data.train_dataloader


def torchtitan(build: str, batch_size: int, seq_len: int) -> Feed:
    from tokenmill.trainers.torchtitan import DataLoader

    shape = {"max_context_length": seq_len, "num_tokens_per_microbatch": batch_size * seq_len}
    return partial(DataLoader.Config(path=build, repeat=True).build, dp_rank=0, dp_world_size=1, **shape)


def seconds(feed: Feed) -> float:
    began = time.perf_counter()
    for _ in islice(feed(), BATCHES):
        pass
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seq-len", type=int, default=1024)
    arguments = parser.parse_args()
    shape = {"batch_size": arguments.batch_size, "seq_len": arguments.seq_len}
    bare = partial(Loader, arguments.build, **shape, epochs=None, isolate=True, device="cpu")
    for adapter in (hugging_face, lightning, torchtitan):
        with suppress(ImportError):  # they need different versions of torch
            feed = adapter(arguments.build, **shape)
            alone, adapted = map(median, zip(*((seconds(bare), seconds(feed)) for _ in range(ROUNDS)), strict=True))
            speed = BATCHES * arguments.batch_size * arguments.seq_len / adapted / 1e6
            print(f"{adapter.__name__}: {speed:.0f}M tokens/s, {alone / adapted:.0%} of the bare loader")


if __name__ == "__main__":
    main()
