"""Decides, after every step, who runs in the next one."""

import heapq
from bisect import insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, count

from chairlift.cache.groups import Cache, Stored
from chairlift.cache.pool import BlockPool, Budget
from chairlift.config import EngineOptions
from chairlift.scheduling.admission import Admission
from chairlift.scheduling.aging import Aging
from chairlift.scheduling.batch import Batch, Outcome, Pick
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.division import Divider
from chairlift.scheduling.lines import ByPriority, ByShare, Line
from chairlift.scheduling.masks import Masks
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.plan import Chunk, Plan, Progress, flatten
from chairlift.scheduling.policies import POLICIES
from chairlift.scheduling.preemption import Preemptor
from chairlift.scheduling.prefixes import StoredPrefixes
from chairlift.scheduling.sequence import FIRST, LAST, NO_TOKEN, Sequence, by_rank, remove_ranked
from chairlift.scheduling.shares import Shares
from chairlift.scheduling.speculation import NO_PROPOSAL, Proposal, choose_drafts


@dataclass
class Counters:
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    recomputed_tokens: int = 0
    swapped_blocks: int = 0  # written and read
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    def __init__(
        self,
        options: EngineOptions,
        cache: Cache,
        cost: CostModel,
        scratch_blocks: int = 0,
        stored: Stored = (),
    ) -> None:
        self.options = options
        self.cost = cost
        self.cache = cache
        self.scratch = BlockPool(Budget(scratch_blocks))
        self.policy = POLICIES[options.policy]()
        self.pacer = Pacer(cost, options.prefill_budget, options.max_gap_ms)
        self.preemptor = Preemptor(options.preemption, cache, self.scratch, cost)
        self.prefixes = StoredPrefixes(stored, cache, cost)
        self.counters = Counters()
        self.masks = Masks()
        self.waiting = self.shares = Shares(cost)
        self.running: list[Sequence] = []  # in order of rank
        self.on_end: list[Callable[[Sequence], None]] = []
        self._aging = Aging(self.shares)
        self._divider = Divider(self.shares, self.pacer)
        self._free_slots = list(range(options.slots))  # a heap
        self._serials = count()
        self._work = 0  # tokens computed so far: the clock by which requests age

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def kv_usage(self) -> float:
        return 1 - self.cache.available / self.cache.capacity

    def add(self, sequence: Sequence, parent: Sequence | None = None) -> None:
        """A `parent` has just been added with the same prompt, which is not looked up again."""
        cache, longest = self.cache, max(sequence.limit - 1, len(sequence.tokens))
        if cache.bytes_needed(sequence.hashes, longest) > cache.capacity:
            raise ValueError("the sequence could outgrow the whole KV pool")
        if parent:
            sequence.hashes.learn_from(parent.hashes)
            due = parent.rank[1]
        else:
            uncached = sequence.pending - cache.longest_hit(sequence.hashes, sequence.reusable)
            due = self._work + self.policy.delay(uncached)
        sequence.rank = (sequence.params.priority, due, next(self._serials))
        sequence.added_at = self._work
        self.shares.join(sequence)

    def abort(self, sequence: Sequence, reason: str = "abort") -> None:
        """Ends a sequence at any stage, between two steps."""
        if sequence.finish_reason is None:
            sequence.finish_reason = reason
            self._retire(sequence)

    def plan(self, now: float, proposal: Proposal = NO_PROPOSAL) -> tuple[Plan, Batch]:
        plan = Plan(self.cost.empty)
        if self._work >= self._aging.due:
            for sequence in self._aging.overdue(self._work, self.running):
                self._rerank(sequence, FIRST)
        self._make_room(plan)
        self._admit(plan, now)
        self._assign_slots()

        reading = self.prefixes.reading
        ready = [s for s in self.running if s not in plan.swap_in and s not in reading]
        if guided := [sequence for sequence in ready if sequence.guide]:
            self._make_masks(guided, idle=len(guided) == len(ready))
            ready = [sequence for sequence in ready if not sequence.late]
        decoding, prefilling = self.policy.choose(
            [sequence for sequence in ready if sequence.decoding and sequence.slot is not None],
            [sequence for sequence in ready if not sequence.decoding],
        )
        if self.shares.contested:
            decoding, prefilling = self._divider.divide(decoding, prefilling)
        speculate = not prefilling and self.options.speculate == "auto"
        self._plan_decodes(plan, decoding, proposal if speculate else None)
        self._plan_prefills(plan, prefilling, proposal.seconds)
        batch = flatten(plan, self.cache, spare_slot=self.options.slots)
        self.prefixes.add_to(batch, plan.chunks, paced=bool(decoding and self.pacer.max_gap))
        return plan, batch

    def commit(self, plan: Plan, outcome: Outcome) -> list[Progress]:
        self._commit_moves(plan, outcome)
        for sequence in self.prefixes.commit(outcome):
            self._count_cached(sequence, sequence.reached)
        if outcome.touched is not None:
            plan.shape = plan.shape._replace(touched=outcome.touched)
            self.cost.observe_routing(plan.shape.rows, outcome.touched)
        if plan.chunks:
            self.counters.steps += 1
            self._work += plan.shape.rows
            self.pacer.observe(plan.shape, outcome.seconds)
            self.shares.charge(plan.chunks, outcome.seconds, self.running)
        progress, first = [], 0
        for chunk in plan.chunks:
            end = first + chunk.scored + chunk.sampled
            progress.append(self._advance(chunk, outcome.picks[first:end]))
            first = end
        return [p for p in progress if p.scored or p.sampled or p.sequence.finish_reason]

    def _make_room(self, plan: Plan) -> None:
        """The first in rank is never a victim, so somebody always gets to the end."""
        cache = self.cache
        victims: list[Sequence] = []
        for sequence in [s for s in self.running if cache.bytes_needed(s.hashes, len(s.tokens))]:
            hashes, length = sequence.hashes, len(sequence.tokens)
            while sequence.running and cache.bytes_needed(hashes, length) > cache.available:
                victims = victims or self._victims(self.running[1:])
                self._preempt(victims.pop(), plan)
            if sequence.running:
                cache.grow(hashes, length)

    def _victims(self, candidates: list[Sequence]) -> list[Sequence]:
        """To be popped. Priority counts only within a client, and the one that holds most pays."""
        ranked = self.shares.grouped(self.preemptor.victims(candidates))
        held: dict[Sequence, float] = {}
        for account, own in ranked.items():
            tokens = accumulate(len(sequence.tokens) / account.weight for sequence in own)
            held.update(zip(own, tokens, strict=True))
        return sorted(held, key=held.__getitem__)

    def _admit(self, plan: Plan, now: float) -> None:
        """Strictly in each line's order, so small requests cannot keep a large one out."""
        admission, newcomers = None, 0
        for line in self._lines() if self.waiting else ():
            while (sequence := line.first()) and sequence not in plan.preempted:
                if line.open and self.policy.admits(self.running, self.options.slots, newcomers):
                    admission = admission or Admission(self.cache, self.pacer, self.running)
                    if admission.fits(sequence):
                        self._start_running(sequence, plan, now)
                        admission.add(sequence)
                        line.started(sequence)
                        newcomers += 1
                        continue
                if not (victim := self.policy.displaces and line.victim(sequence)):
                    break
                if admission:
                    admission.remove(victim)
                self._preempt(victim, plan)

    def _lines(self) -> Iterator[Line]:
        """Among several clients, each may then still trade its own slots by priority."""
        shares, running, preemptor = self.shares, self.running, self.preemptor
        if not shares.contested:
            (account,) = shares.active.values()
            yield ByPriority(account.waiting, running, preemptor)
            return
        yield ByShare(shares, running, preemptor, self.pacer, lazy=self.policy.displaces)
        for account, own in shares.grouped(running).items():
            yield ByPriority(account.waiting, own, preemptor, spare=0)

    def _assign_slots(self) -> None:
        for sequence in self.running:
            if sequence.slot is None and self._free_slots:
                sequence.slot = heapq.heappop(self._free_slots)

    def _plan_decodes(
        self, plan: Plan, decoding: list[Sequence], proposal: Proposal | None
    ) -> None:
        plan.shape = plan.shape.plus_decodes([len(sequence.tokens) for sequence in decoding])
        drafts = {}
        if decoding and proposal:
            drafts = choose_drafts(decoding, plan.shape, self.pacer, self.cache, proposal)
        if drafts and (late := self._mask_drafts(drafts)):
            decoding = [sequence for sequence in decoding if sequence not in late]
            plan.shape = self.cost.empty.plus_decodes([len(s.tokens) for s in decoding])
        if self.options.lora:  # rows that share an adapter are multiplied together
            decoding = sorted(decoding, key=lambda sequence: sequence.namespace)
        for sequence in decoding:
            tokens = sequence.tokens[-1:]
            if draft := drafts.get(sequence):
                length, tokens = len(sequence.tokens), tokens + draft
                self.cache.grow(sequence.hashes, length, len(draft))
                plan.shape = plan.shape.plus(length, len(draft), len(draft), sequences=0)
            start = sequence.computed
            self.cache.publish(sequence.hashes, start, start + 1, start + len(tokens))
            self.counters.recomputed_tokens += start < sequence.reached
            plan.chunks.append(Chunk(sequence, sequence.slot, start, tokens, 0, len(tokens), True))

    def _make_masks(self, guided: list[Sequence], idle: bool) -> None:
        self.masks.make({sequence: [] for sequence in guided}, idle)
        for sequence, seconds in self.masks.bills():
            self.shares.bill(sequence, seconds)
        for sequence in guided:
            if sequence.urgency != FIRST:
                hogs = self.masks.hogs(sequence)
                self._rerank(sequence, LAST if hogs else sequence.params.priority)

    def _mask_drafts(self, drafts: dict[Sequence, list[int]]) -> set[Sequence]:
        """Drops the guesses that get no masks. Gives those that now have none at all."""
        guided = {sequence: draft for sequence, draft in drafts.items() if sequence.guide}
        for sequence in guided:
            del sequence.masks[1:]  # of guesses that came too late for an earlier step
        if guided:
            self.masks.make(guided)
        late = {sequence for sequence in guided if sequence.late}
        for sequence in guided.keys() - late:
            drafts[sequence] = drafts[sequence][: len(sequence.masks) - 1]
        return late

    def _plan_prefills(self, plan: Plan, prefilling: list[Sequence], spent: float) -> None:
        decodes = len(plan.chunks)
        for sequence in prefilling:
            self._take_cached(sequence)
            if self.prefixes.holds_back(sequence):
                return
            if not (rows := self.pacer.prefill_rows(plan.shape, decodes, sequence, spent)):
                return
            start, end = sequence.computed, sequence.computed + rows
            self.cache.publish(sequence.hashes, start, end, end)
            sampled = int(end == len(sequence.tokens))
            scored = max(end - sampled - max(start, sequence.reusable), 0)
            self.counters.recomputed_tokens += max(min(end, sequence.reached) - start, 0)
            tokens = sequence.tokens[start:end]
            plan.chunks.append(
                Chunk(sequence, sequence.slot, start, tokens, scored, sampled, sequence.decoding)
            )
            plan.shape = plan.shape.plus(start, rows, scored + sampled)
            if not sampled:
                return

    def _take_cached(self, sequence: Sequence) -> None:
        """Tried before every chunk, so requests that arrive together compute a prefix once."""
        before = sequence.computed
        sequence.computed = self.cache.adopt(sequence.hashes, sequence.reusable)
        self._count_cached(sequence, max(before, sequence.reached))

    def _count_cached(self, sequence: Sequence, before: int) -> None:
        if not sequence.preemptions and sequence.computed > before:
            sequence.cached += sequence.computed - before
            self.counters.cached_tokens += sequence.computed - before

    def _advance(self, chunk: Chunk, picks: list[Pick]) -> Progress:
        """Keeps sampled tokens for as long as each was also the guess that the next row ran on."""
        sequence, draft = chunk.sequence, chunk.draft
        progress = Progress(sequence, picks[: chunk.scored], [])
        sequence.computed += len(chunk.tokens) - len(draft)
        sequence.unscored -= chunk.scored
        if sequence.fault or any(token == NO_TOKEN for token, _, _ in progress.scored):
            sequence.finish_reason = "error"
        elif sequence.computed == sequence.limit:  # a prompt that was only to be scored
            sequence.finish_reason = "length"
        for pick, guess in zip(picks[chunk.scored :], [*draft, None], strict=False):
            if sequence.finish_reason:
                break
            progress.sampled.append(pick)
            sequence.append(pick[0])
            if pick[0] != guess:
                break
            sequence.computed += 1
            self.counters.accepted_tokens += 1
        self.cache.commit(sequence.hashes, sequence.computed)
        self.counters.drafted_tokens += len(draft)
        self.counters.generated_tokens += len(progress.sampled)
        if sequence.finish_reason:
            self._retire(sequence)
        return progress

    def _commit_moves(self, plan: Plan, outcome: Outcome) -> None:
        blocks = 0
        for sequence, move in (plan.swap_out | plan.swap_in).items():
            failed = move in outcome.failed_moves  # so it is recomputed instead
            blocks += 0 if failed else len(move.parts)
            if failed or sequence.running:
                self.preemptor.forget(sequence)
            if failed and sequence.running:
                self.cache.release(sequence.hashes)
                sequence.computed = 0
        if blocks:
            self.counters.swapped_blocks += blocks
            self.cost.observe_moves(blocks, outcome.move_seconds)

    def _start_running(self, sequence: Sequence, plan: Plan, now: float) -> None:
        self.shares.take(sequence)
        sequence.running = True
        insort(self.running, sequence, key=by_rank)
        if sequence.admitted_at is None:
            sequence.admitted_at = now
            self.counters.prompt_tokens += sequence.prompt_length
        self._take_cached(sequence)
        self.cache.grow(sequence.hashes, len(sequence.tokens))
        if move := self.preemptor.resume(sequence):
            plan.swap_in[sequence] = move

    def _preempt(self, sequence: Sequence, plan: Plan) -> None:
        self.prefixes.cancel(sequence)
        plan.preempted[sequence] = sequence.slot
        sequence.preemptions += 1
        sequence.reached = max(sequence.reached, sequence.computed)
        self.counters.preemptions += 1
        if move := self.preemptor.park(sequence):
            plan.swap_out[sequence] = move
        self._stop_running(sequence)
        self.shares.put(sequence)

    def _rerank(self, sequence: Sequence, urgency: int) -> None:
        if urgency != sequence.urgency:
            ranked = self.running if sequence.running else self.shares.of(sequence).waiting
            remove_ranked(ranked, sequence)
            sequence.rank = (urgency, *sequence.rank[1:])
            insort(ranked, sequence, key=by_rank)

    def _retire(self, sequence: Sequence) -> None:
        self.prefixes.forget(sequence)
        if sequence.running:
            self.cache.release(sequence.hashes)
            self._stop_running(sequence)
        else:
            self.shares.take(sequence)
            self.preemptor.forget(sequence)
        self.shares.leave(sequence)
        for observer in self.on_end:
            observer(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        remove_ranked(self.running, sequence)
        if sequence.slot is not None:
            heapq.heappush(self._free_slots, sequence.slot)
        sequence.running, sequence.slot, sequence.opened_in = False, None, None
