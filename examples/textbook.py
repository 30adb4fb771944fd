"""Continuous batching in one loop: advance one prompt, then decode a token for every slot.

    python examples/textbook.py [MODEL]

The idea comes from the tiny-llm course. The model here is chairlift's NumPy interpreter, and
`chairlift.batch_generate` follows the same schedule on the native kernels.
"""

import sys
import time
from itertools import count

import numpy as np

from chairlift import BatchingKvCache, KvCache
from chairlift.backends.reference.interpreter import Interpreter
from chairlift.models.model import load_model

QUESTIONS = [
    "What is the capital of France?",
    "Name one thing to pack for a day of skiing, in five words.",
    "Summarise this in one sentence: " + "The lift stopped, the wind rose, and we waited. " * 2,
    "What is 2 + 2?",
    "Say hello in Spanish.",
]


class Request:
    def __init__(self, index: int, prompt: list[int], layers: int) -> None:
        self.index, self.prompt = index, prompt
        self.output: list[int] = []
        self.caches = [KvCache() for _ in range(layers)]

    @property
    def offset(self) -> int:
        """The position of the next token to be fed to the model."""
        return len(self.caches[0])

    def try_prefill(self, network: Interpreter, step: int) -> None:
        """Runs up to `step` more of the prompt. Its last token gives the first of the output."""
        if chunk := self.prompt[self.offset : self.offset + step]:
            alone = [BatchingKvCache(1) for _ in self.caches]
            for layer, own in zip(alone, self.caches, strict=True):
                layer.add_request(own, 0)
            states = network.forward(np.array([chunk]), np.array([self.offset]), alone)
            if self.offset == len(self.prompt):
                self.output.append(int(network.logits(states[0, -1]).argmax()))


def generate(name, prompts, batch_size=3, max_seq_len=128, prefill_step=32):
    """Greedy answers as (index, text), in the order in which they finish."""
    model = load_model(name)
    network = Interpreter(model.graph, max_seq_len)
    batch = [BatchingKvCache(batch_size, max_seq_len) for _ in range(network.layers)]
    slots: list[Request | None] = [None] * batch_size
    waiting = [Request(index, encode(model, p), network.layers) for index, p in enumerate(prompts)]
    answers, last_decode, longest_gap = [], None, 0.0

    def finished(request: Request) -> bool:
        ended = request.output[-1] in model.eos_ids
        if done := ended or len(request.prompt) + len(request.output) >= max_seq_len:
            words = request.output[:-1] if ended else request.output
            answers.append((request.index, model.tokenizer.decode(words)))
        return done

    def fill_a_slot() -> None:
        if waiting and waiting[0].output and None in slots:
            slot = slots.index(None)
            slots[slot] = request = waiting.pop(0)
            for layer, own in zip(batch, request.caches, strict=True):
                layer.add_request(own, slot)

    steps = count(1)
    while waiting or any(slots):
        # Only the first in line is prefilled, a chunk at a time, so no decode waits for long.
        if waiting and not waiting[0].output:
            first, start = waiting[0], waiting[0].offset
            first.try_prefill(network, prefill_step)
            done = f"tokens {start + 1} to {first.offset} of {len(first.prompt)}"
            print(f"step {next(steps):>2}: prefill request {first.index}, {done}")
            if waiting[0].output and finished(waiting[0]):
                waiting.pop(0)
        fill_a_slot()
        if not any(slots):
            last_decode = None
            continue

        # One call decodes every slot. An empty one gets a dummy token, which its mask hides.
        tokens = np.array([[request.output[-1] if request else 0] for request in slots])
        offsets = np.array([request.offset if request else 0 for request in slots])
        chosen = network.logits(network.forward(tokens, offsets, batch)[:, 0]).argmax(-1)
        now = time.perf_counter()
        longest_gap, last_decode = max(longest_gap, now - (last_decode or now)), now
        held = (request.index if request else "." for request in slots)
        print(f"step {next(steps):>2}: decode", *held)

        for request in sorted(filter(None, slots), key=lambda request: request.index):
            request.output.append(int(chosen[slot := slots.index(request)]))
            if finished(request):
                slots[slot] = None
                for layer in batch:
                    layer.remove_request(slot)
        fill_a_slot()
    print(f"longest decode gap: {1000 * longest_gap:.0f} ms")
    return answers


def encode(model, conversation) -> list[int]:
    return model.tokenizer.encode(model.template.render(conversation, {}), add_special_tokens=False)


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
    for index, text in generate(name, prompts, max_seq_len=80):
        print(f"{index}: {text!r}")
