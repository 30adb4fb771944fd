"""Embedders and rerankers against sentence-transformers, and against their solo runs."""

import asyncio
import json
import random
import shutil
from functools import partial
from itertools import product

import chairlift._native as native
import numpy as np
import pytest
from checkpoints import VOCABULARY, edited
from encoders import E5, EMBEDDERS, LIMIT, MARCO, MINILM, MODERNBERT, MPNET, RERANKERS
from helpers import ROOT, case, eventually
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer

from chairlift import LLM, AsyncLLM, ModelError, OptionError, RequestError
from chairlift.messages import WINDOW
from chairlift.models.fingerprint import fingerprint
from chairlift.models.model import load_model

BACKENDS = ["native", "reference"]
QUERY = "how do i reset my pin?"


def texts_of(lengths, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefghij ", k=length)).strip() or "a" for length in lengths]


TEXTS = texts_of([1, 5, 31, 32, 33, 100, 240])
LONG = texts_of([900])


def scores_of(ranking):
    return [item.score for item in sorted(ranking, key=lambda item: item.index)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_match(encoder, name, backend):
    folder, oracle = encoder(name)
    with LLM(folder, backend=backend, prefill_budget=64, weights="float32") as llm:
        for prompt in (None, "query"):
            got = llm.embed(TEXTS + LONG, prompt_name=prompt, truncate=True)
            assert got.dtype == np.float32
            expected = oracle.encode(TEXTS + LONG, prompt_name=prompt, batch_size=1)
            np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", RERANKERS)
def test_scores_match(encoder, name, backend):
    folder, oracle = encoder(name)
    documents = TEXTS[:-1] + LONG * ("qwen3" not in name)
    with LLM(folder, backend=backend, weights="float32") as llm:
        for prompt in (None, "be strict. "):
            ranking = llm.rerank(QUERY, documents, instruction=prompt, truncate=True)
            expected = oracle.predict(
                [(QUERY, text) for text in documents], prompt=prompt, batch_size=1
            )
            np.testing.assert_allclose(scores_of(ranking), expected, atol=1e-4)
        assert [item.index for item in ranking] == np.argsort(-expected).tolist()
        best = llm.rerank(QUERY, documents, 2, instruction=prompt, truncate=True)
        assert [item.index for item in best] == [item.index for item in ranking[:2]]


def test_a_cut_document_keeps_the_end_of_its_template(encoder):
    with LLM(encoder("qwen3-yes-no")[0], weights="float32") as llm:
        room = LIMIT - len(f"<query>{QUERY}<document><answer>")
        assert llm.rerank(QUERY, LONG, truncate=True) == llm.rerank(QUERY, [LONG[0][:room]])
        assert llm.stats.cached_tokens > 0


@pytest.mark.parametrize(
    "name",
    [MINILM, MARCO, *(pytest.param(n, marks=pytest.mark.slow) for n in (E5, MPNET, MODERNBERT))],
)
def test_real_models_match(name):
    texts = [
        *(ROOT / "LICENSE").read_text().split("\n\n")[:12],
        "",
        "Caf\u00e9 \u4f60\u597d [SEP] x",
    ]
    with LLM(name, weights="float32") as llm, LLM(name) as small:
        if name == MARCO:
            expected = CrossEncoder(name).predict(
                [("who may copy it?", text) for text in texts if text]
            )
            got = scores_of(llm.rerank("who may copy it?", filter(None, texts)))
        else:
            expected, got = SentenceTransformer(name).float().encode(texts), llm.embed(texts)
            rough = small.embed(texts)
            lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(rough, axis=1)
            assert (np.sum(got * rough, 1) / lengths).min() > 0.998
    np.testing.assert_allclose(got, expected, atol=2e-4)


def test_nomics_first_config_gives_the_same(encoder, tmp_path):
    folder = shutil.copytree(encoder("nomic-mean")[0], tmp_path / "first")
    config = {"model_type": "nomic_bert", "architectures": ["NomicBertModel"], "causal": False}
    config |= {"n_embd": 72, "n_inner": 200, "n_layer": 2, "n_head": 6, "vocab_size": VOCABULARY}
    config |= {"n_positions": 8192, "rotary_emb_base": 1000, "rotary_scaling_factor": 2}
    (folder / "config.json").write_text(json.dumps(config))
    with LLM(folder, weights="float32") as llm:
        np.testing.assert_allclose(
            llm.embed(TEXTS), encoder("nomic-mean")[1].encode(TEXTS), atol=1e-4
        )
    (folder / "config.json").write_text(json.dumps(config | {"causal": True}))
    with pytest.raises(ModelError, match=r"causal in config\.json"):
        load_model(folder)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        *product(["bert-mean", "bert-pairs", "qwen3-last"], ["float32", "int8"]),
        ("bert-mean", "int5"),
        *(case(name, "int5", quick=False) for name in ("bert-pairs", "qwen3-last")),
        *product(["mpnet-mean", "nomic-mean", "modernbert-cls", "gemma3-mean-dense"], ["int8"]),
    ],
)
def test_the_same_bits_in_any_batch(encoder, name, weights):
    rng, folder = random.Random(name + weights), encoder(name)[0]
    texts = texts_of(rng.choices([1, 2, 30, 33, 70, 260], k=20), 1)
    texts += [text + " end" for text in texts[:6]]

    def run(llm, some):
        if name in RERANKERS:
            return scores_of(llm.rerank(QUERY, some))
        return llm.embed(some).tolist()

    with LLM(folder, weights=weights, threads=1, prefix_cache=False) as llm:
        alone = [run(llm, [text])[0] for text in texts]
    for isa in native.supported_isas()[: 1 if weights == "float32" else None]:
        options = {"slots": rng.choice([2, 7, 32]), "prefill_budget": rng.choice([17, 1000])}
        options |= {"threads": rng.choice([2, 5]), "kv_cache_tokens": rng.choice([320, 4096])}
        with LLM(folder, weights=weights, isa=isa, **options) as llm:
            got = run(llm, texts)
        float_head = name in RERANKERS or name.endswith("dense")
        if float_head and isa != native.supported_isas()[0]:
            np.testing.assert_allclose(got, alone, atol=1e-5)
        else:
            assert got == alone, (isa, options)


