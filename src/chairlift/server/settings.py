"""The server's own options, beside the engine's."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from chairlift.config import EngineOptions
from chairlift.errors import OptionError, brief
from chairlift.files.json import parse_json
from chairlift.options import option, options_of
from chairlift.scheduling.client import Client

ANONYMOUS = "anonymous"  # the name of every client of a server with no keys
UNLOAD_AFTER = 300.0
WORKER_MODULE = "chairlift.server.warming"

_MOST = 2**31
_USUAL_PORTS = {"http": ":80", "https": ":443"}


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


class ModelSpec(NamedTuple):
    """A model to serve."""

    model: str
    options: EngineOptions
    names: Sequence[str] = ()
    chat_template: str | None = None  # the template itself

    @property
    def name(self) -> str:
        return self.names[0] if self.names else self.model


def _names(text: str) -> list[str]:
    """One, several with commas, or vLLM's JSON list, whose quotes a shell may have taken."""
    text = text.strip()
    if re.fullmatch(r"\[(?![\da-f]*:[\da-f:]*\])[^\"]*\]", text, re.I):  # not an IPv6 address
        text = text[1:-1].replace("'", "")
    try:
        names = parse_json(text) if re.match(r'\[\s*"', text) else text.split(",")
        return [name.strip() for name in names if name.strip()]
    except (ValueError, AttributeError):
        raise ValueError("must be a JSON list of texts") from None


def _origins(text: str) -> list[str]:
    """As a browser writes them, since they are compared letter for letter."""
    names = (name.lower().rstrip("/") for name in _names(text))
    return [name.removesuffix(_USUAL_PORTS.get(name.partition(":")[0], "")) for name in names]


def _size(text: str) -> int:
    """As in Docker, 8G is 8GiB. 8GB is a little less."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(IB|I|B)?|B)?", text.upper())):
        raise ValueError(f"must be a size such as 8G or 500M, not {brief(text)}")
    unit = 1000 if found[3] == "B" else 1024
    return int(float(found[1]) * unit ** " KMGT".index(found[2] or " "))


def _root_path(text: str) -> str:
    return f"/{text.strip('/')}".rstrip("/")


@dataclass(frozen=True, kw_only=True)
class StartOptions:
    """What is used up at the start. Unlike `Settings`, it never reaches a cluster."""

    api_key: Sequence[str] = option(
        (),
        "keys that clients must send; logged as key-1, key-2...",
        metavar="KEY",
        several=True,
        secret=True,
    )
    named_key: Sequence[str] = option(
        (),
        "keys with a name for the log, and a weight for their share of the time (default: 1)",
        metavar="NAME[:WEIGHT]=KEY",
        several=True,
        secret=True,
    )
    served_model_name: Sequence[str] = option(
        (),
        "names for the first model in requests (default: as given)",
        metavar="NAME",
        several=True,
    )
    chat_template: str | None = option(
        None, "replaces the first model's: a Jinja file, or the template itself", metavar="FILE"
    )
    log_format: str = option(
        "text", "format of the log on standard error", choices=("text", "json")
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    keys: Sequence[Key] = ()
    for_downloads: EngineOptions = field(default_factory=EngineOptions)  # that --on-demand finds
    host: str = option("127.0.0.1", "address to listen on")
    port: int = option(8000, "port to listen on; 0 takes any free port", most=65535)
    root_path: str = option(
        "", "a prefix that a proxy leaves on each path", convert=_root_path, metavar="PATH"
    )
    no_auth: bool = option(
        False, "allow a server with no key to listen beyond loopback", negatable=False
    )
    operator: Sequence[str] = option(
        (),
        "a key name that may read /metrics and watch all requests; repeatable",
        convert=_names,
        metavar="NAME",
    )
    share_prefix_cache: bool = option(
        False, "one prefix cache for all keys, which can then probe each other's prompts"
    )
    allowed_origins: Sequence[str] = option(
        (),
        "origins that browsers may call from (CORS), or *; repeatable, or a JSON list",
        convert=_origins,
        metavar="ORIGIN",
    )
    allowed_hosts: Sequence[str] = option(
        (),
        "more host names that a server with no key answers to; repeatable",
        convert=_names,
        metavar="HOST",
    )
    log_requests: bool = option(True, "log a line for each request")
    embed_token_ids: bool = option(False, "accept token ids in /v1/embeddings")
    fetch_images: bool = option(False, "read pictures at URLs, on public addresses only")
    truncate_embeddings: bool = option(False, "cut a text that is too long to embed or rerank")
    on_demand: bool = option(False, "offer every downloaded model, and load each when asked for")
    unload_after: float = option(
        UNLOAD_AFTER,
        "with --on-demand, unload a model that is idle for so long; -1 for never",
        least=-1,
        most=_MOST,
        metavar="SECONDS",
    )
    memory_limit: int | None = option(
        None,
        "memory for the server and its models, such as 8G (default: what is free)",
        convert=_size,
        least=1,
        metavar="SIZE",
    )
    allow_pull: bool = option(False, "with --on-demand, let /api/pull download from Hugging Face")
    max_queue: int = option(4096, "most choices that wait for a slot; more get 429", most=_MOST)
    # Longer than client pools keep a socket, so that they close first.
    keep_alive: float = option(
        120.0, "seconds after which an idle connection is closed", least=1, most=_MOST
    )
    # Kubernetes kills after 30.
    grace_period: float = option(25.0, "seconds for requests to finish after SIGTERM", most=_MOST)
    stall_timeout: float = option(
        120.0,
        "seconds in one step before requests get 503; at twice that the server exits",
        least=0.1,
        most=_MOST,
    )

    def __post_init__(self) -> None:
        if not self.on_demand and (self.allow_pull or self.unload_after != UNLOAD_AFTER):
            raise OptionError("--allow-pull and --unload-after go with --on-demand")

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


SERVER_OPTIONS = options_of(Settings) | options_of(StartOptions)
