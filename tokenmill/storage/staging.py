"""Lock an output, and stage a build's files in a hidden folder there before they are published.

Each claimant writes a claim of its own and then lists the folder. Whoever finds no other live claim holds the
lock; otherwise it withdraws and tries again. The holder keeps changing its claim's size. A claim that a waiter
has seen unchanged for a whole lease is dead, so no two clocks are ever compared.

A late heartbeat would bring a dead claim back. So each claim has a token, which is written before it, removed
before it and never renewed: a holder has the lock for as long as its token is there, however long it slept.
"""

import json
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, TypedDict

from tokenmill.concurrency import STOP, in_parallel, pause, setting, ticking
from tokenmill.errors import TransientError
from tokenmill.storage.location import Location, scratch_folder
from tokenmill.storage.s3 import abort_uploads, unfinished_uploads
from tokenmill.storage.sync import is_abandoned, owner_is_dead, owner_name

LOCK_PREFIX = ".lock-"
LEASE_SECONDS = 30.0
_TOKEN = ".token"


def is_dead_lock(name: str) -> bool:
    return name.startswith(LOCK_PREFIX) and owner_is_dead(name.removesuffix(_TOKEN))


def _withdraw(claim: Location) -> None:
    Location(claim.url + _TOKEN).remove()
    claim.remove()


def _wins(folder: Location, own: str, seen: dict[str, tuple[int, float]]) -> bool:
    present = folder.children()
    won = own + _TOKEN in present
    for name, size in present.items():
        if name.startswith(LOCK_PREFIX) and name != own and "." not in name[1:]:
            if seen.get(name, (None, 0))[0] != size:
                seen[name] = size, time.monotonic()
            if owner_is_dead(name) or time.monotonic() - seen[name][1] > LEASE_SECONDS:
                _withdraw(folder / name)
            else:
                won = False
    return won


@contextmanager
def locked(folder: Location) -> Iterator[Callable[[], None]]:
    """Hold a folder's lock, and give a check that raises once another process has taken it."""
    claim = folder / (LOCK_PREFIX + owner_name())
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
        with setting(STOP, None), suppress(Exception):  # a claim that stays expires
            _withdraw(claim)


PREFIX = ".staging-"
#: Another machine's process cannot be asked whether it lives, so its folder goes by age.
ABANDONED_SECONDS = 7 * 24 * 3600
_STARTED = "started"
_JOURNAL = "swap.json"


class Journal(TypedDict):
    """What it takes to finish a swap. A staging folder that has one is kept when its build fails."""

    place: str  # of the build, below the output's root
    staged: dict[str, str]  # by a file's name in the build, its path in the staging folder
    manifest: Any


def write_journal(folder: Location, journal: Journal) -> None:
    (folder / _JOURNAL).write(json.dumps(journal).encode(), durable=True)


def has_journal(folder: Location) -> bool:
    return (folder / _JOURNAL).size() is not None


def read_journal(folder: Location) -> Journal | None:
    with suppress(ValueError):
        journal = json.loads((folder / _JOURNAL).read_if_present() or b"")
        if isinstance(journal, dict) and journal.keys() == Journal.__required_keys__:
            return Journal(place=journal["place"], staged=journal["staged"], manifest=journal["manifest"])
    return None


def staging_folders(root: Location) -> list[Location]:
    return [root / name for name in root.children() if name.startswith(PREFIX)]


def clear_staging(folder: Location) -> None:
    """Remove a staging folder, so that its owner, should it still live, has nothing left to move into the output."""
    if folder.is_local:
        with suppress(FileNotFoundError):  # in one step, since the owner may be renaming files in and out
            taken = folder.parent / (PREFIX + owner_name())
            os.rename(folder.url, taken.url)
            (taken / _JOURNAL).remove()
            taken.remove_folder()
    else:
        _clear_remote(folder)
    (scratch_folder() / folder.name).remove()


def _clear_remote(folder: Location) -> None:
    """Clear a folder in such an order that whatever a kill leaves can be found and cleared again."""
    names = folder.files_below().keys()
    if folder.is_s3:
        abort_uploads(unfinished_uploads(folder))
    in_parallel(lambda name: (folder / name).remove(), names - {_JOURNAL, _STARTED})
    if folder.is_s3 and _JOURNAL in names and (journal := read_journal(folder)):
        target = folder.parent / journal["place"] if journal["place"] else folder.parent
        abort_uploads(unfinished_uploads(target, journal["staged"].__contains__))  # the swap's copies
    for name in filter(names.__contains__, (_JOURNAL, _STARTED)):
        (folder / name).remove()
    folder.remove_folder()


def _is_abandoned(folder: Location) -> bool:
    if owner_is_dead(folder.name):
        return True
    started = (folder / _STARTED).read_if_present()
    return bool(started and started.isdigit() and time.time() - int(started) > ABANDONED_SECONDS)


def clear_abandoned(root: Location, *, keep_swaps: bool) -> None:
    """Remove what killed builds left in an output's root: staging folders, locks and temporary files."""
    for name in root.children():
        if name.startswith(PREFIX):
            if _is_abandoned(root / name) and not (keep_swaps and has_journal(root / name)):
                clear_staging(root / name)
        elif is_dead_lock(name) or is_abandoned(name):
            (root / name).remove()
    for name in scratch_folder().children():
        note, folder = scratch_folder() / name, root / name
        leads_here = name.startswith(PREFIX) and owner_is_dead(name) and note.read_if_present() == folder.url.encode()
        if is_abandoned(name) or (leads_here and not folder.children()):
            note.remove()


@contextmanager
def staging_folder(root: Location) -> Iterator[Location]:
    """Make a staging folder.

    It goes afterwards, unless its swap is unfinished. A note on this machine leads `cache prune` to it.
    """
    clear_abandoned(root, keep_swaps=True)
    folder = root / (PREFIX + owner_name())
    note = scratch_folder() / folder.name
    try:
        note.write(folder.url.encode())
        (folder / _STARTED).write(b"%d" % time.time())
        yield folder
    finally:
        with setting(STOP, None), suppress(Exception):  # the next build tries again
            if not has_journal(folder):
                clear_staging(folder)
