"""The standing comparisons of scheduling choices, as lists of cases."""

import random
from dataclasses import replace

from chairlift.bench.experiment import Case, Row
from chairlift.models.model import Model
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


def policies(options: Row, seed: int) -> list[Case]:
    """The mean output is 48 tokens throughout, and only its spread grows."""
    cases = []
    for spread in (0, 16, 32, 47):
        rng = random.Random(seed)
        offsets = [rng.randint(-spread, spread) for _ in range(8)]
        lengths = rng.sample([48 + sign * offset for offset in offsets for sign in (1, -1)], 16)
        workload = Workload("spread", [Arrival(0.0, 8, length) for length in lengths], seed)
        for policy in ("static", "continuous"):
            labels = {"spread": spread, "policy": policy}
            cases.append(Case(labels, workload, {"slots": 4, **options, "policy": policy}))
    return cases


def preemption(options: Row, seed: int) -> list[Case]:
    """Sixteen requests that need 256 tokens each, in a pool for four of them."""
    workload = synthetic(16, (96, 96), (160, 160), seed)
    tight = {"slots": 16, "kv_cache_tokens": 1024} | options
    return [
        Case({"preemption": m}, workload, tight | {"preemption": m})
        for m in ("recompute", "swap", "auto")
    ]


def without_pressure(case: Case, running: int) -> Case:
    options = case.options | {"slots": running, "kv_cache_tokens": 4096}
    return Case({"preemption": f"no pressure, {running} slots"}, case.workload, options)


def gaps(options: Row, seed: int) -> list[Case]:
    """One gap target against fixed budgets, on short prompts and on long ones."""
    traffic = {
        "short prompts": replace(synthetic(16, (100, 200), (8, 16), seed), concurrency=4),
        "long prompts": replace(synthetic(2, (2500, 2500), (160, 160), seed), concurrency=2),
    }
    gap = options.get("max_gap_ms", 100)
    settings: dict[str, Row] = {
        f"budget {n}": {"prefill_budget": n, "max_gap_ms": 0} for n in (8, 16, 32, 128)
    }
    settings[f"gap {gap:g} ms"] = {"max_gap_ms": gap}
    return [
        Case({"traffic": name, "setting": label}, workload, options | setting)
        for name, workload in traffic.items()
        for label, setting in settings.items()
    ]


def speculation(model: Model, options: Row, seed: int) -> list[Case]:
    workloads = []
    for name, text in _EDITS.items():
        rendered = model.template.render([{"role": "user", "content": text}], {})
        tokens = tuple(model.tokenizer.encode(rendered, add_special_tokens=False))
        workloads.append(
            Workload(name, [Arrival(0.0, len(tokens), 128, text=tokens)], ignore_eos=False)
        )
    modes = {"off": {"draft_model": None}, "auto": {}}
    return [
        Case(
            {"workload": each.name, "speculate": mode}, each, options | extra | {"speculate": mode}
        )
        for each in [*workloads, named("single", seed)]
        for mode, extra in modes.items()
    ]
