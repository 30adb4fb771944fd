"""Keeps Ray Serve on loopback, where the rest of its cluster is."""

from ipaddress import ip_address

import psutil
import ray
from ray.serve._private import replica

from chairlift.errors import OptionError


def bind_replica_to_loopback() -> None:
    """For a replica's constructor.

    Ray then opens a service that unpickles requests, on every address and with no setting for it.
    """
    node = ray.util.get_node_ip_address()
    if _is_loopback(node) and (add_port := getattr(replica, "add_port_to_grpc_server", None)):
        address = f"[{node}]:0" if ":" in node else f"{node}:0"
        vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, address)


def require_loopback(but_for_port: int) -> None:
    """Another version of Ray may open other ports, so the processes that we started are asked."""
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        try:
            listeners = [
                each.laddr for each in process.net_connections() if each.status == "LISTEN"
            ]
        except psutil.NoSuchProcess:
            continue
        for host, port in listeners:
            if port != but_for_port and not _is_loopback(host):
                raise OptionError(
                    f"--ray local has to stay on loopback, but with Ray {ray.__version__} it "
                    f"listens on {host}, port {port}: serve without --ray, or start a cluster"
                )


def _is_loopback(host: str) -> bool:
    return ip_address(host.removeprefix("::ffff:")).is_loopback
