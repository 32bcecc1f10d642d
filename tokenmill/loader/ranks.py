"""Find which of how many training processes this one is."""

import logging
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
