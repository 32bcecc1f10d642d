"""Reading on threads: ahead of the consumer, and several requests at a time."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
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


def together(action: Callable[[Any], T], items: Sequence[Any], most: int) -> list[T]:
    """Map on daemon threads. An executor's would hold up the process's exit for as long as they retry."""
    if min(len(items), most) <= 1:
        return [action(item) for item in items]
    results: dict[int, T] = {}
    errors: list[Exception] = []

    def work(first: int) -> None:
        try:
            for index in range(first, len(items), most):
                if not errors:
                    results[index] = action(items[index])
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(i,), daemon=True) for i in range(min(most, len(items)))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
