"""The Loader: what a training loop iterates over."""

import logging
import operator
import os
import sys
import weakref
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import starmap
from typing import Any, Self

import numpy as np

from tokenmill.concurrency import read_ahead
from tokenmill.errors import TokenmillError, redact, suggest
from tokenmill.format.arrays import runs
from tokenmill.loader.batches import NO_MEMBER, Batch, BatchReader, WindowReader
from tokenmill.loader.delivery import ChosenDevice, deliver, find_device
from tokenmill.loader.opening import index_of, open_members
from tokenmill.loader.order import ORDERS, WindowOrder
from tokenmill.loader.processes import DataWorker, Ranks, WorkerBoard, data_worker, find_rank, of_group, refuse_wrappers
from tokenmill.loader.ranges import listed, merged
from tokenmill.loader.raw import token_dtype
from tokenmill.loader.schedule import BlendSchedule, Schedule, ServedWindow, WindowSequence
from tokenmill.loader.state import RunPosition, build_states, position_in, position_of, read_state, state_of
from tokenmill.loader.stream import ServedTokens, StreamRequest
from tokenmill.storage.pinned import Array

log = logging.getLogger("tokenmill")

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


def _window_order(stream: ServedTokens, settings: Mapping[str, Any], drop_last: bool) -> WindowOrder:
    seq_len, long = settings["seq_len"], settings["max_seq_len"]
    if stream.row_tokens is not None and {seq_len, long or seq_len} != {stream.row_tokens}:
        raise TokenmillError(
            f"{stream.name} is packed in rows of {stream.row_tokens} tokens, so seq_len must be "
            f"{stream.row_tokens}, not {seq_len}." + " For a warm-up, build it with packing: concatenate." * bool(long)
        )
    is_tiny = len(stream.stretches) == 1 and stream.stretches[0][1] - stream.stretches[0][0] <= seq_len
    return WindowOrder(
        stream.stretches,
        [stage["start"] for stage in stream.stages],
        name=settings["order"],
        seq_len=seq_len,
        seed=settings["seed"],
        packed=stream.row_tokens is not None,
        tails=settings["tails"] or (is_tiny and not drop_last),
        max_seq_len=long,
    )


