"""The parts of `chairlift bench`. The docstring of each is its line in the command's help."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from chairlift.backends.native.precision import INTEGERS
from chairlift.bench.chunked_prefill import compare_budgets
from chairlift.bench.drivers import Remote
from chairlift.bench.experiment import Case, Row, alternate, run_locally, run_on
from chairlift.bench.limits import shares
from chairlift.bench.ops import time_ops
from chairlift.bench.profiling import measure_profile
from chairlift.bench.quality import compare, exact_logits, native_logits
from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.config import ENGINE_OPTIONS, EngineOptions, default_model
from chairlift.graph.work import usual_dtype
from chairlift.models.model import Model, load_model
from chairlift.simulate.report import CHARTED, FIGURES, Report
from chairlift.simulate.traffic_options import TrafficOptions

log = logging.getLogger("chairlift")

SPEED = {"output_tokens_per_s": "output tokens/s"}


@dataclass
class Setup:
    name: str | None  # of the model
    given: Row  # engine options
    seed: int = 0
    repeat: int = 1

    @cached_property
    def options(self) -> EngineOptions:
        return EngineOptions.resolve(self.given)

    @cached_property
    def model(self) -> Model:
        revision = self.given.get("revision") or ENGINE_OPTIONS["revision"].from_environment()
        model = load_model(self.name or default_model(), revision=revision)
        model.require("generate")
        return model

    @property
    def unspeculative(self) -> Row:
        """Random prompts make a model repeat itself, which would flatter speculation."""
        return {"speculate": "auto" if "draft_model" in self.given else "off"} | self.given

    @property
    def precisions(self) -> list[str]:
        """Those to compare. A quantised file runs only with its own values."""
        if "weights" in self.given:
            return [self.given["weights"]]
        if usual_dtype(self.model.graph) in BLOCK_TYPES:
            return ["auto"]
        return ["bf16", *reversed(INTEGERS)]

    def compare(self, cases: Sequence[Case]) -> list[Row]:
        rows = alternate(cases, self.repeat, lambda case, _: run_locally(self.model, case))
        return [case.labels | row for case, row in zip(cases, rows, strict=True)]


def serve(
    setup: Setup,
    traffic: TrafficOptions,
    variations: Sequence[Row],
    sampling: Row,
    server: Remote | None,
) -> Report:
    """Play a workload against the local engine or a server."""
    cases = []
    for workload in traffic.workloads(setup.seed):
        for varied in variations:
            labels, options = {"workload": workload.name} | varied, setup.given | varied
            if varied.get("speculate") == "off":
                options["draft_model"] = None
            cases.append(Case(labels, workload, options, sampling, traffic.targets))

    def run(case: Case, repeat: int) -> Row:
        # Fresh tokens, or a server would find an earlier run's prompts in its cache.
        seed = secrets.randbits(32) if server else setup.seed + repeat
        case = replace(case, workload=replace(case.workload, seed=seed))
        return run_on(server, case) if server else run_locally(setup.model, case)

    measured = alternate(cases, setup.repeat, run)
    rows = [case.labels | row for case, row in zip(cases, measured, strict=True)]
    return Report(rows, list(cases[0].labels), FIGURES, CHARTED)


def chunked_prefill(setup: Setup) -> Report:
    """Compare prefill budgets under the interleaved and the continuous policy."""
    model = setup.model
    rows, record = compare_budgets(
        model.name, model.graph.vocabulary, setup.unspeculative, setup.seed, setup.repeat
    )
    shown = SPEED | {"gap_p50_ms": "decode gap p50, ms", "gap_max_ms": "longest decode gap, ms"}
    return Report(rows, ["prefill_budget", "policy"], shown, shown, record)


def limits(setup: Setup) -> Report:
    """Show this machine's bandwidth and peak, and the share of each that a model reaches."""

    def run(weights: str, repeat: int) -> Row:
        return shares(setup.model, setup.given | {"weights": weights}, setup.seed)

    measured = alternate(setup.precisions, setup.repeat, run)
    rows = [{"weights": kind} | row for kind, row in zip(setup.precisions, measured, strict=True)]
    figures = [key for key in measured[0] if key != "runs"]
    shown = {key: key.replace("_per_", "/").replace("_", " ") for key in figures}
    charted = {key: shown[key] for key in ("bandwidth_share", "peak_share")}
    return Report(rows, ["weights"], shown, charted)


def ops(setup: Setup) -> Report:
    """Show where the time of a few typical steps goes, op by op."""
    rows = time_ops(setup.model.graph, setup.options, setup.repeat, setup.seed)
    shown = {"calls": "calls", "ms": "ms", "share": "share", "tasks": "tasks a call"}
    return Report(rows, ["step", "op"], shown, {"share": "share of the step"})


def quality(setup: Setup, text: str, count: int) -> Report:
    """Compare each precision's predictions with float32's."""
    model, options = setup.model, setup.options
    tokens, rows = model.tokenizer.encode(text[: 32 * count])[:count], []
    with exact_logits(model, options, tokens) as exact:
        for kind in setup.precisions:
            rows += compare(tokens, exact, {kind: native_logits(model, options, kind)})
    charted = {"kl": "KL divergence", "top1_agreement": "top-1 agreement"}
    return Report(rows, ["weights"], {"megabytes": "MB", **charted, "tokens": "tokens"}, charted)


def profile(setup: Setup, output: Path) -> Report:
    """Measure a cost profile for simulate and plan."""
    output.touch()  # a path that cannot be written shows before the measuring
    measured = measure_profile(setup.model, setup.options, setup.seed)
    measured.save(output)
    if measured.warning:
        log.warning("%s", measured.warning)
    costs = measured.costs._asdict()
    rows = [{"cost": name, "us": 1e6 * seconds} for name, seconds in costs.items()]
    return Report(rows, ["cost"], {"us": "microseconds"}, {"us": "microseconds"})
