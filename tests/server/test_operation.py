"""What an operator sets and sees: flags, variables, keys, the log, metrics and a proxy."""

import io
import json
import os
import pickle
import re
import shlex
import socket
import subprocess

import httpx
import openai
import pytest
from helpers import ROOT, eventually
from servers import HI, SLOW, C, H, M, R, serving

from chairlift.cli import main
from chairlift.server.settings import digest

ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def team(tiny):
    variables = {"NAMED_KEY": "ann:3=a, bob=b=, bob=b2", "LOG_FORMAT": "json", "MAX_NUM_SEQS": "2"}
    env = os.environ | {f"CHAIRLIFT_{name}": value for name, value in variables.items()}
    flags = ["--max-queue", 6, "--allowed-origins", '["*"]', "--root-path", "/llm/"]
    flags += ["--operator", "ann"]
    before = SLOW + "import chairlift.server.reply as r; r.PING_SECONDS = 0.1"
    with serving(tiny, *flags, "--speculate", "off", before=before, key="a", env=env) as server:
        yield server
        assert "Traceback" not in server.log


def logged(server, identity):
    def find():
        lines = map(json.loads, server.log.split("\n")[:-1])
        return next((line for line in lines if line.get("id") == identity), None)

    return eventually(find)


def counted(server, name, labels):
    found = re.search(rf"^{name}{{{labels}.*}} (\S+)$", server.http.get("/metrics").text, re.M)
    return float(found[1])


def test_a_request_is_logged_and_counted_without_its_content(team):
    before = counted(team, "chairlift:output_tokens_total", 'key="bob"')
    body = {"input": "a secret", "max_output_tokens": 3, "ignore_eos": True}
    headers = {"Authorization": "Bearer b=", "X-Request-Id": "mine"}
    response = team.http.post(R, json=body, headers=headers)
    line, prompt = logged(team, response.headers["x-request-id"]), response.json()["usage"]
    expected = {"id": "mine", "path": R, "status": 200, "key": "bob", "model": "m"}
    assert line == line | expected | {"prompt_tokens": prompt["input_tokens"], "output_tokens": 3}
    assert line["queued"] <= line["first_token"] <= line["seconds"]
    assert counted(team, "chairlift:output_tokens_total", 'key="bob"') == before + 3

    headers = {"Authorization": "Bearer b2", "X-Request-Id": "no spaces"}
    refused = team.http.post(H, json={"messages": HI, "tool_choice": "secret"}, headers=headers)
    line = logged(team, refused.headers["x-request-id"])
    assert line["id"].startswith("req_") and (line["status"], line["param"]) == (400, "tool_choice")
    assert counted(team, "chairlift:replies_total", 'key="bob",status="400"') == 1
    assert "secret" not in team.log and "/metrics" not in team.log
    for name in ("request_params_n", "request_params_max_tokens"):
        assert team.metric(f"{name}_sum") >= 1
    assert team.metric("request_max_num_generation_tokens_sum") >= 3
    assert team.metric("inter_token_latency_seconds_count") >= 2


def test_a_client_that_leaves_is_charged_for_what_it_got(team):
    with team.http.stream("POST", C, json=ENDLESS) as response:
        next(line for line in response.iter_lines() if line.startswith("data"))
    line = logged(team, response.headers["x-request-id"])
    assert line["status"] == 499 and line["prompt_tokens"] == 1 and line["output_tokens"] > 0


def test_a_client_that_leaves_during_its_prompt_is_charged_for_what_was_read(tiny):
    with serving(tiny, "--prefill-budget", 1, before=SLOW) as server:
        with server.connect(C, prompt=[5] * 1000, max_tokens=1):
            eventually(lambda: server.metric("iteration_tokens_total_sum") > 1)
        eventually(lambda: "status=499" in server.log)
        assert 0 < counted(server, "chairlift:prompt_tokens_total", "") < 1000


def test_a_full_queue_still_has_another_keys_share(team):
    eventually(team.idle)
    bob = {"Authorization": "Bearer b2"}
    with team.connect(C, **ENDLESS, n=8):
        eventually(lambda: team.metric("num_requests_waiting") == 6)
        assert team.post(M, 429, messages=HI, max_tokens=1)["error"]["type"] == "rate_limit_error"
        for n, status in ((3, 429), (2, 200)):
            body = {"prompt": "a", "max_tokens": 1, "n": n}
            assert team.http.post(C, json=body, headers=bob).status_code == status
        assert team.metric("num_requests_waiting") >= 5  # it did not wait for them


