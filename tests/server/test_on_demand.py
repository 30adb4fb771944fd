"""Models that are loaded when they are asked for, within a limit that holds two of three."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import ollama
import pytest
from checkpoints import edited
from helpers import SAMPLES, chairlift, eventually
from hubs import mock_hub
from huggingface_hub import constants
from ollama_shapes import shapes
from servers import HI, SLOW, C, H, serving

from chairlift import LLM, SamplingParams
from chairlift.cli import main
from chairlift.config import EngineOptions
from chairlift.loading.loader import plan_load
from chairlift.models.model import load_model

A, B, D, EMBEDDER = "owner/a", "owner/b", "owner/d", "owner/embedder"
POOL = 2**22  # tokens. They are counted and never touched, and dwarf the server's own memory
GREEDY = {"prompt": "Once", "temperature": 0, "ignore_eos": True}
# A step fails when it starts a request with this seed.
BREAKING = """
open_slot = NativeBackend.open
NativeBackend.open = lambda self, new: 1 / 0 if new.params.seed == 13 else open_slot(self, new)
"""


@pytest.fixture(scope="module")
def hub(tiny, stored, tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    with pytest.MonkeyPatch.context() as patch, mock_hub(root / "cache", patch) as hub:
        for name in (A, B, D, "owner/later", "owner/pulled"):
            hub.publish(name, tiny)
        hub.publish(EMBEDDER, stored("bert-mean"))
        for name in (A, B, D, EMBEDDER):
            load_model(name)
        alien = root / "cache/models--owner--alien"
        for folder in ("refs", "snapshots"):
            (alien / folder).mkdir(parents=True)
        edited(tiny, alien / "snapshots/1", model_type="mamba")
        (alien / "refs/main").write_text("1")
        yield hub


@pytest.fixture(scope="module")
def limit(tiny):
    each = plan_load(
        load_model(tiny), EngineOptions(kv_cache_tokens=POOL), memory=2**40
    ).memory.bytes
    assert each > 2**30
    return int(2.9 * each)


@pytest.fixture(scope="module")
def running(hub, limit):
    flags = "--on-demand", "--memory-limit", limit, "--kv-cache-tokens", POOL, "--allow-pull"
    with serving(None, *flags, before=SLOW + BREAKING) as server:
        yield server


@pytest.fixture
def server(running):
    """With nothing loaded."""
    for name in loaded(running):
        running.post("/api/generate", model=name, keep_alive=0)
    eventually(lambda: not set_aside(running))
    return running


def loaded(server):
    return sorted(model["name"] for model in server.http.get("/api/ps").json()["models"])


def set_aside(server):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("chairlift:model_mem"))


def loads(server, name):
    return server.log.count(f"{name}: int")


def text_of(server, model, tokens=3, **body):
    return server.post(C, model=model, max_tokens=tokens, **GREEDY, **body)["choices"][0]["text"]


def test_the_set_up_of_home_servers_loads_and_downloads_nothing(server, hub):
    hub.requests.clear()
    client = ollama.Client(server.url, trust_env=False)
    assert server.http.head("/").status_code == 200
    assert server.http.get("/api/version").json()["version"] == "0.24.0"
    names = [model.model for model in client.list().models]
    assert names[:4] == [A, B, D, EMBEDDER] and "owner/alien" not in names
    assert names == [model.id for model in server.sdk.models.list()]
    assert client.pull(A).status == [*client.pull(A, stream=True)][-1].status == "success"
    shown = server.post("/api/show", name=f"hf.co/{A.upper()}:latest")
    assert shown["capabilities"] == ["completion", "tools"]
    assert shown["model_info"]["llama.context_length"] == 1024
    assert client.show(EMBEDDER).capabilities == ["embedding"]
    with server.http.stream("GET", "/live", params={"model": B}) as feed:
        assert json.loads(next(feed.iter_lines()))["about"] == "not loaded yet"
    assert "Llama-3.2" in server.post("/api/chat", 404, model="llama3.2", messages=HI)["error"]
    server.post(H, 404, model="owner/later", messages=HI)
    assert "chairlift rm" in server.http.delete("/api/delete").json()["error"]
    assert server.http.get("/tokenizer_info", params={"model": B}).status_code == 400
    assert (client.ps().models, hub.requests) == ([], [])


def test_replies_have_the_shapes_of_ollamas_own(server):
    found = shapes(server.http, A, EMBEDDER)
    del found["tags"]["lines"][0]["models"][0]["capabilities"]  # which later releases have
    assert found == json.loads((SAMPLES / "ollama.json").read_text())


def test_many_waiters_share_one_load_and_no_option_reloads(server, tiny):
    before = loads(server, A)
    with ThreadPoolExecutor(8) as pool:
        texts = set(pool.map(lambda _: text_of(server, A), range(8)))
    with LLM(tiny) as llm:
        params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
        assert texts == {llm.generate("Once", params)[0].text}
    options = {"num_ctx": 64, "num_thread": 7, "num_predict": 1}
    reply = server.post("/api/chat", model=A, messages=HI, options=options, stream=False)
    assert reply["load_duration"] < 1e6 and loads(server, A) == before + 1


def test_the_least_recently_used_makes_room(server, limit):
    for name in (A, B, A, D):
        text_of(server, name, 1)
    assert loaded(server) == [A, D] and set_aside(server) < limit


@pytest.mark.slow
def test_a_busy_model_is_drained_and_its_latecomers_wait(server):
    expected = text_of(server, A, 150)
    with ThreadPoolExecutor() as pool:
        streams = []
        for name in (A, B):
            streams.append(pool.submit(text_of, server, name, 150))
            eventually(
                lambda n=name: n in loaded(server) and server.metric("num_requests_running", n)
            )
        newcomer = pool.submit(text_of, server, D, 150)
        eventually(lambda: loaded(server) == [B])
        assert not streams[0].done()
        latecomer = pool.submit(text_of, server, A, 150)
        assert {each.result() for each in (*streams, newcomer, latecomer)} == {expected}


@pytest.mark.slow
def test_a_drain_is_called_off_when_nobody_waits_for_it(server):
    with ExitStack() as streams:
        for name in (A, B):
            streams.enter_context(server.connect(C, model=name, max_tokens=1000, **GREEDY))
            eventually(
                lambda n=name: n in loaded(server) and server.metric("num_requests_running", n)
            )
        before = [loads(server, name) for name in (A, B, D)]
        with server.connect(C, model=D, **GREEDY):
            eventually(lambda: len(loaded(server)) == 1)
        assert text_of(server, A) == text_of(server, B)
        assert [loads(server, name) for name in (A, B, D)] == before


def test_keep_alive_works_in_every_api(server):
    text_of(server, A, keep_alive="-1s")
    (model,) = ollama.Client(server.url, trust_env=False).ps().models
    assert model.expires_at.year > 2100
    text_of(server, A, keep_alive=0)
    assert loaded(server) == []
    server.post("/v1/embeddings", model=EMBEDDER, input="a", keep_alive="10ms")
    eventually(lambda: not loaded(server))


@pytest.mark.slow
def test_a_model_that_fails_is_loaded_again(server):
    expected = text_of(server, A)
    server.post(C, 503, model=A, seed=13, **GREEDY)
    assert text_of(server, A) == expected and server.http.get("/health").status_code == 200


@pytest.mark.slow
def test_downloads_come_and_go_while_it_runs(server, hub):
    chairlift("pull", "owner/later")
    (main_branch,) = Path(constants.HF_HUB_CACHE).glob("*--later/refs/main")
    main_branch.write_text("f" * 40)  # as when another program asks for one file of a new commit
    hub.requests.clear()
    assert text_of(server, "owner/later", keep_alive=0) and hub.requests == []
    main_branch.write_text(next(main_branch.parent.parent.glob("snapshots/*")).name)
    chairlift("rm", "owner/later", "--yes")
    hub.requests.clear()
    assert (
        "have been removed"
        in server.post(C, 503, model="owner/later", **GREEDY)["error"]["message"]
    )
    assert "owner/later" not in server.http.get("/api/tags").text and hub.requests == []


@pytest.mark.slow
def test_pull_downloads_only_names_on_the_hub(server, hub, tiny):
    client = ollama.Client(server.url, trust_env=False)
    *_, layer, last = client.pull("hf.co/owner/pulled", stream=True)
    assert layer.completed == layer.total == (tiny / "model.safetensors").stat().st_size
    assert last.status == "success" and text_of(server, "owner/pulled")
    with pytest.raises(ollama.ResponseError, match="owner/absent"):
        [*client.pull("owner/absent", stream=True)]
    hub.requests.clear()
    for name in (str(tiny), "../a/b", "--json/x", "owner/a:../../b", "llama3.2"):
        assert server.http.post("/api/pull", json={"model": name}).status_code in (400, 404)
    assert hub.requests == []


@pytest.mark.slow
def test_named_models_keep_their_options_and_leave_when_idle(hub, tiny, stored, tmp_path):
    huge = f"{shutil.copytree(tiny, tmp_path / 'huge')},name=huge,kv_cache_tokens={POOL}"
    others = huge, f"{EMBEDDER},name=all-minilm"
    flags = "--on-demand", "--unload-after", 0.5, "--memory-limit", "1G", "--truncate-embeddings"
    with serving(tiny, *flags, "--max-model-len", 99, others=others) as server:
        assert server.post("/tokenize", prompt="a")["max_model_len"] == 99
        assert "memory holds" in server.post(C, 503, model="huge", prompt="a")["error"]["message"]
        long = {"model": "all-minilm:latest", "input": "a " * 999}
        assert server.post("/api/embed", **long)["prompt_eval_count"] == 300
        assert server.post("/v1/embeddings", **long)["usage"]["prompt_tokens"] == 300
        assert "too long" in server.post("/api/embed", 400, truncate=False, **long)["error"]
        assert "--allow-pull" in server.post("/api/pull", 403, model="owner/else")["error"]
        eventually(lambda: not loaded(server))
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--allow-pull"], "go with --on-demand"),
        (["--on-demand", "--max-model-len", "9"], "describes one model"),
        (["--on-demand", "--ray", "local"], "name the models"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(flags, named, capsys):
    assert main(["serve", *flags]) == 1 and named in capsys.readouterr().err
