"""A bar for each source in a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count as count_from

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from tokenmill.concurrency import ticking
from tokenmill.format.text import count, one_line
from tokenmill.plan.plan import Plan
from tokenmill.run.status import Progress

LOG_SECONDS = 10.0
IDLE_SECONDS = 5.0
BARS = 24


class _Rates:
    """Measures speeds from each row's first tokens on, so that a jump from the cache is not taken for speed."""

    def __init__(self) -> None:
        self._first: dict[tuple[int, str], tuple[float, int]] = {}
        self._last: dict[tuple[int, str], float] = {}
        self._changed: dict[tuple[int, str], tuple[int, float]] = {}

    def describe(self, number: int, row: Progress) -> tuple[str, str, str]:
        key, now = (number, row.name), time.monotonic()
        if row.tokens and not row.done:
            began, tokens = self._first.setdefault(key, (now, row.tokens))
            self._last[key] = (row.tokens - tokens) / (now - began) if now - began > 1 else 0.0
        rate = self._last.get(key, 0.0)
        amount = count(row.tokens) + (f"/{count(row.goal)}" if row.goal and not row.done else "")
        if self._changed.get(key, (None, now))[0] != row.tokens:
            self._changed[key] = row.tokens, now
        if row.done:
            left = "cached" if row.cached and not row.tokenized else "done"
        elif (idle := now - self._changed[key][1]) > IDLE_SECONDS:
            rate, left = 0.0, f"waiting for a worker, {idle:.0f} s"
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
    if rows and all(row.done for row in rows) and rows[-1].source is not None:
        table.add_row(Text("preparing to pack", "dim"))
    return table


@contextmanager
def showing_progress(console: Console, plan: Plan) -> Iterator[Callable[[Progress], None]]:
    rates, finished, ticks = _Rates(), set[int](), count_from(1)
    rows: dict[str | None, Progress] = {name: Progress(name, 0, None) for name in plan.sources}

    def listen(progress: Progress) -> None:
        rows[progress.source] = progress

    if console.is_terminal:
        live = Live(
            get_renderable=lambda: _bars(list(rows.values()), rates),
            console=console,
            auto_refresh=False,
            redirect_stdout=False,
        )
        with live, ticking(0.2, live.refresh):
            yield listen
        return

    def log_lines(everything: bool) -> None:
        for number, row in enumerate(list(rows.values())):
            figures = ", ".join(filter(None, rates.describe(number, row)))
            if number not in finished and (row.done or (everything and (row.tokens or number < BARS))):
                console.print(Text(f"{one_line(row.name)}: {figures}"), soft_wrap=True)
                finished.update([number] if row.done else [])

    console.print(Text(f"Tokenizing {', '.join(map(one_line, list(plan.sources)[:BARS]))}"), soft_wrap=True)
    try:
        with ticking(0.5, lambda: log_lines(everything=next(ticks) % int(2 * LOG_SECONDS) == 0)):
            yield listen
    finally:
        log_lines(everything=False)
