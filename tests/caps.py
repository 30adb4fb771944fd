"""Caps on memory and processor time, for a process that a test starts and for its own."""

import resource
from contextlib import contextmanager

import psutil


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120,) * 2)
    resource.setrlimit(resource.RLIMIT_STACK, (2**20,) * 2)  # threads' stacks count as data


@contextmanager
def memory_cap(mebibytes):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = getattr(psutil.Process().memory_info(), "data", None)
    if used:  # only Linux tells
        resource.setrlimit(resource.RLIMIT_DATA, (used + (mebibytes << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
