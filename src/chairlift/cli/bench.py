"""Measure speed, latency and quality on this machine."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from chairlift.cli import traffic
from chairlift.cli.flags import (
    MODEL_HELP,
    Flags,
    Parser,
    add_engine,
    add_json,
    engine_given,
    number,
)
from chairlift.cli.report import Report
from chairlift.config import SPECS, EngineOptions, default_model, from_environment
from chairlift.errors import OptionError
from chairlift.files.text import TextFile

_SPEED = {"output_tokens_per_s": "output tokens/s"}
_HARDWARE = ("isa", "threads")
_PRECISION = ("weights", "kv_cache_dtype")


def add_flags(parser: Parser) -> None:
    parts = parser.add_subparsers(title="parts", metavar="PART", required=True)

    def part(
        measure: Callable[[Flags], Report], options: Collection[str], repeat: int | None = 1
    ) -> Any:
        name, text = measure.__name__.strip("_").replace("_", "-"), measure.__doc__
        own: Any = parts.add_parser(name, help=text, description=text)
        own.set_defaults(measure=measure)
        own.add_argument("--model", help=MODEL_HELP)
        if repeat:
            text = "alternating runs to take medians of (default: %(default)s)"
            own.add_argument(
                "--repeat", type=number(int, 1), default=repeat, metavar="N", help=text
            )
        traffic.add_seed_and_plot(own)
        add_json(own)
        add_engine(own, [*options, "revision"])
        return own

    def all_but(*varied: str) -> list[str]:
        return [name for name in SPECS if name not in (*varied, "record", "save_profile")]

    serve = part(_serve, SPECS)
    serve.add_argument("--url", help="an OpenAI-compatible server, instead of a local engine")
    serve.add_argument(
        "--vocabulary",
        type=number(int, 2),
        default=32000,
        metavar="N",
        help="with --url, prompts use ids below this",
    )
    serve.add_argument("--temperature", type=float, default=0.0, metavar="N", help="(default: 0)")
    serve.add_argument("--top-p", type=float, default=1.0, metavar="N", help="(default: 1)")
    traffic.add_traffic(serve)
    traffic.add_compare(serve)
    part(_chunked_prefill, all_but("policy", "prefill_budget", "max_gap_ms"), repeat=4)
    part(_policies, all_but("policy", "max_gap_ms"))
    part(_gaps, all_but("policy", "prefill_budget"))
    part(_preemption, all_but("preemption"))
    part(_speculation, all_but("speculate"), repeat=3)
    part(_limits, [*_HARDWARE, "weights"], repeat=3)
    part(_ops, [*_HARDWARE, *_PRECISION], repeat=7)
    quality = part(_quality, [*_HARDWARE, *_PRECISION], repeat=None)
    quality.add_argument("text", metavar="FILE", help="the text to predict")
    quality.add_argument(
        "--tokens", type=number(int, 1), default=8192, metavar="N", help="(default: 8192)"
    )
    profile = part(_profile, [*_HARDWARE, *_PRECISION, "backend"], repeat=None)
    profile.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")


def run(flags: Flags) -> int:
    from chairlift.simulate.plots import check_plot

    check_plot(flags.plot)
    log = logging.getLogger("chairlift")
    log.addFilter(once := _first_time())
    try:
        return flags.measure(flags).show(flags)
    finally:
        log.removeFilter(once)


def _serve(flags: Flags) -> Report:
    """Play a workload against the local engine or a server."""
    from chairlift.bench.drivers import Remote
    from chairlift.bench.experiment import Case, alternate, run_locally, run_on

    sampling, given = {"temperature": flags.temperature, "top_p": flags.top_p}, engine_given(flags)
    cases = [
        Case(
            {"workload": workload.name} | varied,
            workload,
            given | varied | ({"draft_model": None} if varied.get("speculate") == "off" else {}),
            sampling,
            traffic.targets(flags),
        )
        for workload in traffic.workloads(flags)
        for varied in traffic.variations(flags)
    ]
    if flags.url and cases[0].options:
        raise OptionError("with --url, engine options belong to the server's own command")
    if "revision" in dict(flags.compare):
        raise OptionError("--compare keeps to one model, so it cannot vary revision")
    if flags.record and len(cases) * flags.repeat > 1:
        raise OptionError("--record holds one run: leave out --compare and --repeat")
    target = Remote(flags.url, flags.model, flags.vocabulary) if flags.url else _model(flags)

    def run(case: Case, repeat: int) -> dict[str, Any]:
        # Fresh tokens, or a server would find the earlier run in its cache.
        case = replace(case, workload=replace(case.workload, seed=flags.seed + repeat))
        return run_on(target, case) if isinstance(target, Remote) else run_locally(target, case)

    rows = [
        c.labels | row for c, row in zip(cases, alternate(cases, flags.repeat, run), strict=True)
    ]
    return Report(rows, list(cases[0].labels), traffic.FIGURES, traffic.CHARTED)


def _chunked_prefill(flags: Flags) -> Report:
    """Compare prefill budgets under the interleaved and the continuous policy."""
    from chairlift.bench.chunked_prefill import compare_budgets

    model = _model(flags)
    rows, record = compare_budgets(
        model.name, model.graph.vocabulary, _unspeculative(flags), flags.seed, flags.repeat
    )
    shown = _SPEED | {"gap_p50_ms": "decode gap p50, ms", "gap_max_ms": "longest decode gap, ms"}
    return Report(rows, ["prefill_budget", "policy"], shown, shown, record)


def _policies(flags: Flags) -> Report:
    """Compare static with continuous batching as output lengths spread."""
    from chairlift.bench import experiment, studies

    cases = studies.policies(_unspeculative(flags), flags.seed)
    shown = _SPEED | {"slot_utilization": "slot utilisation"}
    return Report(
        experiment.compare(_model(flags), cases, flags.repeat), ["spread", "policy"], shown, shown
    )


def _gaps(flags: Flags) -> Report:
    """Compare a gap target with fixed prefill budgets."""
    from chairlift.bench import experiment, studies

    rows = experiment.compare(
        _model(flags), studies.gaps(_unspeculative(flags), flags.seed), flags.repeat
    )
    charted = {
        "input_tokens_per_s": "input tokens/s",
        "first_token_p95_ms": "first token p95, ms",
        "gap_p99_ms": "gap p99, ms",
    }
    shown = {"requests_per_s": "requests/s", **charted, "cost_model_error": "cost model error"}
    return Report(rows, ["traffic", "setting"], shown, charted)


def _preemption(flags: Flags) -> Report:
    """Compare swapping with recomputing, in a pool of a quarter of the demand."""
    from chairlift.bench import experiment, studies

    model, cases = _model(flags), studies.preemption(_unspeculative(flags), flags.seed)
    rows = experiment.compare(model, cases, flags.repeat)
    running = round(rows[-1]["slot_utilization"] * cases[-1].options["slots"])
    rows += experiment.compare(model, [studies.without_pressure(cases[-1], running)], flags.repeat)
    shown = _SPEED | {"recomputed_tokens": "tokens recomputed", "swapped_mb": "MB moved"}
    return Report(rows, ["preemption"], shown | {"preemptions": "preemptions"}, shown)


def _speculation(flags: Flags) -> Report:
    """Compare one stream with and without speculation."""
    from chairlift.bench import experiment, studies

    model = _model(flags)
    rows = experiment.compare(
        model, studies.speculation(model, engine_given(flags), flags.seed), flags.repeat
    )
    shown = _SPEED | {"steps": "steps", "accepted_tokens": "guesses accepted"}
    return Report(rows, ["workload", "speculate"], shown, _SPEED)


def _limits(flags: Flags) -> Report:
    """Show this machine's bandwidth and peak, and the share of each that a model reaches."""
    from chairlift.bench import experiment, limits

    model = _model(flags)
    kinds = _precisions(flags, model)

    def run(weights: str, repeat: int) -> dict[str, Any]:
        return limits.shares(model, engine_given(flags) | {"weights": weights}, flags.seed)

    measured = experiment.alternate(kinds, flags.repeat, run)
    rows = [{"weights": kind} | row for kind, row in zip(kinds, measured, strict=True)]
    shown = {
        key: key.replace("_per_", "/").replace("_", " ") for key in measured[0] if key != "runs"
    }
    return Report(
        rows, ["weights"], shown, {key: shown[key] for key in ("bandwidth_share", "peak_share")}
    )


