"""Decides, after every step, who runs in the next one."""

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from chairlift.config import BLOCK, EngineOptions
from chairlift.kv.pool import BlockPool
from chairlift.kv.table import BlockTable, blocks_for
from chairlift.scheduling.cost import CostModel, Shape
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.plan import Chunk, Move, Outcome, Pick, Plan, Progress
from chairlift.scheduling.policies import POLICIES
from chairlift.scheduling.preemption import Preemptor
from chairlift.scheduling.sequence import NO_TOKEN, Sequence
from chairlift.scheduling.speculation import choose_drafts

SHORT_PROMPT = 256  # lengths count in these units, so that short prompts keep their order
_by_rank = attrgetter("rank")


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
        self, options: EngineOptions, blocks: int, cost: CostModel, scratch_blocks: int = 0
    ) -> None:
        self.options = options
        self.cost = cost
        self.pool = BlockPool(blocks, options.prefix_cache_tokens // BLOCK)
        self.scratch = BlockPool(scratch_blocks)
        self.policy = POLICIES[options.policy]()
        self.pacer = Pacer(cost, options.prefill_budget, options.max_gap_ms)
        self.preemptor = Preemptor(options.preemption, self.pool, self.scratch, cost)
        self.counters = Counters()
        self.waiting: list[Sequence] = []  # both in order of rank
        self.running: list[Sequence] = []
        self.on_end: list[Callable[[Sequence], None]] = []
        self._free_slots = list(range(options.slots))
        self._serials = count()
        self._work = 0  # tokens computed so far: the clock by which requests age

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        """A long prompt lets later ones by, until twice its length has been computed."""
        if blocks_for(max(sequence.limit - 1, len(sequence.tokens))) > self.pool.size:
            raise ValueError("the sequence could outgrow the whole KV pool")
        sequence.table = BlockTable(self.pool, sequence.tokens, self.options.prefix_cache)
        length = sequence.pending - BLOCK * len(sequence.table.cached(0, sequence.reusable))
        due = self._work + 2 * (length - length % SHORT_PROMPT)
        sequence.rank = (sequence.params.priority, due, next(self._serials))
        insort(self.waiting, sequence, key=_by_rank)

    def abort(self, sequence: Sequence, reason: str = "abort") -> None:
        """Ends a sequence at any stage, between two steps."""
        if sequence.finish_reason is None:
            sequence.finish_reason = reason
            self._retire(sequence)

    def plan(self, now: float) -> Plan:
        plan = Plan([], Shape(), [], [], [])
        self._make_room_to_decode(plan)
        self._admit(plan, now)
        self._seat()

        returning = {move.sequence for move in plan.swap_in}
        ready = [sequence for sequence in self.running if sequence not in returning]
        decoding, prefilling = self.policy.turn(
            [sequence for sequence in ready if sequence.decoding and sequence.slot is not None],
            [sequence for sequence in ready if not sequence.decoding],
        )
        shape, drafts = Shape.of_decodes(decoding), {}
        if decoding and not prefilling and self.options.speculate == "auto":
            drafts = choose_drafts(decoding, shape, self.pacer, self.pool.available)
        for sequence in decoding:
            plan.chunks.append(self._chunk(sequence, 1, drafts.get(sequence, [])))
        for sequence, draft in drafts.items():
            shape = shape.plus(len(sequence.tokens), len(draft), len(draft), sequences=0)
        for sequence in prefilling:
            self._take_cached(sequence)
            if not (rows := self.pacer.prefill_rows(shape, len(decoding), sequence)):
                break
            plan.chunks.append(chunk := self._chunk(sequence, rows, []))
            shape = shape.plus(chunk.start, rows, len(chunk.targets) + chunk.samples)
            if rows < sequence.pending:
                break
        return plan._replace(shape=shape)

    def commit(self, plan: Plan, outcome: Outcome) -> list[Progress]:
        self._commit_moves(plan, outcome)
        if plan.chunks:
            self.counters.steps += 1
            self._work += plan.shape.rows
            self.pacer.observe(plan.shape, outcome.seconds)
        both = zip(plan.chunks, outcome.picks, strict=True)
        progress = [self._advance(chunk, picks) for chunk, picks in both]
        return [p for p in progress if p.scored or p.sampled or p.sequence.finish_reason]

    def _advance(self, chunk: Chunk, picks: list[Pick]) -> Progress:
        """Keeps sampled tokens for as long as each was also the guess that the next row ran on."""
        sequence, draft = chunk.sequence, chunk.draft
        progress = Progress(sequence, picks[: len(chunk.targets)], [])
        sequence.computed += len(chunk.tokens) - len(draft)
        sequence.unscored -= len(chunk.targets)
        if any(token == NO_TOKEN for token, _, _ in progress.scored):
            sequence.finish_reason = "error"
        elif sequence.computed == sequence.limit:  # a prompt that was only to be scored
            sequence.finish_reason = "length"
        for pick, guess in zip(picks[len(chunk.targets) :], [*draft, None], strict=False):
            if sequence.finish_reason:
                break
            progress.sampled.append(pick)
            sequence.append(pick[0])
            if pick[0] != guess:
                break
            sequence.computed += 1
            self.counters.accepted_tokens += 1
        self.counters.drafted_tokens += len(draft)
        self.counters.generated_tokens += len(progress.sampled)
        if sequence.finish_reason:
            self._retire(sequence)
        return progress

    def _make_room_to_decode(self, plan: Plan) -> None:
        """The first in rank is never a victim, so somebody always gets to the end."""
        for sequence in [s for s in self.running if s.table.shortfall(len(s.tokens))]:
            while sequence.table.blocks and not self.pool.available:
                self._preempt(self.preemptor.victim(self.running[1:]), plan)
            if sequence.table.blocks:
                sequence.table.grow(len(sequence.tokens))

    def _admit(self, plan: Plan, now: float) -> None:
        """Strictly in order of rank, so a stream of small requests cannot keep a large one out."""
        newcomers: list[Sequence] = []
        while self.waiting:
            sequence = self.waiting[0]
            if not self._fits(sequence, len(newcomers)):
                lesser = [s for s in self.running if s.params.priority > sequence.params.priority]
                if not lesser or not self.policy.displaces:
                    return
                self._preempt(self.preemptor.victim(lesser), plan)
                continue
            if any(sequence is victim for victim, _ in plan.preempted):
                return
            newcomers.append(self.waiting.pop(0))
            insort(self.running, sequence, key=_by_rank)
            if sequence.admitted_at is None:
                sequence.admitted_at = now
                self.counters.prompt_tokens += sequence.prompt_length
            self._take_cached(sequence)
            sequence.table.grow(len(sequence.tokens))
            if move := self.preemptor.resume(sequence):
                plan.swap_in.append(move)

    def _fits(self, sequence: Sequence, newcomers: int) -> bool:
        """Whether its whole prompt fits, leaving everyone room for a block's worth of tokens."""
        if not self.policy.admits(self.running, self.options.slots, newcomers):
            return False
        together = [*self.running, sequence]
        needed = sum(s.table.shortfall(min(len(s.tokens) + BLOCK, s.limit - 1)) for s in together)
        needed = max(needed, sequence.table.shortfall(len(sequence.tokens)))
        cached = sequence.table.cached(0, sequence.reusable)
        needed -= sum(self.pool.holders(block) > 0 for block in cached)
        return needed <= self.pool.available and self.pacer.can_carry(together)

    def _seat(self) -> None:
        for sequence in self.running:
            if sequence.slot is None and self._free_slots:
                sequence.slot = self._free_slots.pop(0)

    def _take_cached(self, sequence: Sequence) -> None:
        """Tried before every chunk, so requests that arrive together compute a prefix once."""
        before = sequence.computed
        sequence.computed = sequence.table.adopt(before, sequence.reusable)
        if not sequence.preemptions:
            sequence.cached += sequence.computed - before
            self.counters.cached_tokens += sequence.computed - before

    def _chunk(self, sequence: Sequence, rows: int, draft: list[int]) -> Chunk:
        start, end = sequence.computed, sequence.computed + rows
        if draft:
            sequence.table.grow(end + len(draft))
        sequence.table.publish(end)  # later chunks of this very step can read them
        targets = []
        if sequence.unscored:
            targets = sequence.tokens[max(start, sequence.reusable) + 1 : end + 1]
        samples = 1 + len(draft) if end == len(sequence.tokens) else 0
        tokens = sequence.tokens[start:end] + draft
        self.counters.recomputed_tokens += max(min(end, sequence.reached) - start, 0)
        return Chunk(sequence, sequence.slot, start, tokens, targets, samples, sequence.decoding)

    def _preempt(self, sequence: Sequence, plan: Plan) -> None:
        plan.preempted.append((sequence, sequence.slot))
        sequence.preemptions += 1
        sequence.reached = max(sequence.reached, sequence.computed)
        self.counters.preemptions += 1
        if move := self.preemptor.park(sequence):
            plan.swap_out.append(move)
        self._unseat(sequence)
        insort(self.waiting, sequence, key=_by_rank)

    def _commit_moves(self, plan: Plan, outcome: Outcome) -> None:
        moves: list[Move] = plan.swap_out + plan.swap_in
        for move in outcome.failed_moves:
            self.preemptor.forget(move.sequence)  # so it is recomputed instead
        for move in plan.swap_in:
            self.preemptor.restored(move.sequence)
        if blocks := sum(len(move.blocks) for move in moves if move not in outcome.failed_moves):
            self.counters.swapped_blocks += blocks
            self.cost.observe_moves(blocks, outcome.move_seconds)

    def _retire(self, sequence: Sequence) -> None:
        if sequence.table.blocks:
            sequence.table.release()
            self._unseat(sequence)
        else:
            del self.waiting[bisect_left(self.waiting, sequence.rank, key=_by_rank)]
            self.preemptor.forget(sequence)
        for observer in self.on_end:
            observer(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence.slot is not None:
            insort(self._free_slots, sequence.slot)
            sequence.slot = None
