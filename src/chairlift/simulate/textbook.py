"""Two comparisons on steps of equal cost, each as figures and as tables drawn slot by slot."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from chairlift.simulate.equal_cost import MAX_PROMPT, schedule, steps
from chairlift.simulate.table import MAX_COLUMNS, letter, slot_table


class Comparison(NamedTuple):
    figures: dict[str, Any]
    text: str


def compare_policies(
    lengths: Sequence[int], arrivals: Sequence[int] | None, slots: int, width: int
) -> Comparison:
    """The same requests in static batches, and batched continuously."""
    figures, lines = {}, []
    for policy in ("static", "continuous"):
        made = schedule(policy, lengths, arrivals, slots)
        figures[policy] = made.figures()
        cells = {
            (slot, step): letter(request)
            for request, (slot, running) in enumerate(made.placements)
            for step in range(running.start, min(running.stop, MAX_COLUMNS))
        }
        lines += [
            policy,
            slot_table(cells, slots, range(figures[policy]["iterations"]), width),
            "{iterations} iterations, {active} / {capacity} active, utilization {utilization:.1%}, "
            "finish {finish}\n".format(**figures[policy]),
        ]
    return Comparison(figures, "\n".join(lines))


def compare_chunking(
    lengths: Sequence[int],
    arrivals: Sequence[int] | None,
    prompts: Sequence[int],
    slots: int,
    budget: int,
    width: int,
) -> Comparison:
    """The same requests with whole prompts, and in chunks."""
    figures, lines = {}, []
    for name, most in (("whole prompts", MAX_PROMPT), (f"a prefill budget of {budget}", budget)):
        cells, totals, gap = {}, {}, 0
        for now, chunks in steps("continuous", lengths, arrivals, slots, prompts, most):
            totals[now] = sum(len(chunk.tokens) for chunk in chunks)
            if chunks[0].decode:
                gap = max(gap, totals[now])
            for chunk in chunks if now < MAX_COLUMNS else ():
                size = "" if chunk.decode else f"+{len(chunk.tokens)}"
                cells[chunk.slot or 0, now] = letter(chunk.sequence.request_id) + size
        figures[name] = {"iterations": now + 1, "longest_gap": gap}
        lines += [
            name,
            slot_table(cells, slots, range(now + 1), width, totals),
            f"{now + 1} iterations; a stream waits for at most {gap} tokens to be computed\n",
        ]
    return Comparison(figures, "\n".join([*lines, "A decodes, and A+8 prefills 8 tokens"]))
