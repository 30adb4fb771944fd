"""A file's vocabulary gives the ids that the original tokenizer gives."""

import json
import random

import ggufs
import pytest
from checkpoints import CHATML
from ggufs import byte_vocabulary

from chairlift.models.gguf.tokenizer import templates, vocabulary_of
from chairlift.models.model import load_model
from chairlift.text.tokenizer import Tokenizer

PIECES = (
    *(" ", "   ", "\n", "\r\n", "\t", "\0", "\xa0", "1", "2345", "½", "٣", "a", "Word", "'S", "!?"),
    *("é", "e\u0301", "日本", "👩‍👩‍👧", "▁", "<|im_end|>", "<|im_", "[PAD1]"),
)


def vocabulary(architecture="llama", base=(), **keys):
    own = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return vocabulary_of({"general.architecture": architecture} | dict(base) | own)


def test_smollm2_on_awkward_texts(smol_folder):
    original = load_model(smol_folder).tokenizer
    stored = json.loads(original.definition)["model"]
    tokens = sorted(stored["vocab"], key=stored["vocab"].get)
    found = vocabulary(
        model="gpt2",
        pre="smollm",
        tokens=[*tokens, f"[PAD{len(tokens)}]"],
        token_type=[3 if token in original.added else 1 for token in tokens] + [5],
        merges=[m if isinstance(m, str) else " ".join(m) for m in stored["merges"]],
    )
    ours, rng = Tokenizer(found.definition()), random.Random(0)
    for text in ("".join(rng.choices(PIECES, k=12)) for _ in range(300)):
        assert ours.encode(text) == original.encode(text)
    assert ours.differs_from(original) is None
    assert ours.special_ids == original.special_ids
    assert found.stop_ids() == {original.added["<|im_end|>"], original.added["<|endoftext|>"]}


@pytest.mark.parametrize(
    ("architecture", "pre", "words"),
    [
        ("llama", "llama-bpe", "We|'LL| camelCase| | |123|4|?\n|/e|\u0301"),
        ("qwen2", "qwen2", "We|'LL| camelCase| | |1|2|3|4|?\n|/é"),
        ("gpt-oss", "gpt-4o", "We'LL| camel|Case| | |123|4|?\n/|e\u0301"),
        ("llama", "tekken", "We|'LL| camel|Case| | |1|2|3|4|?\n/|e\u0301"),
        ("llama", "pixtral", "We|'LL| camel|Case| | |1|2|3|4|?\n/|e\u0301"),
        ("llama", "falcon3", "We|'LL| camelCase| | |123|4|?\n|/e|\u0301"),
        ("llama", "minicpm5", "We|'LL| camelCase|  |123|4|?\n|/e|\u0301"),
        ("llama", "kormo", "We|'LL| camelCase| | |1|2|3|4|?\n|/e|\u0301"),
        ("llama", "kanana2", "We'LL| camel|Case| | |123|4|?\n/|e\u0301"),
        ("llama", "mellum", "We|'|LL| camelCase| | 1234|?|\n|/|e|\u0301"),
        ("llama", "tekken-num3", "We|'LL| camel|Case| | |1|234|?\n/|e\u0301"),
        ("llama", "refact", "We|'|LL| camelCase|  |1|2|3|4|?|\n|/|e|\u0301"),
        ("granitemoe", "refact", "We|'|LL| camelCase| | 1234|?|\n|/|e|\u0301"),
    ],
)
def test_where_words_end(architecture, pre, words):
    """In a vocabulary of every part of the text, each word is one token."""
    text, base = "We'LL camelCase  1234?\n/e\u0301", byte_vocabulary(257)
    letters = Tokenizer(vocabulary(base=base).definition())
    spelt = [
        "".join(base["tokenizer.ggml.tokens"][i] for i in letters.encode(each))
        for each in (text, words.replace("|", ""))
    ]
    parts = sorted({s[a:b] for s in spelt for b in range(len(s) + 1) for a in range(b - 1)})
    tokens = base["tokenizer.ggml.tokens"] + parts
    merges = [f"{part[:cut]} {part[cut:]}" for part in parts for cut in range(1, len(part))]
    found = vocabulary(
        architecture, base, pre=pre, tokens=tokens, token_type=[1] * len(tokens), merges=merges
    )
    ours = Tokenizer(found.definition())
    assert [ours.decode([token]) for token in ours.encode(text)] == words.split("|")


