"""LoRA adapters against peft, and mixed with each other."""

import copy
import json
import random
from dataclasses import replace
from functools import cache

import chairlift._native as native
import openai
import peft
import pytest
import torch
from checkpoints import edited, oracle_logprobs
from helpers import answer, case, chairlift, greedy, in_process, make_guesses_cheap, random_prompts
from loads import ALONE, random_options, random_requests
from safetensors.torch import load_file, save_file
from servers import serving

from chairlift import LLM, ModelError, OptionError, RequestError
from chairlift.config import EngineOptions
from chairlift.models.model import load_model

pytestmark = pytest.mark.filterwarnings("ignore:The following .*_pattern keys")

STYLES = {
    "all": {"r": 16, "lora_alpha": 8, "target_modules": "all-linear"},
    "odd": {
        "r": 3,
        "use_rslora": True,
        "target_modules": ["v_proj", "up_proj", "qkv_proj", "in_proj", "in_proj_z"],
        "rank_pattern": {"up_proj": 70},
        "alpha_pattern": {r"1\.self_attn\.v_proj": 2},
    },
}
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def adapter(variant, tmp_path_factory):
    """The folder that peft saves, and its model."""

    @cache
    def make(name, style):
        torch.manual_seed(len(style + name))
        settings = peft.LoraConfig(init_lora_weights=False, **STYLES[style])
        model = peft.get_peft_model(copy.deepcopy(variant(name)[1]), settings).eval()
        model.save_pretrained(folder := tmp_path_factory.mktemp(style))
        return folder, model

    return make


def both(adapter, name):
    return {style: adapter(name, style)[0] for style in STYLES}


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        *(
            (name, {"weights": "float32"}, 0.003)
            for name in ("llama-biased", "phi3", "qwen3_5", "gemma4", "lfm2", "lfm3")
        ),
        ("qwen3_5", {"backend": "reference"}, 0.003),
        ("llama-biased", {"weights": "bf16"}, 0.1),
        ("llama-biased", {"weights": "int8"}, 0.5),
    ],
)
def test_adapters_match_peft(variant, adapter, name, options, tolerance):
    oracles = {None: variant(name)[1]} | {style: adapter(name, style)[1] for style in STYLES}
    params = [greedy(6, logprobs=0, prompt_logprobs=0, lora=style) for style in oracles]
    with LLM(variant(name)[0], lora=both(adapter, name), prefill_budget=37, **options) as llm:
        results = llm.generate(random_prompts([50]) * 3, params)
    for result, oracle in zip(results, oracles.values(), strict=True):
        tokens = result.prompt_token_ids + result.token_ids
        ours = torch.tensor(result.prompt_logprobs[1:] + result.logprobs)
        expected = oracle_logprobs(oracle, tokens)[range(len(ours)), tokens[1:]]
        assert (ours - expected).abs().max() < tolerance
    base, *tuned = (torch.tensor(result.prompt_logprobs[1:]) for result in results)
    assert all((each - base).abs().max() > 0.6 for each in tuned)


@pytest.mark.parametrize(
    ("name", "weights"),
    [("qwen3_5", "int8"), case("gemma3", "int4", quick=False), ("llama3", "int7")],
)
def test_the_same_bits_alone_and_mixed(variant, adapter, name, weights):
    """The prompts share prefixes, so state that crossed adapters would show."""
    rng, folder = random.Random(name), variant(name)[0]
    prompts, params = random_requests(rng)
    params = [replace(p, lora=rng.choice([None, *STYLES])) for p in params]
    solo = [None] * len(prompts)
    for style in (None, *STYLES):
        only = style and {style: adapter(name, style)[0]}
        with LLM(folder, weights=weights, lora=only, **ALONE) as llm:
            for i in (i for i, own in enumerate(params) if own.lora == style):
                solo[i] = answer(llm.generate([prompts[i]], params[i])[0])
    for isa in native.supported_isas():
        options = random_options(rng) | {"isa": isa, "prefix_cache": True, "speculate": "auto"}
        with LLM(
            folder, weights=weights, lora=both(adapter, name), draft_model=folder, **options
        ) as llm:
            make_guesses_cheap(llm)
            assert list(map(answer, llm.generate(prompts, params))) == solo, options


def test_the_cache_goes_by_an_adapters_content(tiny, adapter):
    lora = both(adapter, "llama3") | {"again": adapter("llama3", "all")[0]}
    with LLM(tiny, lora=lora) as llm:
        each = [greedy(1, lora=name) for name in (None, "all", "odd", "again")]
        results = [llm.generate([[1] * 40], params)[0] for params in each]
        with pytest.raises(RequestError, match="'other' is not loaded; these are: all, odd, again"):
            llm.generate("Hi", greedy(1, lora="other"))
    assert [result.cached_tokens for result in results] == [0, 0, 0, 32]


