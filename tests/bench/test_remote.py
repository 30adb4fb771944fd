import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from chairlift.bench.drivers import Remote


def test_the_key_does_not_follow_a_redirect(monkeypatch):
    keys = {}

    class Redirecting(BaseHTTPRequestHandler):
        def do_GET(self):
            keys[self.path] = self.headers["Authorization"]
            self.send_response(200 if self.path == "/elsewhere" else 302)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "m"}]}')

    monkeypatch.setenv("OPENAI_API_KEY", "k")
    with HTTPServer(("127.0.0.1", 0), Redirecting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert Remote(f"http://127.0.0.1:{server.server_port}").model == "m"
        finally:
            server.shutdown()
    assert keys == {"/v1/models": "Bearer k", "/elsewhere": None}
