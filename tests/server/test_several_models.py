"""A chat model, an embedder and a reranker in one server, used through real clients."""

import json
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import pytest
from apis import Api
from helpers import chairlift, eventually
from langchain_openai import OpenAIEmbeddings
from servers import HI, SLOW, C, H, M, R, serving

from chairlift import LLM
from chairlift.bench.drivers import Remote
from chairlift.cli import main
from chairlift.errors import OptionError
from chairlift.server.model_specs import read_specs

E, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["a cab", "if a big badge", "j", "face " * 40]
QUERY = "a bad idea"


@pytest.fixture(scope="module")
def folders(encoder):
    return encoder("bert-no-prompt")[0], encoder("bert-pairs")[0]


@pytest.fixture(scope="module")
def trio(tiny, folders):
    others = f"{folders[0]},name=e,weights=float32", f"{folders[1]},name=r,weights=float32"
    flags = "--weights", "int8", "--max-model-len", 700, "--api-key", "k"
    with serving(tiny, *flags, others=others, key="k") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def vectors(encoder):
    return encoder("bert-no-prompt")[1].encode(TEXTS, normalize_embeddings=True, batch_size=1)


@pytest.fixture(scope="module")
def scores(encoder):
    return encoder("bert-pairs")[1].predict([(QUERY, text) for text in TEXTS], batch_size=1)


def embedded(server, texts=TEXTS, **body):
    return [item["embedding"] for item in server.post(E, input=texts, **body)["data"]]


def test_the_openai_sdk_and_langchain_embed(trio, vectors):
    packed = trio.sdk.embeddings.create(model="e", input=TEXTS)  # which asks for base64
    plain = trio.sdk.embeddings.create(model="e", input=TEXTS, encoding_format="float")
    assert packed.data == plain.data and [item.index for item in plain.data] == [0, 1, 2, 3]
    np.testing.assert_allclose([item.embedding for item in plain.data], vectors, atol=1e-4)
    assert plain.usage.prompt_tokens == sum(
        trio.post("/tokenize", model="e", prompt=text)["count"] for text in TEXTS
    )
    chain = OpenAIEmbeddings(model="e", check_embedding_ctx_length=False, **trio.sdk_options)
    assert chain.embed_documents(TEXTS) == [item.embedding for item in plain.data]
    assert chain.embed_query(TEXTS[1]) == plain.data[1].embedding


@pytest.mark.parametrize("client", [cohere.Client, cohere.ClientV2])
def test_the_cohere_sdk_reranks(trio, scores, client):
    reply = client("k", base_url=trio.url).rerank(model="r", query=QUERY, documents=TEXTS, top_n=3)
    best = np.argsort(-scores)[:3]
    assert [item.index for item in reply.results] == best.tolist()
    np.testing.assert_allclose([r.relevance_score for r in reply.results], scores[best], atol=1e-4)