def test_asyncio_gives_the_same(encoder):
    async def run():
        async with AsyncLLM(embedder, slots=2) as a, AsyncLLM(reranker) as b:
            return await asyncio.gather(a.embed(TEXTS * 3), b.rerank(QUERY, TEXTS, 3))

    embedder, reranker = encoder("bert-mean")[0], encoder("bert-pairs")[0]
    vectors, ranking = asyncio.run(run())
    with LLM(embedder) as a, LLM(reranker) as b:
        assert np.array_equal(vectors, a.embed(iter(TEXTS * 3)))
        assert ranking == b.rerank(QUERY, TEXTS, 3)
        assert a.embed([]).shape == (0, 72)
        assert np.array_equal(a.embed(TEXTS[1]), vectors[1:2])


def test_bad_requests_are_refused_by_name(encoder, tiny):
    with LLM(encoder("bert-mean")[0]) as a, LLM(encoder("bert-pairs")[0]) as b, LLM(tiny) as c:
        with pytest.raises(RequestError, match=r"text 1: it is too long.*limit is 300") as caught:
            a.embed(["fine", *LONG])
        assert (caught.value.index, a.stats.steps) == (1, 0)
        for message, call in [
            ("text 1: input takes text, not None", lambda: a.embed(["a", None])),
            ("text 0: .*lone surrogate", lambda: a.embed(["\ud83d"])),
            ("text 0: .*limit is 1,048,576", lambda: a.embed(["a" * (2**20 + 1)])),
            ("must be a list", lambda: a.embed(3)),
            ("no prompt 'x'; these are: .*query", lambda: a.embed("a", prompt_name="x")),
            ("document 0: it is too long", lambda: b.rerank(QUERY, LONG)),
            ("leaves no room", lambda: b.rerank(LONG[0], ["a"], truncate=True)),
            ("query takes text", lambda: b.rerank(None, ["a"])),
            ("top_n must be a count", lambda: b.rerank(QUERY, ["a"], -1)),
            ("cannot generate: it is a model to embed", lambda: a.generate("a")),
            ("cannot rerank", lambda: a.rerank(QUERY, ["a"])),
            ("cannot embed: it is a model to rerank", lambda: b.embed("a")),
            ("cannot embed: it is a model to generate", lambda: c.embed("a")),
        ]:
            with pytest.raises(RequestError, match=message):
                call()


