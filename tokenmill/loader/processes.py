"""Find which training process and which DataLoader worker this is."""

import inspect
import json
import logging
import mmap
import os
import sys
from functools import cache
from typing import Any, NamedTuple

from tokenmill.errors import TokenmillError

log = logging.getLogger("tokenmill")

# SLURM_NTASKS is left out: a batch script has it even when it starts a single process.
_LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}


class Ranks(NamedTuple):
    rank: int | None  # None while nothing tells it
    world_size: int


def _variable(name: str) -> int | None:
    value = os.environ.get(name, "")
    try:
        return int(value) if value else None
    except ValueError:
        raise TokenmillError(f'{name} is "{value}" in the environment. It must be a number.') from None


@cache
def _log_once(rank: int, size: int, name: str) -> None:
    level = logging.INFO if name == "RANK" else logging.WARNING
    log.log(level, "the loader is rank %d of %d, by %s. world_size=1 would read everything.", rank, size, name)


def _from_environment() -> Ranks:
    sizes = {name: _variable(size_name) for name, size_name in _LAUNCHERS.items()}
    if "SLURM_PTY_PORT" in os.environ and sizes["RANK"] is None and sizes["OMPI_COMM_WORLD_RANK"] is None:
        # `srun --pty` gives its one shell the size of the whole job, and a launcher started there inherits the mark.
        if _variable("SLURM_PROCID") or _variable("PMI_RANK"):
            raise TokenmillError(
                "under an `srun --pty` shell, rank 0 cannot tell that there are others. Pass rank= and world_size=."
            )
        return Ranks(0, 1)
    size = next((each for each in sizes.values() if each is not None), 1)
    for name, own_size in sizes.items():
        if size > 1 and own_size in (None, size) and (rank := _variable(name)) is not None:
            _log_once(rank, size, name)
            return Ranks(rank, size)
    return Ranks(0 if size == 1 else None, size)


def launched() -> Ranks:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    return _from_environment()


def of_group(group: Any) -> Ranks:
    """Return this process's place in a process group, or in a device mesh of one dimension."""
    if hasattr(group, "get_local_rank"):
        if group.ndim != 1:
            raise TokenmillError('group has several dimensions. Pass the data-parallel one, as in group=mesh["dp"].')
        return Ranks(group.get_local_rank(), group.size())
    if not callable(getattr(group, "rank", None)):
        raise TokenmillError(f"group must be a process group that holds this process, or a mesh, not {group!r}.")
    return Ranks(group.rank(), group.size())


def find_rank(rank: int | None, world_size: int | None) -> Ranks:
    """Fill in what was not given."""
    if rank is None:
        found = Ranks(0, 1) if world_size == 1 else launched()
        rank, world_size = found if world_size in (None, found.world_size) else (None, world_size)
    if world_size is None:
        raise TokenmillError("rank needs world_size beside it. Pass both, or the data-parallel group as group=.")
    if world_size < 1 or not 0 <= (rank or 0) < world_size:
        raise TokenmillError(f"rank {rank} does not fit a world size of {world_size}. Pass both rank and world_size.")
    return Ranks(rank, world_size)


MOST_WORKERS = 64
SLOT_BYTES = 64 << 10


class DataWorker(NamedTuple):
    number: int
    workers: int


def data_worker() -> DataWorker | None:
    """Return this DataLoader worker, or None outside one."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return DataWorker(worker.id, worker.num_workers) if worker else None


class WorkerBoard:
    """Memory that a loader shares with its copies in worker processes."""

    def __init__(self, shared: Any = None) -> None:
        self._shared = mmap.mmap(-1, 1 + MOST_WORKERS * SLOT_BYTES) if shared is None else shared

    @property
    def _bytes(self) -> memoryview:
        return memoryview(self._shared if isinstance(self._shared, mmap.mmap) else self._shared.numpy())

    @property
    def has_workers(self) -> bool:
        return self._bytes[0] == 1

    def note_workers(self) -> None:
        self._bytes[0] = 1

    def post(self, worker: DataWorker, position: Any) -> None:
        """Publish the position that a worker was resumed at.

        torchdata gives each worker its own position back. Only the latest of them says where the run stands.
        """
        data = json.dumps(position).encode()
        if worker.workers > MOST_WORKERS or len(data) > SLOT_BYTES:
            raise TokenmillError(
                "this state is too large to resume in workers. Use num_workers=0: the loader reads ahead."
            )
        self._bytes[1 + worker.number * SLOT_BYTES :][:SLOT_BYTES] = data.ljust(SLOT_BYTES)

    def latest(self, worker: DataWorker) -> Any:
        slots = (self._bytes[1 + number * SLOT_BYTES :][:SLOT_BYTES].tobytes() for number in range(worker.workers))
        return max((json.loads(slot) for slot in slots if slot[0]), key=lambda position: position["dealt"])

    def __reduce__(self) -> tuple[Any, ...]:
        context, torch = sys.modules.get("multiprocessing.context"), sys.modules.get("torch")
        if not context or not torch or context.get_spawning_popen() is None:
            return WorkerBoard, ()
        if isinstance(self._shared, mmap.mmap):  # which only a fork inherits
            self._shared = torch.zeros(len(self._shared), dtype=torch.uint8, device="cpu").share_memory_()
        return WorkerBoard, (self._shared,)


def refuse_wrappers(world_size: int) -> None:
    """Raise if the caller is a library that would shard or shift the batches again. Only its stack can tell."""
    if "accelerate" not in sys.modules:
        return
    callers, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        callers.append(str(frame.f_globals.get("__name__")))
    if "accelerate.data_loader" not in callers:
        return
    is_dataset = next(name for name in callers if not name.startswith("tokenmill.")).startswith(
        ("torch.", "accelerate.")
    )
    if "transformers.trainer" in callers and (is_dataset or world_size > 1):
        raise TokenmillError(
            "a Loader is no dataset for Hugging Face's Trainer, which would shift and shard its batches again. "
            "Use tokenmill.trainers.huggingface.Trainer(model=..., args=..., build=..., seq_len=...)."
        )
    if world_size > 1:
        raise TokenmillError(
            "accelerate would shard these batches again, and most of the data would never be seen. "
            "Leave the loader out of accelerator.prepare, and iterate over it with device=accelerator.device."
        )
