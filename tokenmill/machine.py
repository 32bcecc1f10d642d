"""The cores and the memory that this process may use, in a container too."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and those above it, in version 2 and in version 1. A limit on any of them holds."""
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUPS / (controllers and controller) / each for each in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Read a cgroup's limits. There are none where a file is absent, or says "max" or -1."""
    with suppress(OSError, ValueError):
        if min(numbers := [int(word) for name in names for word in (folder / name).read_text().split()]) > 0:
            return numbers
    return []


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (
        _numbers(at, "cpu.max") or _numbers(at, "cpu.cfs_quota_us", "cpu.cfs_period_us") for at in _folders("cpu")
    )
    return min([allowed, *(math.ceil(quota / period) for quota, period in filter(None, quotas))])


def usable_memory() -> int:
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [limit for at in _folders("memory") for name in names for limit in _numbers(at, name)]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])
