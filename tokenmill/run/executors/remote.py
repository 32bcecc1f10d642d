"""Carry a job to another process, with the context that it would have inherited on a thread."""

import io
import logging
import pickle
from collections.abc import Callable, Sequence
from threading import Event
from typing import Any, NamedTuple

from tokenmill.concurrency import LISTENER, STOP, Cores, setting, tell

log = logging.getLogger("tokenmill")


class LogLine(NamedTuple):
    level: int
    text: str


def packed_job(residents: Sequence[object], job: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    """`residents` are large values that each worker has been sent once. The job refers to them by their place."""
    places = {id(resident): place for place, resident in enumerate(residents) if resident is not None}

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.get(id(value))

    Packer(sink := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump((job, arguments))
    return sink.getvalue()


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(LogLine(record.levelno, record.getMessage()))


_forwarder = _Forwarder(logging.WARNING)


def run_packed(
    residents: Sequence[object], packed: bytes, cores: Cores, stop: Event, send: Callable[[object], object]
) -> Any:
    """On the worker. What the job tells and logs goes to `send`."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return residents[place]

    log.addHandler(_forwarder)
    job, arguments = Unpacker(io.BytesIO(packed)).load()
    with setting(STOP, stop), setting(LISTENER, send):
        return cores.run_job(job, *arguments)


def hear(news: object) -> None:
    """Back in the builder, in the context of the job's submitter."""
    if isinstance(news, LogLine):
        log.log(news.level, "%s", news.text)
    else:
        tell(news)
