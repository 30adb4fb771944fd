"""Whatever becomes of a worker, one call fails and no other, and no process is left behind."""

import operator
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import calls
import psutil
import pytest
from helpers import eventually

from chairlift.errors import RequestError, WorkerError
from chairlift.workers import pool as limits
from chairlift.workers.pool import OverLimit, WorkerPool


@pytest.fixture(scope="module")
def pool():
    with closing(WorkerPool("calls")) as pool:
        pool.start("state")
        yield pool


def announced(path):
    eventually(path.exists)
    return psutil.Process(int(path.read_text()))


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_calls_one_after_another_share_one_worker(pool):
    large = list(range(300_000))
    (state, value, pid), (*_, again) = pool.run(calls.echo, large), pool.run(calls.echo)
    assert (state, value) == ("state", large) and pid == again != os.getpid()


def test_a_change_of_the_state_reaches_every_later_call():
    with closing(WorkerPool("calls")) as pool:
        pool.start("a")
        pool.change(operator.add, "b")
        with pytest.raises(TypeError):  # which also ends the fork server
            pool.change(operator.add, 1)
        pool.change(operator.add, "c")
        assert pool.run(calls.echo)[0] == pool.state == "abc"


def test_errors_logs_and_questions_reach_the_parent(pool, caplog):
    with pytest.raises(RequestError, match="no") as refused:
        pool.run(calls.refuse)
    assert (refused.value.param, refused.value.code) == ("messages", "why")
    with pytest.raises(WorkerError, match="unexpected") as stumbled:
        pool.run(calls.stumble)
    assert "secret" not in str(stumbled.value) and "in stumble" in caplog.text
    assert pool.run(calls.converse, answer=operator.add) == 5
    assert "100% heard" in caplog.text


@pytest.mark.parametrize(
    ("call", "sent", "error", "words"),
    [
        (calls.spin, None, OverLimit, "over 0.3 seconds"),
        (calls.sleep, None, OverLimit, "over 0.3 seconds"),
        (calls.spin, signal.SIGSTOP, OverLimit, "over 0.3 seconds"),
        (calls.grow, None, OverLimit, "over 32 MiB"),
        (calls.sleep, signal.SIGKILL, WorkerError, "killed"),
        (calls.crash, None, WorkerError, "crashed"),
    ],
)
def test_a_lost_worker_fails_its_own_call(pool, monkeypatch, tmp_path, call, sent, error, words):
    monkeypatch.setattr(limits, "MAX_MEMORY", 2**25)
    if "seconds" in words:
        monkeypatch.setattr(limits, "MAX_SECONDS", 0.3)
    with ThreadPoolExecutor() as threads:
        failing = threads.submit(pool.run, call, tmp_path / "pid")
        if sent:
            announced(tmp_path / "pid").send_signal(sent)
        while not failing.done():
            assert pool.run(calls.echo, 7)[1] == 7
            time.sleep(0.05)
    with pytest.raises(error, match=words):
        failing.result()
    assert pool.run(calls.echo, 7)[1] == 7


def test_a_worker_that_nobody_waits_for_is_killed(pool, tmp_path):
    abandoned = threading.Event()
    with ThreadPoolExecutor() as threads:
        left = threads.submit(pool.run, calls.spin, tmp_path / "pid", abandoned=abandoned)
        worker = announced(tmp_path / "pid")
        abandoned.set()
    assert "nobody waits" in str(left.exception())
    eventually(lambda: is_gone(worker))
    with pytest.raises(WorkerError, match="nobody waits"):
        pool.run(calls.echo, abandoned=abandoned)


def test_a_call_ends_well_when_no_descriptor_is_free(pool):
    pool.run(calls.echo)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limit[1]))
    try:
        _, value, _ = pool.run(calls.echo, 7)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
    assert value == 7


def test_losing_idle_workers_and_the_fork_server_fails_nothing(pool, tmp_path):
    fork_server = psutil.Process(pool.run(calls.echo)[2]).parent()
    with ThreadPoolExecutor() as threads:
        under_way = threads.submit(pool.run, calls.until_removed, tmp_path / "pid")
        announced(tmp_path / "pid")
        idle = psutil.Process(pool.run(calls.echo)[2])
        for process in (idle, fork_server):
            process.kill()
            eventually(lambda process=process: is_gone(process))
        assert pool.run(calls.echo)[0] == "state"
        (tmp_path / "pid").unlink()
        assert under_way.result() == "done"


def test_a_fork_server_that_hangs_is_replaced(monkeypatch):
    with closing(WorkerPool("calls")) as pool:
        pool.start("state")
        worker = psutil.Process(pool.run(calls.echo)[2])
        worker.parent().suspend()
        worker.kill()
        eventually(lambda: is_gone(worker))
        with monkeypatch.context() as patch, pytest.raises(WorkerError, match="hung"):
            patch.setattr("chairlift.workers.fork_server.START_SECONDS", 0.1)
            pool.run(calls.echo)
        assert pool.run(calls.echo)[0] == "state"


# It has no main guard.
SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
import calls
from chairlift.workers.pool import WorkerPool
print("once", flush=True)
pool = WorkerPool("calls")
pool.start(None)
pool.run(calls.spin, sys.argv[2])
"""


@pytest.mark.parametrize("fork_server_first", [False, True])
def test_no_process_outlives_a_parent_that_is_killed(tmp_path, fork_server_first):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, script, Path(calls.__file__).parent, tmp_path / "pid"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as parent:
        try:
            worker = announced(tmp_path / "pid")
            fork_server = worker.parent()
            if fork_server_first:
                fork_server.kill()
                eventually(lambda: is_gone(fork_server))
        finally:
            parent.kill()
        eventually(lambda: is_gone(worker) and is_gone(fork_server))
        assert parent.stdout.read() == b"once\n"
