import os
import re
import resource

import pytest
from helpers import chairlift

from chairlift import machine
from chairlift.machine import usable_cores


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return root


V1 = "sys/fs/cgroup/cpu/cpu.cfs_{}_us"
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"sys/fs/cgroup/cpu.max": "150000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({V1.format("quota"): "150000", V1.format("period"): "100000"}, 1),
        ({V1.format("quota"): "-1", V1.format("period"): "100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "300000 100000"}, 3),
        ({SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
    ],
)
def test_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert usable_cores(tree(tmp_path, files)) == cores


V2, OLD = "sys/fs/cgroup/memory.", "sys/fs/cgroup/memory/pod/memory."


@pytest.mark.parametrize(
    "files",
    [
        {V2 + "max": "1000", V2 + "current": "700", V2 + "stat": "anon 200\ninactive_file 500"},
        {V2 + "max": "max", V2 + "high": "1000", V2 + "current": "200"},
        {V2 + "max": "1000", V2 + "high": "900", V2 + "current": "100"},
        {
            "proc/self/cgroup": "4:memory:/pod/job",
            OLD + "limit_in_bytes": "1000",
            OLD + "usage_in_bytes": "990",
            OLD + "stat": "inactive_file 0\ntotal_inactive_file 700\ntotal_active_file 90",
        },
    ],
)
def test_memory_is_within_the_cgroup_limit(tmp_path, files):
    files = files | {"proc/meminfo": "MemAvailable: 8000000 kB"}
    assert machine.available_memory(tree(tmp_path, files)) == 800


def capped(*flags, **options):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
        resource.setrlimit(resource.RLIMIT_STACK, (2**23, 2**23))

    return chairlift("generate", "a", "--max-tokens", 1, *flags, preexec_fn=cap, **options).stderr


@pytest.mark.usefixtures("fitted_smol")
def test_the_pool_shrinks_to_a_cap_on_address_space(smol_folder):
    pool = re.search(r"KV pool of ([\d,]+)", capped("--model", smol_folder, "--slots", 256))
    assert 8192 < int(pool[1].replace(",", "")) < 100_000


def test_threads_that_do_not_fit_the_cap_are_refused_in_one_line(tiny):
    (line,) = capped("--model", tiny, "--threads", 1024, status=(1, 2)).splitlines()
    assert "lower threads" in line


def test_the_pool_and_the_context_shrink_to_the_memory(smol_folder, monkeypatch):
    from chairlift import LLM

    monkeypatch.setattr(machine, "available_memory", lambda: 500 * 2**20)
    with LLM(smol_folder) as llm:
        assert 1000 < llm.stats.max_model_len == llm.stats.kv_cache_tokens < 8192


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs an affinity mask")
def test_the_affinity_mask_is_followed(tiny):
    one = {min(os.sched_getaffinity(0))}
    flags = ["generate", "a", "--model", tiny, "--max-tokens", 1]
    assert "1 thread," in chairlift(*flags, preexec_fn=lambda: os.sched_setaffinity(0, one)).stderr
