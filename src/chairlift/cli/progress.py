"""A batch job's progress: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from textwrap import indent

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from chairlift.batch.job import JobStats
from chairlift.cli.output import printable

log = logging.getLogger("chairlift")

_LOG_SECONDS = 30
_ESTIMATE_ROWS, _ESTIMATE_SECONDS = 8, 3  # before which the pace is mostly chance
_SHOWN_CHARACTERS = 600  # at each end of a long prompt


@contextmanager
def job_progress() -> Iterator[Callable[[JobStats], None]]:
    console = Console(stderr=True)
    columns = BarColumn(20), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=4)
    task, logged, estimated = bar.add_task(""), time.monotonic(), False

    def watch(stats: JobStats) -> None:
        nonlocal logged, estimated
        fresh, rest = stats.done - stats.resumed, stats.rows - stats.done
        if not fresh and stats.first_prompt and rest:
            log.info("the first prompt, as the model sees it:\n%s", _excerpt(stats.first_prompt))
        if (
            rest
            and not estimated
            and fresh >= _ESTIMATE_ROWS
            and stats.row_seconds > _ESTIMATE_SECONDS
        ):
            estimated = True
            if console.is_terminal:
                bar.stop()  # or it would be drawn over the line
            log.info(
                "%s more rows will take about %s", f"{rest:,}", duration(stats.seconds_for(rest))
            )
        if console.is_terminal:
            bar.update(task, total=stats.rows, completed=stats.done, description=_describe(stats))
            bar.start()
        elif time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            log.info("%s", _describe(stats))

    try:
        yield watch
    finally:
        if console.is_terminal:
            bar.stop()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _excerpt(prompt: str) -> str:
    if (hidden := len(prompt) - 2 * _SHOWN_CHARACTERS) > 0:
        start, end = prompt[:_SHOWN_CHARACTERS], prompt[-_SHOWN_CHARACTERS:]
        prompt = f"{start}\n[{hidden:,} more characters, which --json gives]\n{end}"
    return indent(printable(prompt), "  | ", lambda line: True).rstrip()


def _describe(stats: JobStats) -> str:
    text = f"{stats.done:,}/{stats.rows:,} rows, {stats.failed:,} failed"
    if not stats.row_seconds:
        return text
    speed = (stats.prompt_tokens + stats.output_tokens) / stats.row_seconds
    left = duration(stats.seconds_for(stats.rows - stats.done))
    return f"{text}, {speed:,.0f} tokens/s, {left} left"
