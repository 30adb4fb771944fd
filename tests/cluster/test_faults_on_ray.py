"""As a script, this runs in a network namespace with only loopback."""

import json
import os
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import clusters
import psutil
import pytest
from helpers import ROOT, chairlift, command, eventually

from chairlift.batch.tasks import Answer, Answerer, Task
from chairlift.cluster.connect import connect
from chairlift.config import EngineOptions


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("scenario", ["faulty_rows", "only_node_killed"])
def test_faults_on_ray(tiny, tmp_path, scenario):
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    script = [*clusters.ISOLATED, sys.executable, __file__, scenario, tiny, tmp_path]
    subprocess.run(script, check=True, env=os.environ | {"PYTHONPATH": paths})


class Faulty:
    rows_per_slot = 1

    def start(self, loaded, models):
        yield from ()
        return Answerer(str, self.answer, shown=str)

    def answer(self, request):
        yield from ()
        cells = {"lock": threading.Lock()} if request == "unpicklable answer" else {}
        return Answer(cells) if request != "raise" else [][0]


def faulty_rows(model, _):
    requests = ["fine", "raise", "unpicklable answer", threading.Lock(), "fine"]
    with connect("local", (model, EngineOptions(threads=1))) as [(model, options)]:
        from chairlift.cluster.batch import RayRunner

        with closing(RayRunner(model, options, [])) as runner:
            runner.begin(Faulty(), "raise")
            tasks = (Task(line, request=each) for line, each in enumerate(requests))
            errors = {task.line: answer.error for task, answer in runner.answer(tasks)}
    assert [bool(errors[line]) for line in range(5)] == [False, True, True, True, False], errors


def only_node_killed(model, folder):
    (flags, output), log = clusters.job(model, folder, 2000, "out"), Path(folder, "log")
    with (
        log.open("w") as sink,
        subprocess.Popen(command(*flags, "--ray", "local"), stderr=sink) as process,
    ):
        eventually(lambda: output.exists() and output.stat().st_size > 1000, 180)
        family = psutil.Process(process.pid).children(recursive=True)
        next(each for each in family if each.name() == "raylet").kill()
    # The engine may outlive its raylet, even for long enough to answer every row.
    written = output.read_bytes().count(b"\n")
    assert process.returncode == 1 or (process.returncode, written) == (3, 2001), log.read_text()
    assert "run the same command to resume" in log.read_text(), log.read_text()
    chairlift(*flags, status=3)
    errors = [json.loads(line)["error"] for line in output.read_text().splitlines()]
    assert list(map(bool, errors)) == [False] * 2000 + [True]


if __name__ == "__main__":
    clusters.require_loopback()
    globals()[sys.argv[1]](*sys.argv[2:])