@pytest.mark.parametrize(
    ("path", "body", "ping"),
    [(R, {"input": "Hi"}, "response.in_progress"), (M, {"messages": HI, "max_tokens": 1}, "ping")],
)
def test_a_waiting_stream_is_kept_alive_in_its_apis_way(team, path, body, ping):
    eventually(team.idle)
    with team.connect(C, **ENDLESS, n=2):
        eventually(lambda: team.metric("num_requests_running") == 2)
        with team.http.stream("POST", path, json=body | {"stream": True}) as waiting:
            names = (line for line in waiting.iter_lines() if line.startswith("event: "))
            assert [next(names) for _ in range(4)][2:] == [f"event: {ping}"] * 2


def test_cors_for_every_origin_and_a_prefix_left_on_the_path(team):
    asking = {"Origin": "http://a.example", "Access-Control-Request-Method": "POST"}
    assert httpx.options(team.url + H, headers=asking, trust_env=False).status_code == 200
    paths = {"/llm": 200, "/llm/health": 200, "/llm/v1/models": 401, "/llmx/health": 401}
    for path, status in paths.items():
        assert httpx.get(team.url + path, trust_env=False).status_code == status
    assert team.post(f"/llm{M}", 400)["type"] == "error"


def test_the_live_feed_goes_by_the_models_name(team):
    assert team.http.get("/live?model=other").status_code == 404


def test_text_in_the_log_cannot_forge_a_line(server):
    server.http.get("/x%0Arequest%20status=200", headers={"X-Request-Id": 'a"=b'})
    line = r'id="a\"=b" method=GET path="/x\nrequest status=200" status=404 key=anonymous error=not'
    eventually(lambda: f"request {line}" in server.log)


PROXIED = {"Host": "a.example", "X-Forwarded-For": "192.0.2.1"}


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Host": "a.example"}, "--allowed-hosts"),
        ({"Host": "localhost.a.example:80"}, "--allowed-hosts"),
        ({"Host": "a.example", "Origin": "http://a.example"}, "--allowed-hosts"),
        ({"Origin": "http://a.example", "Content-Type": "text/plain"}, "--allowed-origins"),
        ({"Origin": "null"}, "--allowed-origins"),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, "--allowed-origins"),
        (PROXIED | {"Origin": "http://a.example"}, "--allowed-origins"),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, None),
        (PROXIED, None),
        (PROXIED | {"Origin": "https://a.example"}, None),
        ({"Origin": "https://a.example", "Sec-Fetch-Site": "same-origin"}, None),
    ],
)
def test_with_no_key_web_pages_stay_out(server, headers, flag):
    response = server.http.post("/tokenize", json={"prompt": "a"}, headers=headers)
    assert response.status_code == (403 if flag else 200) and (flag or "count") in response.text


def test_an_offer_to_upgrade_keeps_its_body(server):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"}
    assert server.http.post("/tokenize", json={"prompt": "a"}, headers=headers).json()["count"] == 1


def has_keys(settings, secrets):
    return [key.digest for key in settings.keys] == [digest(s.encode()) for s in secrets.split()]


