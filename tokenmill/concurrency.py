"""The only module that starts threads, and what work on them inherits: a stop event, a listener and a subject."""

import atexit
import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from threading import Condition, Event, Thread, current_thread
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

#: Work in this context ends soon after the event is set. Python cannot interrupt a thread in any other way.
STOP: ContextVar[Event | None] = ContextVar("stop", default=None)


#: Hears how the work in this context is getting on. It may be called from any thread.
LISTENER: ContextVar[Callable[[Any], object] | None] = ContextVar("listener", default=None)
#: What the work in this context is about, such as a source. It starts each of its log lines.
SUBJECT: ContextVar[str | None] = ContextVar("subject", default=None)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def tell(news: object) -> None:
    if listener := LISTENER.get():
        listener(news)


def _name_the_subject(record: logging.LogRecord) -> bool:
    if subject := SUBJECT.get():
        record.msg, record.args = f"{subject}: {record.getMessage()}", None
    return True


logging.getLogger("tokenmill").addFilter(_name_the_subject)

#: Set when a library's thread keeps trying a server that is gone, so that the command exits without it.
EXIT_WOULD_WAIT = Event()


class Stopped(Exception):
    """The work is no longer wanted."""


def check_stop() -> None:
    if (event := STOP.get()) is not None and event.is_set():
        raise Stopped("the build was stopped")


def pause(seconds: float) -> None:
    if (event := STOP.get()) is None:
        time.sleep(seconds)
    else:
        event.wait(seconds)
    check_stop()


def result_of(future: "Future[R]") -> R:
    """Wait for a future, but not past a stop."""
    while not future.done():
        try:
            future.exception(timeout=0.1)
        except TimeoutError:
            check_stop()
    return future.result()


def _settle(future: "Future[R]", function: Callable[..., R], *arguments: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)


class Threads(ThreadPoolExecutor):
    """A pool whose work inherits the submitter's context, and so its stop event."""

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> "Future[R]":
        return super().submit(copy_context().run, fn, *args, **kwargs)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(wait=kind is None, cancel_futures=True)


def ordered_map(
    executor: Executor, function: Callable[[T], R], items: Iterable[T], ahead: int | Callable[[], int]
) -> Generator[R, None, None]:
    """Map like `executor.map`, with at most `ahead` items in hand.

    An error from `items` is raised in its turn, so that read-ahead never changes what the caller sees.
    """
    pending: deque[Future[R]] = deque()
    failure = None
    source = iter(items)
    try:
        while True:
            check_stop()
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            pending.append(executor.submit(function, item))
            while pending and (len(pending) >= (ahead() if callable(ahead) else ahead) or pending[0].done()):
                yield result_of(pending.popleft())
        while pending:
            yield result_of(pending.popleft())
        if failure is not None:
            raise failure
    finally:
        for future in pending:
            future.cancel()


def in_parallel(function: Callable[[T], R], items: Iterable[T], at_once: int = 16) -> list[R]:
    """Call a function on each item in threads. It suits requests, whose time is spent waiting."""
    with Threads(at_once) as threads:
        return list(ordered_map(threads, function, items, 2 * at_once))


class Cores(Executor):
    """Shares the cores among the jobs that are running.

    With a job for every core, each works on its own batches, which stay in its core's cache. With fewer, the spare
    cores help, so that one large file keeps them all busy.
    """

    def __init__(self, count: int, most: int | None = None) -> None:
        """Start with `count` cores. `count` may later be raised as far as `most`."""
        self.count, self._helpers = count, Threads(most or count, "tokenmill-batch")
        self._changed = Condition()
        self._jobs = self._handed_over = self._working = 0

    def _change(self, jobs: int = 0, handed_over: int = 0, working: int = 0) -> None:
        with self._changed:
            self._changed.wait_for(lambda: working <= 0 or self._working < self.count)
            self._jobs += jobs
            self._handed_over += handed_over
            self._working += working
            if working < 0:
                self._changed.notify(max(self.count - self._working, 1))

    def _in_turn(self, function: Callable[..., R], *arguments: Any) -> R:
        self._change(working=1)
        try:
            with setting(CORES, None):
                return function(*arguments)
        finally:
            self._change(working=-1)

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> "Future[R]":
        if self._handed_over < 4 * (self.count - self._jobs):
            self._change(handed_over=1)
            future = self._helpers.submit(self._in_turn, fn, *args)
            future.add_done_callback(lambda _: self._change(handed_over=-1))
            return future
        _settle(future := Future(), self._in_turn, fn, *args)
        return future

    def run_job(self, job: Callable[..., R], *arguments: Any) -> R:
        self._change(jobs=1)
        try:
            with setting(CORES, self):
                return job(*arguments)
        finally:
            self._change(jobs=-1)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._helpers.shutdown(wait, cancel_futures=cancel_futures)


