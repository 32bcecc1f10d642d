"""Replace a file on disk in one step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill.storage.owner import owner_is_dead, owner_name
from tokenmill.storage.writing.sync import sync_file, sync_folder

TEMPORARY_SUFFIX = ".tmp"


def is_abandoned(name: str) -> bool:
    """Whether this is the temporary file of a process that has died."""
    return name.endswith(TEMPORARY_SUFFIX) and owner_is_dead(name.removesuffix(TEMPORARY_SUFFIX))


@contextmanager
def replacing(target: str, *, durable: bool) -> Iterator[str]:
    """Give a path to write. When the block ends without an error, that file takes the place of `target`."""
    aside = f"{target}.{owner_name()}{TEMPORARY_SUFFIX}"
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        with open(aside, "xb"):
            mode = os.stat(aside).st_mode
        yield aside
        os.chmod(aside, mode)  # safetensors makes its files private, whatever the umask
        if durable:
            sync_file(aside)
        os.replace(aside, target)
    except BaseException:
        with suppress(OSError):
            os.remove(aside)
        raise
    if durable:
        sync_folder(os.path.dirname(target))