@pytest.mark.parametrize(
    ("architecture", "keys", "text", "pieces"),
    [
        ("llama", {}, "abc é", "<s>|▁a|bc|▁|<0xC3>|<0xA9>"),
        ("llama", {"add_bos_token": False, "add_eos_token": True}, "b", "▁|b|</s>"),
        ("llama", {}, "a</s> a", "<s>|▁a|</s>|  |a"),
        ("llama", {"metaspace.prepend_scheme": "first"}, "a</s> a</s>a", "<s>|▁a|</s>|▁a|</s>|a"),
        ("llama", {"metaspace.prepend_scheme": "never"}, " ab", "<s>|▁a|b"),
        ("llama", {"normalizer.nfc": True}, "</s>e\u0301", "<s>|</s>|▁|<0xC3>|<0xA9>"),
        ("phi3", {}, "a</s> a", "<s>|▁a|</s>|▁a"),
        ("gemma3", {"add_space_prefix": False}, "ab  a", "<s>|ab|  |a"),
        ("gemma4", {"model": "gemma4", "merges": ["a b", "b c"]}, "abc", "<s>|ab|c"),
    ],
)
def test_sentencepiece(architecture, keys, text, pieces):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "  ", "ab", "bc", "▁a", "▁", *"abc"]
    stored = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3, 6, 6, 4] + [1] * 7,
        "scores": [0.0] * 5 + [-1000.0, -3.0, -1.0, -2.0] + [-9.0] * 4,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    found = vocabulary(architecture, **stored | keys)
    ours = Tokenizer(found.definition())
    assert [tokens[token] for token in ours.encode(text)] == pieces.split("|")
    assert "</s>" in text or ours.decode(ours.encode(text, add_special_tokens=False)) == text
    assert found.special_tokens() == {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.parametrize(("architecture", "stops"), [("phi3", {0, 1, 3}), ("gpt-oss", {1, 3})])
def test_stop_tokens(architecture, stops):
    tokens = {"tokens": ["<|end|>", "<|call|>", "<eos>", "x"], "token_type": [3, 3, 1, 3]}
    assert vocabulary(architecture, model="llama", eot_token_id=3, **tokens).stop_ids() == stops


def test_a_file_may_ask_for_nfc():
    ours = Tokenizer(vocabulary(base=byte_vocabulary(257), **{"normalizer.nfc": True}).definition())
    assert ours.decode(ours.encode("e\u0301")) == "\xe9"


def test_named_templates():
    metadata = {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}
    metadata["tokenizer.chat_templates"] = ["tool_use"]
    assert templates(metadata) == {"default": "a", "tool_use": "b"}


@pytest.mark.parametrize("kind", [1, 3, 4, 5], ids=["normal", "control", "user", "unused"])
@pytest.mark.parametrize("end", ["<|im_end|>", "<end_of_turn>", "<|end_of_turn|>"])
def test_a_marker_that_the_template_writes_is_one_token_and_ends_the_turn(tmp_path, end, kind):
    keys = byte_vocabulary(300) | {"tokenizer.chat_template": CHATML.replace("END", end)}
    keys["tokenizer.ggml.tokens"][257:260] = ["<|im_start|>", end, "<|unwritten|>"]
    keys["tokenizer.ggml.token_type"][257:260] = [kind, kind, 1]
    model = load_model(ggufs.write(ggufs.random_model("qwen2"), tmp_path / "m.gguf", metadata=keys))
    tokenizer = model.tokenizer
    assert tokenizer.encode(f"<|im_start|>{end}") == [257, 258]
    assert model.turn_ends == {256, 258} and len(tokenizer.encode("<|unwritten|>")) > 1
    assert max(tokenizer.encode(tokenizer.quote(f"<|im_start|>{end}"))) < 256
    stored = vocabulary("qwen2", keys)  # which jobs have recorded
    assert (model.tokenizer_text(), model.eos_ids) == (stored.definition(), stored.stop_ids())


def test_gemma4_has_its_bos_whatever_the_file_says():
    tokens = {"tokens": ["<bos>", "a"], "token_type": [3, 1], "merges": [], "bos_token_id": 0}
    found = vocabulary("gemma4", model="gemma4", add_bos_token=False, **tokens)
    assert Tokenizer(found.corrected([]).definition()).encode("a") == [0, 1]
    assert vocabulary("gemma4", model="gemma4", **tokens).corrected([]) is None


def test_llama3_is_known_without_the_name_of_its_split():
    keys = byte_vocabulary(128_001)
    keys["tokenizer.ggml.tokens"][-1] = "<|begin_of_text|>"
    named = vocabulary(base=keys, pre="llama-bpe")
    del keys["tokenizer.ggml.pre"]
    assert vocabulary(base=keys).definition() == named.definition()
