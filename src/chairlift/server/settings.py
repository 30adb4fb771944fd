from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The server's own options, beside the engine's. Times are in seconds."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    served_model_name: Sequence[str] = ()
    chat_template: str | None = None  # the template itself
    allowed_origins: Sequence[str] = ()
    max_queue: int = 4096
    keep_alive: float = 120.0  # longer than client pools keep a socket, so that they close first
    grace_period: float = 25.0  # Kubernetes kills after 30
    stall_timeout: float = 120.0