@pytest.mark.parametrize(
    ("settings", "change", "named"),
    [
        ({"use_dora": True}, None, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
        ({"bias": "all"}, None, "bias"),
        ({"peft_type": "IA3"}, None, "IA3"),
        ({"init_lora_weights": "pissa"}, None, "pissa"),
        ({"alpha_pattern": {"(": 1}}, None, "alpha_pattern"),
        ({}, lambda t: t.pop(Q_PROJ), "only lora_B"),
        ({}, lambda t: t.update({Q_PROJ: t[Q_PROJ][:, 1:].clone()}), "another model's"),
        ({}, lambda t: t[Q_PROJ].fill_(torch.inf), "not finite"),
        (
            {},
            lambda t: t.update({Q_PROJ.replace(".0.", ".9."): t.pop(Q_PROJ)}),
            r"layers\.9|only lora_B",
        ),
        (
            {},
            lambda t: t.update({"base_model.model.lm_head.lora_A.weight": torch.ones(1, 72)}),
            "lm_head",
        ),
        ({}, lambda t: t.update({"extra": torch.ones(1)}), "'extra'"),
        ({}, lambda t: t.clear(), "tunes nothing"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, adapter, tmp_path, settings, change, named):
    edited(adapter("llama3", "all")[0], tmp_path, "adapter_config.json", **settings)
    if change:
        tensors = load_file(tmp_path / "adapter_model.safetensors")
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        change(tensors)
        save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ModelError, match=f"the adapter 'sql' cannot be used: .*({named})"):
        LLM(tiny, lora={"sql": tmp_path})


def test_the_option_as_text(monkeypatch):
    monkeypatch.setenv("CHAIRLIFT_LORA", "a=one,two, b=x/y=z")
    assert EngineOptions.resolve({}).lora == {"a": "one,two", "b": "x/y=z"}
    for bad in ("folder", "=folder", "a=x,a=y", 3, {"a": 3}, {str(i): "x" for i in range(257)}):
        with pytest.raises(OptionError, match="lora"):
            EngineOptions(lora=bad)


def test_every_way_of_naming_an_adapter(tiny, adapter, tmp_path):
    lora = both(adapter, "llama3")
    with LLM(tiny, lora=lora) as llm:
        texts = {name: llm.chat("Hi", greedy(9, lora=name))[0].text for name in (None, *lora)}
    assert len(set(texts.values())) == 3
    odd = json.dumps({"name": "odd", "path": str(lora["odd"]), "base_model_name": "m"})
    flags = ["--enable-lora", "--max-loras", 2, "--lora-modules", f"all={lora['all']}", odd]
    with serving(tiny, *flags) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        assert [(m.id, m.parent) for m in client.models.list()] == [
            ("m", None),
            ("all", "m"),
            ("odd", "m"),
        ]
        for name, text in texts.items():
            reply = client.chat.completions.create(
                model=name or "m",
                messages=[{"role": "user", "content": "Hi"}],
                max_tokens=9,
                temperature=0,
            )
            assert (reply.model, reply.choices[0].message.content) == (name or "m", text)

    flags = ["--model", tiny, "--max-tokens", 9, "--temperature", 0]
    done = in_process("generate", "Hi", "--json", "--lora", f"odd={lora['odd']}", *flags)
    assert json.loads(done.stdout)["results"][0]["choices"][0]["text"] == texts["odd"]
    (tmp_path / "in.csv").write_text("text\nHi\n")
    job = ["batch", tmp_path / "in.csv", "-o", tmp_path / "out.jsonl", "--prompt", "{text}", *flags]
    chairlift(*job, "--lora", f"a={lora['all']}")
    assert json.loads((tmp_path / "out.jsonl").read_text())["answer"] == texts["all"]
    assert "adapters" in in_process(*job, "--lora", f"a={lora['odd']}", status=1).stderr


def test_an_adapter_brings_its_own_template(variant, adapter, tmp_path):
    base, plain = variant("llama-biased")[0], adapter("llama-biased", "all")[0]
    edited(plain, tmp_path, "adapter_config.json")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}?")
    sources, hello = {"own": str(tmp_path), "plain": str(plain)}, [{"role": "user", "content": "a"}]
    with LLM(base, lora=sources) as llm:
        results = [llm.chat(hello, greedy(1, lora=name))[0] for name in (*sources, None)]
    found = [load_model(base).tokenizer.decode(result.prompt_token_ids) for result in results]
    assert found == ["a<eos>?", "<user>a\n<assistant>", "<user>a\n<assistant>"]
    assert not load_model(base, "b").with_adapters(sources).adapter_templates


def test_the_markup_of_an_adapters_template_reaches_the_parsers(tiny):
    tokenizer = load_model(tiny).tokenizer
    assert tokenizer.special_ids and not tokenizer.with_markup(["<eos>"]).special_ids
    assert tokenizer.special_ids
