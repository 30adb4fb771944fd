"""--fetch-images, against a host of the test's own on loopback. Nothing else is connected to."""

import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from drawings import photo, saved
from seeing import asking
from servers import H, serving

from chairlift.errors import PictureError
from chairlift.pictures import fetching
from chairlift.pictures.fetching import fetch, is_public

PNG = saved(photo(30, 20))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, rest = f"{self.path}/".split("/", 2)
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        self.send_header("Location", unquote(rest[:-1]) if kind == "to" else self.path)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(PNG)

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_which_addresses_are_public():
    """By classification alone."""
    private = """127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 169.254.169.254
    168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00::1 ff0e::1 ::ffff:127.0.0.1
    ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::1 2001:0:1::1"""
    assert [address for address in private.split() if is_public(address)] == []
    assert is_public("93.184.216.34") and is_public("2606:2800:220:1::1")


def test_a_private_address_is_never_connected_to(host):
    for name in ("127.0.0.1", "localhost", "2130706433", "127.1", "a@127.0.0.1"):
        with pytest.raises(PictureError, match="not a public one"):
            fetch(f"http://{name}:{host.server_port}/a.png")
    assert not host.asked


def test_each_redirect_is_checked_again(host, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(fetching, "is_public", lambda address: next(verdicts))
    with pytest.raises(PictureError, match="not a public one"):
        fetch(f"{host.url}/to/{host.url}/inside")
    assert len(host.asked) == 1


def test_a_fetch_has_limits(host, monkeypatch):
    monkeypatch.setattr(fetching, "is_public", lambda address: address == "127.0.0.1")
    assert fetch(f"{host.url}/to/%2Fa b.png?x=1") == PNG
    causes = {"loop": "3 redirects", "missing": "answered 404", "to/file:%2Fa": "not at an http"}
    for path, cause in causes.items():
        with pytest.raises(PictureError, match=cause):
            fetch(f"{host.url}/{path}")
    monkeypatch.setattr(fetching, "MAX_FETCHED_BYTES", len(PNG) - 1)
    with pytest.raises(PictureError, match="it is over"):
        fetch(host.url)
    monkeypatch.setattr(fetching, "MAX_FETCH_SECONDS", 0.05)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(PictureError, match="took"),
    ):
        fetch(f"http://127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "cause"), [("--fetch-images", "not a public"), ("", "--fetch")])
def test_a_server_fetches_only_with_the_flag_and_never_from_loopback(stored, host, flag, cause):
    part = {"type": "image_url", "image_url": {"url": f"{host.url}/a.png"}}
    with serving(stored("smolvlm"), *flag.split()) as server:
        assert cause in server.post(H, 400, messages=asking(part))["error"]["message"]
    assert not host.asked
