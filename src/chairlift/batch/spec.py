"""All that a user says about what a job's answers should be."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from chairlift.llm.classify import METHOD
from chairlift.protocol.schemas import Object, with_defaults


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    prompt: str | None = None
    system: str | None = None
    defaults: Object = field(default_factory=dict)  # for the fields that a row does not set
    seed: int = 0
    names: Sequence[str] = ()  # by which a row may ask for the model
    labels: Mapping[str, str] = field(default_factory=dict)  # with their descriptions
    examples: Sequence[tuple[str, str]] = ()  # prompts and their labels
    embeds: bool = False
    truncates: bool = False
    thinking: bool | None = None  # None leaves it to the model

    @property
    def identity(self) -> Object:
        return {
            "prompt": self.prompt,
            "system prompt": self.system,
            "sampling": self.defaults,
            "seed": self.seed,
            "--thinking": self.thinking,
            "--embed": self.embeds or None,
            "--truncate": self.truncates or None,
            "set of labels": [*map(list, self.labels.items())] or None,
            "way of scoring labels": METHOD if self.labels else None,
            "set of examples": _digest(self.examples).hex() if self.examples else None,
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
