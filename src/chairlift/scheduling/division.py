"""How one step is divided among several clients."""

import math
from collections import Counter

from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.policies import Chosen
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shares import Shares

_BACKLOG_LAG = 3.0  # seconds: short of this, a client with a queue catches up as slots come free
_MOST_RESTS = 2
_LOAN = 0.2  # of a prompt's price: cut into small chunks, it costs more than alone


class Divider:
    """Prefill goes to whoever has had least.

    Under a gap target, one client's decodes could leave no room for it. Those beyond that client's
    share then sit the step out, at most twice running.
    """

    def __init__(self, shares: Shares, pacer: Pacer) -> None:
        self._shares, self._pacer = shares, pacer
        self._rests: Counter[Sequence] = Counter()  # how many steps each has sat out in a row

    def divide(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        groups = sorted(filter(None, self._shares.grouped(prefilling).values()), key=self._had)
        prefilling = [sequence for own in groups for sequence in own]
        crowded = self._pacer.max_gap and decoding and prefilling
        resting = self._resting(decoding, prefilling[0]) if crowded else ()
        self._rests = Counter({sequence: self._rests[sequence] + 1 for sequence in resting})
        return [sequence for sequence in decoding if sequence not in self._rests], prefilling

    def _had(self, prompts: list[Sequence]) -> float:
        """A client with no queue may borrow a little, and pays it back after this prompt."""
        account = self._shares.of(prompt := prompts[0])
        if account.waiting:
            return account.spent
        price = self._pacer.cost.recompute(0, prompt.prompt_length)
        return account.spent - _LOAN * price / account.weight

    def _resting(self, decoding: list[Sequence], prompt: Sequence) -> set[Sequence]:
        shares, cost, allowance = self._shares, self._pacer.cost, self._pacer.allowance
        own, start = shares.of(prompt), prompt.computed
        share = allowance / sum(account.weight for account in shares.active.values())  # a weight's
        row = cost.slowdown * cost.recompute(start, start + 1)
        room, had = (1 + _LOAN) * share * own.weight, self._had([prompt])
        rows = min(prompt.pending, self._pacer.budget, math.ceil(room / row))
        decodes = cost.empty.plus_decodes([len(sequence.tokens) for sequence in decoding])
        step, each = decodes.plus(start, rows, 1), cost.predict(decodes) / len(decoding)
        counts, resting = Counter(map(shares.of, decoding)), set()
        for sequence in sorted(decoding, key=lambda s: (self._rests[s], -s.urgency)):
            if cost.predict(step) <= allowance:
                break
            other = shares.of(sequence)
            ahead = (other.spent - had) * own.weight > _BACKLOG_LAG * bool(own.waiting)
            beyond = counts[other] > max((1 - _LOAN) * share * other.weight / each, 1)
            if ahead and beyond and self._rests[sequence] < _MOST_RESTS:
                step = step.plus_decodes([len(sequence.tokens)], times=-1)
                counts[other] -= 1
                resting.add(sequence)
        return resting
