"""The slots on a terminal, as requests join and leave."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from chairlift.cli.output import printable
from chairlift.engine.engine import Engine

_MOST_ROWS = 16


@contextmanager
def live_slots(engine: Engine, total: int) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Yields a way to take the picture off the screen while something else is printed."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield nullcontext
        return
    live = Live(
        console=console,
        get_renderable=lambda: _picture(engine, total),
        refresh_per_second=8,
        transient=True,
        redirect_stdout=False,
    )

    @contextmanager
    def paused() -> Iterator[None]:
        live.stop()
        yield
        live.start(refresh=True)

    with live:
        yield paused


def _picture(engine: Engine, total: int) -> Table:
    stats = engine.stats
    grid = Table.grid(padding=(0, 1), expand=True)
    for width in (7, 7, 16, 11):
        grid.add_column(width=width, no_wrap=True)
    grid.add_column(ratio=1, no_wrap=True)
    seated = {sequence.slot: sequence for sequence in list(engine.scheduler.running)}
    for slot in range(min(stats.slots, total, _MOST_ROWS)):
        if (sequence := seated.get(slot)) is None:
            grid.add_row(f"slot {slot + 1}", "free", style="dim")
            continue
        made = len(sequence.tokens) - sequence.prompt_length
        phase, colour = ("decode", "green") if made else ("prefill", "yellow")
        done = sequence.computed
        tail = engine.model.tokenizer.decode(
            [t for t in sequence.tokens[sequence.prompt_length :][-8:] if t >= 0]
        )
        grid.add_row(
            f"slot {slot + 1}",
            Text(phase, colour),
            "" if made else ProgressBar(sequence.prompt_length, done, 16, complete_style=colour),
            f"{made} out" if made else f"{done}/{sequence.prompt_length}",
            Text(printable(" ".join(tail.split()))),
        )
    grid.caption = f"step {stats.steps}, {stats.running} running, {stats.waiting} waiting"
    grid.caption_justify = "left"
    return grid
