"""The parts of `chairlift bench` that compare scheduling choices."""

import random
from dataclasses import replace

from chairlift.bench.experiment import Case, Row
from chairlift.bench.parts import SPEED, Setup
from chairlift.simulate.report import Report
from chairlift.simulate.workload import Arrival, Workload, named, synthetic

_DRAFT = """\
def load_orders(path, minimum_total):
    orders = []
    with open(path, encoding="utf-8") as handle:
        for line in handle:
            customer, product, quantity, price = line.strip().split(",")
            total = int(quantity) * float(price)
            if total >= minimum_total:
                orders.append({"customer": customer, "product": product, "total": total})
    orders.sort(key=lambda order: order["total"], reverse=True)
    return orders
"""
_EDITS = {
    "quote": f"Repeat this code exactly.\n\n```python\n{_DRAFT}```",
    "edit": f"Rewrite this code with the function renamed to read_sales.\n\n```python\n{_DRAFT}```",
}


def policies(setup: Setup) -> Report:
    """Compare static with continuous batching as output lengths spread."""
    cases, options = [], {"slots": 4} | setup.unspeculative
    for spread in (0, 16, 32, 47):  # around a mean of 48 tokens
        rng = random.Random(setup.seed)
        offsets = [rng.randint(-spread, spread) for _ in range(8)]
        lengths = rng.sample([48 + sign * offset for offset in offsets for sign in (1, -1)], 16)
        workload = Workload("spread", [Arrival(0.0, 8, length) for length in lengths], setup.seed)
        for policy in ("static", "continuous"):
            labels = {"spread": spread, "policy": policy}
            cases.append(Case(labels, workload, options | {"policy": policy}))
    shown = SPEED | {"slot_utilization": "slot utilisation"}
    return Report(setup.compare(cases), ["spread", "policy"], shown, shown)


def preemption(setup: Setup) -> Report:
    """Compare swapping with recomputing, in a pool of a quarter of the demand."""
    workload = synthetic(16, (96, 96), (160, 160), setup.seed)
    tight = {"slots": 16, "kv_cache_tokens": 1024} | setup.unspeculative
    methods = [{"preemption": method} for method in ("recompute", "swap", "auto")]
    rows = setup.compare([Case(method, workload, tight | method) for method in methods])
    running = round(rows[-1]["slot_utilization"] * tight["slots"])
    roomy = tight | {"preemption": "auto", "slots": running, "kv_cache_tokens": 4096}
    rows += setup.compare([Case({"preemption": f"no pressure, {running} slots"}, workload, roomy)])
    shown = SPEED | {"recomputed_tokens": "tokens recomputed", "swapped_mb": "MB moved"}
    return Report(rows, ["preemption"], shown | {"preemptions": "preemptions"}, shown)


def gaps(setup: Setup) -> Report:
    """Compare a gap target with fixed prefill budgets."""
    options, seed = setup.unspeculative, setup.seed
    traffic = {
        "short prompts": replace(synthetic(16, (100, 200), (8, 16), seed), concurrency=4),
        "long prompts": replace(synthetic(2, (2500, 2500), (160, 160), seed), concurrency=2),
    }
    gap = options.get("max_gap_ms", 100)
    settings = {f"budget {n}": {"prefill_budget": n, "max_gap_ms": 0} for n in (8, 16, 32, 128)}
    settings[f"gap {gap:g} ms"] = {"max_gap_ms": gap}
    cases = [
        Case({"traffic": name, "setting": label}, workload, options | setting)
        for name, workload in traffic.items()
        for label, setting in settings.items()
    ]
    charted = {
        "input_tokens_per_s": "input tokens/s",
        "first_token_p95_ms": "first token p95, ms",
        "gap_p99_ms": "gap p99, ms",
    }
    shown = {"requests_per_s": "requests/s", **charted, "cost_model_error": "cost model error"}
    return Report(setup.compare(cases), ["traffic", "setting"], shown, charted)


def speculation(setup: Setup) -> Report:
    """Compare one stream with and without speculation."""
    model, workloads = setup.model, []
    for name, text in _EDITS.items():
        rendered = model.template.render([{"role": "user", "content": text}], {})
        tokens = tuple(model.tokenizer.encode(rendered, add_special_tokens=False))
        request = Arrival(0.0, len(tokens), 128, text=tokens)
        workloads.append(Workload(name, [request], ignore_eos=False))
    modes: list[Row] = [{"speculate": "off", "draft_model": None}, {"speculate": "auto"}]
    cases = [
        Case({"workload": each.name, "speculate": mode["speculate"]}, each, setup.given | mode)
        for each in [*workloads, named("single", setup.seed)]
        for mode in modes
    ]
    shown = SPEED | {"steps": "steps", "accepted_tokens": "guesses accepted"}
    return Report(setup.compare(cases), ["workload", "speculate"], shown, SPEED)
