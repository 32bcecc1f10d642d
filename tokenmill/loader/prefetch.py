"""Run a generator ahead of its consumer, on a thread."""

import threading
from collections.abc import Generator, Iterable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def read_ahead(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Yield `items`, with up to `depth` more made in the background. An error arrives in its item's place."""
    made: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    # Not a semaphore: the garbage collector may close this generator on any thread, and put() never blocks.
    permits: SimpleQueue[None] = SimpleQueue()
    stopped = False

    def produce() -> None:
        try:
            iterator = iter(items)
            while permits.get() is None and not stopped:
                made.put((next(iterator), None))
        except BaseException as error:
            made.put((None, error))

    for _ in range(depth):
        permits.put(None)
    threading.Thread(target=produce, name="tokenmill-read-ahead", daemon=True).start()
    try:
        while True:
            item, error = made.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            permits.put(None)
            yield item
    finally:
        stopped = True
        permits.put(None)
