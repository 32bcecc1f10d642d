"""A bar for each source in a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from tokenmill.format.text import count, one_line
from tokenmill.run.status import Progress

LOG_SECONDS = 10.0
BARS = 24


class _Rates:
    """Measured from each row's first tokens on, so that a jump from the cache is not taken for speed."""

    def __init__(self) -> None:
        self._first: dict[tuple[int, str], tuple[float, int]] = {}
        self._last: dict[tuple[int, str], float] = {}

    def describe(self, number: int, row: Progress) -> tuple[str, str, str]:
        key, now = (number, row.name), time.monotonic()
        if row.tokens and not row.done:
            began, tokens = self._first.setdefault(key, (now, row.tokens))
            self._last[key] = (row.tokens - tokens) / (now - began) if now - began > 1 else 0.0
        rate = self._last.get(key, 0.0)
        amount = count(row.tokens) + (f"/{count(row.goal)}" if row.goal and not row.done else "")
        if row.done:
            left = "cached" if row.cached and not row.tokenized else "done"
        elif rate > 0 and row.goal:
            minutes, seconds = divmod(int(max(row.goal - row.tokens, 0) / rate), 60)
            left = f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"
        else:
            left = ""
        return f"{amount} tokens", f"{count(rate)} tokens/s" if rate > 0 else "", left


def _bars(rows: list[Progress], rates: _Rates) -> Table:
    table = Table.grid(*(Column(no_wrap=True) for _ in range(5)), padding=(0, 1))
    described = [(row, rates.describe(number, row)) for number, row in enumerate(rows)]
    if len(rows) > BARS:
        described = sorted(described, key=lambda pair: (pair[0].done, not pair[0].tokens))[:BARS]
    for row, figures in described:
        total, completed = (1, 1) if row.done else (row.goal, row.tokens)
        table.add_row(Text(one_line(row.name)), ProgressBar(total, completed, width=12), *figures)
    if rows and all(row.done for row in rows) and rows[-1].name != "packing":
        table.add_row(Text("preparing to pack", "dim"))
    return table


@contextmanager
def showing_progress(console: Console, poll: Callable[[], list[Progress]]) -> Iterator[None]:
    rates = _Rates()
    if console.is_terminal:
        with Live(
            get_renderable=lambda: _bars(poll(), rates),
            console=console,
            refresh_per_second=5,
            redirect_stdout=False,
        ):
            yield
        return

    over, finished = Event(), set[int]()

    def log_lines(everything: bool) -> None:
        for number, row in enumerate(poll()):
            figures = ", ".join(filter(None, rates.describe(number, row)))
            if number not in finished and (row.done or (everything and row.tokens)):
                console.print(Text(f"{one_line(row.name)}: {figures}"), soft_wrap=True)
                finished.update([number] if row.done else [])

    def keep_logging() -> None:
        ticks = 0
        while not over.wait(0.5):
            log_lines(everything=(ticks := ticks + 1) % int(2 * LOG_SECONDS) == 0)

    console.print(Text(f"Tokenizing {', '.join(one_line(row.name) for row in poll()[:BARS])}"), soft_wrap=True)
    thread = Thread(target=keep_logging, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        log_lines(everything=False)
