"""Engine options. Each is defined once, and is a keyword, a flag and an environment variable."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from chairlift.errors import OptionError, brief
from chairlift.validation import Rule, number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BLOCK = 32  # tokens in a block of the KV cache
MAX_ADAPTERS = 256
ALIASES = {"slots": "max_num_seqs"}  # vLLM's, for a flag and a variable
MODEL_FORMS = "a hub id or a folder, or for GGUF a file or owner/name:TAG"

_TEXTS = {"model": MODEL_FORMS, "revision": "a branch, a tag or a commit"}
OFF = Path("off")  # in place of a folder


@dataclass(frozen=True)
class Spec:
    """What an option accepts."""

    help: str
    kind: type = int
    choices: tuple[str, ...] = ()
    least: float = 1
    most: float = 2**29
    names: str = "model"  # what a text stands for

    def parse(self, name: str, value: Any) -> Any:
        """Checks a Python value, or the text of a flag or an environment variable."""
        if self.kind is dict:
            return _named_paths(name, value)
        if self.kind is Path and isinstance(value, str | os.PathLike):
            if not os.fspath(value):
                raise OptionError(f"{name} must be a path, and is empty")
            return Path(value).expanduser()
        if self.kind is str and isinstance(value, str | os.PathLike):
            if not os.fspath(value):
                raise OptionError(f"{name} must be {_TEXTS[self.names]}, and is empty")
            return os.fspath(value)
        try:
            if isinstance(value, str):
                return self._rule.check(name, value.strip().lower(), strict=False)
            return self._rule.check(name, value)
        except ValueError as error:
            raise OptionError(str(error)) from None

    @cached_property
    def _rule(self) -> Rule:
        if self.choices:
            return Rule(Literal[self.choices], f"one of {', '.join(self.choices)}")
        if self.kind in (int, float):
            return number(self.kind, self.least, self.most)
        wanted = {bool: "on or off", Path: "a path", str: _TEXTS[self.names]}
        return Rule(self.kind, wanted[self.kind], strict=True)


def _named_paths(option: str, value: Any) -> dict[str, str]:
    """A mapping, or text such as `a=folder,b=other`."""
    items = value.items() if isinstance(value, Mapping) else value
    if isinstance(value, str):
        items = [item.partition("=")[::2] for item in re.split(r",(?=[^,=/]+=)", value)]
    try:
        pairs = [(name.strip(), os.fspath(path).strip()) for name, path in items]
    except (TypeError, ValueError, AttributeError):
        pairs = [("", "")]
    if not all(name and path and name.isprintable() for name, path in pairs):
        raise OptionError(
            f"{option} must be names with folders, as in sql=FOLDER, not {brief(value)}"
        )
    if len(named := dict(pairs)) < len(pairs):
        raise OptionError(f"{option} has one name twice")
    if len(named) > MAX_ADAPTERS:
        raise OptionError(f"{option} has {len(named)} adapters, and the limit is {MAX_ADAPTERS}")
    return named


def _option(default: Any, help: str, **spec: Any) -> Any:
    return field(default=default, metadata={"spec": Spec(help, **spec)})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    weights: str = _option(
        "auto",
        "precision of the weights; auto is int7 or int8, or a quantised file's own",
        choices=("auto", "float32", "bf16", "int8", "int7", "int6", "int5", "int4"),
    )
    backend: str = _option("native", "what runs the model", choices=("native", "reference", "cuda"))
    isa: str = _option(
        "auto",
        "vector instructions",
        choices=("auto", "avx512", "avx-vnni", "avx2", "neon", "portable"),
    )
    threads: int | None = _option(None, "compute threads (default: usable cores)", most=1024)
    slots: int = _option(32, "most requests running at once", most=4096)
    max_model_len: int | None = _option(
        None, "most tokens in a prompt plus its output (default: the model's)", least=2, most=2**24
    )
    kv_cache_tokens: int | None = _option(
        None, "size of the shared KV pool (default: up to half of the free memory)"
    )
    kv_cache_dtype: str = _option(
        "auto", "precision of the KV pool; int8 halves its size", choices=("auto", "int8")
    )
    prefix_cache: bool = _option(True, "reuse the KV of prefixes seen before", kind=bool)
    prefix_cache_tokens: int = _option(
        32768, "most tokens that a client keeps cached for no running request", least=0
    )
    policy: str = _option(
        "continuous", "batching policy", choices=("continuous", "interleaved", "static")
    )
    prefill_budget: int | None = _option(
        None, "most prompt tokens in a step (default: 256, or what the gap allows)", most=65536
    )
    max_gap_ms: float | None = _option(
        None, "target for the gap between a stream's tokens; 0 for none", kind=float, least=0
    )
    preemption: str = _option(
        "auto", "how a request gives up its KV", choices=("auto", "recompute", "swap")
    )
    swap_space_mb: int = _option(4096, "most MiB in the scratch file for swapped KV", least=0)
    speculate: str = _option(
        "auto", "verify guessed tokens with spare compute", choices=("auto", "off")
    )
    draft_model: str | None = _option(
        None, "a smaller model with the same vocabulary, whose guesses are checked", kind=str
    )
    lora: dict[str, str] | None = _option(
        None, "an adapter that requests can name; repeatable", kind=dict
    )
    revision: str | None = _option(
        None, "the model's branch, tag or commit on the hub", kind=str, names="revision"
    )
    record: Path | None = _option(None, "write the schedule to this file", kind=Path)
    save_profile: Path | None = _option(None, "save the learned costs here at the end", kind=Path)
    cache_dir: Path | None = _option(
        None,
        "where packed weights and costs are kept, or off (default: the user's cache folder)",
        kind=Path,
    )
    prefix_cache_dir: Path | None = _option(
        None, "where cached prefixes outlive the process (default: nowhere)", kind=Path
    )
    control_tokens_in_messages: bool = _option(
        False, "let a message that spells a control token have it, and forge turns", kind=bool
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is not option.default:
                object.__setattr__(self, option.name, SPECS[option.name].parse(option.name, value))
        if self.max_gap_ms and self.policy != "continuous":
            raise OptionError(f"max_gap_ms needs the continuous policy, not {self.policy}")
        if self.draft_model is not None and self.speculate == "off":
            raise OptionError("draft_model makes guesses, which speculate=off forbids")
        if self.prefix_cache_dir == OFF:
            object.__setattr__(self, "prefix_cache_dir", None)
        if self.prefix_cache_dir and not self.prefix_cache:
            raise OptionError("prefix_cache_dir keeps prefixes, which prefix_cache=off forbids")

    @classmethod
    def resolve(cls, given: Mapping[str, Any], unset: Collection[str] = ()) -> "EngineOptions":
        """Takes each option from `given`, else from the environment, else its default.

        Those in `unset` have their defaults, whatever is said.
        """
        for name in given.keys() - SPECS.keys():
            hint = difflib.get_close_matches(name, SPECS, n=1)
            remedy = f"did you mean {hint[0]}?" if hint else f"use one of {', '.join(SPECS)}"
            raise OptionError(f"there is no option {brief(name)}: {remedy}")
        values = {
            name: from_environment(name) if given.get(name) is None else given[name]
            for name in SPECS
            if name not in unset
        }
        if given.get("speculate") == "off" and not given.get("draft_model"):
            values.pop("draft_model", None)  # the environment's
        if given.get("prefix_cache") is False and not given.get("prefix_cache_dir"):
            values.pop("prefix_cache_dir", None)
        return cls(**{name: value for name, value in values.items() if value is not None})


def from_environment(name: str) -> Any:
    for spelling in (name, ALIASES.get(name, name)):
        if name in SPECS and (text := os.environ.get(variable := f"CHAIRLIFT_{spelling.upper()}")):
            return SPECS[name].parse(variable, text)
    return None


def default_model() -> str:
    return os.environ.get("CHAIRLIFT_MODEL") or DEFAULT_MODEL


SPECS: dict[str, Spec] = {option.name: option.metadata["spec"] for option in fields(EngineOptions)}