@pytest.mark.parametrize(
    "options", [{"draft_model": "x"}, {"lora": {"a": "x"}}, {"prefix_cache_dir": "x"}]
)
def test_options_that_an_encoder_cannot_use_are_refused(encoder, options):
    with pytest.raises(OptionError, match=f"{next(iter(options))} does not work with"):
        LLM(encoder("bert-mean")[0], **options)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "pooling 'weightedmean'"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "the pooling"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "'ReLU'"),
        ("2_Dense/config.json", {"use_residual": True}, "a residual"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"prompts": [1]}, "makes no sense"),
        ("config_sentence_transformers.json", {"truncate_dim": 16}, "sets truncate_dim"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
        ("sentence_bert_config.json", {"max_seq_length": -1}, "max_seq_length"),
        ("sentence_bert_config.json", {"max_seq_length": float("inf")}, "max_seq_length"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "not supported"),
        (
            "config.json",
            {"architectures": ["BertForSequenceClassification"], "id2label": {0: "a", 1: "b"}},
            "this classifier has 2",
        ),
    ],
)
def test_a_folder_that_cannot_be_followed_is_refused(encoder, tmp_path, file, change, message):
    with pytest.raises(ModelError, match=message):
        LLM(edited(encoder("bert-cls-dense")[0], tmp_path, file, **change))


def test_a_decoder_that_looks_both_ways_is_refused(encoder, tmp_path):
    with pytest.raises(ModelError, match="is_causal"):
        LLM(edited(encoder("qwen3-mean")[0], tmp_path / "decoder", is_causal=False))
    LLM(edited(encoder("bert-mean")[0], tmp_path / "encoder", is_causal=False)).close()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"type": "x.LSTM"}, "'LSTM' as step 1"), ({"path": "../other"}, "outside the folder")],
)
def test_an_unknown_module_is_refused(encoder, tmp_path, change, message):
    folder = edited(encoder("bert-mean")[0], tmp_path)
    modules = json.loads((folder / "modules.json").read_text())
    modules[1] |= change
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_whole_text_may_be_longer_than_a_window_and_a_chunk(encoder, tmp_path, backend):
    folder = encoder("qwen3-mean")[0]
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    windows = {"use_sliding_window": True, "sliding_window": 16}
    folder = edited(folder, tmp_path, **windows, layer_types=["sliding_attention"] * layers)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, batch_size=1)
    with LLM(folder, backend=backend, prefill_budget=8, weights="float32") as llm:
        np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3-last", "bert-pairs"])
def test_a_token_that_the_model_lacks_fails_only_its_request(encoder, tmp_path, name):
    folder = edited(encoder(name)[0], tmp_path)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"extra{number}x" for number in range(1000)])
    (folder / "tokenizer.json").unlink()
    tokenizer.save(str(folder / "tokenizer.json"))
    with LLM(folder) as llm:
        run = partial(llm.rerank, QUERY) if name in RERANKERS else llm.embed
        with pytest.raises(RequestError, match=r" 1: .* has the token id"):
            run(["a", "extra999x"])
        assert len(run(["a"])) == 1


def test_an_abort_starts_none_of_the_texts_that_wait_their_turn(encoder):
    with LLM(encoder("bert-mean")[0]) as llm:
        engine, runner, ended, outputs = llm.engine, llm.loaded.runner, [], []
        requests = llm.inputs.pooling.to_embed(["a"] * 4 * WINDOW)
        runner.scheduler.on_end.append(ended.append)
        runner.stepper.observers.append(lambda _: engine.abort(requests))
        engine.submit(requests, outputs.extend)
        eventually(lambda: len(outputs) == len(requests))
        done = [output for output in outputs if output.vector is not None]
        assert len(ended) == WINDOW + len(done)
        assert {output.request for output in outputs} == set(requests)


def test_the_fingerprint_covers_the_head(encoder, tmp_path):
    folder = encoder("bert-mean")[0]
    changes = [
        ("1_Pooling/config.json", {"pooling_mode": "max"}),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}),
        ("config_sentence_transformers.json", {}),
    ]
    same = []
    for index, (file, change) in enumerate(changes):
        (place := tmp_path / str(index)).mkdir()
        other = load_model(edited(folder, place, file, **change))
        same.append(fingerprint(other) == fingerprint(load_model(folder)))
    assert same == [False, False, True]