def _ops(flags: Flags) -> Report:
    """Show where the time of a few typical steps goes, op by op."""
    from chairlift.bench.ops import time_ops

    options = EngineOptions.resolve(engine_given(flags))
    rows = time_ops(_model(flags).graph, options, flags.repeat, flags.seed)
    shown = {"calls": "calls", "ms": "ms", "share": "share", "tasks": "tasks a call"}
    return Report(rows, ["step", "op"], shown, {"share": "share of the step"})


def _quality(flags: Flags) -> Report:
    """Compare each precision's predictions with float32's."""
    from chairlift.bench.quality import compare, exact_logits, native_logits

    with TextFile(flags.text) as file:
        text = "".join(file.lines())
    model, options = _model(flags), EngineOptions.resolve(engine_given(flags))
    tokens, rows = model.tokenizer.encode(text[: 32 * flags.tokens])[: flags.tokens], []
    with exact_logits(model, options, tokens) as exact:
        for kind in _precisions(flags, model):
            rows += compare(tokens, exact, {kind: native_logits(model, options, kind)})
    charted = {"kl": "KL divergence", "top1_agreement": "top-1 agreement"}
    return Report(rows, ["weights"], {"megabytes": "MB", **charted, "tokens": "tokens"}, charted)


def _profile(flags: Flags) -> Report:
    """Measure a cost profile for simulate and plan."""
    from chairlift.bench.profiling import measure_profile

    flags.output.touch()  # a path that cannot be written shows before the measuring
    profile = measure_profile(_model(flags), EngineOptions.resolve(engine_given(flags)), flags.seed)
    profile.save(flags.output)
    rows = [
        {"cost": name, "us": 1e6 * seconds} for name, seconds in profile.costs._asdict().items()
    ]
    return Report(rows, ["cost"], {"us": "microseconds"}, {"us": "microseconds"})


def _model(flags: Flags) -> Any:
    from chairlift.models.model import load_model

    revision = flags.revision or from_environment("revision")
    (model := load_model(flags.model or default_model(), revision=revision)).require("generate")
    return model


def _precisions(flags: Flags, model: Any) -> list[str]:
    """Those to compare. A quantised file runs only with its own values."""
    from chairlift.backends.native.precision import INTEGERS
    from chairlift.checkpoint.block_types import BLOCK_TYPES
    from chairlift.graph.work import usual_dtype

    if flags.weights:
        return [flags.weights]
    return ["auto"] if usual_dtype(model.graph) in BLOCK_TYPES else ["bf16", *reversed(INTEGERS)]


def _unspeculative(flags: Flags) -> dict[str, Any]:
    """Random prompts make a model repeat itself, which would flatter speculation."""
    return {"speculate": "auto" if flags.draft_model else "off"} | engine_given(flags)


def _first_time() -> Callable[[logging.LogRecord], bool]:
    """Every run starts an engine, and its summary is worth reading once."""
    seen: set[str] = set()

    def fresh(record: logging.LogRecord) -> bool:
        before = len(seen)
        seen.add(record.msg if record.levelno < logging.WARNING else record.getMessage())
        return len(seen) > before

    return fresh
