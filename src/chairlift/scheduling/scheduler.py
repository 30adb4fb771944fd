"""Decides, after every step, who runs in the next one.

A step is `admit`, then `plan`, then the backend's work, and then `commit`. Masks and drafts are
made between the first two. Sequences are added and aborted only between steps.
"""

import heapq
from collections.abc import Callable

from chairlift.cache.groups import Cache, Stored
from chairlift.config import EngineOptions
from chairlift.scheduling.batch import Batch, Outcome
from chairlift.scheduling.client_queue import ClientQueue
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.counters import Counters
from chairlift.scheduling.custom_policy import make_policy
from chairlift.scheduling.headroom import Headroom
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.pictures import BLIND, Pictures, Sight
from chairlift.scheduling.plan import NO_DRAFTS, Drafts, Plan, Progress, flatten
from chairlift.scheduling.policies import Continuous
from chairlift.scheduling.preemption import Preemptor
from chairlift.scheduling.prefixes import Prefixes
from chairlift.scheduling.queue import RequestQueue
from chairlift.scheduling.sequence import Sequence


class Scheduler:
    def __init__(
        self,
        options: EngineOptions,
        cache: Cache,
        cost: CostModel,
        scratch_blocks: int = 0,
        stored: Stored = (),
        whole_prompts: bool = False,
        sight: Sight = BLIND,
    ) -> None:
        self.options, self.cache, self.cost = options, cache, cost
        self.counters = Counters()
        self.policy = make_policy(options.policy)
        self._displaces = isinstance(self.policy, Continuous)  # an urgent request takes a slot
        self.pacer = Pacer(cost, options.prefill_budget, options.max_gap_ms, whole_prompts)
        self.preemptor = Preemptor(options.preemption, cache, scratch_blocks, cost, self.counters)
        self.prefixes = Prefixes(stored, cache, cost, self.counters)
        self.pictures = Pictures(sight, self.pacer, options.prefix_cache)
        self.queue = RequestQueue(self.policy, self.pacer, self.preemptor, self._displaces)
        self.running, self.waiting = self.queue.running, self.queue.waiting
        self.on_end: list[Callable[[Sequence], None]] = []
        self._free_slots = list(range(options.slots))  # a heap
        self._plan = Plan(cost.empty)  # of the coming step

    def add(self, sequence: Sequence, parent: Sequence | None = None, choices: int = 1) -> None:
        """A `parent` has just been added with the same prompt. The request has `choices` in all."""
        longest = max(sequence.limit - 1, len(sequence.tokens))
        if self.cache.bytes_needed(sequence.hashes, longest) > self.cache.capacity:
            raise ValueError("the sequence could outgrow the whole KV pool")
        sequence.added_at = self.queue.work
        if parent:
            sequence.hashes.learn_from(parent.hashes)
            rank = parent.rank.by_policy
        else:
            cached = self.cache.longest_hit(sequence.hashes, sequence.reusable)
            pictures = self.pictures.as_rows(sequence, cached)
            sequence.prompt_work = sequence.pending - cached + pictures
            rank = self.policy.rank(sequence)
        self.queue.add(sequence, rank, choices)

    def abort(self, sequence: Sequence, reason: str = "abort") -> None:
        if sequence.finish_reason is None:
            sequence.finish_reason = reason
            self._retire(sequence)

    def admit(self, now: float) -> None:
        """Settles who holds a slot and memory in the coming step."""
        self._plan = Plan(self.cost.empty)
        self.queue.begin_step()
        self._grow_running()
        if self.waiting:
            headroom = Headroom(self.cache, self.pacer, self.running)
            self._start_waiting(self.queue, self.options.slots, headroom, now)
            if self._displaces:  # with no new slots, a client may still trade those that it has
                for client in self.queue.clients.values():
                    self._start_waiting(client, len(self.running), headroom, now)
        for sequence in self.running:
            if sequence.slot is None and self._free_slots:
                sequence.slot = heapq.heappop(self._free_slots)

    def plan(self, drafts: Drafts = NO_DRAFTS) -> tuple[Plan, Batch]:
        """Fills the plan that `admit` began: with decodes, and then prompts until it is full."""
        plan = self._plan
        decoding, prefilling = self.queue.order(self.ready())  # some may have to sit this step out
        if self.options.lora:  # a namespace starts with the adapter, whose rows are to be together
            decoding.sort(key=lambda sequence: sequence.hashes.namespace)
        plan.add_decodes(decoding, drafts, self.cache)
        # A stream that sits this step out still waits for it.
        plan.has_streams = any(sequence.decoding for sequence in self.running)

        for sequence in prefilling:
            self.prefixes.take_cached(sequence)  # even what an earlier chunk of this plan computes
            if self.prefixes.is_behind_a_read(sequence) or self.prefixes.start_read(sequence):
                continue  # it waits for the disk
            pending = sequence.pending
            room = self.pacer.room_for(sequence, plan.shape, plan.prefill_rows, plan.has_streams)
            rows = self.pictures.rows(sequence, room, first=not plan.prefill_rows)
            if rows:
                plan.add_prefill(sequence, rows, self.cache)
            if rows < pending:  # the step is full, or the rest of it goes to encoding a picture
                self.pictures.encode(plan, sequence, rows)
                break

        return plan, self._batch(plan)

    def commit(self, plan: Plan, outcome: Outcome) -> list[Progress]:
        """Gives the sequences that have news: tokens, logprobs or their end."""
        self.preemptor.commit(plan, outcome)
        self.prefixes.commit(outcome)
        if outcome.touched is not None:
            plan.shape = plan.shape._replace(touched=outcome.touched)
            self.cost.observe_routing(plan.shape.rows, outcome.touched)
        failed = self._commit_tower(plan, outcome)
        news = self._commit_rows(plan, outcome) if plan.chunks else []
        if failed and not failed.finish_reason:
            self.abort(failed, "error")
            news.append(Progress(failed, [], []))
        return news

    def _commit_tower(self, plan: Plan, outcome: Outcome) -> Sequence | None:
        """Gives the sequence that it worked for, if it has failed."""
        if not (encoded := outcome.encoded) or not (sequence := plan.encodes_for):
            return None
        self.pictures.commit(encoded)
        self.queue.charge_tower(sequence, encoded.seconds)
        sequence.fault = sequence.fault or encoded.error
        return sequence if encoded.error else None

    def _commit_rows(self, plan: Plan, outcome: Outcome) -> list[Progress]:
        self.pacer.observe(plan.shape, outcome.seconds)
        self.queue.charge(plan, outcome.seconds)

        news = []
        for chunk, scored, sampled in plan.divide(outcome.picks):
            sequence = chunk.sequence
            kept = sequence.advance(chunk.tokens, scored, sampled)
            self.cache.commit(sequence.hashes, sequence.computed)
            if sequence.finish_reason:
                self._retire(sequence)
            if scored or kept or sequence.finish_reason:
                news.append(Progress(sequence, scored, kept))
        self.counters.count_step(plan, news)
        return news

    def ready(self) -> list[Sequence]:
        """The running sequences that wait neither for a mask nor for the disk."""
        ready = [s for s in self.running if not s.mask_pending]
        if self._plan.swap_in or self.prefixes.reading:
            loading = {*self._plan.swap_in, *self.prefixes.reading}
            return [sequence for sequence in ready if sequence not in loading]
        return ready

    def decode_seconds(self) -> float:
        """What a step of only the decodes is predicted to take."""
        lengths = [len(sequence.tokens) for sequence in self.running if sequence.decoding]
        return self.cost.predict(self.cost.empty.plus_decodes(lengths))

    @property
    def has_prompts(self) -> bool:
        if self.waiting and len(self.running) < self.options.slots:
            return True
        return not all(sequence.decoding for sequence in self.running)

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def kv_usage(self) -> float:
        return 1 - self.cache.available / self.cache.capacity

    def _batch(self, plan: Plan) -> Batch:
        """The plan as the backend gets it. Beside streams, it saves few prefixes to disk."""
        batch = flatten(plan, self.cache, spare_slot=self.options.slots)
        self.pictures.attach(batch, plan.chunks)
        paced = plan.has_streams and self.pacer.max_gap > 0
        self.prefixes.add_transfers(batch, plan.chunks, paced)
        return batch

    def _grow_running(self) -> None:
        """Gives each the memory for its next token. When that runs out, somebody is preempted."""
        cache, preempted = self.cache, self._plan.preempted
        lacking = [s for s in self.running if cache.bytes_needed(s.hashes, len(s.tokens))]
        for sequence in lacking:
            while sequence not in preempted and not cache.try_grow(sequence.hashes):
                self.preempt(self.queue.memory_victim())

    def _start_waiting(
        self, queue: RequestQueue | ClientQueue, slots: int, headroom: Headroom, now: float
    ) -> None:
        """Fills up to `slots`, strictly in order, so small requests cannot starve a large one."""
        plan = self._plan
        while (sequence := queue.peek()) and sequence not in plan.preempted:
            if self.policy.admits(self.running, slots, plan.started) and headroom.fits(sequence):
                self._start(sequence, now)
                headroom.add(sequence)
            elif self._displaces and (victim := queue.victim(sequence)):
                headroom.remove(victim)
                self.preempt(victim)
            else:
                break

    def _start(self, sequence: Sequence, now: float) -> None:
        if sequence.admitted_at is None:
            sequence.admitted_at = now
            self.counters.prompt_tokens += sequence.prompt_length
        self.prefixes.take_cached(sequence)
        self.cache.grow(sequence.hashes)
        if swap := self.preemptor.resume(sequence):
            self._plan.swap_in[sequence] = swap
        self._plan.started += 1
        self.queue.start(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Sends it back to wait, with neither slot nor memory. Only as a part of `admit`."""
        self.prefixes.cancel(sequence)
        self._plan.preempted[sequence] = sequence.slot
        if swap := self.preemptor.preempt(sequence):
            self._plan.swap_out[sequence] = swap
        self._free_slot(sequence)
        self.queue.requeue(sequence)

    def _retire(self, sequence: Sequence) -> None:
        self.prefixes.forget(sequence)
        self.preemptor.forget(sequence)
        self.pictures.forget(sequence)
        self.cache.release(sequence.hashes)
        self._free_slot(sequence)
        self.queue.remove(sequence)
        for observer in self.on_end:
            observer(sequence)

    def _free_slot(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            heapq.heappush(self._free_slots, sequence.slot)
        sequence.slot = sequence.opened_in = None
