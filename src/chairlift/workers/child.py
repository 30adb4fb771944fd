"""The fork server, and the workers that it forks."""

import fcntl
import gc
import logging
import os
import pickle
import signal
import socket
import sys
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from chairlift import machine
from chairlift.errors import ChairliftError, WorkerError, log_unforeseen
from chairlift.workers.channel import CHANGE, Channel

_NICENESS = 10  # the engine comes first: on a busy core a worker gets a tenth of the time
_PICKLED_DEPTH = 20_000  # pickle follows a schema's references by recursion

_parent: Channel


def ask_parent(*question: Any) -> Any:
    """In a worker, calls the `answer` that was given to `WorkerPool.run`."""
    _parent.send("ask", question)
    return _parent.receive()[1]


def serve_forks(control_descriptor: str, module: str) -> None:
    """Reads the state from stdin. Then each socket that comes by `control` is an order."""
    # A terminal or systemd may signal every process, and the parent still needs us to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no worker stays as a zombie
    control = socket.socket(fileno=int(control_descriptor))
    with machine.without_collections():
        import_module(module)
    try:
        state = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the parent has ended first
        return
    _end_with_parent()
    gc.freeze()  # or a collection in a worker would copy every page that it shares
    while (message := socket.recv_fds(control, 1, 1))[1]:
        order, (descriptor,), *_ = message
        with closing(Channel(socket.socket(fileno=descriptor))) as channel, suppress(OSError):
            if order == CHANGE:
                state = _changed(channel, state)
                machine.release_memory()
            elif os.fork() == 0:
                control.close()
                _work(channel, state)
    os.killpg(0, signal.SIGKILL)


def _changed(parent: Channel, state: Any) -> Any:
    """An unforeseen error ends the fork server, and the parent starts another."""
    _, (function, arguments) = parent.receive()
    with suppress(ChairliftError):  # the parent meets it too, and keeps its state
        state = function(state, *arguments)
    parent.send("value", True)
    return state


def _end_with_parent() -> None:
    """On Linux this holds even if the fork server is killed first, and whatever a worker is doing.

    When the parent's end of stdin closes, the kernel sends SIGIO to our process group.
    """
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


def _work(parent: Channel, state: Any) -> NoReturn:
    global _parent
    _parent = parent
    try:
        os.nice(_NICENESS)
        with suppress(OSError):  # if the machine runs out of memory, Linux takes a worker first
            Path("/proc/self/oom_score_adj").write_text("1000")
        logging.getLogger().addHandler(_ToParent())
        parent.send("value", os.getpid())
        while True:
            _answer_one(parent, state)
    finally:
        os._exit(0)


def _answer_one(parent: Channel, state: Any) -> None:
    _, (function, arguments) = parent.receive()
    usual_depth = sys.getrecursionlimit()
    try:
        value = function(state, *arguments)
        sys.setrecursionlimit(_PICKLED_DEPTH)
        parent.send("value", value)
    except ChairliftError as error:
        parent.send("error", error)
    except Exception as error:
        parent.send("error", WorkerError(f"preparation met an unexpected {log_unforeseen(error)}"))
    sys.setrecursionlimit(usual_depth)


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _parent.send("log", (record.levelno, record.getMessage()))
