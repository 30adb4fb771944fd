"""Prometheus metrics, under vLLM's names so that its dashboards and routers work."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from chairlift.config import BLOCK
from chairlift.engine.engine import Engine
from chairlift.engine.stepper import Step
from chairlift.request import Result

_SECONDS = [base * 10.0**power for power in range(-2, 3) for base in (1, 1.5, 2.5, 5, 7.5)]
_TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]

# Each metric's name, and the field of Stats that it shows.
_GAUGES = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:gpu_cache_usage_perc": "kv_usage",
    "chairlift:cost_model_error": "cost_model_error",
}
_COUNTERS = {
    "vllm:prompt_tokens": "prompt_tokens",
    "vllm:generation_tokens": "generated_tokens",
    "vllm:prompt_tokens_cached": "cached_tokens",
    "vllm:prefix_cache_queries": "prompt_tokens",
    "vllm:prefix_cache_hits": "cached_tokens",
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
    "iteration_tokens_total": _TOKENS,
}


class Metrics:
    def __init__(self, engine: Engine, name: str) -> None:
        self._engine = engine
        self._labels = {"model_name": name, "engine": "0"}
        self._registry = registry = CollectorRegistry()
        self._histograms = {
            key: Histogram(
                f"vllm:{key}",
                key.replace("_", " "),
                self._labels,
                registry=registry,
                buckets=buckets,
            ).labels(**self._labels)
            for key, buckets in _HISTOGRAMS.items()
        }
        labels = [*self._labels, "finished_reason"]
        ended = Counter(
            "vllm:request_success", "requests that have ended", labels, registry=registry
        )
        self._ended = {why: ended.labels(name, "0", why) for why in ("stop", "length", "abort")}
        registry.register(self)
        engine.stepper.observers.append(self._observe_step)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def count(self, results: Iterable[Result], aborted: int) -> None:
        self._ended["abort"].inc(aborted)
        for result in results:
            times, made = result.timings, len(result.token_ids)
            decoding = times.total - times.first_token
            for key, value in {
                "time_to_first_token_seconds": times.first_token,
                "request_time_per_output_token_seconds": decoding / max(made - 1, 1),
                "e2e_request_latency_seconds": times.total,
                "request_queue_time_seconds": times.queued,
                "request_prefill_time_seconds": times.first_token - times.queued,
                "request_decode_time_seconds": decoding,
                "request_inference_time_seconds": times.total - times.queued,
                "request_prompt_tokens": len(result.prompt_token_ids),
                "request_generation_tokens": made,
            }.items():
                self._histograms[key].observe(value)
            for choice in result.choices:
                self._ended[choice.finish_reason or "abort"].inc()

    def collect(self) -> Iterator[Metric]:
        stats, scheduler = self._engine.stats, self._engine.scheduler
        for name, field in _GAUGES.items():
            yield self._sample(GaugeMetricFamily, name, getattr(stats, field))
        for name, field in _COUNTERS.items():
            yield self._sample(CounterMetricFamily, name, getattr(stats, field))
        pool = {"block_size": str(BLOCK), "num_gpu_blocks": str(stats.kv_cache_tokens // BLOCK)}
        yield self._sample(GaugeMetricFamily, "vllm:cache_config_info", 1, **pool)
        hit_rate = stats.cached_tokens / (stats.prompt_tokens or 1)
        yield self._sample(GaugeMetricFamily, "vllm:gpu_prefix_cache_hit_rate", hit_rate)
        yield self._sample(GaugeMetricFamily, "chairlift:max_gap_seconds", scheduler.pacer.max_gap)
        yield self._sample(GaugeMetricFamily, "chairlift:slowdown", scheduler.cost.slowdown)

    def _sample(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        value: float,
        **more: str,
    ) -> Metric:
        labels = self._labels | more
        family = kind(name, name.partition(":")[2].replace("_", " "), labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family

    def _observe_step(self, step: Step) -> None:
        self._histograms["iteration_tokens_total"].observe(step.plan.shape.rows)
        gap = self._engine.meter.gap or step.end - step.start
        for chunk in step.plan.chunks:
            if chunk.decode:
                self._histograms["inter_token_latency_seconds"].observe(gap)
