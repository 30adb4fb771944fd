"""Replicas of the server behind one URL, as a Ray Serve application."""

import logging
import signal
import threading
from typing import Any

from ray import serve

from chairlift.cluster.connect import nodes, on_this_node
from chairlift.config import EngineOptions
from chairlift.errors import EngineError, OptionError
from chairlift.server.app import create_app
from chairlift.server.run import announce, prepare_process
from chairlift.server.service import Service
from chairlift.server.settings import Settings

log = logging.getLogger("chairlift")


class Replica:
    def __init__(self, model: str, options: EngineOptions, settings: Settings, cpus: int) -> None:
        self._service = Service(model, on_this_node(options, cpus), settings)
        prepare_process()

    def __serve_build_asgi_app__(self) -> Any:
        return create_app(self._service)

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        self._service.tick()
        if fault := self._service.fault():
            raise RuntimeError(str(fault))


def serve_replicas(
    model: str, options: EngineOptions, settings: Settings, replicas: int | None
) -> None:
    """One replica a node, or `replicas` that share the nodes' CPUs evenly."""
    sizes = list(nodes().values())
    replicas = replicas or len(sizes)
    shares = range(options.threads or max(sizes, default=0), (options.threads or 1) - 1, -1)
    cpus = next((n for n in shares if sum(size // n for size in sizes) >= max(replicas, 1)), 0)
    if not cpus:
        raise OptionError(f"the cluster's {sum(sizes)} CPUs are too few for {replicas} replicas")
    deployment: Any = serve.deployment(
        name="chairlift",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus},
        max_ongoing_requests=options.slots + settings.max_queue + 64,  # so that 429 is ours to give
        graceful_shutdown_timeout_s=settings.grace_period,
        health_check_period_s=2,
        logging_config={"enable_access_log": False},
    )(serve.ingress()(Replica))
    http = {
        "host": settings.host,
        "port": settings.port,
        "keep_alive_timeout_s": int(settings.keep_alive),
    }
    stop = threading.Event()
    try:
        serve.start(http_options=http)
        serve.run(deployment.bind(model, options, settings, cpus), name="chairlift")
    except RuntimeError as error:
        serve.delete("chairlift")
        raise EngineError(
            f"Ray Serve did not start: {str(error).strip().splitlines()[-1]}"
        ) from None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    log.info("%d replicas with %d CPUs each", replicas, cpus)
    announce(settings, settings.host, settings.port)
    stop.wait()
    serve.delete("chairlift")
