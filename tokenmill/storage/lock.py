"""An expiring lock on a folder, on any storage that lists what was just written.

Each claimant writes a claim of its own and then lists the folder. Whoever finds no other live claim holds the
lock; otherwise it withdraws and tries again. The holder keeps changing its claim's size. A claim that a waiter
has seen unchanged for a whole lease is dead, so no two clocks are ever compared.

A late heartbeat would bring a dead claim back. So each claim has a token, which is written before it, removed
before it and never renewed: a holder has the lock for as long as its token is there, however long it slept.
"""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from tokenmill.concurrency import pause, ticking
from tokenmill.errors import TransientError
from tokenmill.storage.location import Location
from tokenmill.storage.s3 import unstoppable
from tokenmill.storage.sync import owner_is_dead, owner_name

PREFIX = ".lock-"
LEASE_SECONDS = 30.0
_TOKEN = ".token"


def is_dead_lock(name: str) -> bool:
    return name.startswith(PREFIX) and owner_is_dead(name.removesuffix(_TOKEN))


def _withdraw(claim: Location) -> None:
    Location(claim.url + _TOKEN).remove()
    claim.remove()


def _wins(folder: Location, own: str, seen: dict[str, tuple[int, float]]) -> bool:
    present = folder.children()
    won = own + _TOKEN in present
    for name, size in present.items():
        if name.startswith(PREFIX) and name != own and "." not in name[1:]:
            if seen.get(name, (None, 0))[0] != size:
                seen[name] = size, time.monotonic()
            if owner_is_dead(name) or time.monotonic() - seen[name][1] > LEASE_SECONDS:
                _withdraw(folder / name)
            else:
                won = False
    return won


@contextmanager
def locked(folder: Location) -> Iterator[Callable[[], None]]:
    """Yields a check that raises once another process has taken the lock."""
    claim = folder / (PREFIX + owner_name())
    token = Location(claim.url + _TOKEN)
    seen: dict[str, tuple[int, float]] = {}
    # The size grows with each attempt too: a waiter that is often seen must not be taken for dead.
    sizes = count(1)

    def check() -> None:
        if token.size() is None:
            raise TransientError(f"lost the lock on {folder} while publishing. Run the build again.")

    def renew() -> None:
        with suppress(Exception):  # `check` reports what comes of it
            check()
            claim.write(b"." * next(sizes))

    try:
        while True:
            token.write(b".")
            claim.write(b"." * next(sizes))
            if _wins(folder, claim.name, seen):
                break
            claim.remove()
            pause(random.uniform(0.05, 0.5))
        with ticking(LEASE_SECONDS / 10, renew):
            yield check
    finally:
        with unstoppable(), suppress(Exception):  # a claim that stays expires
            _withdraw(claim)
