"""Two comparisons on steps of equal cost, each as figures and as tables drawn slot by slot."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from chairlift.scheduling.custom_policy import policy_name
from chairlift.simulate.equal_cost import MAX_PROMPT, row_of, schedule, steps
from chairlift.simulate.table import MAX_COLUMNS, letter, slot_table


class Comparison(NamedTuple):
    figures: dict[str, Any]
    text: str


def compare_policies(
    lengths: Sequence[int], arrivals: Sequence[int] | None, slots: int, width: int, also: object
) -> Comparison:
    """The same requests under each of the built-in policies, and `also` under this one."""
    figures, lines = {}, []
    for policy in dict.fromkeys(("static", "continuous", "interleaved", also)):
        made, name = schedule(policy, lengths, arrivals, slots), policy_name(policy)
        figures[name] = made.figures()
        cells = {place: letter(request) for place, request in made.cells.items()}
        mean = fmean(made.finish) - fmean(arrivals or [0])
        lines += [
            name,
            slot_table(cells, slots, range(figures[name]["iterations"]), width),
            "{iterations} iterations, {active} / {capacity} active, utilization {utilization:.1%}, "
            "finish {finish}, mean latency {mean:.1f}\n".format(**figures[name], mean=mean),
        ]
    return Comparison(figures, "\n".join(lines))


def compare_chunking(
    lengths: Sequence[int],
    arrivals: Sequence[int] | None,
    prompts: Sequence[int],
    slots: int,
    budget: int,
    width: int,
    policy: object,
) -> Comparison:
    """The same requests with whole prompts, and in chunks."""
    figures, lines = {}, []
    for name, most in (("whole prompts", MAX_PROMPT), (f"a prefill budget of {budget}", budget)):
        cells, totals, gap, work = {}, {}, 0, 0
        last_token: dict[object, int] = {}  # the work done by the end of each one's latest step
        for now, chunks in steps(policy, lengths, arrivals, slots, prompts, most):
            totals[now] = sum(len(chunk.tokens) for chunk in chunks)
            for chunk in chunks:
                if chunk.decode:
                    gap = max(gap, work + totals[now] - last_token[chunk.sequence])
                last_token[chunk.sequence] = work + totals[now]
            work += totals[now]
            for chunk in chunks if now < MAX_COLUMNS else ():
                size = "" if chunk.decode else f"+{len(chunk.tokens)}"
                cells[row_of(chunk, slots), now] = letter(chunk.sequence.request_id) + size
        figures[name] = {"iterations": now + 1, "longest_gap": gap}
        lines += [
            name,
            slot_table(cells, slots, range(now + 1), width, totals),
            f"{now + 1} iterations; a stream waits for at most {gap} tokens to be computed\n",
        ]
    return Comparison(figures, "\n".join([*lines, "A decodes, and A+8 prefills 8 tokens"]))
