"""Joins a Ray cluster, or starts one that keeps to this machine."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from chairlift import machine
from chairlift.checkpoint.gguf_source import locate
from chairlift.config import OFF, EngineOptions
from chairlift.errors import OptionError

Named = tuple[str, EngineOptions]


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """The variables under which Ray binds to loopback, reports nothing and probes nothing.

    Ray asks cloud metadata addresses where it is even with usage reports off, and has no setting
    for that. Its plain HTTP is therefore sent to a port of ours that refuses every connection.
    """
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # by default any other program would starve the engine
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
            "RAY_AUTH_MODE": "token",  # or other users of the machine could run code as this one
            "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray would leave one in ~/.ray
            **dict.fromkeys(("http_proxy", "HTTP_PROXY"), nowhere),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "localhost,127.0.0.1"),
        }


@contextmanager
def connect(address: str, *models: Named) -> Iterator[list[Named]]:
    """Yields the models as the nodes have to name them, from another working directory."""
    for model, options in models:
        if options.record or options.save_profile:
            raise OptionError("record and save_profile are files of one engine, so not for --ray")
        if address == "local":
            locate(model, options.revision).fetch_rest()  # here, where the user sees the progress
            if options.draft_model:
                locate(options.draft_model).fetch_rest()
    with ExitStack() as cleanup:
        settings: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if address == "local":
            os.environ.update(cleanup.enter_context(private_environment()))
            settings |= {
                "num_cpus": machine.usable_cores(),
                "num_gpus": 0,
                "include_dashboard": False,
            }
            settings["object_store_memory"] = 2**28
        try:
            import ray  # only now, since it reads those variables as it loads

            # Ray would tell the cluster our command line, with any keys and prompts in it.
            ray._private.utils.get_entrypoint_name = lambda: "chairlift"
            ray.init(address, **settings)
        except ImportError:
            raise OptionError("--ray needs Ray: install chairlift's ray extra") from None
        except (ConnectionError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise OptionError(f"there is no Ray cluster at {address}: {cause}") from None
        cleanup.callback(ray.shutdown)
        yield [_portable(*named) for named in models]


def _portable(model: str, options: EngineOptions) -> Named:
    draft = options.draft_model and absolute_name(options.draft_model)
    lora = options.lora and {name: absolute_name(path) for name, path in options.lora.items()}
    given = {name: getattr(options, name) for name in ("cache_dir", "prefix_cache_dir")}
    folders = {name: at.absolute() for name, at in given.items() if at not in (None, OFF)}
    return absolute_name(model), replace(options, draft_model=draft, lora=lora, **folders)


def absolute_name(model: str) -> str:
    if (path := Path(model)).is_file():  # if it is a link, the other splits lie beside the link
        return str(path.parent.resolve() / path.name)
    return str(path.resolve()) if path.is_dir() else model


def nodes() -> dict[str, int]:
    """The CPUs of each live node that has any."""
    import ray

    cpus = {
        node["NodeID"]: int(node["Resources"].get("CPU", 0))
        for node in ray.nodes()
        if node["Alive"]
    }
    return {node: count for node, count in cpus.items() if count}


def on_this_node(options: EngineOptions, cpus: int) -> EngineOptions:
    """Ray counts hardware threads, and may give a node fewer than its machine has."""
    if options.threads or options.backend != "native":
        return options
    return replace(options, threads=min(cpus, machine.usable_cores()))
