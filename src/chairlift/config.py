"""The engine's options. Each is a keyword, a flag and an environment variable."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chairlift.errors import OptionError, brief
from chairlift.options import option, options_of, refuse_unknown, text_of, with_environment

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BLOCK = 32  # tokens in a block of the KV cache
MAX_ADAPTERS = 256
MODEL_FORMS = "a hub id or a folder, or for GGUF a file or owner/name:TAG"
POLICY_NAMES = "continuous", "interleaved", "static"
OFF = Path("off")  # in place of a folder

_MOST = 2**29
_MULTIPLES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def _context_length(value: Any) -> Any:
    """As in vLLM, 32k is 32,000, 32K is 32,768, and auto or -1 is what fits."""
    if not isinstance(value, str):
        return value
    if found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value):
        return int(float(found[1]) * _MULTIPLES[found[2]])
    return None if value in ("auto", "-1") else value


def _adapters(value: Any) -> dict[str, str]:
    """A mapping, or text such as `a=folder,b=other`."""
    items = value.items() if isinstance(value, Mapping) else value
    if isinstance(value, str):
        items = [item.partition("=")[::2] for item in re.split(r",(?=[^,=/]+=)", value)]
    try:
        pairs = [(name.strip(), os.fspath(path).strip()) for name, path in items]
    except (TypeError, ValueError, AttributeError):
        pairs = [("", "")]
    if not all(name and path and name.isprintable() for name, path in pairs):
        raise ValueError(f"must be names with folders, as in sql=FOLDER, not {brief(value)}")
    if len(named := dict(pairs)) < len(pairs):
        raise ValueError("has one name twice")
    if len(named) > MAX_ADAPTERS:
        raise ValueError(f"has {len(named)} adapters, and the limit is {MAX_ADAPTERS}")
    return named


def _policy(value: object) -> object:
    """The scheduler checks a class, or imports it."""
    if isinstance(value, str) and value not in POLICY_NAMES and ":" not in value:
        names = ", ".join(POLICY_NAMES)
        raise ValueError(f"must be one of {names}, or module:Class, not {brief(value)}")
    return value


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    weights: str = option(
        "auto",
        "precision of the weights; auto is int7 or int8, or a quantised file's own",
        choices=("auto", "float32", "bf16", "int8", "int7", "int6", "int5", "int4"),
    )
    backend: str = option("native", "what runs the model", choices=("native", "reference"))
    isa: str = option(
        "auto",
        "vector instructions",
        choices=("auto", "avx512", "avx-vnni", "avx2", "neon", "portable"),
    )
    threads: int | None = option(
        None, "compute threads (default: usable cores)", least=1, most=1024
    )
    slots: int = option(
        32, "most requests running at once", least=1, most=4096, alias="max_num_seqs"
    )
    max_model_len: int | None = option(
        None,
        "most tokens in a prompt plus its output (default: the model's)",
        least=2,
        most=2**24,
        convert=_context_length,
    )
    kv_cache_tokens: int | None = option(
        None,
        "size of the shared KV pool (default: up to half of the free memory)",
        least=1,
        most=_MOST,
    )
    kv_cache_dtype: str = option(
        "auto", "precision of the KV pool; int8 halves its size", choices=("auto", "int8")
    )
    max_image_tokens: int | None = option(
        None,
        "most tokens for one picture, which is shrunk to fit (default: the model's, up to 1120)",
        least=1,
        most=16384,
    )
    prefix_cache: bool = option(True, "reuse the KV of prefixes seen before")
    prefix_cache_tokens: int = option(
        32768, "most tokens that a client keeps cached for no running request", most=_MOST
    )
    policy: object = option(
        "continuous",
        "continuous, interleaved, static, or a subclass of chairlift.Policy as module:Class",
        convert=_policy,
        metavar="NAME",
    )
    prefill_budget: int | None = option(
        None,
        "most prompt tokens in a step (default: 256, or what the gap allows)",
        least=1,
        most=65536,
    )
    max_gap_ms: float | None = option(
        None, "target for the gap between a stream's tokens; 0 for none", most=_MOST
    )
    preemption: str = option(
        "auto", "how a request gives up its KV", choices=("auto", "recompute", "swap")
    )
    swap_space_mb: int = option(4096, "most MiB in the scratch file for swapped KV", most=_MOST)
    speculate: str = option(
        "auto", "verify guessed tokens with spare compute", choices=("auto", "off")
    )
    draft_model: str | None = option(
        None,
        "a smaller model with the same vocabulary, whose guesses are checked",
        convert=text_of(MODEL_FORMS),
        metavar="MODEL",
    )
    lora: dict[str, str] | None = option(
        None,
        "an adapter that requests can name; repeatable",
        convert=_adapters,
        metavar="NAME=FOLDER",
    )
    revision: str | None = option(
        None,
        "the model's branch, tag or commit on the hub",
        convert=text_of("a branch, a tag or a commit"),
    )
    record: Path | None = option(None, "write the schedule to this file")
    save_profile: Path | None = option(None, "at the end, save a cost profile of this run here")
    cache_dir: Path | None = option(
        None,
        "where packed weights and costs are kept, or off (default: the user's cache folder)",
        metavar="FOLDER",
    )
    prefix_cache_dir: Path | None = option(
        None, "where cached prefixes outlive the process (default: nowhere)", metavar="FOLDER"
    )
    control_tokens_in_messages: bool = option(
        False, "let a message that spells a control token have it, and forge turns"
    )

    def __post_init__(self) -> None:
        for name, declared in ENGINE_OPTIONS.items():
            if (value := getattr(self, name)) is not declared.default:
                object.__setattr__(self, name, declared.parse(value))
        if self.max_gap_ms and not self.takes_gap_target:
            raise OptionError(f"max_gap_ms needs the continuous policy, not {self.policy}")
        if self.draft_model is not None and self.speculate == "off":
            raise OptionError("draft_model makes guesses, which speculate=off forbids")
        if self.prefix_cache_dir == OFF:
            object.__setattr__(self, "prefix_cache_dir", None)
        if self.prefix_cache_dir and not self.prefix_cache:
            raise OptionError("prefix_cache_dir keeps prefixes, which prefix_cache=off forbids")

    @property
    def takes_gap_target(self) -> bool:
        """False for the two policies that keep prompts and decodes in separate steps."""
        return self.policy not in ("interleaved", "static")

    @classmethod
    def resolve(cls, given: Mapping[str, Any], unset: Collection[str] = ()) -> "EngineOptions":
        """Takes each option from `given`, else from the environment, else its default.

        Those in `unset` have their defaults, whatever is said.
        """
        refuse_unknown(given, ENGINE_OPTIONS)
        wanted = {name: declared for name, declared in ENGINE_OPTIONS.items() if name not in unset}
        values = with_environment(wanted, given)
        if given.get("speculate") == "off" and not given.get("draft_model"):
            values.pop("draft_model", None)  # the environment's
        if given.get("prefix_cache") is False and not given.get("prefix_cache_dir"):
            values.pop("prefix_cache_dir", None)
        return cls(**values)


ENGINE_OPTIONS = options_of(EngineOptions)


def model_in_environment() -> str | None:
    return os.environ.get("CHAIRLIFT_MODEL") or None


def default_model() -> str:
    return model_in_environment() or DEFAULT_MODEL
