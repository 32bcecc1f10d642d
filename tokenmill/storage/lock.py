"""An expiring lock on a folder, on any storage that lists what was just written.

Each claimant writes a file of its own and then lists the folder. Whoever finds no other live claim holds the
lock; otherwise it withdraws and tries again. The holder keeps changing its file's size. A claim that a waiter
has seen unchanged for a whole lease is dead, so no two clocks are ever compared.
"""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from threading import Event, Thread

from tokenmill.concurrency import pause
from tokenmill.errors import TransientError
from tokenmill.storage.location import Location
from tokenmill.storage.owner import owner_is_dead, owner_name

PREFIX = ".lock-"
LEASE_SECONDS = 30.0


def _rivals(folder: Location, own: str, seen: dict[str, tuple[int, float]]) -> bool:
    alive = False
    for name, size in folder.children().items():
        if name.startswith(PREFIX) and name != own and "." not in name[1:]:
            if seen.get(name, (None, 0))[0] != size:
                seen[name] = size, time.monotonic()
            if owner_is_dead(name) or time.monotonic() - seen[name][1] > LEASE_SECONDS:
                (folder / name).remove()
            else:
                alive = True
    return alive


@contextmanager
def locked(folder: Location) -> Iterator[Callable[[], None]]:
    """Yields a check to call before each change: it raises once the lease may have lapsed."""
    claim = folder / (PREFIX + owner_name())
    seen: dict[str, tuple[int, float]] = {}
    released, renewed = Event(), 0.0

    def renew() -> None:
        nonlocal renewed
        for size in count(2):
            if released.wait(LEASE_SECONDS / 10) or (now := time.monotonic()) - renewed > LEASE_SECONDS / 2:
                return
            with suppress(Exception):  # `check` reports a lease that could not be renewed
                claim.write(b"." * size)
                renewed = now

    def check() -> None:
        if time.monotonic() - renewed > LEASE_SECONDS / 2:
            raise TransientError(f"lost the lock on {folder} while publishing. Run the build again.")

    heartbeat = Thread(target=renew, daemon=True)
    try:
        while True:
            renewed = time.monotonic()
            claim.write(b".")
            if not _rivals(folder, claim.name, seen):
                break
            claim.remove()
            pause(random.uniform(0.05, 0.5))
        heartbeat.start()
        yield check
    finally:
        released.set()
        if heartbeat.is_alive():
            heartbeat.join()
        claim.remove()
