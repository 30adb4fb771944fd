"""How one plan's time grows with the slots, when it has to admit a request into each.

python benchmarks/planning.py
"""

import argparse
import time
from pathlib import Path

from tables import report

from chairlift.bench.experiment import alternate
from chairlift.config import BLOCK, EngineOptions
from chairlift.loading.sizing import Size
from chairlift.scheduling.cost import Costs, KnownCosts
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Structure


def one_plan(slots: int, repeat: int) -> dict:
    options = EngineOptions(slots=slots, max_gap_ms=1e8)
    cost = KnownCosts(Costs(*[1e-6] * len(Costs._fields)), Structure())
    scheduler = Scheduler(options, Size(4 * slots, 4 * BLOCK).cache(options), cost)
    for index in range(slots):
        scheduler.add(Sequence([index] * 40, limit=80))
    began = time.perf_counter()
    scheduler.admit(0.0)
    scheduler.plan()
    return {"slots": len(scheduler.running), "ms": 1000 * (time.perf_counter() - began)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    report(alternate([400, 4000], 9, one_plan), parser.parse_args().out)
