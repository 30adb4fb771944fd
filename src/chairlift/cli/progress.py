"""A batch job's progress: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from chairlift.batch.job import Tally

log = logging.getLogger("chairlift")

_LOG_SECONDS = 30


@contextmanager
def job_progress() -> Iterator[Callable[[Tally], None]]:
    console = Console(stderr=True)
    columns = BarColumn(20), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=4)
    task, logged = bar.add_task(""), time.monotonic()

    def watch(tally: Tally) -> None:
        nonlocal logged
        if console.is_terminal:
            bar.update(task, total=tally.rows, completed=tally.done, description=_describe(tally))
            bar.start()
        elif time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            log.info("%s", _describe(tally))

    try:
        yield watch
    finally:
        if console.is_terminal:
            bar.stop()


def _describe(tally: Tally) -> str:
    text = f"{tally.done:,}/{tally.rows:,} rows, {tally.failed:,} failed"
    if not tally.seconds:
        return text
    speed = (tally.prompt_tokens + tally.output_tokens) / tally.seconds
    left = (tally.rows - tally.done) * tally.seconds / (tally.done - tally.resumed)
    return f"{text}, {speed:,.0f} tokens/s, {timedelta(seconds=round(left))} left"
