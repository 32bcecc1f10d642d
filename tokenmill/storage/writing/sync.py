"""Wait until the disk holds what was written, so that it outlasts a power cut."""

import errno
import fcntl
import os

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
    """Its names. Not every file system can, and a folder above ours may be closed to us or read-only."""
    try:
        sync_file(path)
    except OSError as error:
        if error.errno not in {*_UNSUPPORTED, errno.EACCES, errno.EPERM, errno.EROFS, errno.EBADF}:
            raise
