"""`simulate` on steps of equal cost, drawn slot by slot."""

import json
import shutil

from chairlift.cli.flags import Flags, engine_given
from chairlift.config import EngineOptions
from chairlift.errors import OptionError
from chairlift.scheduling.pacing import THROUGHPUT_BUDGET
from chairlift.simulate.equal_cost import MAX_PROMPT, schedule, steps
from chairlift.simulate.table import MAX_COLUMNS, letter, slot_table


def run(flags: Flags) -> int:
    changed = {
        name for name, value in vars(flags).items() if value not in (flags.default_of(name), False)
    }
    usable = {"lengths", "arrivals", "slots", "json", "run"}
    usable |= {"prompts", "prefill_budget"} if flags.prompts else set()
    if not flags.lengths or changed - usable:
        raise OptionError(
            "equal-cost tables take --lengths, and beside it only --arrivals, --slots, --json, "
            "and --prompts with its --prefill-budget"
        )
    options = EngineOptions.resolve(engine_given(flags))
    if flags.prompts:
        _budgets(flags, options.slots, options.prefill_budget or THROUGHPUT_BUDGET)
    else:
        _policies(flags, options.slots)
    return 0


def _budgets(flags: Flags, slots: int, budget: int) -> None:
    """The same requests with whole prompts, and in chunks."""
    figures = {}
    for name, most in (("whole prompts", MAX_PROMPT), (f"a prefill budget of {budget}", budget)):
        cells, totals, gap = {}, {}, 0
        run = steps("continuous", flags.lengths, flags.arrivals, slots, flags.prompts, most)
        for now, chunks in run:
            totals[now] = rows = sum(len(chunk.tokens) for chunk in chunks)
            gap = max(gap, rows * chunks[0].decode)
            for chunk in chunks if now < MAX_COLUMNS else ():
                size = "" if chunk.decode else f"+{len(chunk.tokens)}"
                cells[chunk.slot or 0, now] = letter(chunk.sequence.request_id) + size
        figures[name] = {"iterations": now + 1, "longest_gap": gap}
        if not flags.json:
            print(f"{name}\n{slot_table(cells, slots, range(now + 1), _width(), totals)}")
            print(f"{now + 1} iterations; a stream waits for at most {gap} tokens to be computed\n")
    print(json.dumps(figures) if flags.json else "A decodes, and A+8 prefills 8 tokens")


def _policies(flags: Flags, slots: int) -> None:
    schedules = {
        p: schedule(p, flags.lengths, flags.arrivals, slots) for p in ("static", "continuous")
    }
    if flags.json:
        print(json.dumps({policy: made.figures() for policy, made in schedules.items()}))
        return
    for policy, made in schedules.items():
        figures = made.figures()
        cells = {
            (slot, step): letter(request)
            for request, (slot, steps) in enumerate(made.placements)
            for step in range(steps.start, min(steps.stop, MAX_COLUMNS))
        }
        print(f"{policy}\n{slot_table(cells, slots, range(figures['iterations']), _width())}")
        print(
            "{iterations} iterations, {active} / {capacity} active, utilization {utilization:.1%}, "
            "finish {finish}\n".format(**figures)
        )


def _width() -> int:
    return shutil.get_terminal_size().columns
