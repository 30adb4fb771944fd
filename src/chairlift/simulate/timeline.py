"""A schedule record as a table, a picture or a Chrome trace."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from chairlift.engine.record import read_record
from chairlift.errors import OptionError
from chairlift.files.text import TextFile
from chairlift.simulate.plots import PALETTE, figure
from chairlift.simulate.table import letter, slot_table

MAX_STEPS = 200_000

_MARKS = {"prefill": "+", "decode": "", "speculation": "*", "preemption": "!"}
LEGEND = "A decodes, A+ prefills, A* speculates, A! is preempted"


@dataclass
class Span:
    """Consecutive steps in which a slot did the same thing for the same request."""

    slot: int
    request: int
    kind: str
    tokens: int
    start: float
    end: float


class Timeline:
    """The steps of a record between two times, counted from its first step."""

    def __init__(self, path: Path, start: float, end: float) -> None:
        with TextFile(path) as file:
            entries = read_record(file)
            header = next(entries)
            self.steps = list(islice(_between(entries, start, end), MAX_STEPS + 1))
        if not self.steps:
            raise OptionError(f"{path} has no steps in that time")
        if len(self.steps) > MAX_STEPS:
            raise OptionError(
                f"{path} has over {MAX_STEPS:,} steps: choose some with --start and --end"
            )
        self._most_slots = header["slots"]
        self.title = f"{header.get('policy')} batching"
        self.slots = 1 + max((w.slot for step in self.steps for w in step["work"]), default=0)

    def table(self, width: int) -> str:
        cells: dict[tuple[int, int], str] = {}
        for index, step in enumerate(self.steps):
            for work in step["work"]:
                cell = cells.get((work.slot, index), "")
                cells[work.slot, index] = cell + letter(work.request) + _MARKS[work.kind]
        slots = min(self.slots, self._most_slots)  # past those is a prompt that has no slot yet
        return f"{self.title}\n{slot_table(cells, slots, range(len(self.steps)), width)}"

    def spans(self) -> list[Span]:
        made: list[Span] = []
        latest: dict[int, Span] = {}
        for step in self.steps:
            for slot, request, kind, tokens in step["work"]:
                last = latest.get(slot)
                if last and (last.request, last.kind, last.end) == (request, kind, step["start"]):
                    last.end, last.tokens = step["end"], last.tokens + tokens
                else:
                    end = step["start" if kind == "preemption" else "end"]
                    latest[slot] = Span(slot, request, kind, tokens, step["start"], end)
                    made.append(latest[slot])
        return made


def _between(
    entries: Iterator[dict[str, Any]], start: float, end: float
) -> Iterator[dict[str, Any]]:
    origin = None
    for step in (entry for entry in entries if "work" in entry):
        origin = step["start"] if origin is None else origin
        step |= {"start": step["start"] - origin, "end": step["end"] - origin}
        if step["start"] > end:
            return
        if step["end"] >= start:
            yield step


def draw(timelines: Sequence[Timeline], path: Path) -> None:
    lanes = sum(min(timeline.slots, 32) for timeline in timelines)
    made, panels = figure(
        len(timelines), 1, 9, 0.6 + 0.55 * len(timelines) + 0.2 * lanes, sharex=True
    )
    for panel, timeline in zip(panels, timelines, strict=True):
        spans = timeline.spans()
        for kind, (height, alpha) in {
            "prefill": (0.8, 0.35),
            "decode": (0.8, 1),
            "speculation": (0.5, 1),
        }.items():
            alike = [s for s in spans if s.kind == kind]
            colours = [PALETTE[s.request % len(PALETTE)] for s in alike]
            widths, lefts = [s.end - s.start for s in alike], [s.start for s in alike]
            panel.barh(
                [s.slot + 1 for s in alike], widths, height, lefts, color=colours, alpha=alpha
            )
        preempted = [s for s in spans if s.kind == "preemption"]
        panel.plot([s.start for s in preempted], [s.slot + 1 for s in preempted], "kx")
        seconds = timeline.steps[-1]["end"] - timeline.steps[0]["start"]
        panel.set_title(
            f"{timeline.title}: {len(timeline.steps):,} steps, {seconds:.1f} s", loc="left"
        )
        ticks = range(1, timeline.slots + 1, 1 + timeline.slots // 17)
        panel.set(ylabel="slot", ylim=(timeline.slots + 0.6, 0.4), yticks=ticks)
    panels[-1].set_xlabel(
        "seconds (a colour for each request; pale: prefill, thin: speculation, x: preempted)"
    )
    made.savefig(path)


def write_chrome_trace(timelines: Sequence[Timeline], path: Path) -> None:
    """In the Trace Event format, which Perfetto opens: a process a record, and a thread a slot."""
    events = [
        event | {"pid": pid}
        for pid, timeline in enumerate(timelines, 1)
        for event in _trace_events(timeline)
    ]
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _trace_events(timeline: Timeline) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": timeline.title}}
    for slot in range(1, timeline.slots + 1):
        yield {"ph": "M", "name": "thread_name", "tid": slot, "args": {"name": f"slot {slot}"}}
    for span in timeline.spans():
        start, end = round(span.start * 1e6), round(span.end * 1e6)
        place = {"ph": "X", "tid": span.slot + 1, "ts": start, "dur": end - start}
        name = f"{span.kind} {letter(span.request)}"
        yield place | {"name": name, "args": {"tokens": span.tokens}}
    for step in timeline.steps:
        start = round(step["start"] * 1e6)
        for name in ("waiting", "kv"):
            yield {"ph": "C", "ts": start, "name": name, "args": {name: step[name]}}
