"""Leave the calling program as it was.

Some libraries can only be set for the whole process, and importing Prefect changes the logging. What a call of ours
changes in that way is noted here, and put back when the last call ends.
"""

import logging
import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import Any

_lock = RLock()
_calls = 0  # of ours, under way
_undo: dict[str, Callable[[], object]] = {}


@contextmanager
def state_kept() -> Iterator[None]:
    global _calls
    with _lock:
        _calls += 1
        _undo.setdefault("random", partial(random.setstate, random.getstate()))
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            while _undo and not _calls:
                _undo.popitem()[1]()


def set_for_now(setter: Callable[[Any], object], value: object, before: object) -> None:
    """Call a library's process-wide setter. It is called with `before` when our call ends."""
    with _lock:
        if _calls:
            _undo.setdefault(setter.__name__, partial(setter, before))
        setter(value)


def default_variable(name: str, value: str) -> None:
    """Set an environment variable until our call ends, unless the user has set it."""
    with _lock:
        if name not in os.environ:
            os.environ[name] = value
            if _calls:
                _undo[name] = partial(os.environ.pop, name, None)


@contextmanager
def logging_kept() -> Iterator[None]:
    """Undo what `dictConfig` does to others: it replaces the root logger's settings, and closes every log file."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    loggers = [root, *map(logging.getLogger, list(root.manager.loggerDict))]
    files = [each for logger in loggers for each in logger.handlers if isinstance(each, logging.FileHandler)]
    opened = [each for each in files if each.stream]
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers = handlers
        for each in opened:
            if each.stream is None:
                each.setStream(open(each.baseFilename, "a", encoding=each.encoding, errors=each.errors))  # noqa: SIM115