@pytest.fixture
def started(monkeypatch):
    """What a command line would have served."""
    calls = []
    monkeypatch.setattr("chairlift.workers.pool.ForkServer", lambda module: io.StringIO())
    monkeypatch.setattr("chairlift.server.run.serve", lambda *given: calls.append(given[:2]))
    monkeypatch.setattr("chairlift.server.logs.format_log", lambda form: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def start(line, **variables):
        os.environ.update({f"CHAIRLIFT_{name}": value for name, value in variables.items()})
        return calls.pop() if main(["serve", *shlex.split(line)]) == 0 else None

    return start


@pytest.mark.parametrize(
    ("given", "origins"),
    [
        ('["*"]', ["*"]),  # the shell takes these quotes
        ("'[ \"*\" ]'", ["*"]),
        ("\"['http://a', 'http://[::1]']\"", ["http://a", "http://[::1]"]),
        ("[]", []),
        ("https://App.example:443/,http://a:8080", ["https://app.example", "http://a:8080"]),
    ],
)
def test_origins_are_taken_as_people_write_them(started, given, origins):
    _, settings = started(f"name --allowed-origins {given} --allowed-hosts [::1]")
    assert ([*settings.allowed_origins], settings.allowed_hosts) == (origins, ["[::1]"])


def test_a_command_line_of_vllms(started, caplog):
    (spec,), settings = started(
        "owner/name --dtype half --max_model_len 2K --max-num-seqs 9 --served-model-name a b "
        "--api-key k l --no-enable-prefix-caching --max-num-batched-tokens 99 --swap-space 0.5 "
        "--gpu-memory-utilization 0.9 --enforce-eager --trust-remote-code -tp 1 "
        "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser=qwen3 "
        '--enable-chunked-prefill --disable-log-requests --allowed-origins \'["x", "y"]\''
    )
    expected = {"weights": "float32", "max_model_len": 2048, "slots": 9, "prefix_cache": False}
    options = vars(spec.options)
    assert options == options | expected | {"prefill_budget": 99, "swap_space_mb": 512}
    assert (spec.model, spec.names) == ("owner/name", ["a", "b"])
    assert [key.name for key in settings.keys] == ["key-1", "key-2"] and has_keys(settings, "k l")
    assert settings.allowed_origins == ["x", "y"] and not settings.log_requests
    assert "--gpu-memory-utilization, --enforce-eager: no effect" in caplog.text


@pytest.mark.parametrize(
    ("line", "models", "keys"),
    [
        ("name --api-key k=1:2", "name", "k=1:2"),
        ("--api-key k=1:2 --model name", "name", "k=1:2"),
        ("name --api-key first second", "name", "first second"),
        ("--api-key first --api-key a/b-c", "other", "first a/b-c"),
        ("--api-key ' first\n'", "other", "first"),
        ("a,weights=int8 own/b --api-key first", "a own/b", "first"),
        ("--api-key=first own/b", "own/b", "first"),
        ("--named-key a=first b=x/y-z", "other", "first x/y-z"),
        ("--named-key a=first, b=second", "other", "first second"),
    ],
)
def test_models_and_keys_are_told_apart(started, line, models, keys):
    specs, settings = started(line, MODEL="other")
    assert [spec.model for spec in specs] == models.split()
    assert has_keys(settings, keys) and b"first" not in pickle.dumps(settings)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_off_loopback_a_server_needs_a_key_or_no_auth(started, capsys, host):
    for more in ("", "--ray local"):
        assert not started(f"--host {host} {more}") and "--no-auth" in capsys.readouterr().err
    assert started(f"--host {host} --no-auth") and started(f"--host {host} --api-key k")
    assert started(f"--host {host}", NO_AUTH="1") and not started(f"--host {host}", NO_AUTH="0")


def test_the_container_does_not_start_without_a_key(started):
    command = json.loads(re.search("^CMD (.*)", (ROOT / "Dockerfile").read_text(), re.M)[1])
    line = shlex.join(command[1:])
    assert not started(line) and started(line, API_KEY="k")[1].host == "0.0.0.0"


@pytest.mark.parametrize(
    "line",
    ["--api-key k name", "--api-key k own/a-b c", "c --api-key k own/a-b", "c --api-key k ."],
)
def test_a_model_never_becomes_a_key(started, line, capsys):
    assert not started(line) and "give the models first" in capsys.readouterr().err


def test_settings_from_the_environment(started, caplog):
    variables = {"MODEL": "name", "HOST": "::1", "PORT": "81", "API_KEY": "k", "WEIGTHS": "int8"}
    (spec,), settings = started("--port 82", **variables, MAX_NUM_SEQS="7")
    assert (spec.model, spec.options.slots, settings.host, settings.port) == (
        "name",
        7,
        "::1",
        82,
    )
    assert started("")[1].port == 81 and has_keys(settings, "k")
    assert started("", PORT="tcp://192.0.2.1:80", SERVICE_HOST="192.0.2.1")[1].port == 8000
    warned = {message for message in caplog.messages if "CHAIRLIFT" in message}
    assert warned == {"'CHAIRLIFT_WEIGTHS' has no effect: did you mean CHAIRLIFT_WEIGHTS?"}


@pytest.mark.parametrize(
    ("line", "variables", "named"),
    [
        ("", {"API_KEY": ""}, "empty"),
        ("", {"NAMED_KEY": " , "}, "empty"),
        ("", {"PORT": "http"}, "CHAIRLIFT_PORT"),
        ("--named-key hush==", {}, "NAME=KEY"),
        ("--named-key a:0=hush", {}, "weight of a"),
        ("--named-key a=hush,b=hush", {}, "twice"),
        ("--named-key a=hush,a:2=hush2", {}, "one weight"),
        ("--named-key " + ",".join(f"a=hush{i}" for i in range(1025)), {}, "1,024"),
        ("--served-model-name a b --served-model-name c d", {}, "model first"),
        ("--api-key first hush", {}, "repeat --api-key"),
        ("--api-key first own/hush", {"MODEL": "name"}, "repeat --api-key"),
        ("--named-key a=first hush", {}, "named key 2"),
        ("--api-key hush --named-key key-1=hush2", {}, "another name"),
        ("--named-key a=hush,b=hush2 --operator hush", {}, "these are: a, b"),
        ("--api-key=first hush", {}, "may be a key"),
        ("--named-key=a=first team/b=hush", {}, "may be a key"),
        ("--named-key a=first sk-a/hush", {}, "named key 2"),
        ("--operator hush", {}, "there is none"),
        ("--api-key hush --no-auth", {}, "contradicts"),
    ],
    ids=range(19),
)
def test_bad_settings_are_named_and_keys_are_not(started, capsys, line, variables, named):
    assert started(line, **variables) is None
    assert named in (said := capsys.readouterr().err) and "hush" not in said


@pytest.mark.parametrize(
    "line",
    [
        "serve name --api-key first -hush",
        "serve name --api-key first -zhush=",
        "serve name --api-key=first hush",
        "serve name --api_key=first --port 1 --apikey hush",
        "--api-key hush serve",
    ],
)
def test_a_line_that_cannot_be_parsed_is_refused_without_its_keys(capsys, line):
    with pytest.raises(SystemExit):
        main(line.split())
    assert "--help" in (said := capsys.readouterr().err) and "ush" not in said


@pytest.mark.parametrize("command", ["serve", "generate", "bench serve"])
def test_an_unknown_flag_gets_the_nearest_and_its_commands_help(capsys, command):
    with pytest.raises(SystemExit):
        main([*command.split(), "--weigths=int8"])
    assert f"did you mean --weights? (see chairlift {command} --help)" in capsys.readouterr().err


NGINX = """\
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off; client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{ listen 127.0.0.1:{port}; {manual} }}
}}"""


@pytest.mark.slow
def test_streams_pass_through_nginx_with_the_manuals_configuration(tiny, tmp_path):
    manual = re.search("```nginx\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)[1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    url, flags = f"http://127.0.0.1:{port}/llm", ["--allowed-hosts", "b.example"]
    with serving(tiny, *flags, "--speculate", "off", before=SLOW) as server:
        text = NGINX.format(port=port, manual=manual.replace(":8000", f":{server.port}"))
        (tmp_path / "nginx.conf").write_text(text)
        nginx = subprocess.Popen(
            ["/usr/sbin/nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
        )
        try:
            eventually(listening)
            client = openai.OpenAI(
                base_url=f"{url}/v1", api_key="none", default_headers={"Host": "a.example"}
            )
            ask = {"model": "m", "input": "Hi", "extra_body": {"guided_regex": "a{900}"}}
            with client.responses.stream(**ask) as stream:
                next(event for event in stream if event.type == "response.output_text.delta")
                assert server.metric("generation_tokens_total") < 900
            eventually(lambda: "status=499" in server.log)

            http = httpx.Client(base_url=url, trust_env=False)
            body = {"messages": HI, "max_tokens": 3, "stream": True, "padding": "x" * 2**22}
            own = {"Host": "b.example", "Origin": "http://b.example"}
            assert http.post(M, json=body, headers=own).text.endswith('"message_stop"}\n\n')
            assert "url: 'openapi.json'" in http.get("/docs").text
            assert http.get("/openapi.json").json()["servers"] == [{"url": "."}]
            with http.stream("GET", "/live") as feed:
                assert json.loads(next(feed.iter_lines()))["model"] == "m"
        finally:
            nginx.kill()
            nginx.wait()
