"""Pass the build's warnings, such as a retry and its cause, on to a flow run's log."""

import logging
from collections.abc import Callable
from typing import Self


class Notices(logging.Handler):
    """Holds those that come before the run exists."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._early: list[str] = []
        self._send: Callable[[str], object] = self._early.append

    def emit(self, record: logging.LogRecord) -> None:
        self._send(record.getMessage())

    def send_to(self, send: Callable[[str], object]) -> None:
        self._send = send
        for message in self._early:
            send(message)

    def __enter__(self) -> Self:
        logging.getLogger("tokenmill").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("tokenmill").removeHandler(self)
