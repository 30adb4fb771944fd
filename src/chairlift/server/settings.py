"""The server's own options, beside the engine's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from chairlift.config import EngineOptions

ANONYMOUS = "anonymous"  # the name of every client of a server with no keys


@dataclass(frozen=True)
class Key:
    name: str  # in logs and metrics
    secret: str = field(repr=False)
    weight: float = 1.0


class Offer(NamedTuple):
    """A model to serve."""

    model: str
    options: EngineOptions
    names: Sequence[str] = ()
    chat_template: str | None = None  # the template itself


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Times are in seconds."""

    host: str = "127.0.0.1"
    port: int = 8000
    root_path: str = ""
    keys: Sequence[Key] = ()
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    log_requests: bool = True
    embed_token_ids: bool = False
    max_queue: int = 4096
    keep_alive: float = 120.0  # longer than client pools keep a socket, so that they close first
    grace_period: float = 25.0  # Kubernetes kills after 30
    stall_timeout: float = 120.0

    @property
    def weights(self) -> dict[str, float]:
        return {key.name: key.weight for key in self.keys} or {ANONYMOUS: 1.0}
