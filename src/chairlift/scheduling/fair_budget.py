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


class FairBudget:
    """Prefill goes to whoever has had least.

    Under a gap target, one client's decodes could leave no room for it. Those beyond that client's
    share then sit the step out, at most twice running.
    """

    def __init__(self, shares: Shares, pacer: Pacer) -> None:
        self._shares, self._pacer = shares, pacer
        self._rests: dict[Sequence, int] = {}  # how many steps each has sat out in a row

    def divide(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        groups = [prompts for prompts in self._shares.by_client(prefilling).values() if prompts]
        groups.sort(key=lambda prompts: self._time_used(prompts[0]))
        prefilling = [sequence for prompts in groups for sequence in prompts]
        resting = []
        if self._pacer.max_gap and decoding and prefilling:
            resting = self._resting(decoding, prefilling[0])
        self._rests = {sequence: self._rests.get(sequence, 0) + 1 for sequence in resting}
        return [sequence for sequence in decoding if sequence not in self._rests], prefilling

    def _time_used(self, prompt: Sequence) -> float:
        """A client with no queue may borrow a little, and pays it back after this prompt."""
        client = self._shares.of(prompt)
        if client.waiting:
            return client.spent
        price = self._pacer.cost.recompute(0, prompt.prompt_length)
        return client.spent - _LOAN * price / client.weight

    def _resting(self, decoding: list[Sequence], prompt: Sequence) -> list[Sequence]:
        """The decodes that have to sit out, for the prompt to get its client's share of a step."""
        shares, cost, allowance = self._shares, self._pacer.cost, self._pacer.allowance
        client, start = shares.of(prompt), prompt.computed
        per_weight = allowance / sum(each.weight for each in shares.clients.values())
        room = (1 + _LOAN) * per_weight * client.weight
        row_seconds = cost.slowdown * cost.recompute(start, start + 1)
        rows = min(prompt.pending, self._pacer.budget, math.ceil(room / row_seconds))
        decodes = cost.empty.plus_decodes([len(sequence.tokens) for sequence in decoding])
        step = decodes.plus(start, rows, 1)
        if cost.predict(step) <= allowance:
            return []

        decode_seconds = cost.predict(decodes) / len(decoding)
        had, lag = self._time_used(prompt), _BACKLOG_LAG if client.waiting else 0.0
        streams, rests, resting = Counter(map(shares.of, decoding)), self._rests, []
        for sequence in sorted(
            decoding, key=lambda s: (rests.get(s, 0), -s.rank.effective_priority)
        ):
            other = shares.of(sequence)
            is_ahead = (other.spent - had) * client.weight > lag
            its_share = max((1 - _LOAN) * per_weight * other.weight / decode_seconds, 1)
            if is_ahead and streams[other] > its_share and rests.get(sequence, 0) < _MOST_RESTS:
                resting.append(sequence)
                streams[other] -= 1
                step = step.plus_decodes([len(sequence.tokens)], times=-1)
                if cost.predict(step) <= allowance:
                    break
        return resting
