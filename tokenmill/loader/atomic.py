"""Replace a file in one step."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill.errors import TokenmillError
from tokenmill.loader.folder import resolve


def local_path(path: str | os.PathLike[str]) -> str:
    if "://" in (target := resolve(path)):
        raise TokenmillError(f"{target} is a URL. Give a path on disk, and copy the file to or from there.")
    return target


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Give a path to write. When the block ends without an error, that file takes the place of `path`."""
    target = local_path(path)
    aside = f"{target}.{uuid.uuid4().hex}.tmp"
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(aside, "xb"):
            mode = os.stat(aside).st_mode
        yield aside
        os.chmod(aside, mode)  # safetensors makes its files private, whatever the umask
        _flush(aside)
        os.replace(aside, target)
    except OSError as error:
        raise TokenmillError(f"cannot write {target}: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            os.remove(aside)
    with suppress(OSError):  # not every file system can flush a folder
        _flush(os.path.dirname(target))
