"""The slots on a terminal, as requests join and leave."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from chairlift.cli.output import printable
from chairlift.llm.llm import LLM
from chairlift.messages import StepStats

_MOST_ROWS = 16
_TAIL = 8  # tokens of an answer that are shown


class _Seat(NamedTuple):
    prompt: int = 0
    read: int = 0  # of the prompt
    made: int = 0
    tail: tuple[int, ...] = ()


class _Slots:
    def __init__(self) -> None:
        self.seated: dict[int | None, _Seat] = {}  # by slot
        self._seats: dict[int, _Seat] = {}  # by serial number

    def note(self, step: StepStats) -> None:
        seats = self._seats
        for work in step.work:
            _, _, made, tail = seats.get(work.serial, _Seat())
            tail = (*tail, *(token for token in work.sampled if token >= 0))[-_TAIL:]
            prompt, read = len(work.request.tokens), work.start + work.tokens
            seats[work.serial] = _Seat(prompt, read, made + len(work.sampled), tail)
            if work.serial not in step.running and work.kind != "preemption":
                del seats[work.serial]
        running = step.running.items()
        self.seated = {slot: seats[serial] for serial, slot in running if serial in seats}


@contextmanager
def live_slots(llm: LLM, total: int) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Yields a way to take the picture off the screen while something else is printed."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield nullcontext
        return
    slots = _Slots()
    llm.engine.subscribe(slots.note)
    live = Live(
        console=console,
        get_renderable=lambda: _picture(llm, slots.seated, total),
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


def _picture(llm: LLM, seated: dict[int | None, _Seat], total: int) -> Table:
    stats = llm.stats
    grid = Table.grid(padding=(0, 1), expand=True)
    for width in (7, 7, 16, 11):
        grid.add_column(width=width, no_wrap=True)
    grid.add_column(ratio=1, no_wrap=True)
    for slot in range(min(stats.slots, total, _MOST_ROWS)):
        if (seat := seated.get(slot)) is None:
            grid.add_row(f"slot {slot + 1}", "free", style="dim")
            continue
        prompt, done, made, _ = seat
        phase, colour = ("decode", "green") if made else ("prefill", "yellow")
        tail = llm.detokenize(seat.tail)
        grid.add_row(
            f"slot {slot + 1}",
            Text(phase, colour),
            "" if made else ProgressBar(prompt, done, 16, complete_style=colour),
            f"{made} out" if made else f"{done}/{prompt}",
            Text(printable(" ".join(tail.split()))),
        )
    grid.caption = f"step {stats.steps}, {stats.running} running, {stats.waiting} waiting"
    grid.caption_justify = "left"
    return grid
