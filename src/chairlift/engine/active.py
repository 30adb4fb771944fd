"""A request while the engine holds it, and what the loop tells the output thread of it."""

import hashlib
import secrets
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from chairlift.backends.noise import mix
from chairlift.engine.stepper import Step
from chairlift.errors import ChairliftError, log_unforeseen
from chairlift.inputs.description import ModelDescription
from chairlift.messages import EngineRequest, GenerationRequest, OnOutput, PoolingRequest
from chairlift.request import SamplingParams, altered
from chairlift.scheduling.sequence import Guide, Sequence

_PROMPT_ONLY = SamplingParams(max_tokens=0, temperature=0, seed=0)


@dataclass(eq=False, slots=True)
class ActiveRequest:
    """Only the loop writes to it. The output thread reads each part once a report has named it."""

    request: EngineRequest
    on_output: OnOutput
    arrived_at: float
    id: int = field(default_factory=count().__next__)
    backlog: deque["ActiveRequest"] | None = None  # of which the next starts when this one ends

    # Once it has started.
    sequences: list[Sequence] = field(default_factory=list)  # one for each choice

    # Once it has ended.
    ended_at: float = 0.0
    vector: Any = None
    error: ChairliftError | None = None


@dataclass(slots=True)
class RunnerReport:
    """What has happened to one model's requests since its last report, in this order."""

    started: list[ActiveRequest] = field(default_factory=list)
    step: Step | None = None
    finish_reasons: dict[Sequence, str] = field(default_factory=dict)  # of those the step finished
    ended: list[ActiveRequest] = field(default_factory=list)


def sequences_for(
    active: ActiveRequest, model: ModelDescription, guides: list[Guide | None] | None
) -> list[Sequence]:
    if isinstance(active.request, PoolingRequest):
        return [_pooled(active, active.request)]
    return _choices(active, active.request, model, guides or [None] * active.request.params.n)


def unforeseen(error: BaseException) -> ChairliftError:
    """A bug that one request runs into ends only that one. A panic in Rust is no Exception."""
    return ChairliftError(f"the answer could not be written: an unforeseen {log_unforeseen(error)}")


def _choices(
    active: ActiveRequest,
    request: GenerationRequest,
    model: ModelDescription,
    guides: list[Guide | None],
) -> list[Sequence]:
    params = request.params
    seed = secrets.randbits(64) if params.seed is None else params.seed
    # The adapter comes first, so that sorting by namespace brings its rows together.
    namespace = model.adapters.get(params.lora or "", b"") + _salted(params.cache_salt)
    sequences = [
        Sequence(
            tokens=list(request.tokens),
            limit=request.limit,
            params=params,
            stop_ids=request.stop_ids,
            seed=mix(seed, choice),
            request_id=active.id,
            arrived_at=active.arrived_at,
            namespace=namespace,
            client=request.client,
            guide=guide,
            tiles=request.tiles,
        )
        for choice, guide in enumerate(guides)
    ]
    for sequence in sequences[1:]:
        sequence.unscored = 0  # the first choice scores the prompt for all of them
    return sequences


def _pooled(active: ActiveRequest, request: PoolingRequest) -> Sequence:
    """The scheduler needs only a sequence that ends with its prompt."""
    return Sequence(
        tokens=list(request.tokens),
        limit=len(request.tokens),
        params=altered(_PROMPT_ONLY, priority=request.priority),
        request_id=active.id,
        arrived_at=active.arrived_at,
        namespace=_salted(request.cache_salt),
        client=request.client,
        boundary=request.boundary,
    )


def _salted(salt: str | None) -> bytes:
    return b"salt" + hashlib.sha256(salt.encode()).digest() if salt else b""
