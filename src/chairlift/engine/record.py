"""The schedule record: what every slot did in every step, as JSON lines, with nobody's text."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired

from chairlift.engine.stepper import Step, Stepper, work_in
from chairlift.errors import OptionError
from chairlift.files.formats import check_stamp, stamp
from chairlift.files.json import parse_json, to_json
from chairlift.files.text import TextFile
from chairlift.scheduling.client import ANYONE, WEIGHTS
from chairlift.scheduling.custom_policy import policy_name
from chairlift.scheduling.plan import WorkKind
from chairlift.scheduling.sequence import Sequence
from chairlift.validation import Rule, keyed

log = logging.getLogger("chairlift")

_Count = Annotated[int, Rule(int, ge=0)]


class SlotWork(NamedTuple):
    slot: _Count  # one past the last for the prompt that the interleaved policy runs ahead
    request: _Count
    kind: WorkKind
    tokens: _Count


_STEP = Rule(keyed(start=float, end=float, work=list[SlotWork], output=int, waiting=int, kv=float))
_Weight = Annotated[float, Rule(float, ge=WEIGHTS[0], le=WEIGHTS[1])]
_WHO = {"priority": int, "client": NotRequired[str], "weight": NotRequired[_Weight]}
_ENDED = Rule(keyed(request=int, arrival=float, input=_Count, output=_Count, **_WHO))


def _step_entry(step: Step, slots: int, origin: float) -> dict[str, Any]:
    work = [
        SlotWork(slots if slot is None else slot, sequence.serial, kind, tokens)
        for sequence, slot, kind, _, tokens in work_in(step.plan)
    ]
    return {
        "start": round(step.start - origin, 6),
        "end": round(step.end - origin, 6),
        "work": work,
        "output": sum(len(progress.sampled) for progress in step.progress),
        "waiting": step.waiting,
        "kv": round(step.kv_usage, 4),
    }


class Recorder:
    """Writes as it goes. If the disk fails, the record ends and the engine carries on."""

    def __init__(self, path: Path, stepper: Stepper, model: str) -> None:
        try:
            self._file = path.open("w")
        except OSError as error:
            raise OptionError(f"the record {path} cannot be written: {error.strerror}") from None
        self._scheduler, self._clock = stepper.scheduler, stepper.clock
        self._origin = stepper.clock()
        self._slots = (options := stepper.scheduler.options).slots
        header = {"model": model, "policy": policy_name(options.policy), "slots": self._slots}
        pacing = {"prefill_budget": options.prefill_budget, "max_gap_ms": options.max_gap_ms}
        self._write(stamp("record") | header | pacing)
        stepper.observers.append(
            lambda step: self._write(_step_entry(step, self._slots, self._origin))
        )
        stepper.scheduler.on_end.append(self._ended)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _ended(self, sequence: Sequence) -> None:
        client = sequence.client
        self._write(
            {
                "request": sequence.serial,
                "arrival": round(sequence.arrived_at - self._origin, 6),
                "end": round(self._clock() - self._origin, 6),
                "input": sequence.prompt_length,
                "cached": sequence.cached,
                "output": sequence.generated,
                "priority": sequence.priority,
                "reason": sequence.finish_reason,
            }
            | ({} if client == ANYONE else {"client": client.name, "weight": client.weight})
        )

    def _write(self, entry: dict[str, Any]) -> None:
        if self._file.closed:
            return
        try:
            self._file.write(to_json(entry) + "\n")
            if not self._scheduler.busy:
                self._file.flush()
        except OSError as error:
            log.warning("the record ends here, because it cannot be written: %s", error)
            self.close()


def read_record(file: TextFile) -> Iterator[dict[str, Any]]:
    """The header, then steps (which have "work") and ended requests (which have "request")."""
    lines = ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())
    header = None
    for number, line in lines:
        try:
            entry = parse_json(line)
            if header:
                entry |= (_STEP if "work" in entry else _ENDED).check("", entry)
                if any(work.slot > header["slots"] for work in entry.get("work", ())):
                    raise ValueError(f"the record has only {header['slots']} slots")
        except (ValueError, TypeError) as error:
            if header and not line.endswith("\n"):
                log.warning("%s ends in the middle of line %d", file.name, number)
                return
            if header:
                raise OptionError(f"{file.name}, line {number}, is damaged: {error}") from None
            break
        if not header:
            check_stamp(header := entry, "record", file.name)
            if entry.get("slots") not in range(1, 4097):
                raise OptionError(f"{file.name} does not say how many slots it has")
        yield entry
    if not header:
        check_stamp(None, "record", file.name)
