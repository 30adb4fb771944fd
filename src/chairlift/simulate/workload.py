"""Traffic as arrivals and lengths, for a simulation and a real run alike."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from chairlift.config import POLICY_NAMES, EngineOptions
from chairlift.errors import OptionError, brief
from chairlift.scheduling.client import ANYONE, Client

Span = tuple[int, int]  # the least and the most of a uniform draw


class Arrival(NamedTuple):
    time: float
    input: int
    output: int
    prefix: tuple[int, ...] = ()  # one id for each piece: equal ids stand for equal tokens
    priority: int = 0
    after_tokens: int = 0  # it also waits until this many have been made in all
    text: tuple[int, ...] = ()  # real token ids, in place of random ones
    client: Client = ANYONE


@dataclass(frozen=True)
class Workload:
    name: str
    requests: list[Arrival]  # in order of time
    seed: int = 0
    concurrency: int | None = None  # most requests in flight
    piece: int = 512  # tokens in a piece of a prefix
    ignore_eos: bool = True
    recorded: Mapping[str, Any] = field(default_factory=dict)  # the engine options of a real run

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A recorded run is replayed with its own engine options, except for those given."""
        options = {**self.recorded, **given}
        policy = options.get("policy", "continuous")
        if "policy" not in given and policy not in POLICY_NAMES:
            raise OptionError(f"{self.name} ran under {brief(policy)}: give a policy to replay it")
        if "max_gap_ms" not in given and not EngineOptions(policy=policy).takes_gap_target:
            options.pop("max_gap_ms", None)
        return options

    def prompt(self, index: int, vocabulary: int) -> list[int]:
        """Random tokens, so that only what is meant to be shared can hit a cache."""
        request = self.requests[index]

        def draw(count: int, *stream: int) -> list[int]:
            rng = np.random.default_rng([self.seed, *stream])
            return rng.integers(vocabulary // 50, vocabulary * 9 // 10, count).tolist()

        shared = [token for piece in request.prefix for token in draw(self.piece, 0, piece)]
        rest = draw(max(request.input - len(shared), 0), 1, index)
        return list(request.text) or (shared + rest)[: request.input]

    @property
    def rate(self) -> float | None:
        """Requests a second, where they arrive over time."""
        duration = self.requests[-1].time - self.requests[0].time
        return (len(self.requests) - 1) / duration if duration else None

    @property
    def clients(self) -> list[Client]:
        return list({request.client.name: request.client for request in self.requests}.values())

    def dealt(self, clients: list[Client]) -> "Workload":
        """With its requests sent by these in turn."""
        turns = zip(self.requests, cycle(clients))
        return replace(self, requests=[request._replace(client=each) for request, each in turns])

    def scaled(self, time: float = 1.0, length: float = 1.0) -> "Workload":
        def size(tokens: int) -> int:
            return max(round(tokens * length), 1)

        requests = [
            r._replace(
                time=(r.time - self.requests[0].time) * time,
                input=size(r.input),
                output=size(r.output),
            )
            for r in self.requests
        ]
        return replace(self, requests=requests, piece=size(self.piece))

    def at_rate(self, rate: float) -> "Workload":
        """With its bursts kept. Requests that came all at once become a Poisson stream."""
        if self.rate:
            return self.scaled(time=self.rate / rate)
        if len(self.requests) < 2:
            raise OptionError("a rate needs at least two requests")
        rng, now, requests = random.Random(self.seed + 1), 0.0, []
        for request in self.requests:
            requests.append(request._replace(time=now))
            now += rng.expovariate(1)
        return replace(self, requests=requests, concurrency=None).at_rate(rate)


def synthetic(count: int, inputs: Span, outputs: Span, seed: int = 0) -> Workload:
    rng = random.Random(seed)
    requests = [Arrival(0.0, rng.randint(*inputs), rng.randint(*outputs)) for _ in range(count)]
    return Workload("synthetic", requests, seed)


def named(name: str, seed: int = 0, count: int | None = None) -> Workload:
    if name == "chat":
        return replace(
            synthetic(count or 32, (32, 128), (16, 128), seed), name=name, concurrency=16
        )
    if name.startswith("stall"):
        long = name == "stall-7000"
        streams = [Arrival(0.0, 32, 600 if long else 200)] * (count or 4)
        prompt = Arrival(0.0, 7000 if long else 2000, 1, after_tokens=20 * len(streams))
        return Workload(name, [*streams, prompt], seed)
    usual, request = {
        "single": (1, Arrival(0.0, 128, 64)),
        "documents": (8, Arrival(0.0, 1500, 24)),
        "shared-prefix": (16, Arrival(0.0, 1020, 32, prefix=(0,))),
    }[name]
    return Workload(name, [request] * (count or usual), seed, 1 if name == "single" else None, 1000)
