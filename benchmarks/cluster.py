"""A batch job on two one-thread Ray nodes against one, and the driver's CPU time for each row.

unshare -r --net --pid --fork --kill-child --mount-proc python benchmarks/cluster.py MODEL_FOLDER
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from clusters import NODE, job, require_loopback, two_nodes
from helpers import chairlift


def run(address: str, rows: int, tokens: int) -> tuple[float, float]:
    """Rows a second, and the driver's seconds of CPU."""
    with tempfile.TemporaryDirectory() as folder:
        flags, _ = job(sys.argv[1], folder, rows, "out")
        flags += ["--ray", address, "--slots", 8, "--max-tokens", tokens]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        tally = json.loads(chairlift(*flags, "--json", status=3).stdout)
        used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return rows / tally["row_seconds"], used


if __name__ == "__main__":
    require_loopback()
    with two_nodes() as (cluster, second):
        ratios = []
        for _ in range(3):
            two, _ = run(cluster.address, 256, 16)
            cluster.remove_node(second)
            time.sleep(2)  # for Ray to notice
            one, _ = run(cluster.address, 128, 16)
            second = cluster.add_node(**NODE)
            print(f"{two:.2f} rows/s on two nodes, {one:.2f} on one", flush=True)
            ratios.append(two / one)
        (_, few), (_, many) = (run(cluster.address, rows, 1) for rows in (100, 2100))
    print(f"{median(ratios):.2f} times the speed; the driver takes {(many - few) / 2:.2f} ms a row")
