"""How many cores and how much memory this process may really use."""

import ctypes
import gc
import os
import platform
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path("/")

_MEMORY_LIMITS = ("max", "high", "limit_in_bytes")  # above `high` a process crawls


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(text: str) -> int | None:
    return int(text) if text.strip().isdigit() else None


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in v2 and v1: a limit on any of them binds."""
    mount = root / "sys/fs/cgroup"
    paths = {mount: "", mount / controller: ""}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths[mount / controller if controllers else mount] = path.strip("/")
    for base, path in paths.items():
        yield from (base / part for part in (Path(path), *Path(path).parents))


def _cpu_quotas(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "cpu"):
        words = _read(group / "cpu.max").split()
        words = words or [_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _number(words[0]), _number(words[-1])
        if quota and period:
            yield max(1, quota // period)  # a throttled thread holds up the others, so round down


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores of any speed, within the affinity mask and the cgroup quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)}
    return min([len(cores), *_cpu_quotas(root)])


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can be taken without swapping or passing a cgroup limit."""
    kib = _table(root / "proc/meminfo").get("MemAvailable")
    free = [kib * 1024 if kib else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        limits = (_number(_read(group / f"memory.{name}")) for name in _MEMORY_LIMITS)
        used = _number(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes"))
        if limit := min(filter(None, limits), default=0):
            free.append(limit - max((used or 0) - _page_cache(group), 0))
    return max(min(free), 0)


def release_memory() -> None:
    """Gives back what this process has freed. glibc would keep it for itself."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def without_collections() -> Iterator[None]:
    """Imports make many objects and no garbage, and looking for some is a tenth of a start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _page_cache(group: Path) -> int:
    """In v1, only the totals include a group's children."""
    stat = _table(group / "memory.stat")
    return sum(stat.get(f"total_{n}", stat.get(n, 0)) for n in ("active_file", "inactive_file"))


def address_space(root: Path = ROOT) -> int | None:
    """Bytes that can still be mapped, if `ulimit -v` or `ulimit -d` sets a limit."""
    status, left = _table(root / "proc/self/status"), []
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left.append(max(limit - status.get(used, 0) * 1024, 0))
    return min(left, default=None)


def thread_stack() -> int:
    """The address space that a thread takes."""
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    return 2**23 if limit == resource.RLIM_INFINITY else limit


def processor() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def has_feature(name: str) -> bool:
    return name in _cpuinfo("flags").split()


def _cpuinfo(key: str) -> str:
    lines = (line for line in _read(ROOT / "proc/cpuinfo").splitlines() if line.startswith(key))
    return next(lines, "").partition(":")[2].strip()
