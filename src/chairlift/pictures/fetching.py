"""Fetches a picture from the web, and from nowhere inside this machine's own networks."""

import ipaddress
import socket
import ssl
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPResponse
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from chairlift.errors import PictureError

MAX_FETCHED_BYTES = 20 * 2**20
MAX_FETCH_SECONDS = 5  # for one picture
MAX_REDIRECTS = 3

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_UNICAST = ipaddress.IPv6Network("2000::/3")  # the rest includes every form that wraps IPv4
_CLOUD_HOST = ipaddress.IPv4Address("168.63.129.16")  # Azure's, in public space


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address) and (ip not in _UNICAST or ip.sixtofour or ip.teredo):
        return False
    return ip.is_global and not ip.is_multicast and ip != _CLOUD_HOST


def fetch(url: str) -> bytes:
    deadline = time.monotonic() + MAX_FETCH_SECONDS
    try:
        for _ in range(MAX_REDIRECTS + 1):
            parts = urlsplit(url)
            with closing(_connect(parts, deadline)) as connection:
                target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
                headers = {"User-Agent": "chairlift", "Accept": "image/*, application/pdf"}
                connection.request("GET", quote(target, "%/?&=:@!$'()*+,;"), headers=headers)
                with connection.getresponse() as response:
                    if response.status not in _REDIRECTS:
                        return _body(response, deadline)
                    url = urljoin(url, response.headers.get("Location", ""))
    except PictureError:
        raise
    except TimeoutError:
        raise _failure(f"it took over {MAX_FETCH_SECONDS} seconds") from None
    except (OSError, HTTPException, ValueError) as error:
        raise _failure(getattr(error, "strerror", None) or "a bad URL or reply") from None
    raise _failure(f"over {MAX_REDIRECTS} redirects")


def _connect(parts: SplitResult, deadline: float) -> HTTPConnection:
    """To the very address that was checked, so that a name cannot change its answer in between."""
    if parts.scheme not in _PORTS or not (host := parts.hostname):
        raise _failure("it is not at an http or https URL")
    port = parts.port or _PORTS[parts.scheme]
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = [str(address[0]) for *_, address in found]
    if not all(map(is_public, addresses)):
        raise _failure("its address is not a public one")
    connection = HTTPConnection(host, port)
    connection.default_port = _PORTS[parts.scheme]
    connection.sock = socket.create_connection((addresses[0], port), _left(deadline))
    if parts.scheme == "https":
        context = ssl.create_default_context()
        connection.sock = context.wrap_socket(connection.sock, server_hostname=host)
    return connection


def _body(response: HTTPResponse, deadline: float) -> bytes:
    if response.status != 200:
        raise _failure(f"its host answered {response.status}")
    body = bytearray()
    while _left(deadline) and (part := response.read1(2**16)):
        body += part
        if len(body) > MAX_FETCHED_BYTES:
            raise _failure(f"it is over {MAX_FETCHED_BYTES >> 20} MiB")
    return bytes(body)


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _failure(cause: str) -> PictureError:
    return PictureError(f"could not be fetched: {cause}")
