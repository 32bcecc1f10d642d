"""Replace a file on disk in one step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill.storage.owner import owner_name

TEMPORARY_SUFFIX = ".tmp"


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
            _flush(aside)
        os.replace(aside, target)
    except BaseException:
        with suppress(OSError):
            os.remove(aside)
        raise
    with suppress(OSError):  # not every file system can flush a folder
        if durable:
            _flush(os.path.dirname(target))
