"""A continuous-batching engine for language models on the CPU.

The names in `__all__` are the public interface. Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from chairlift.errors import ChairliftError, EngineError, ModelError, OptionError, RequestError
from chairlift.request import Choice, Delta, Result, SamplingParams

if TYPE_CHECKING:
    from chairlift.backends.reference.cache import BatchingKvCache, KvCache
    from chairlift.labelling.method import Classification
    from chairlift.llm.async_llm import AsyncLLM
    from chairlift.llm.llm import LLM, batch_generate
    from chairlift.scheduling.policies import Policy
    from chairlift.simulate.equal_cost import simulate_continuous, simulate_static, with_arrivals
    from chairlift.simulate.library import simulate_workload

__all__ = [
    "LLM",
    "AsyncLLM",
    "BatchingKvCache",
    "ChairliftError",
    "Choice",
    "Classification",
    "Delta",
    "EngineError",
    "KvCache",
    "ModelError",
    "OptionError",
    "Policy",
    "RequestError",
    "Result",
    "SamplingParams",
    "batch_generate",
    "simulate_continuous",
    "simulate_static",
    "simulate_workload",
    "with_arrivals",
]

# Imported on first use, so that `chairlift --help` loads nothing heavy.
_HOMES = {
    "LLM": "llm.llm",
    "batch_generate": "llm.llm",
    "AsyncLLM": "llm.async_llm",
    "Classification": "labelling.method",
    "KvCache": "backends.reference.cache",
    "BatchingKvCache": "backends.reference.cache",
    "simulate_continuous": "simulate.equal_cost",
    "simulate_static": "simulate.equal_cost",
    "simulate_workload": "simulate.library",
    "Policy": "scheduling.policies",
    "with_arrivals": "simulate.equal_cost",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'chairlift' has no attribute {name!r}")
    return getattr(import_module(f"chairlift.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
