"""Where the files that a training script saves may go, and what it is told when they cannot."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.errors import TokenmillError
from tokenmill.storage.location import is_url
from tokenmill.storage.pinned.open import resolve
from tokenmill.storage.writing.atomic import replacing


def local_path(path: str | os.PathLike[str]) -> str:
    if is_url(target := resolve(path)):
        raise TokenmillError(f"{target} is a URL. Give a path on disk, and copy the file to or from there.")
    return target


@contextmanager
def saving(path: str | os.PathLike[str]) -> Iterator[str]:
    target = local_path(path)
    try:
        with replacing(target, durable=True) as aside:
            yield aside
    except OSError as error:
        raise TokenmillError(f"cannot write {target}: {error.strerror or error}.") from None
