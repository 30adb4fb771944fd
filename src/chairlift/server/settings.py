"""The server's own options, beside the engine's."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from chairlift.config import EngineOptions
from chairlift.scheduling.client import Client

ANONYMOUS = "anonymous"  # the name of every client of a server with no keys


@dataclass(frozen=True)
class Key:
    """Only its hash is kept, so the key itself cannot reach a log or a cluster."""

    name: str  # of its client, in logs and metrics
    digest: bytes = field(repr=False)
    weight: float = 1.0
    named: bool = True  # or else its name only says where it stood on the command line

    @property
    def salt(self) -> bytes:
        """It names the client's cache on disk too, so it has to mean the same at the next start."""
        return digest(b"name " + self.name.encode() if self.named else b"key " + self.digest)


def digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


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
    no_auth: bool = False
    operator: Sequence[str] = ()
    share_prefix_cache: bool = False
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

    @property
    def clients(self) -> dict[str, Client]:
        salts = {} if self.share_prefix_cache else {key.name: key.salt for key in self.keys}
        return {
            name: Client(name, weight, salts.get(name, b""))
            for name, weight in self.weights.items()
        }

    @property
    def operators(self) -> set[str]:
        """The clients that may see what all clients do. One that is alone sees only itself."""
        return set(self.weights if len(self.weights) == 1 else self.operator)
