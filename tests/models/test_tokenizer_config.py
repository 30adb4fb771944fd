"""What a tokenizer's config files change, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import tokenizers
import transformers
from checkpoints import CHATML, EOS, edited
from sentence_transformers import SentenceTransformer
from tokenizers import decoders, pre_tokenizers

from chairlift import LLM, ModelError, SamplingParams
from chairlift.models.fingerprint import fingerprint
from chairlift.models.model import load_model
from chairlift.text.tokenizer import Tokenizer

CONFIG = "tokenizer_config.json"
TEXTS = ["a <x> b<|y|> <eos> c", " Caf\u00e9 [SEP] \u65e5\u672c [sep] <s>A", "A"]


def listed(**tokens):
    return {"added_tokens_decoder": {key[1:]: token for key, token in tokens.items()}}


def assert_same_tokens(folder):
    ours, oracle = load_model(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(text) for text in TEXTS] == oracle(TEXTS).input_ids
    return ours


@pytest.mark.parametrize(
    "files",
    [
        {CONFIG: listed(_258={"content": "<x>"}, _257={"content": "<|y|>", "special": True})},
        {CONFIG: listed(_256={"content": "<eos>", "special": True, "lstrip": True})},
        {CONFIG: {"additional_special_tokens": ["<x>"], "pad_token": "<|y|>"}},
        {CONFIG: {"extra_special_tokens": {"image_token": "<x>"}}},
        {"special_tokens_map.json": {"pad_token": {"content": "<x>", "rstrip": True}}},
        {"added_tokens.json": {"<|y|>": 258, "<x>": 257}},
    ],
)
def test_tokens_that_only_the_config_files_have(tiny, tmp_path, files):
    edited(tiny, tmp_path, CONFIG, **files.get(CONFIG, {}))
    for name in files.keys() - {CONFIG}:
        (tmp_path / name).write_text(json.dumps(files[name]))
    model, before = load_model(tmp_path), load_model(tiny)
    assert assert_same_tokens(tmp_path).encode(TEXTS[0]) != before.tokenizer.encode(TEXTS[0])
    assert fingerprint(model) == fingerprint(before)


def test_such_a_token_ends_an_answer_and_works_with_a_grammar(tiny, tmp_path):
    edited(tiny, tmp_path, CONFIG, eos_token="<|y|>", **listed(_257={"content": "<x>"}))
    model = load_model(tmp_path)
    assert model.turn_ends == {258} and fingerprint(model) == fingerprint(load_model(tiny))
    with LLM(tmp_path, weights="float32") as llm:
        assert llm.generate("a", SamplingParams(choice=["a<x>"]))[0].text == "a<x>"


def test_settings_that_make_no_sense_are_named(tiny, tmp_path):
    with pytest.raises(ModelError, match="tokenizer_config"):
        load_model(edited(tiny, tmp_path, CONFIG, added_tokens_decoder={"x": 3}))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert-mean", {"do_lower_case": False}),
        ("bert-mean", {"strip_accents": False}),
        ("bert-mean", {"tokenize_chinese_chars": False}),
        ("xlm-roberta-max", {"add_prefix_space": False}),
    ],
)
def test_an_encoders_steps(encoder, tmp_path, name, settings):
    ours = assert_same_tokens(edited(encoder(name)[0], tmp_path, CONFIG, **settings))
    assert ours.encode(TEXTS[1]) != load_model(encoder(name)[0]).tokenizer.encode(TEXTS[1])


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "RobertaTokenizerFast"])
def test_a_space_before_the_first_word(tiny, tmp_path, kind):
    settings = {"tokenizer_class": kind, "add_prefix_space": True}
    ours = Tokenizer((tiny / "tokenizer.json").read_text(), settings=settings)
    oracle = getattr(transformers, kind).from_pretrained(edited(tiny, tmp_path, CONFIG, **settings))
    assert ours.encode("A") == oracle.encode("A", add_special_tokens=False) != ours.encode("A")[1:]


@pytest.mark.parametrize("name", ["bert-mean", "xlm-roberta-max"])
def test_lowercasing_spares_the_special_tokens(encoder, tmp_path, name):
    edited(encoder(name)[0], tmp_path, "sentence_bert_config.json", do_lower_case=True)
    with LLM(tmp_path, weights="float32") as llm:
        expected = SentenceTransformer(str(tmp_path)).encode(TEXTS)
        np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=1e-4)


@pytest.mark.parametrize("settings", [{"truncation_side": "left"}, {"split_special_tokens": True}])
def test_an_embedder_cuts_and_splits_as_its_tokenizer_says(encoder, tmp_path, settings):
    folder, unchanged = encoder("bert-mean")
    texts = ["a b " * 200 + "c [SEP] d", "a [SEP] b"]
    expected = SentenceTransformer(str(edited(folder, tmp_path, CONFIG, **settings))).encode(texts)
    with LLM(tmp_path, weights="float32") as llm:
        np.testing.assert_allclose(llm.embed(texts, truncate=True), expected, atol=1e-4)
    assert not np.allclose(unchanged.encode(texts), expected, atol=1e-4)


@pytest.mark.parametrize(("settings", "words"), [({}, 3), ({"fix_mistral_regex": False}, 1)])
def test_tekken_splits_digits_whatever_its_file_says(settings, words):
    names = ["<unk>", "<s>", "</s>", "[INST]", "1", "111", *map("x{}".format, range(2**17))]
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [], ignore_merges=True)
    )
    llama3 = tokenizers.Regex(r"(?i:'s|'t|'re)|\p{L}+|\p{N}{1,3}")
    made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(llama3, "isolated")])
    made.decoder = decoders.ByteLevel()
    assert len(Tokenizer(made.to_str(), settings=settings).encode("111")) == words


@pytest.mark.parametrize("marker", ["<|im_end|>", "<|end_of_turn|>", "[|endofturn|]"])
def test_the_marker_after_an_answer_ends_the_turn(tiny, tmp_path, marker):
    tokens = {"additional_special_tokens": ["<|im_start|>", marker]}
    template = CHATML.replace("END", marker)
    model = load_model(edited(tiny, tmp_path, CONFIG, chat_template=template, **tokens))
    assert model.eos_ids == {EOS} and model.turn_ends == {EOS, 258}
    with LLM(tmp_path) as llm:
        (result,) = llm.generate("a", SamplingParams(max_tokens=5, logit_bias={258: 100}))
    assert (result.token_ids, result.text, result.finish_reason) == ([258], "", "stop")
