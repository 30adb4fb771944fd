"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folders, self.requests, self.lists = {}, [], True
        self.failing = {}  # a status for each path with this ending

    def publish(self, repository, folder, branch="main"):
        """Returns the commit."""
        commit = hashlib.sha1(f"{repository} {branch}".encode()).hexdigest()
        self.folders[repository, branch] = self.folders[repository, commit] = folder, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        for ending, status in self.server.failing.items():
            if path.endswith(ending):
                return self._reply(
                    status, b"", {"X-Error-Code": "GatedRepo"} if status == 401 else {}
                )
        found = re.fullmatch(r"(?:/api/models)?/(\w+/[\w-]+)/(?:tree|resolve)/(\w+)/?(.*)", path)
        folder, commit = self.server.folders.get(found and found.groups()[:2], (None, None))
        if not folder or not (found[3] or self.server.lists):
            return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if not found[3]:
            files = [str(file.relative_to(folder)) for file in folder.rglob("*.*")]
            entries = [{"type": "file", "path": name, "size": 0, "oid": ""} for name in files]
            return self._reply(200, json.dumps(entries).encode(), {})
        if not (folder / found[3]).exists():
            return self._reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = (folder / found[3]).read_bytes()
        etag = hashlib.sha256(content).hexdigest()
        self._reply(200, content, {"ETag": f'"{etag}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def _reply(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # a reader of headers hangs up early
            self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(cache, monkeypatch):
    """This process and its children use it, with a local cache of their own."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            yield hub
        finally:
            hub.shutdown()
