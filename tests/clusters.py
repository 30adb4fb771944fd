"""Scenarios on real Ray clusters. Run as a script, in a network namespace with only loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from guesses import SECRET, cached_tokens, guessed
from helpers import chairlift, command, eventually

from chairlift import LLM, OptionError
from chairlift.cluster.connect import private_environment

ANN = {"x-api-key": "k"}
# With a process namespace too, nothing of Ray's can outlive the test.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
NODE = {"num_cpus": 1, "object_store_memory": 2**27}


def require_loopback():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    routes = subprocess.check_output(["ip", "-o", "address"], text=True).splitlines()
    assert {line.split()[1] for line in routes} == {"lo"}, socket.if_nameindex()


@contextmanager
def two_nodes():
    with private_environment() as variables:
        os.environ.update(variables)
        from ray.cluster_utils import Cluster

        cluster = Cluster(True, head_node_args=NODE | {"include_dashboard": False})
        try:
            yield cluster, cluster.add_node(**NODE)
        finally:
            cluster.shutdown()


def entrypoints(cluster):
    from ray._raylet import GcsClient

    jobs = GcsClient(address=cluster.address).get_all_job_info(timeout=30)
    return [job.entrypoint for job in jobs.values()]


def job(model, folder, rows, name):
    source, output = Path(folder, "in.csv"), Path(folder, f"{name}.jsonl")
    source.write_text("id,text\n" + "".join(f"{i},row {i}\n" for i in range(rows)) + "0,\n")
    flags = ["--prompt", "{text}", "--max-tokens", 60, "--ignore-eos", "--model", model]
    return ["batch", source, "-o", output, *flags], output


def local(model, folder):
    (alone, expected), (flags, output) = (job(model, folder, 100, name) for name in "ab")
    chairlift(*alone, status=3)
    chairlift(*flags, "--ray", "local", status=3)
    assert output.read_bytes() == expected.read_bytes()


def served_locally(model, folder):
    """It listens on loopback alone, its clients are kept apart, and no key is left anywhere."""
    log, home = Path(folder, "log"), Path(folder, "home")
    home.mkdir()
    with tempfile.TemporaryDirectory() as files, log.open("w") as sink:  # short, for Ray's sockets
        keys = ["--named-key", "ann=hush-1", "--api-key", "hush-2", "hush-3", "--operator", "ann"]
        env = os.environ | {"HOME": str(home), "RAY_TMPDIR": files}
        flags = ["serve", model, "--ray", "local", *keys]
        process = subprocess.Popen(command(*flags), stderr=sink, env=env)
        try:
            eventually(lambda: "listening" in log.read_text() or process.poll() is not None, 180)
            assert process.poll() is None, log.read_text()
            sockets = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN"]
            assert len(sockets) > 1 and all("127.0.0.1" in each.ip for each in sockets), sockets

            http = httpx.Client(base_url="http://127.0.0.1:8000", timeout=60)
            assert [cached_tokens(http, "hush-2", SECRET) for _ in range(2)] == [0, 64]
            assert guessed(http, "hush-3") == []
            for key, status in (("", 401), ("hush-2", 403), ("hush-1", 200)):
                assert http.get("/metrics", headers={"x-api-key": key}).status_code == status
            with http.stream("GET", "/live", headers={"x-api-key": "hush-3"}) as feed:
                assert json.loads(next(feed.iter_lines()))["kv_usage"] is None
            process.terminate()
            assert process.wait(90) == 0, log.read_text()
        finally:
            process.kill()
        written = [path for path in (log, *Path(files).rglob("*")) if path.is_file()]
        assert not [path for path in written if b"hush-" in path.read_bytes()]
    assert not (home / ".ray" / "auth_token").exists()


def exposed(*_):
    """What a Ray that listens on every address all the same would meet."""
    from chairlift.cluster import loopback

    with socket.create_server(("0.0.0.0", 0)) as listener:
        loopback.require_loopback(but_for_port=listener.getsockname()[1])
        with pytest.raises(OptionError, match=r"listens on 0\.0\.0\.0"):
            loopback.require_loopback(but_for_port=8000)


def node_killed(model, folder):
    (alone, expected), (flags, output) = (job(model, folder, 2000, name) for name in "ab")
    chairlift(*alone, status=3)
    log = Path(folder, "log")
    with two_nodes() as (cluster, second), log.open("w") as sink:
        with subprocess.Popen(command(*flags, "--ray", cluster.address), stderr=sink) as process:
            eventually(lambda: log.read_text().count("is ready") == 2 and output.exists(), 120)
            size = output.stat().st_size
            eventually(lambda: output.stat().st_size > size + 20_000)
            cluster.remove_node(second, allow_graceful=False)
        assert process.returncode == 3 and "is lost" in log.read_text(), log.read_text()
    assert output.read_bytes() == expected.read_bytes()


def replicas(model, folder, embedder):
    log, url = Path(folder, "log"), "http://127.0.0.1:8000"
    with two_nodes() as (cluster, _), log.open("w") as sink:
        flags = [
            "serve",
            model,
            f"{embedder},name=e",
            "--ray",
            cluster.address,
            "--served-model-name",
            "m",
            "--speculate",
            "off",
            "--named-key",
            "ann=k",
        ]
        process = subprocess.Popen(command(*flags), stderr=sink)
        try:
            eventually(lambda: "listening" in log.read_text() or process.poll() is not None, 180)
            assert process.poll() is None, log.read_text()
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=5)
            ask = {
                "model": "m",
                "messages": [{"role": "user", "content": "Hi"}],
                "seed": 0,
                "max_tokens": 40,
            }

            def streamed():
                chunks = client.chat.completions.create(**ask, stream=True)
                return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

            expected = client.chat.completions.create(**ask).choices[0].message.content
            assert streamed() == expected

            with LLM(embedder) as llm:
                vectors = llm.embed(["a cab", "j"]).tolist()
            for _ in range(6):  # on either replica, and with no model named
                reply = client.embeddings.create(model="", input=["a cab", "j"])
                assert (reply.model, [item.embedding for item in reply.data]) == ("e", vectors)

            said = {"model": "m", "max_output_tokens": 40, "extra_body": {"seed": 0}}
            first = client.responses.create(input="Hi", **said)
            assert first.output_text == expected
            for _ in range(12):  # some of them reach the other replica
                client.responses.create(input="And?", previous_response_id=first.id, **said)
            refused = httpx.post(f"{url}/v1/messages", json=ask, headers={"x-request-id": "mine"})
            assert (refused.status_code, refused.json()["type"]) == (401, "error")
            assert set(refused.headers.get_list("x-request-id")) == {"mine"}
            message = httpx.post(f"{url}/v1/messages", json=ask, headers={"x-api-key": "k"}).json()
            assert message["content"][0]["text"] == expected
            eventually(lambda: "path=/v1/messages status=200 key=ann" in log.read_text())

            with httpx.stream("GET", f"{url}/live", headers={"x-api-key": "k"}) as feed:
                assert json.loads(next(feed.iter_lines()))["model"] == "m"

            body = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": True}
            with httpx.stream(
                "POST", f"{url}/v1/completions", json=body, headers={"x-api-key": "k"}
            ) as response:
                next(response.iter_lines())
            aborted = re.compile(r'finished_reason="abort",model_name="m",replica="\w+"} 1.0')
            eventually(lambda: aborted.search(httpx.get(f"{url}/metrics", headers=ANN).text))

            assert entrypoints(cluster) == ["chairlift"]  # and not a command line with a key

            family = psutil.Process().children(recursive=True)
            victim = next(p for p in family if "ServeReplica" in " ".join(p.cmdline()))
            victim.kill()
            assert [streamed() for _ in range(20)] == [expected] * 20
            process.terminate()
            assert process.wait(90) == 0, log.read_text()
        finally:
            process.kill()


if __name__ == "__main__":
    require_loopback()
    globals()[sys.argv[1]](*sys.argv[2:])