CORES: ContextVar[Cores | None] = ContextVar("cores", default=None)


def with_spare_cores(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Yield `function` of each item, in order. In a worker's job, cores that have no job of their own help."""
    if (shared := CORES.get()) is None:
        return (function(item) for item in items)
    return ordered_map(shared, function, items, lambda: 2 * shared.count)


#: The threads that read ahead, each with whether it has more to make.
_READING_AHEAD: dict[Thread, Callable[[], bool]] = {}
EXIT_SECONDS = 2


@atexit.register
def _let_reading_settle() -> None:
    """Wait briefly at exit for the threads that read ahead.

    Python ends a daemon thread where it stands, and inside C++, as in `np.unique`, that aborts the process.
    """
    deadline = time.monotonic() + EXIT_SECONDS
    for thread, is_busy in _READING_AHEAD.copy().items():
        while thread.is_alive() and is_busy() and time.monotonic() < deadline:
            time.sleep(0.002)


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
        finally:
            del _READING_AHEAD[current_thread()]

    for _ in range(depth):
        permits.put(None)
    thread = Thread(target=produce, name="tokenmill-read-ahead", daemon=True)
    _READING_AHEAD[thread] = lambda: made.qsize() < depth
    thread.start()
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


def in_background(action: Callable[[], object]) -> Thread:
    """Start a thread that does not hold up the process's exit. It inherits the caller's context."""
    thread = Thread(target=copy_context().run, args=(action,), daemon=True)
    thread.start()
    return thread


class Daemons(Executor):
    """Gives each call a thread that does not hold up the process's exit, as a pool's would while it retries."""

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> "Future[R]":
        future = Future[R]()
        in_background(partial(_settle, future, fn, *args))
        return future


def together(action: Callable[[Any], T], items: Sequence[Any], most: int) -> list[T]:
    """Map on at most this many daemon threads."""
    return list(ordered_map(Daemons(), action, items, most) if min(len(items), most) > 1 else map(action, items))


def stoppably(action: Callable[[], R]) -> R:
    """Call something that blocks and cannot be interrupted. On a stop, leave it to end by itself."""
    return result_of(Daemons().submit(action))


@contextmanager
def ticking(seconds: float, action: Callable[[], object], patience: float | None = None) -> Iterator[None]:
    """Call `action` at intervals while the context lasts. Leaving waits up to `patience` for a call under way."""
    over = Event()

    def tick() -> None:
        while not over.wait(seconds):
            action()

    thread = in_background(tick)
    try:
        yield
    finally:
        over.set()
        thread.join(patience)


class Workers(Executor):
    """Runs jobs on threads, in local processes or on Dask. A job inherits its submitter's context."""

    slots: int  # how many run at once


class Submissions(Generic[R]):
    """Jobs whose results are taken in order. On leaving, those that are left are told to stop."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._abandoned, self.slots = workers, Event(), workers.slots
        self._futures: deque[Future[R]] = deque()

    def __len__(self) -> int:
        return len(self._futures)

    def submit(self, job: Callable[..., R], *arguments: Any) -> None:
        with setting(STOP, self._abandoned):
            self._futures.append(self._workers.submit(job, *arguments))

    def next_result(self) -> R:
        result = result_of(self._futures[0])
        self._futures.popleft()
        return result

    def abandon(self) -> list[R]:
        """Cancel the jobs, and return the results of those that had finished."""
        self._abandoned.set()
        started, self._futures = [future for future in self._futures if not future.cancel()], deque()
        return [future.result() for future in wait(started, timeout=2).done if not future.exception()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abandon()
