"""Embedders and rerankers from GGUF files, against the folders that they were made from."""

import gguf
import ggufs
import numpy as np
import pytest
import torch
from encoders import MINILM
from sentence_transformers import SentenceTransformer

from chairlift import LLM, ModelError

TEXTS = ["Hello,  World!", "caf\u00e9 x" * 20, " a "]
RANK, LAST = int(gguf.PoolingType.RANK), int(gguf.PoolingType.LAST)


def write(oracle, path, pooling=None, dtype="F32"):
    """As llama.cpp's converter does, which drops BERT's pooler."""
    model, tokenizer = oracle[0].auto_model, oracle.tokenizer
    c, roberta = model.config, model.config.model_type != "bert"
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, c.num_hidden_layers), {}
    for name, tensor in model.state_dict().items():
        name = name.removeprefix("bert.").removeprefix("roberta.")
        name = name.replace("classifier.weight", "classifier.out_proj.weight")
        values = tensor.numpy()[2 * (roberta and "position" in name) :]
        if "token_type" in name and roberta:
            values = values[0]
        if "pooler" not in name and name != "classifier.bias":
            kind = dtype if values.ndim == 2 and values.shape[1] % 32 == 0 else "F32"
            stored = gguf.quantize(values, ggufs.Type[kind]), kind
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = stored
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    types = [3 if token in tokenizer.all_special_tokens else 1 for token in tokens]
    if roberta:
        types[tokenizer.unk_token_id] = 2
        own = {"model": "t5", "scores": [-1.0] * len(tokens), "eos_token_id": 2}
    else:
        marked = (t[2:] if t[:2] == "##" else f"\u2581{t}" for t in tokens)
        tokens = [t if kind == 3 else m for t, m, kind in zip(tokens, marked, types, strict=True)]
        own = {"model": "bert", "seperator_token_id": tokenizer.sep_token_id}
    own |= {"tokens": tokens, "token_type": types, "bos_token_id": tokenizer.cls_token_id}
    sizes = {
        "block_count": c.num_hidden_layers,
        "context_length": c.max_position_embeddings - 2 * roberta,
        "embedding_length": c.hidden_size,
        "feed_forward_length": c.intermediate_size,
        "attention.head_count": c.num_attention_heads,
        "attention.layer_norm_epsilon": c.layer_norm_eps,
        "attention.causal": False,
        "pooling_type": pooling,
    }
    keys = {f"bert.{k}": v for k, v in sizes.items()}
    keys |= {f"tokenizer.ggml.{k}": v for k, v in own.items()}
    return ggufs.write_raw(path, "bert", keys, tensors)


def test_an_embedder(encoder, tmp_path):
    oracle = encoder("bert-mean")[1]
    with LLM(
        write(oracle, tmp_path / "a.gguf", int(gguf.PoolingType.MEAN)), weights="float32"
    ) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS), oracle.encode(TEXTS), atol=1e-4)


def test_a_reranker(encoder, tmp_path):
    oracle = encoder("xlm-roberta-pairs")[1]
    with LLM(write(oracle, tmp_path / "a.gguf"), weights="float32") as llm:
        scores = [item.score for item in llm.rerank("who?", TEXTS)]
    expected = sorted(oracle.predict([("who?", text) for text in TEXTS]), reverse=True)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_a_reranker_that_has_lost_its_pooler_is_refused(encoder, tmp_path):
    with pytest.raises(ModelError, match="left out the pooler"):
        LLM(write(encoder("bert-pairs")[1], tmp_path / "a.gguf"))


@pytest.mark.parametrize(
    ("file", "name", "missing"),
    [
        ("LaBSE-Q8_0", None, "the dense layer"),
        ("a", "Stella_En_1.5B_V5", "the dense layer"),
        ("gte-Qwen2-1.5B-instruct", None, "that it attends both ways"),
        ("a", "Qwen3 Embedding 0.6B", "that each text ends in"),
    ],
)
def test_an_embedder_that_has_lost_a_part_is_refused(tmp_path, file, name, missing):
    keys = {"qwen3.pooling_type": LAST, "general.name": name}
    path = ggufs.write(ggufs.random_model("qwen3"), tmp_path / f"{file}.gguf", metadata=keys)
    with pytest.raises(ModelError, match=f"left out {missing}.*use the model's own folder"):
        LLM(path)


def test_quantised_tables_and_matrices(tmp_path):
    oracle = SentenceTransformer(MINILM)
    with LLM(write(oracle, tmp_path / "a.gguf", dtype="Q8_0")) as llm:
        assert llm.stats.weights == "Q8_0"
        assert np.sum(llm.embed(TEXTS) * oracle.encode(TEXTS), 1).min() > 0.998


def test_decoders(tmp_path):
    model = ggufs.random_model("qwen3")
    keys = {"qwen3.pooling_type": LAST, "tokenizer.ggml.add_eos_token": True}
    keys |= {"general.name": "Qwen3 Embedding", **ggufs.byte_vocabulary(300)}
    keys["tokenizer.ggml.tokens"][ggufs.EOS] = "<|endoftext|>"
    with (
        LLM(ggufs.write(model, tmp_path / "a.gguf", metadata=keys), weights="float32") as llm,
        torch.no_grad(),
    ):
        tokens = torch.tensor([llm.loaded.model.tokenizer.encode("Hello")])
        assert tokens[0, -1] == ggufs.EOS
        state = model.model(tokens).last_hidden_state[0, -1]
        np.testing.assert_allclose(llm.embed("Hello")[0], state / state.norm(), atol=1e-4)

    keys = {"qwen3.pooling_type": RANK, "qwen3.classifier.output_labels": ["yes", "no"]}
    keys["tokenizer.chat_template.rerank"] = "Q: {query} D: {document}?"
    answers = {"cls.output.weight": (model.lm_head.weight[[7, 9]].detach().numpy(), "F32")}
    path = ggufs.write(model, tmp_path / "b.gguf", metadata=keys, tensors=answers)
    with LLM(path, weights="float32") as llm, torch.no_grad():
        tokens = llm.loaded.model.tokenizer.encode("Q: {document} D: b?")
        yes = model(torch.tensor([tokens])).logits[0, -1, [7, 9]].softmax(0)[0].item()
        assert llm.rerank("{document}", ["b"])[0].score == pytest.approx(yes, abs=1e-4)
