"""Real server processes on loopback."""

import json
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx
import openai
from helpers import eventually

C, H, R, M = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]

# Run before the command, to make steps slow enough to interrupt on any machine.
SLOW = """
import time
from chairlift.backends.native.backend import NativeBackend
run = NativeBackend.run
NativeBackend.run = lambda *arguments: time.sleep(0.01) or run(*arguments)
"""


class Server:
    def __init__(self, process, log, key):
        self.process, self._log, self.key = process, log, key

        def started():
            assert process.poll() is None, self.log
            return re.search(r"listening on http://[\w.]+:(\d+)", self.log)

        self.port = int(eventually(started, 120)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self._headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(  # plain HTTP, so it need not load certificates
            base_url=self.url, headers=self._headers, timeout=120, trust_env=False, verify=False
        )
        self.sdk_options = {"base_url": f"{self.url}/v1", "api_key": key, "max_retries": 0}

    @cached_property
    def sdk(self):
        return openai.OpenAI(**self.sdk_options)

    @property
    def log(self):
        return self._log.read_text()

    def post(self, path, status=200, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json(parse_constant=lambda name: 1 / 0)

    def events(self, path, **body):
        frames = self.http.post(path, json=body | {"stream": True}).text.split("\n\n")
        assert frames[-2:] == ["data: [DONE]", ""]
        return [json.loads(f.removeprefix("data: ")) for f in frames[:-2] if not f.startswith(":")]

    def named_events(self, path, **body):
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        frames = [
            re.fullmatch("event: (.*)\ndata: (.*)", f) for f in response.text.split("\n\n")[:-1]
        ]
        events = [json.loads(frame[2]) for frame in frames]
        assert [event["type"] for event in events] == [frame[1] for frame in frames]
        return events

    def metric(self, name, model="m"):
        line = rf'^vllm:{name}{{.*model_name="{model}".*}} (\S+)$'
        return float(re.search(line, self.http.get("/metrics").text, re.M)[1])

    def idle(self):
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(map(self.metric, names))

    def request_bytes(self, path, **body):
        content = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n"
        return f"{head}Authorization: {self._headers['Authorization']}\r\n\r\n".encode() + content

    def socket(self):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        return connection

    def connect(self, path, **body):
        """A request on a bare socket, for tests that leave or stop reading."""
        connection = self.socket()
        connection.sendall(self.request_bytes(path, **body))
        return connection


@contextmanager
def serving(model, *flags, others=(), before="", key="none", env=None, setup=None):
    script = f"{before}\nfrom chairlift.cli import main\nraise SystemExit(main())"
    named = [model, *others, "--served-model-name", "m"] if model else []
    arguments = ["serve", *named, "--port", 0, *flags]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as sink:
        process = subprocess.Popen(
            [sys.executable, "-c", script, *map(str, arguments)],
            stderr=sink,
            env=env,
            preexec_fn=setup,
        )
        try:
            yield Server(process, log, key)
        finally:
            process.kill()
            process.wait()