def test_the_fields_of_each_route(trio, vectors):
    short = vectors[:, :8] / np.linalg.norm(vectors[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(embedded(trio, dimensions=8), short, atol=1e-4)
    assert embedded(trio, "ab " * 900, truncate_prompt_tokens=-1) == embedded(
        trio, "ab " * 800, truncate_prompt_tokens=300
    )
    assert embedded(trio, prompt_name="query") != embedded(trio)
    left = {"prompt_name": "query", "truncate_prompt_tokens": 30, "truncation_side": "left"}
    room = 30 - trio.post("/tokenize", model="e", prompt="find this: ")["count"]
    assert embedded(trio, "a " * 99 + "b " * 99, **left) == embedded(trio, "b " * room, **left)
    assert embedded(trio, "b " * room, **left) == embedded(trio, "b " * room, prompt_name="query")
    objects = [{"text": text} for text in TEXTS]
    results = trio.post("/rerank", query=QUERY, documents=objects)["results"]
    assert [r["document"] for r in results] == [objects[r["index"]] for r in results]
    bare = trio.post(RERANK, query=QUERY, documents=TEXTS, return_documents=False)["results"]
    assert bare == [{key: r[key] for key in ("index", "relevance_score")} for r in results]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (E, {"input": ["a", "ab " * 900]}, "text 1: it is too long"),
        (E, {"input": ["a", ""]}, "text 1: it is empty"),
        (E, {"input": ["a", None]}, "text 1: input takes text"),
        (E, {"input": []}, "from 1 to 2,048 texts"),
        (E, {"input": ["a"] * 2049}, "from 1 to 2,048 texts"),
        (E, {"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        (E, {"input": "a", "dimensions": 9999}, "dimensions is over"),
        (E, {"input": "a", "model": "m"}, "m cannot embed: use e"),
        (RERANK, {"query": "a", "documents": ["b"], "model": "e"}, "e cannot rerank: use r"),
        (RERANK, {"query": "a", "documents": [{"title": "b"}]}, "document 0"),
        (RERANK, {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "rank_fields"),
        (RERANK, {"query": " " * 4097, "documents": ["b"] * 2048}, "8,388,608 characters"),
        (C, {"prompt": "a", "model": "r"}, "r cannot generate: use m"),
        (H, {"messages": HI, "model": "e"}, "e cannot generate: use m"),
        (R, {"input": "a", "model": "e"}, "e cannot generate: use m"),
        (M, {"messages": HI, "max_tokens": 1, "model": "e"}, "e cannot generate: use m"),
    ],
)
def test_a_bad_request_names_its_cause(trio, path, body, cause):
    assert cause in trio.post(path, 400, **body)["error"]["message"]


def test_the_examples_of_the_docs_page_run(trio):
    description = trio.http.get("/openapi.json").json()
    assert description["security"] == [{"key": []}] and "$ref" not in json.dumps(
        description["paths"][M]
    )
    posts = {path: item["post"] for path, item in description["paths"].items() if "post" in item}
    assert len(posts) >= 11
    for path, post in posts.items():
        trio.post(path, **post["requestBody"]["content"]["application/json"]["example"])


def test_the_models_are_told_apart(trio):
    listed = trio.http.get("/v1/models").json()["data"]
    assert [(m["id"], m["task"], m["max_model_len"]) for m in listed] == [
        ("m", "generate", 700),
        ("e", "embed", 300),
        ("r", "rerank", 300),
    ]
    before = [trio.metric("prompt_tokens_total", name) for name in "mer"]
    used = trio.post(E, input=TEXTS)["usage"]["prompt_tokens"]
    after = [trio.metric("prompt_tokens_total", name) for name in "mer"]
    assert np.subtract(after, before).tolist() == [0, used, 0]
    for name, weights in ("m", "int8"), ("e", "float32"):
        with trio.http.stream("GET", "/live", params={"model": name}) as feed:
            assert json.loads(next(feed.iter_lines()))["about"].startswith(weights)
    assert "use e" in trio.post(E, 404, input="a", model="ada")["error"]["message"]
    for path in (E, RERANK, "/v2/rerank", "/rerank"):
        assert trio.http.post(path, json={}, headers={"Authorization": "no"}).status_code == 401


def test_no_answer_depends_on_the_other_models_work(trio):
    asks = [
        lambda: trio.post(C, prompt="ab" * 200, max_tokens=100, seed=1, logprobs=1)["choices"],
        lambda: embedded(trio, TEXTS * 60)[-4:],
        lambda: trio.post(RERANK, query=QUERY, documents=TEXTS * 5)["results"],
    ]
    alone = [ask() for ask in asks]
    assert alone[1] == embedded(trio)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda ask: ask(), asks * 3)) == alone * 3


def test_an_embedder_alone_takes_ids_and_drops_the_texts_of_a_client_that_left(folders):
    with serving(folders[0], "--embed-token-ids", "--max-queue", 0, "--slots", 2, before=SLOW) as s:
        ids = s.post("/tokenize", prompt=TEXTS[1])["tokens"]
        assert embedded(s, ids) == embedded(s, [ids]) == embedded(s, TEXTS[1])
        assert "no model here can generate" in s.post(C, 400, prompt="a")["error"]["message"]
        with s.connect(E, input=["a"] * 2048):
            eventually(lambda: s.metric("prompt_tokens_total") > 100)
        eventually(s.idle)
        assert s.metric("prompt_tokens_total") < 2048 * 3
        with LLM(folders[0]) as llm:
            (whole,) = llm.embed(TEXTS[1])
        np.testing.assert_allclose(embedded(s, TEXTS[1])[0], whole / np.linalg.norm(whole), 1e-5)


def test_flags_that_describe_one_model_go_to_the_first(monkeypatch, tmp_path):
    monkeypatch.setenv("CHAIRLIFT_DRAFT_MODEL", "small")
    (odd := tmp_path / "a,slots=1").mkdir()
    given = {"slots": 7, "max_model_len": 99}
    one, two, three = read_specs(["a", "b,max-model-len=0.05k,name=n", str(odd)], given, ["x"], "{")
    assert (one.names, one.chat_template, one.options.draft_model) == (["x"], "{", "small")
    assert (two.model, two.names, two.chat_template, two.options.draft_model) == (
        "b",
        ["n"],
        None,
        None,
    )
    assert [s.options.max_model_len for s in (one, two, three)] == [99, 50, None]
    assert three.model == str(odd) and three.options.slots == 7
    for models, cause in (
        (["a,slot=1"], "mean slots"),
        (["a,name="], "one value"),
        (["a"] * 17, "16"),
    ):
        with pytest.raises(OptionError, match=cause):
            read_specs(models, {}, (), None)


@pytest.mark.parametrize(
    ("own", "cause"), [("", "names two models"), (",threads=1", "same threads")]
)
def test_models_that_cannot_share_a_server_are_refused(tiny, own, cause):
    assert cause in chairlift("serve", tiny, f"{tiny}{own}", "--port", 0, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.gguf,record=a.gguf"], "is the input"),
        (["a.gguf,name=a", "--record", "a.gguf"], "is the input"),
        (["--model", "a.gguf", "--record", "a.gguf"], "is the input"),
        (["a.gguf", "b,record=steps", "--record", "steps"], "another output"),
        (["a.gguf", "b,save_profile=nowhere/costs"], "no folder nowhere"),
    ],
)
def test_a_models_own_outputs_are_checked_like_flags(
    tmp_path, monkeypatch, capsys, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.gguf").write_text("weights")
    assert main(["serve", *arguments, "--port", "0"]) == 1
    assert cause in capsys.readouterr().err


def test_with_no_model_named_the_tokens_are_those_of_the_first_that_generates(tiny, folders):
    with LLM(folders[0]) as embedder, LLM(tiny) as llm:
        api = Api({embedder.inputs: ["e"], llm.inputs: ["m"]})
        for body in {"prompt": "a cab"}, {"messages": HI}:
            assert api.tokenize(body) == api.tokenize(body | {"model": "m"})
        assert api.open("/detokenize", {"tokens": llm.tokenize("a cab")})["prompt"].endswith(
            "a cab"
        )
        assert api.open("/tokenizer_info", {})["chat_template"]


BREAKS_ON_SEVEN = """
from chairlift.backends.native.backend import NativeBackend
run = NativeBackend.run
NativeBackend.run = lambda self, batch, *rest: (
    {}["hush"] if list(batch.tokens[:3]) == [7, 7, 7] else run(self, batch, *rest)
)
"""


def test_one_models_failure_spares_the_other(tiny):
    with serving(tiny, others=[f"{tiny},name=other"], before=BREAKS_ON_SEVEN) as server:
        asked = {"prompt": "a", "max_tokens": 3, "seed": 0}
        before = server.post(C, model="other", **asked)["choices"]
        assert "hush" not in str(server.post(C, 503, model="m", prompt=[7, 7, 7]))
        server.post(C, 503, model="m", **asked)
        assert server.post(C, model="other", **asked)["choices"] == before
        assert server.http.get("/health").status_code == 200
        server.post(C, 503, model="other", prompt=[7, 7, 7])
        assert server.process.wait(60) == 1


def test_a_benchmark_takes_the_first_model_that_generates(tiny, folders):
    with serving(folders[0], others=[f"{tiny},name=g"]) as server:
        assert Remote(server.url).model == "g"
