"""Replicas of the server behind one URL, as a Ray Serve application."""

import logging
import signal
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from chairlift.cluster.connect import nodes, on_this_node
from chairlift.cluster.loopback import bind_replica_to_loopback, require_loopback
from chairlift.errors import EngineError, OptionError
from chairlift.protocol.history import LocalStore
from chairlift.server import logs
from chairlift.server.app import create_app
from chairlift.server.run import announce, prepare_process
from chairlift.server.service import Service
from chairlift.server.settings import ModelSpec, Settings

log = logging.getLogger("chairlift")

_UNREAD_LINES = 2**16
_POLL_SECONDS = 0.25
_CHECK_SECONDS = 2


class Hub(LocalStore):
    """The actor that replicas share: stored responses, and their log on its way to the command."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[dict[str, Any]] = deque(maxlen=_UNREAD_LINES)

    def report(self, fields: dict[str, Any]) -> None:
        self._lines.append(fields)

    def reports(self) -> list[dict[str, Any]]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


class _HubStore:
    """Used off the event loop, since it waits."""

    def __init__(self, hub: Any) -> None:
        self._hub = hub

    def put(self, owner: str, name: str, text: str) -> None:
        with suppress(RayError):  # the answer is still good, and a later request will be told
            ray.get(self._hub.put.remote(owner, name, text))

    def get(self, owner: str, name: str) -> str | None:
        return self._reply(self._hub.get.remote(owner, name))

    def delete(self, owner: str, name: str) -> None:
        self._reply(self._hub.delete.remote(owner, name))

    def _reply(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except RayError:
            raise EngineError("the stored responses cannot be reached") from None


class Replica:
    def __init__(self, specs: Sequence[ModelSpec], settings: Settings, cpus: int, hub: Any) -> None:
        specs = [spec._replace(options=on_this_node(spec.options, cpus)) for spec in specs]
        bind_replica_to_loopback()
        name = serve.get_replica_context().replica_id.unique_id
        self._service = Service(specs, settings, _HubStore(hub), name)
        self._report = hub.report.remote
        prepare_process()

    def __serve_build_asgi_app__(self) -> Any:
        return create_app(self._service, self._report)

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        self._service.tick(_CHECK_SECONDS)
        if fault := self._service.fault():
            raise RuntimeError(str(fault))


def serve_replicas(
    specs: Sequence[ModelSpec], settings: Settings, replicas: int | None, local: bool
) -> None:
    """One replica a node, or `replicas` that share the nodes' CPUs evenly."""
    sizes, threads = list(nodes().values()), specs[0].options.threads
    replicas = replicas or len(sizes)
    shares = range(threads or max(sizes, default=0), (threads or 1) - 1, -1)
    cpus = next((n for n in shares if sum(size // n for size in sizes) >= max(replicas, 1)), 0)
    if not cpus:
        raise OptionError(f"the cluster's {sum(sizes)} CPUs are too few for {replicas} replicas")
    deployment: Any = serve.deployment(
        name="chairlift",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus},
        # More than its queue ever holds, so that 429 is ours to give.
        max_ongoing_requests=2 * sum(s.options.slots + settings.max_queue for s in specs) + 64,
        graceful_shutdown_timeout_s=settings.grace_period,
        health_check_period_s=_CHECK_SECONDS,
        logging_config={"enable_access_log": False},
    )(serve.ingress()(Replica))
    http = {
        "host": settings.host,
        "port": settings.port,
        "keep_alive_timeout_s": int(settings.keep_alive),
    }
    stop = threading.Event()
    hub = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=1)(Hub).remote()
    try:
        serve.start(http_options=http)
        serve.run(deployment.bind(specs, settings, cpus, hub), name="chairlift")
    except (RuntimeError, RayError) as error:
        serve.delete("chairlift")
        raise EngineError(
            f"Ray Serve did not start: {str(error).strip().splitlines()[-1]}"
        ) from None
    if local:
        require_loopback(but_for_port=settings.port)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    log.info("%d replicas with %d CPUs each", replicas, cpus)
    announce(settings.host, settings.port)
    while not stop.wait(_POLL_SECONDS):
        _relay_log(hub)
    serve.delete("chairlift")
    _relay_log(hub)


def _relay_log(hub: Any) -> None:
    with suppress(RayError):  # its node is lost, and Ray is starting it on another
        for fields in ray.get(hub.reports.remote(), timeout=5):
            logs.report(fields)
