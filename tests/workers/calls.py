"""What the tests of the pool run in workers. Each takes the state first."""

import logging
import os
import re
import time
from pathlib import Path

from chairlift.errors import RequestError
from chairlift.workers.child import ask_parent


def echo(state, value=None):
    return state, value, os.getpid()


def announce(path):
    Path(f"{path}.new").write_text(str(os.getpid()))
    Path(f"{path}.new").rename(path)


def spin(state, path):
    """In one call of C, which neither a signal's handler nor a check could interrupt."""
    announce(path)
    sum(range(10**15))


def sleep(state, path):
    announce(path)
    time.sleep(1000)


def grow(state, path):
    held = []
    while True:
        held.append(b"x" * 2**20)
        time.sleep(0.001)


def crash(state, path):
    os._exit(1)


def until_removed(state, path):
    announce(path)
    while Path(path).exists():
        time.sleep(0.01)
    return "done"


def refuse(state):
    raise RequestError("no", param="messages", code="why")


def stumble(state):
    re.compile("(a secret")


def converse(state):
    logging.getLogger("chairlift").warning("%d%% heard", 100)
    return ask_parent(2, 3)
