"""Run the steps with no Prefect: the same fan-out, retries and join as the flow."""

import logging
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import TypeVar

from tokenmill.concurrency import Threads
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.run.status import Result
from tokenmill.steps.build import RETRY_SECONDS, Build

T = TypeVar("T")
log = logging.getLogger("tokenmill")

SOURCES_AT_ONCE = 32


def _with_retries(step: Callable[[], T], build: Build) -> T:
    for seconds in RETRY_SECONDS:
        try:
            return step()
        except TransientError as error:
            log.warning("%s Starting the step again in %g s.", error, seconds)
        build.stop.wait(seconds)
    return step()


def raise_failures(errors: list[BaseException]) -> None:
    """A failed source does not stop the others, whose parts are then cached for the next run."""
    if unexpected := [error for error in errors if not isinstance(error, TokenmillError)]:
        raise unexpected[0]
    if errors:
        raise type(errors[0])("\n".join(dict.fromkeys(map(str, errors))))


def run_direct(build: Build) -> Result:
    with Threads(SOURCES_AT_ONCE, "tokenmill-source") as threads:
        futures = [threads.submit(_with_retries, partial(build.tokenize, name), build) for name in build.streams]
        wait(futures)
    raise_failures([error for future in futures if (error := future.exception())])
    return _with_retries(build.join, build)
