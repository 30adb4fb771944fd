"""What a scheduler has done so far. No decision depends on these."""

from dataclasses import dataclass

from chairlift.scheduling.plan import Plan, Progress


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

    def count_step(self, plan: Plan, news: list[Progress]) -> None:
        """After its sequences have advanced."""
        self.steps += 1
        self.generated_tokens += sum([len(progress.sampled) for progress in news])
        for chunk in plan.chunks:
            guesses = chunk.sampled - 1 if chunk.decode else 0
            if guesses:
                self.drafted_tokens += guesses
                self.accepted_tokens += chunk.sequence.computed - chunk.start - 1
            if chunk.start < chunk.sequence.reached:
                end = chunk.start + len(chunk.tokens) - guesses
                self.recomputed_tokens += min(end, chunk.sequence.reached) - chunk.start
