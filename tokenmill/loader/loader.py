"""The Loader: what a training loop iterates over."""

import operator
import os
import sys
import weakref
from bisect import bisect_right
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self

import numpy as np

from tokenmill.concurrency import read_ahead
from tokenmill.errors import TokenmillError, suggest
from tokenmill.loader.batches.delivery import ChosenDevice, deliver, find_device
from tokenmill.loader.batches.reading import NO_WINDOW, Batch, BatchReader
from tokenmill.loader.opening import open_stream
from tokenmill.loader.ranks import WorkerFlag, data_worker, find_rank
from tokenmill.loader.windows.order import ORDERS, WindowOrder
from tokenmill.loader.windows.resume import make_state, read_state
from tokenmill.loader.windows.schedule import Schedule
from tokenmill.storage.pinned.folder import Array

#: Batches are read in groups of about this many tokens, and this many groups ahead.
GROUP_TOKENS = 1 << 21
GROUPS_AHEAD = 2


def _integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TokenmillError(f"{name} must be an integer, not {value!r}.") from None
    if least is not None and number < least:
        raise TokenmillError(f"{name} must be at least {least}, not {number}.")
    return number


class Loader:
    """Batches `(x, y)` of shape [batch_size, seq_len], where y is x shifted by one token.

    Args:
        build: a build's folder, URL or manifest.json; a raw token file or a folder of them; or arrays of ids.
        split: "train", "val" or "test".
        batch_size: windows for each rank. Rank r takes the r-th slice of each global batch.
        seq_len: window i is tokens i * seq_len to (i + 1) * seq_len, inclusive.
        device: a torch device, or None for NumPy arrays.
        order: "curriculum", "sequential", "shuffled", or "random", which is endless.
        seed: picks the order. It must be the same on every rank.
        epochs: passes over the split, joined into one sequence. None is endless.
        rank, world_size: by default from torch.distributed, else from the launcher's environment.
        source: read one source's range of "val" or "test".
        in_memory: copy the split into RAM now.
        drop_last: False serves the last partial batch too, padded with y = -100.
        boundaries: yield `(x, y, info)`, with "position_ids", "cu_seqlens" and "max_seqlen" in `info`.
        dtype: how raw files store their ids, "uint16" or "uint32".
        int32: yield int32 in place of int64.
    """

    def __init__(
        self,
        build: str | os.PathLike[str] | Array | Sequence[Any],
        split: str = "train",
        *,
        batch_size: int,
        seq_len: int,
        device: Any = None,
        order: str = "curriculum",
        seed: int = 0,
        epochs: int | None = 1,
        rank: int | None = None,
        world_size: int | None = None,
        source: str | None = None,
        in_memory: bool = False,
        drop_last: bool = True,
        boundaries: bool = False,
        dtype: Any = None,
        int32: bool = False,
    ) -> None:
        self._batch_size = _integer("batch_size", batch_size, 1)
        seq_len, seed = _integer("seq_len", seq_len, 1), _integer("seed", seed)
        if order not in ORDERS:
            raise TokenmillError(f'there is no order "{order}". {suggest(str(order), ORDERS)}')
        self._epochs = None if epochs is None or order == "random" else _integer("epochs", epochs, 1)
        self._rank = None if rank is None else _integer("rank", rank, 0)
        self._world_size = None if world_size is None else _integer("world_size", world_size, 1)
        self._device, self._int32, self._drop_last = find_device(device), int32, drop_last
        self._chosen_device = ChosenDevice(self._device)

        stream = open_stream(build, split, source=source, boundaries=boundaries, dtype=dtype)
        if stream.row_tokens not in (None, seq_len):
            raise TokenmillError(
                f"{stream.name} is packed in rows of {stream.row_tokens} tokens, so seq_len must be "
                f"{stream.row_tokens}, not {seq_len}."
            )
        self._stream = stream
        if stream.folder is not None:  # at once, and not only when the thread that reads ahead has ended
            weakref.finalize(self, stream.folder.close)
        packed = stream.row_tokens is not None
        self._order = WindowOrder(
            stream.stretches,
            [stage["start"] for stage in stream.stages],
            name=order,
            seq_len=seq_len,
            seed=seed,
            packed=packed,
            short=not drop_last,
        )
        self._settings: dict[str, Any] = {
            "split": stream.split,
            "source": source,
            "seq_len": seq_len,
            "packed": packed,
            "order": order,
            "seed": seed,
        }
        self._resumed_at = 0  # windows
        self._yielded = 0  # batches since then
        self._ended = False  # the next iteration starts again
        self._begun: Schedule | None = None
        self._feed: Generator[Batch, None, None] | None = None
        self._feed_process = 0
        self._in_workers = WorkerFlag()
        self._dealt: int | None = None  # in a worker: the steps that its share of the batches has covered
        self._require_a_batch()
        if in_memory:
            self._stream = stream.in_memory()
        self._reader = BatchReader(
            self._stream, seq_len=seq_len, width=self._order.width, boundaries=boundaries, int32=int32
        )

    @property
    def vocab_size(self) -> int | None:
        """The build's largest id plus one. Raw tokens have None."""
        return self._stream.vocab_size

    @property
    def step(self) -> int:
        """The batches yielded so far, with those before a resumption counted at today's batch size."""
        return self._schedule().first_step + self._yielded

    @property
    def stage_steps(self) -> dict[str, int]:
        """The step, from 0, whose global batch holds each stage's first window in the first epoch.

        Empty where there is no curriculum: outside train, and in the shuffled and random orders.
        """
        if self._order.name in ("shuffled", "random"):
            return {}
        firsts, schedule = self._order.stage_windows, self._schedule()
        return {stage["name"]: schedule.step_of(firsts[i]) for i, stage in enumerate(self._stream.stages)}

    @property
    def stage(self) -> str | None:
        """The stage of the batch last yielded, or of the first batch. It is the same on every rank."""
        if self._order.name in ("shuffled", "random") or not self._stream.stages:
            return None
        schedule = self._schedule()
        last = (schedule.windows_after(self._yielded) or schedule.windows_after(1)) - 1
        index = bisect_right(self._order.stage_windows, last % self._order.windows) - 1
        return self._stream.stages[index]["name"]

    def __len__(self) -> int:
        """The batches of the whole run, whatever has been yielded."""
        if (steps := self._schedule().steps) is None:
            raise TypeError('an endless loader (epochs=None or order="random") has no length')
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        """Go on from the last batch yielded, or start again if that was the end."""
        if (worker := data_worker()) is not None:
            if self._ended:
                self._seek(0)
            self._in_workers.set()
            self._dealt = self._yielded
            return self._worker_batches(*worker)
        self._chosen_device.note()
        return self._batches()

    def get_batch(self) -> Batch:
        """The next batch, starting again after the end."""
        for _ in range(2):  # a state saved at the end has nothing left the first time
            for batch in self._batches():
                return batch
        raise AssertionError("a loader has at least one batch")

    def window_starts(self, step: int) -> Array:
        """The first token of each window that this rank gets at `step`, by row. Padding rows are left out."""
        schedule, step = self._schedule(), _integer("step", step, 0)
        if schedule.steps is not None and step >= schedule.steps:
            raise TokenmillError(
                f"there is no step {step}: {self._stream.name} gives steps 0 to {schedule.steps - 1} "
                f"with epochs={self._epochs}."
            )
        starts = schedule.starts(np.array([step]))[0]
        return starts[starts != NO_WINDOW]

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """Where the run stands, as plain JSON values. It is the same on every rank.

        DataLoader workers iterate over copies of the loader. With them, pass as `batches` how many this
        rank has consumed since the loader was made or its state was loaded.
        """
        schedule = self._schedule()
        if batches is None and self._dealt is not None:  # torchdata keeps a state for each worker
            return make_state(self._stream, self._settings, schedule.windows_after(self._dealt))
        if batches is None and self._in_workers.is_set() and not self._yielded:
            raise TokenmillError(
                "DataLoader workers read this loader, so it cannot know how far training has come. "
                "Call state_dict(batches=N), with the batches consumed since it was made or resumed."
            )
        batches = self._yielded if batches is None else _integer("batches", batches, 0)
        if schedule.steps is not None and batches > (left := schedule.steps - schedule.first_step):
            raise TokenmillError(
                f"batches={batches} is more than the {left} that this loader had to give. "
                "Count them from where it was made or its state was loaded."
            )
        return make_state(self._stream, self._settings, schedule.windows_after(batches))

    def load_state_dict(self, state: Mapping[str, Any], *, allow_new_build: bool = False) -> None:
        """Go on from a state, at any batch size and world size.

        With `allow_new_build`, the state may come from a build that differs only in stages not yet begun.
        """
        windows = read_state(state, self._stream, self._settings, allow_new_build)
        if (total := self._schedule().windows) is not None and windows > total:
            raise TokenmillError(
                f"the state is {windows:,} windows into its run, and this loader ends after {total:,}. Raise epochs."
            )
        self._seek(windows)

    def close(self) -> None:
        """Stop reading ahead, and let go of files and buffers."""
        self._feed = None
        if self._stream.folder is not None:
            self._stream.folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group, so it is handed its rank.
        return self.__dict__ | {"_begun": self._schedule(), "_feed": None}

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        # DataLoader takes only an IterableDataset, and inheriting from that would import torch.
        # isinstance() reads this attribute first, so the loader registers just in time, whenever torch came.
        if dataset := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
            dataset.register(Loader)
        return type(self)

    def _schedule(self) -> Schedule:
        """Ranks are looked up afresh until the first batch, as the process group may start after us."""
        if self._begun is not None:
            return self._begun
        rank, world_size = find_rank(self._rank, self._world_size)
        return Schedule(
            self._order, self._epochs, self._drop_last, self._batch_size, rank, world_size, self._resumed_at
        )

    def _require_a_batch(self) -> None:
        schedule, seq_len = self._schedule(), self._settings["seq_len"]
        if self._order.windows and (schedule.steps != 0 or self._resumed_at):
            return
        tokens = sum(end - start for start, end in self._stream.stretches)
        needed = schedule.global_batch * seq_len + (not self._settings["packed"])
        ranks = f" on each of {schedule.world_size} ranks" if schedule.world_size > 1 else ""
        advice = "Lower batch_size or seq_len, or pass drop_last=False to pad."
        if len(self._stream.stretches) > 1:
            advice += " A window cannot cross from one raw shard into the next."
        raise TokenmillError(
            f"{self._stream.name} has {tokens:,} tokens, and one batch of {self._batch_size} x {seq_len}"
            f"{ranks} needs {needed:,}. {advice if tokens > 1 else 'Give it more data.'}"
        )

    def _seek(self, windows: int) -> None:
        self._resumed_at, self._yielded, self._ended = windows, 0, False
        self._begun = self._feed = self._dealt = None
        self._in_workers = WorkerFlag()

    def _open_feed(self, skip: int, stride: int) -> Generator[Batch, None, None]:
        self._require_a_batch()
        schedule, reader = self._schedule(), self._reader
        most = max(GROUP_TOKENS // (self._batch_size * self._order.width), 1)
        groups = map(reader.read, schedule.groups(self.step + skip, stride, most))
        batches = (batch for group in read_ahead(groups, GROUPS_AHEAD) for batch in group)
        return deliver(batches, self._chosen_device.here(), self._int32)

    def _batches(self) -> Iterator[Batch]:
        # The feed belongs to the loader and not to this iterator, so that there is only one position.
        if self._ended:
            self._seek(0)
        elif self._begun and find_rank(self._rank, self._world_size)[1] > self._begun.world_size:
            self._seek(self._begun.windows_after(self._yielded))  # the process group started after a batch
        while not self._ended:
            if self._feed is None or self._feed_process != os.getpid():  # its thread does not survive a fork
                self._feed, self._feed_process = self._open_feed(0, 1), os.getpid()
                self._begun = self._schedule()
            try:
                batch = next(self._feed, None)
            except BaseException:
                self._feed = None  # the next iteration tries the same batch again
                if not self._yielded:
                    self._begun = None
                raise
            self._yielded += batch is not None
            if batch is None or self.step == self._schedule().steps:
                self._ended, self._feed = True, None
            if batch is not None:
                yield batch

    def _worker_batches(self, worker: int, workers: int) -> Iterator[Batch]:
        """DataLoader asks its workers in turn, so dealing steps out in turn keeps their order."""
        if self._device is not None and self._device.type != "cpu":
            raise TokenmillError(
                f"a DataLoader worker cannot make batches on {self._device}. Iterate over the Loader "
                "itself, which already reads ahead, or leave device out."
            )
        with closing(self._open_feed(worker, workers)) as feed:
            for made, batch in enumerate(feed, 1):
                self._dealt = self._yielded + made * workers
                yield batch
        self._ended = True  # a persistent worker starts again
