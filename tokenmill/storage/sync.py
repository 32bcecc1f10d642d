"""Write a local file in one step, sync it, and tell whose a temporary file is."""

import errno
import fcntl
import hashlib
import os
import re
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any

#: What a file system answers when it has no such operation. A failed write is never among these.
_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.ENOTTY, errno.ENOSYS}


def sync_descriptor(descriptor: int) -> None:
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's own cache
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # network shares have only fsync
                raise
    os.fsync(descriptor)


def sync_file(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(path: str) -> None:
    """Sync a folder's names. Not every file system can, and a folder above ours may be closed to us or read-only."""
    try:
        sync_file(path)
    except OSError as error:
        if error.errno not in {*_UNSUPPORTED, errno.EACCES, errno.EPERM, errno.EROFS, errno.EBADF}:
            raise


def try_lock(file: IO[Any]) -> bool:
    """Lock an open file, and return False if another process has it. On a mount without locks, nobody has."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


_OWNER = re.compile(r"([0-9a-f]{8})-(\d+)-[0-9a-f]{12}$")


@cache
def _machine() -> str:
    """Identify this machine and its process namespace.

    Containers may share a host name, and then their process ids mean nothing to each other.
    """
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


def owner_name() -> str:
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"


def owner_is_dead(name: str) -> bool:
    """Tell whether a name ends with an `owner_name` of this machine whose process is gone. In doubt, it is not."""
    import psutil

    match = _OWNER.search(name)
    if not match or match[1] != _machine():
        return False
    try:
        return psutil.Process(int(match[2])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


TEMPORARY_SUFFIX = ".tmp"


def is_abandoned(name: str) -> bool:
    """Tell whether this is the temporary file of a process that has died."""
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
        with suppress(OSError):  # some mounts have no modes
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
