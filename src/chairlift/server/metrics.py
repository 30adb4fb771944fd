"""Prometheus metrics, under vLLM's names so that its dashboards and routers work."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from chairlift.config import BLOCK
from chairlift.engine.engine import Engine
from chairlift.messages import EngineOutput, GenerationRequest, StepStats
from chairlift.request import Result
from chairlift.server.request_log import RequestLog

_SECONDS = [base * 10.0**power for power in range(-2, 3) for base in (1, 1.5, 2.5, 5, 7.5)]
_TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]

# Each metric's name, and the field of Stats that it shows.
_GAUGES = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "chairlift:cost_model_error": "cost_model_error",
}
_COUNTERS = {
    "vllm:prompt_tokens": "prompt_tokens",
    "vllm:generation_tokens": "generated_tokens",
    "vllm:prompt_tokens_cached": "cached_tokens",
    "vllm:prefix_cache_queries": "prompt_tokens",
    "vllm:prefix_cache_hits": "cached_tokens",
    # vLLM has dropped these two names, and its production stack's router still reads only them.
    "vllm:gpu_prefix_cache_queries": "prompt_tokens",
    "vllm:gpu_prefix_cache_hits": "cached_tokens",
    "vllm:num_preemptions": "preemptions",
    "vllm:spec_decode_num_draft_tokens": "drafted_tokens",
    "vllm:spec_decode_num_accepted_tokens": "accepted_tokens",
    "chairlift:recomputed_tokens": "recomputed_tokens",
    "chairlift:swapped_bytes": "swapped_bytes",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": _SECONDS,
    "inter_token_latency_seconds": _SECONDS,
    "request_time_per_output_token_seconds": _SECONDS,
    "e2e_request_latency_seconds": _SECONDS,
    "request_queue_time_seconds": _SECONDS,
    "request_prefill_time_seconds": _SECONDS,
    "request_decode_time_seconds": _SECONDS,
    "request_inference_time_seconds": _SECONDS,
    "request_prompt_tokens": _TOKENS,
    "request_generation_tokens": _TOKENS,
    "request_max_num_generation_tokens": _TOKENS,
    "request_params_max_tokens": _TOKENS,
    "request_params_n": _TOKENS[:8],
    "iteration_tokens_total": _TOKENS,
}
_LABELS = ("model_name", "engine")
_TOKENS_BY_KEY = ("prompt_tokens", "cached_tokens", "output_tokens")  # fields of RequestLog


class Metrics:
    """Those of the server as a whole, and of each model that it watches."""

    def __init__(self, keys: Iterable[str], replica: str | None = None) -> None:
        self._keys = list(keys)
        self._replica = replica
        self._registry = registry = CollectorRegistry()
        self._models: dict[str, ModelMetrics] = {}
        self._histograms = {
            key: Histogram(f"vllm:{key}", _words(key), _LABELS, registry=registry, buckets=buckets)
            for key, buckets in _HISTOGRAMS.items()
        }

        def counter(name: str, *labels: str) -> Counter:
            return Counter(name, _words(name), labels, registry=registry)

        self._ended = counter("vllm:request_success", *_LABELS, "finished_reason")
        self._replies = counter("chairlift:replies", "key", "status")
        self._tokens = {
            field: counter(f"chairlift:{field}", "key", "model_name") for field in _TOKENS_BY_KEY
        }
        registry.register(self)

    def watch(self, engine: Engine, model: str) -> "ModelMetrics":
        """A model keeps its series when it is loaded again."""
        if model in self._models:
            return self._models[model]
        for key, tokens in product(self._keys, self._tokens.values()):
            self._replies.labels(key, 200)  # a rate needs the zero that came before
            tokens.labels(key, model)
        labels = model, str(len(self._models))
        histograms = {key: each.labels(*labels) for key, each in self._histograms.items()}
        ended = {why: self._ended.labels(*labels, why) for why in ("stop", "length", "abort")}
        self._models[model] = ModelMetrics(engine, labels, histograms, ended)
        return self._models[model]

    def of(self, model: str) -> "ModelMetrics":
        return self._models[model]

    def count(self, entry: RequestLog) -> None:
        self._replies.labels(entry.key or "", entry.status).inc()
        if entry.model:
            for field, tokens in self._tokens.items():
                tokens.labels(entry.key, entry.model).inc(getattr(entry, field) or 0)

    def render(self) -> bytes:
        return generate_latest(_OfReplica(self._registry, self._replica))

    def collect(self) -> Iterable[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for model in self._models.values():
            for name, value, more in model.readings():
                if name not in families:
                    kind = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
                    families[name] = kind(name, _words(name), labels=[*_LABELS, *more])
                families[name].add_metric([*model.labels, *more.values()], value)
        return families.values()


class _OfReplica(NamedTuple):
    """Replicas answer one URL in turn. Unlabelled, their counts would pass for one that jumps."""

    registry: CollectorRegistry
    replica: str | None

    def collect(self) -> Iterator[Metric]:
        for metric in self.registry.collect():
            if self.replica:
                label = {"replica": self.replica}
                metric.samples = [s._replace(labels=s.labels | label) for s in metric.samples]
            yield metric


class ModelMetrics:
    def __init__(
        self,
        engine: Engine,
        labels: tuple[str, str],
        histograms: Mapping[str, Histogram],
        ended: Mapping[str, Counter],
    ) -> None:
        self.labels = labels
        self.bytes: int | None = None  # that are set aside for it, while it is loaded
        self._model, self._engine = labels[0], engine
        self._histograms, self._ended = histograms, ended
        engine.subscribe(self._observe_step)

    def count(self, ended: Iterable[EngineOutput]) -> None:
        """From the last output of each request."""
        for output in ended:
            request, result, times = output.request, output.result, output.timings
            reasons = ["abort" if output.vector is None else "stop"]
            if result:
                reasons = [choice.finish_reason or "abort" for choice in result.choices]
            if output.error or not {"stop", "length"}.issuperset(reasons):
                self._ended["abort"].inc()
                continue
            values = {
                "e2e_request_latency_seconds": times.total,
                "request_queue_time_seconds": times.queued,
                "request_prompt_tokens": len(request.tokens),
            }
            if result and isinstance(request, GenerationRequest):
                values |= self._of_generation(request, result)
            for key, value in values.items():
                self._histograms[key].observe(value)
            for reason in reasons:
                self._ended[reason].inc()

    def _of_generation(self, request: GenerationRequest, result: Result) -> dict[str, float]:
        times, made, asked = result.timings, len(result.token_ids), request.params.max_tokens
        decoding, room = times.total - times.first_token, request.limit - len(request.tokens)
        return {
            "time_to_first_token_seconds": times.first_token,
            "request_time_per_output_token_seconds": decoding / max(made - 1, 1),
            "request_prefill_time_seconds": times.first_token - times.queued,
            "request_decode_time_seconds": decoding,
            "request_inference_time_seconds": times.total - times.queued,
            "request_generation_tokens": made,
            "request_max_num_generation_tokens": max(len(c.token_ids) for c in result.choices),
            "request_params_n": request.params.n,
            "request_params_max_tokens": room if asked is None else asked,
        }

    def readings(self) -> Iterator[tuple[str, float, dict[str, str]]]:
        """Each with its name, and any labels of its own."""
        yield "chairlift:model_memory_bytes", self.bytes or 0, {}
        if not self.bytes:
            return
        stats, max_gap, slowdown, _ = self._engine.status(self._model)
        for name, field in (_GAUGES | _COUNTERS).items():
            yield name, getattr(stats, field), {}
        pool = {"block_size": str(BLOCK), "num_gpu_blocks": str(stats.kv_cache_tokens // BLOCK)}
        yield "vllm:cache_config_info", 1, pool
        yield "chairlift:max_gap_seconds", max_gap, {}
        yield "chairlift:slowdown", slowdown, {}

    def _observe_step(self, step: StepStats) -> None:
        if step.model != self._model:
            return
        self._histograms["iteration_tokens_total"].observe(step.shape.rows)
        for gap in step.gaps:
            self._histograms["inter_token_latency_seconds"].observe(gap)


def _words(name: str) -> str:
    return name.rpartition(":")[2].replace("_", " ")
