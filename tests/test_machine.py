import os

import pytest
from helpers import chairlift

from chairlift import machine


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
    assert machine.usable_cores(tree(tmp_path, files)) == cores


def test_memory_is_within_the_cgroup_limit(tmp_path):
    files = {
        "proc/meminfo": "MemAvailable: 8000000 kB",
        "sys/fs/cgroup/memory.max": "1000",
        "sys/fs/cgroup/memory.current": "700",
        "sys/fs/cgroup/memory.stat": "anon 200\ninactive_file 500",
    }
    assert machine.available_memory(tree(tmp_path, files)) == 800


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
