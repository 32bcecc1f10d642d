"""Pass the build's warnings, such as a retry and its cause, on to a flow run's log."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self

#: Several builds may run in one process, and each has a log of its own.
_OWNER: ContextVar["Notices | None"] = ContextVar("notices", default=None)


class Notices(logging.Handler):
    """With nowhere to `send` them, it holds them: the command looks its inputs up before there is a run."""

    def __init__(self, send: Callable[[str], object] | None = None) -> None:
        super().__init__(logging.WARNING)
        self.held: list[str] = []
        self._send = send or self.held.append

    def emit(self, record: logging.LogRecord) -> None:
        if _OWNER.get() is self:
            self._send(record.getMessage())

    def __enter__(self) -> Self:
        self._token = _OWNER.set(self)
        logging.getLogger("tokenmill").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("tokenmill").removeHandler(self)
        _OWNER.reset(self._token)