class Loader:
    """Batches `(x, y)` of shape [batch_size, seq_len], where y is x shifted by one token, and -100 where not trained.

    Args:
        build: a build's folder, URL or manifest.json; a raw token file or a folder of them; or arrays of ids.
            A dict of builds and their weights is a blend, which ends when any of them runs out.
        split: "train", "val" or "test".
        batch_size: windows for each rank. Rank r takes the r-th slice of each global batch.
        seq_len: window i is tokens i * seq_len to (i + 1) * seq_len, inclusive.
        device: a torch device, or None for NumPy arrays.
        order: "curriculum", "stages", "sequential", "shuffled", or "random", which is endless. By default, that of a
            state that is loaded; else "curriculum" for train, and "shuffled" for val and test.
        seed: picks the order. It must be the same on every rank.
        epochs: passes over the split, joined into one sequence. None is endless.
        rank, world_size: by default from torch.distributed, else from the launcher's environment.
        group: the data-parallel process group, or a mesh of one dimension, in place of those two.
        max_seq_len: a multiple of seq_len. The run can then resume at any seq_len that divides it.
        source: read one source's range of "val" or "test".
        in_memory: copy the split into RAM now.
        drop_last: False serves the last partial window and batch too, padded with y = -100.
        boundaries: yield `(x, y, info)`, with "position_ids", "cu_seqlens" and "max_seqlen" in `info`.
        isolate: as `boundaries`, with "lengths" too, and y is -100 where the next token starts another document.
        sources: yield `(x, y, info)`, with "source" in `info`: for each token of x, an index into `self.sources`.
        skip_steps: steps, from 0, that are not served. The others keep their numbers and batches.
        mask_documents: documents that are served with y = -100. A blend takes a dict of them, by build.
        dtype: how raw files store their ids, "uint16" or "uint32".
        int32: yield int32 in place of int64.
    """

    def __init__(
        self,
        build: str | os.PathLike[str] | Mapping[Any, float] | Array | Sequence[Any],
        split: str = "train",
        *,
        batch_size: int,
        seq_len: int,
        device: Any = None,
        order: str | None = None,
        seed: int = 0,
        epochs: int | None = 1,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        max_seq_len: int | None = None,
        source: str | None = None,
        in_memory: bool = False,
        drop_last: bool = True,
        boundaries: bool = False,
        isolate: bool = False,
        sources: bool = False,
        skip_steps: Iterable[int | range] | None = None,
        mask_documents: Iterable[int | range] | Mapping[Any, Iterable[int | range]] | None = None,
        dtype: Any = None,
        int32: bool = False,
    ) -> None:
        self._batch_size = _integer("batch_size", batch_size, 1)
        seq_len, seed = _integer("seq_len", seq_len, 1), _integer("seed", seed)
        if order is not None and order not in ORDERS:
            raise TokenmillError(f'there is no order "{order}". {suggest(str(order), ORDERS)}')
        if max_seq_len is not None and (max_seq_len := _integer("max_seq_len", max_seq_len, 1)) % seq_len:
            raise TokenmillError(f"seq_len={seq_len} does not divide max_seq_len={max_seq_len}. Choose one that does.")
        self._order, self._epochs = order, None if epochs is None else _integer("epochs", epochs, 1)
        if group is not None:
            if (rank, world_size) != (None, None):
                raise TokenmillError("group gives the rank and the world size. Pass it, or those two.")
            rank, world_size = of_group(group)
        self._rank = None if rank is None else _integer("rank", rank, 0)
        self._world_size = None if world_size is None else _integer("world_size", world_size, 1)
        self._handed = Ranks(0, 1)  # by the process that this copy was sent from
        self._device, self._int32, self._drop_last = find_device(device), int32, drop_last
        self._chosen_device = ChosenDevice(self._device)
        self._skip_steps = listed("skip_steps", skip_steps)
        self._boundaries, self._with_sources = boundaries or isolate, sources

        request = StreamRequest(split, source, None if dtype is None else token_dtype(dtype), self._boundaries, sources)
        members, self._sources = open_members(build, request, mask_documents)
        self._names, self._streams = [each.name for each in members], [each.stream for each in members]
        for stream in self._streams:
            if stream.folder is not None:  # at once, and not only when the thread that reads ahead has ended
                weakref.finalize(self, stream.folder.close)
        self._is_held_out = (self._streams[0].split or split) != "train"
        self._settings: dict[str, Any] = {
            "source": source,
            "max_seq_len": max_seq_len,
            "seq_len": seq_len,
            "order": order or ("shuffled" if self._is_held_out else "curriculum"),
            "seed": seed,
            "tails": not drop_last,
        }
        self._sequence = self._sequence_for(self._settings, BlendSchedule([each.turns for each in members]))
        self._yielded = 0  # batches since the start or the resumption
        self._ended = False  # the next iteration starts again
        self._begun: Schedule | None = None
        self._feed: Generator[Batch, None, None] | None = None
        self._feed_process = 0
        self._board = WorkerBoard()
        self._dealt: int | None = None  # in a worker: the batches up to and with its own last one
        self._dealt_before = 0  # those that the workers had dealt at the resumption, which says whose turn it is
        self._has_posted = False  # this worker was given a state of its own, and has not yet read the others'
        self._require_a_batch()
        if in_memory:
            self._streams = [stream.in_memory() for stream in self._streams]
        options: dict[str, Any] = {"segments": self._boundaries or sources, "isolate": isolate, "int32": int32}
        self._readers = [
            WindowReader(each, seq_len=seq_len, sources=self._sources, **options) for each in self._streams
        ]

    def _sequence_for(self, settings: Mapping[str, Any], blend_schedule: BlendSchedule) -> WindowSequence:
        orders = [_window_order(stream, settings, self._drop_last) for stream in self._streams]
        epochs = None if settings["order"] == "random" else self._epochs
        return WindowSequence(orders, blend_schedule, epochs, RunPosition.start(len(orders)))

    @property
    def vocab_size(self) -> int | None:
        """The build's largest id plus one. Raw tokens have None."""
        return self._streams[0].vocab_size

    @property
    def sources(self) -> list[str]:
        """The names that `info["source"]` indexes. In a blend, sources of the same name are one."""
        return list(self._sources)

    @property
    def step(self) -> int:
        """The steps so far, so the batch last yielded is `step - 1`.

        Skipped steps count, and so do those before a resumption, at today's batch size.
        """
        return self._schedule().step_after(self._yielded)

    @property
    def remaining(self) -> int | None:
        """The batches that are left to serve, or None if the loader is endless."""
        batches = self._schedule().batches
        return None if batches is None else batches - self._yielded

    def _stage_names(self) -> list[str]:
        if len(self._streams) > 1 or self._settings["order"] in ("shuffled", "random"):
            return []
        return [stage["name"] for stage in self._streams[0].stages]

    @property
    def stage_steps(self) -> dict[str, int]:
        """The step, from 0, whose global batch holds each stage's first window in the first epoch.

        Empty where there is no one curriculum: outside train, in a blend, and in the shuffled and random orders.
        """
        firsts, schedule = self._sequence.orders[0].stage_windows, self._schedule()
        return {n: schedule.step_of(self._sequence.place(0, firsts[i])) for i, n in enumerate(self._stage_names())}

    @property
    def stage(self) -> str | None:
        """The stage of the batch last yielded, or of the first batch. It is the same on every rank."""
        if not (names := self._stage_names()):
            return None
        order, last = self._sequence.orders[0], self._schedule().last_window(self._yielded)
        count = max(int(self._sequence.count(0, np.array(last))), 0)
        return names[bisect_right(order.stage_windows, count % order.windows) - 1]

    def __len__(self) -> int:
        """Count the steps of the whole run, whatever has been yielded or is skipped."""
        if (steps := self._schedule().steps) is None:
            raise TypeError('an endless loader (epochs=None or order="random") has no length')
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        """Go on from the last batch yielded, or start again if that was the end. Val and test always start again."""
        refuse_wrappers(self._ranks().world_size)
        if self._ended or (self._is_held_out and self._yielded):
            self._start_again()
        if (worker := data_worker()) is not None:
            self._board.note_workers()
            self._dealt = self._yielded
            return self._worker_batches(worker)
        self._chosen_device.note()
        return self._batches()

    def get_batch(self) -> Batch:
        """Return the next batch, starting again after the end."""
        for _ in range(2):  # a state saved at the end has nothing left the first time
            for batch in self._batches():
                return batch
        raise TokenmillError(f"skip_steps leaves none of this loader's {len(self):,} steps.")

    def window_starts(self, step: int) -> Array:
        """Return the first token of each window that this rank gets at `step`, by row. Padding rows are left out."""
        return self._rows(step)[1]

    def window_builds(self, step: int) -> list[str]:
        """Return the build of each window that this rank gets at `step`, as it was given to the loader."""
        return [self._names[member] for member in self._rows(step)[0]]

    def _rows(self, step: int) -> tuple[Array, Array]:
        schedule, step = self._schedule(), _integer("step", step, 0)
        if schedule.steps is not None and step >= schedule.steps:
            raise TokenmillError(
                f"there is no step {step}: {self._name} gives steps 0 to {schedule.steps - 1} "
                f"with epochs={self._sequence.epochs}."
            )
        members, starts = schedule.rows(np.array([step]))
        return members[members != NO_MEMBER], starts[members != NO_MEMBER]

    def steps_serving(
        self, ranges: Sequence[tuple[int, int]], build: str | os.PathLike[str] | None = None
    ) -> list[ServedWindow]:
        """Find the step, rank and row of each served window that reads any of these [start, end) ranges of tokens.

        In a blend they are tokens of `build`, and steps from before the weights were last changed are not known.
        """
        if build is None and len(self._names) > 1:
            raise TokenmillError(f"in a blend, name the build that holds these tokens: {', '.join(self._names)}.")
        member = 0 if build is None else index_of(build, self._names)
        if len(self._streams[member].stretches) > 1:
            raise TokenmillError(f"steps_serving needs a build or one file, and {self._name} is raw shards.")
        firsts, ends = merged(np.column_stack(self._sequence.orders[member].touching(*merged(ranges).T))).T
        return self._schedule().serving(member, runs(firsts, ends - firsts))

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """Return where the run stands, as plain JSON values. It is the same on every rank.

        DataLoader workers iterate over copies of the loader. With them, pass as `batches` how many this
        rank has consumed since the loader was made or its state was loaded.
        """
        if batches is None and self._dealt is not None:  # torchdata keeps a state for each worker
            return state_of(
                self._position_after(self._dealt) | {"dealt": self._dealt_before + self._dealt - self._yielded}
            )
        if batches is None and self._board.has_workers and not self._yielded:
            raise TokenmillError(
                "DataLoader workers read this loader, so it cannot know how far training has come. "
                "Call state_dict(batches=N), with the batches consumed since it was made or resumed."
            )
        batches = self._yielded if batches is None else _integer("batches", batches, 0)
        if (left := self._schedule().batches) is not None and batches > left:
            raise TokenmillError(
                f"batches={batches} is more than the {left} that this loader had to give. "
                "Count them from where it was made or its state was loaded."
            )
        return state_of(self._position_after(batches))

    def _position_after(self, batches: int) -> dict[str, Any]:
        place = self._schedule().place_after(batches)
        return position_of(place, self._streams, self._sequence.blend_schedule.turns, self._settings)

    def load_state_dict(self, state: Mapping[str, Any], *, allow_new_build: bool = False) -> None:
        """Go on from a state, at any batch size and world size, and with any weights and members in a blend.

        With `allow_new_build`, the state may come from a build that differs only in stages not yet begun.
        """
        saved = next(iter(build_states(position := position_in(state)).values()))
        settings = self._settings | {"order": self._order or saved["order"], "tails": saved.get("tails", False)}
        sequence = (
            self._sequence
            if settings == self._settings
            else self._sequence_for(settings, self._sequence.blend_schedule)
        )
        place = read_state(position, self._streams, sequence.blend_schedule.turns, settings, allow_new_build)
        for member in sequence.ends:
            assert sequence.epochs is not None
            if (count := place.counts[member]) > (total := sequence.epochs * sequence.orders[member].windows):
                raise TokenmillError(
                    f"the state is {count:,} windows into {self._streams[member].name}, and this loader ends after "
                    f"{total:,}. Raise epochs."
                )
        self._settings, self._sequence = settings, sequence
        self._seek(place)
        if (worker := data_worker()) and "dealt" in position:
            if not self._has_posted:
                self._board.post(worker, position)
            self._dealt, self._dealt_before, self._has_posted = 0, position["dealt"], True

    def close(self) -> None:
        """Stop reading ahead, and let go of files and buffers."""
        self._feed = None
        for stream in self._streams:
            if stream.folder is not None:
                stream.folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group, so it is handed its rank.
        return self.__dict__ | {"_handed": self._ranks(), "_feed": None}

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        # DataLoader takes only an IterableDataset, and inheriting from that would import torch.
        # isinstance() reads this attribute first, so the loader registers just in time, whenever torch came.
        if dataset := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
            dataset.register(Loader)
        return type(self)

    def _ranks(self) -> Ranks:
        if self._handed.world_size > 1 and data_worker():
            return self._handed
        return find_rank(self._rank, self._world_size)

    def _schedule(self) -> Schedule:
        """Return the run's schedule.

        Ranks are looked up afresh until the first batch, as the process group may start after us.
        """
        if self._begun is not None:
            return self._begun
        rank, world_size = self._ranks()
        return Schedule(self._sequence, self._drop_last, self._batch_size, rank, world_size, self._skip_steps)

    @property
    def _name(self) -> str:
        return self._streams[0].name if len(self._streams) == 1 else "the blend"

    def _require_a_batch(self) -> None:
        schedule, sequence, seq_len = self._schedule(), self._sequence, self._settings["seq_len"]
        empty = [m for m, order in enumerate(sequence.orders) if sequence.blend_schedule.turns[m] and not order.windows]
        if not empty and (schedule.steps != 0 or schedule.resumed_at):
            return
        member = empty[0] if empty else min(sequence.ends, key=sequence.ends.__getitem__)
        stream, share = (
            self._streams[member],
            sequence.blend_schedule.turns[member] / sum(sequence.blend_schedule.turns),
        )
        tokens = sum(end - start for start, end in stream.stretches)
        windows = max(int(sequence.count(member, np.array(schedule.resumed_at + schedule.global_batch))), 1)
        needed = f"{windows * seq_len + (stream.row_tokens is None):,}{' of them' * (share < 1)}"
        ranks = f" on each of {schedule.world_size} ranks" if schedule.world_size > 1 else ""
        advice = "Lower batch_size or seq_len, or pass drop_last=False to pad."
        if len(stream.stretches) > 1:
            advice += " A window cannot cross from one raw shard into the next."
        raise TokenmillError(
            f"{stream.name} has {tokens:,} tokens, and one batch of {self._batch_size} x {seq_len}"
            f"{ranks} needs {needed}. {advice if tokens > 1 else 'Give it more data.'}"
        )

    def _start_again(self) -> None:
        self._seek(replace(RunPosition.start(len(self._streams)), skip_steps=self._sequence.resumed.skip_steps))

    def _seek(self, place: RunPosition) -> None:
        self._sequence, self._yielded, self._ended = replace(self._sequence, resumed=place), 0, False
        self._begun = self._feed = self._dealt = None
        self._dealt_before = 0
        if not data_worker():
            self._board = WorkerBoard()

    def _follow_the_group(self) -> None:
        """Take the rank from the process group.

        The process group may have started after a batch. The steps to skip were meant for its batch size.
        """
        if self._begun and self._ranks().world_size > self._begun.world_size:
            self._seek(replace(self._begun.place_after(self._yielded), skip_steps=self._sequence.resumed.skip_steps))

    def _open_feed(self, skip: int, stride: int) -> Generator[Batch, None, None]:
        self._require_a_batch()
        most = max(GROUP_TOKENS // (self._batch_size * (self._settings["seq_len"] + 1)), 1)
        reader = BatchReader(
            self._readers,
            [order.widths for order in self._sequence.orders],
            seq_len=self._settings["seq_len"],
            boundaries=self._boundaries,
            sources=self._with_sources,
        )
        groups = starmap(reader.read, self._schedule().groups(self._yielded + skip, stride, most))
        batches = (batch for group in read_ahead(groups, GROUPS_AHEAD) for batch in group)
        return deliver(batches, self._chosen_device.here(), self._int32)

    def _batches(self) -> Iterator[Batch]:
        # The feed belongs to the loader and not to this iterator, so that there is only one position.
        if self._ended:
            self._start_again()
        self._follow_the_group()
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
            if batch is None or self._yielded == self._schedule().batches:
                self._ended, self._feed = True, None
                self._tell_what_ran_out()
            if batch is not None:
                yield batch

    def _worker_batches(self, worker: DataWorker) -> Iterator[Batch]:
        """Yield one worker's batches.

        DataLoader asks its workers in turn, so dealing steps in turn keeps their order.
        """
        if self._device is not None and self._device.type != "cpu":
            raise TokenmillError(
                f"a DataLoader worker cannot make batches on {self._device}. Iterate over the Loader "
                "itself, which already reads ahead, or leave device out."
            )
        if self._has_posted:  # every worker has loaded its state before any is asked for a batch
            self.load_state_dict(self._board.latest(worker))
            self._has_posted = False
        self._follow_the_group()
        turn = (worker.number - self._dealt_before) % worker.workers
        with closing(self._open_feed(turn, worker.workers)) as feed:
            for made, batch in enumerate(feed):
                self._dealt = self._yielded + turn + made * worker.workers + 1
                yield batch
        self._ended = True  # a persistent worker starts again
        if worker.number == 0:
            self._tell_what_ran_out()

    def _tell_what_ran_out(self) -> None:
        if len(ends := self._sequence.ends) > 1 and self._schedule().rank == 0:
            name = redact(self._names[min(ends, key=ends.__getitem__)])
            message = (
                "the blend ends after %s steps, since %s has run out. To go on, raise epochs or resume without it."
            )
            log.warning(message, f"{len(self):,}", name)
