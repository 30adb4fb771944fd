"""Plays a workload for real, against an engine in this process or a server at a URL."""

import json
import os
import threading
import time
from collections.abc import Mapping
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol
from urllib.request import Request, urlopen

from chairlift.engine.engine import Engine
from chairlift.errors import OptionError, RequestError
from chairlift.loading.loaded import LoadedModel
from chairlift.messages import EngineOutput
from chairlift.request import SamplingParams
from chairlift.simulate.traffic import Traffic
from chairlift.simulate.workload import Workload

GREEDY = {"temperature": 0.0}
MAX_CONNECTIONS = 2048


class Event(NamedTuple):
    request: int
    time: float
    tokens: int = 0
    ended: bool = False
    error: str | None = None
    total: int | None = None


Submission = tuple[int, list[int], dict[str, Any]]  # a request's index, prompt and settings


class Driver(Protocol):
    vocabulary: int
    events: SimpleQueue[Event]

    def send(self, submissions: list[Submission]) -> None: ...


def play(workload: Workload, target: Driver, sampling: Mapping[str, Any] = GREEDY) -> Traffic:
    traffic, origin = Traffic(workload), time.perf_counter()

    def submission(index: int) -> Submission:
        request = workload.requests[index]
        settings = {"max_tokens": request.output, "ignore_eos": workload.ignore_eos, "seed": index}
        settings |= {"priority": request.priority} if request.priority else {}
        return index, workload.prompt(index, target.vocabulary), {**settings, **sampling}

    while not traffic.done:
        if due := traffic.due(time.perf_counter() - origin):
            target.send(list(map(submission, due)))
        wake = traffic.next_time
        try:
            timeout = None if wake is None else max(origin + wake - time.perf_counter(), 0)
            event = target.events.get(timeout=timeout)
        except Empty:
            continue
        if event.tokens:
            traffic.record_tokens(event.request, event.time - origin, event.tokens)
        if event.ended:
            traffic.ended(event.request, event.error, event.total)
    return traffic


class Local:
    """A model in an engine of its own."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded, self.engine = loaded, Engine([loaded.runner])
        self.vocabulary = loaded.inputs.model.vocabulary
        self.events: SimpleQueue[Event] = SimpleQueue()

    def send(self, submissions: list[Submission]) -> None:
        inputs, requests = self.loaded.inputs, []
        for index, prompt, settings in submissions:
            params = SamplingParams(**settings)
            try:
                requests.append(inputs.request(prompt, params, index=index, stream=True))
            except RequestError as error:
                self.events.put(Event(index, 0.0, ended=True, error=error.code or str(error)))
        self.engine.submit(requests, self._receive)

    def close(self) -> None:
        self.engine.close()

    def _receive(self, outputs: list[EngineOutput]) -> None:
        now = time.perf_counter()
        for output in outputs:
            tokens = len(output.delta.token_ids) if output.delta else 0
            error = str(output.error) if output.error else None
            self.events.put(Event(output.request.index, now, tokens, output.last, error))


class Remote:
    """Any server with OpenAI's /v1/completions. The key is read from OPENAI_API_KEY.

    It often shares the server's cores, and urllib takes half of httpx's time for a token.
    """

    def __init__(self, url: str, model: str | None = None, vocabulary: int = 32000) -> None:
        self.vocabulary = vocabulary
        self.events: SimpleQueue[Event] = SimpleQueue()
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._connections = threading.Semaphore(MAX_CONNECTIONS)
        if not url.startswith(("http://", "https://")):
            raise OptionError(f"the URL must start with http:// or https://, unlike {url}")
        try:
            with self._open("models") as response:
                self.model = model or _first_generating(json.load(response)["data"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise OptionError(f"{self._url}/models does not list a model: {error}") from None

    def send(self, submissions: list[Submission]) -> None:
        for submission in submissions:
            self._connections.acquire()
            threading.Thread(target=self._stream, args=submission, daemon=True).start()

    def _open(self, path: str, body: Any = None) -> Any:
        data = body and json.dumps(body).encode()
        request = Request(f"{self._url}/{path}", data, {"Content-Type": "application/json"})
        if key := os.environ.get("OPENAI_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        return urlopen(request, timeout=900)

    def _stream(self, index: int, prompt: list[int], settings: dict[str, Any]) -> None:
        body = {"model": self.model, "prompt": prompt, "stream": True, **settings}
        total, error = None, "the stream ended early"
        try:
            with self._open(
                "completions", body | {"stream_options": {"include_usage": True}}
            ) as lines:
                for line in (line[6:] for line in lines if line.startswith(b"data: ")):
                    if line.startswith(b"[DONE]"):
                        error = ""
                        break
                    chunk = json.loads(line)
                    if "error" in chunk:
                        raise ValueError(chunk["error"])
                    total = (chunk.get("usage") or {}).get("completion_tokens")
                    if chunk.get("choices"):
                        self.events.put(Event(index, time.perf_counter(), tokens=1))
        except Exception as failure:  # whatever a server does, its request has to end
            error = str(failure)
        self._connections.release()
        self.events.put(Event(index, 0.0, ended=True, error=error, total=total))


def _first_generating(listed: list[dict[str, Any]]) -> str:
    """Other servers state no task."""
    able = [each["id"] for each in listed if each.get("task") not in ("embed", "rerank")]
    if not able:
        raise LookupError("none of them generates")
    return able[0]
