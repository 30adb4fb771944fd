"""All that a user says about what a job's answers should be."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from chairlift.labelling.problem import Problem
from chairlift.protocol.schemas import Object, with_defaults


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    prompt: str | None = None
    system: str | None = None
    former_system: str | None = None  # what a job of version 1 or 2 had, if that was another
    defaults: Object = field(default_factory=dict)  # for the fields that a row does not set
    seed: int = 0
    names: Sequence[str] = ()  # by which a row may ask for the model
    picks_models: bool = False  # the user has named none
    problem: Problem | None = None  # of a job that labels
    extracts: bool = False  # its schema is from --fields
    dates: str | None = None  # whether 03/04/2027 has the day or the month first
    embeds: bool = False
    truncates: bool = False
    thinking: bool | None = None  # None leaves it to the model

    @property
    def identity(self) -> Object:
        problem = self.problem or Problem(labels={})
        examples = [(text, *labels) for text, labels in problem.examples]
        return {
            "prompt": self.prompt,
            "system prompt": self.system,
            "sampling": self.defaults,
            "seed": self.seed,
            "--thinking": self.thinking,
            "--dates": self.dates,
            "--embed": self.embeds or None,
            "--truncate": self.truncates or None,
            "set of labels": [*map(list, problem.labels.items())] or None,
            "set of examples": _digest(examples).hex() if examples else None,
            "--priors": problem.priors,
            "--multi-label": problem.multi_label or None,
        }

    def complete(self, body: Object, ordinal: int) -> Object:
        """The seed depends on the job and the row alone, so resuming changes no answer."""
        body = with_defaults(body, self.defaults)
        body = {"seed": int.from_bytes(_digest([self.seed, ordinal, body])[:7])} | body
        variables = body.get("chat_template_kwargs") or {}
        row_decides = body.get("reasoning_effort") or not isinstance(variables, dict)
        if self.thinking is not None and "messages" in body and not row_decides:
            body["chat_template_kwargs"] = {"enable_thinking": self.thinking} | variables
        return body


def _digest(content: Any) -> bytes:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest()
