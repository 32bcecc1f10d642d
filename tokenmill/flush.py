"""Make what was written to a disk outlast a power cut."""

import errno
import os


def flush(path: str) -> None:
    """Wait until a file's bytes, or a folder's names, are stored. Not every file system offers that."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def start_flushing(descriptor: int, start: int, length: int) -> None:
    """Without waiting. Linux answers this advice by writing dirty pages out, and leaves them in its cache."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)
