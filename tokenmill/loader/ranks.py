"""Which of how many training processes this one is."""

import mmap
import os
import sys
from typing import Any

from tokenmill.errors import TokenmillError

# SLURM_NTASKS is left out: a batch script has it even when it starts a single process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def _variable(name: str) -> int | None:
    value = os.environ.get(name, "")
    try:
        return int(value) if value else None
    except ValueError:
        raise TokenmillError(f'{name} is "{value}" in the environment. It must be a number.') from None


def _launched() -> tuple[int | None, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank_name, size_name in _LAUNCHERS:
        if (size := _variable(size_name)) is not None:
            return _variable(rank_name), size
    return 0, 1


def find_rank(rank: int | None, world_size: int | None) -> tuple[int | None, int]:
    """Fill in what was not given. The rank is None while nothing tells it."""
    if rank is None or world_size is None:
        launched_rank, launched_size = _launched()
        world_size = launched_size if world_size is None else world_size
        if rank is None and world_size == launched_size:
            rank = launched_rank
    if rank is None and world_size == 1:
        rank = 0
    if world_size < 1 or not 0 <= (rank or 0) < world_size:
        raise TokenmillError(f"rank {rank} does not fit a world size of {world_size}. Pass both rank and world_size.")
    return rank, world_size


def data_worker() -> tuple[int, int] | None:
    """This DataLoader worker's number and the count of them, or None outside one."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return (worker.id, worker.num_workers) if worker else None


class WorkerFlag:
    """Tells the training process that worker processes have a copy of its loader."""

    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, 1)  # a forked worker writes to the same byte

    def set(self) -> None:
        self._shared[0] = 1

    def is_set(self) -> bool:
        return self._shared[0] == 1

    def __reduce__(self) -> tuple[Any, ...]:
        context = sys.modules.get("multiprocessing.context")
        if context and context.get_spawning_popen() is not None:
            self.set()
        return WorkerFlag, ()
