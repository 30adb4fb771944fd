"""Calls at each limit and just past it, with memory and time capped."""

import copy
import json
from contextlib import ExitStack
from types import SimpleNamespace

import checkpoints
import dialects
import peft
import pytest
from apis import EMBEDDINGS, RERANK
from caps import memory_cap
from helpers import greedy
from scripts import inputs_for

from chairlift import LLM, ChairliftError, SamplingParams
from chairlift.backends.native.backend import NativeBackend
from chairlift.batch.fields import Fields
from chairlift.chat.tools.dialects.hermes import HERMES
from chairlift.chat.tools.parser import CallParser
from chairlift.checkpoint.inventory import Placeholders
from chairlift.config import EngineOptions
from chairlift.llm.classify import Call
from chairlift.models.model import build_graph, load_model
from chairlift.protocol.history import History, LocalStore
from chairlift.server.keys import read_keys
from chairlift.server.model_specs import read_specs
from chairlift.server.queue import Queue
from chairlift.server.service import MAX_UNREAD, Service
from chairlift.server.settings import Settings

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]

SMALL = {"kv_cache_tokens": 1024, "threads": 1}


def field(name, make):
    return lambda kit, size: SamplingParams(**{name: make(size)})


def tool_name(kit, length):
    tools = [{"type": "function", "function": {"name": "f" * length}}]
    player = dialects.Player(dialects.checkpoint(kit.tiny, kit.folder, "qwen", "special"))
    player.prompt([{"role": "user", "content": "Hi"}], tools=tools, tool_choice="required")


def embedding(kit, texts):
    dialects.Player(kit.encoder("bert-mean")[0]).api.open(EMBEDDINGS, {"input": texts})


def tokens_to_embed(kit, count):
    with LLM(kit.encoder("bert-mean")[0]) as llm:
        llm.embed("a " * (count - 2))


def reranking(kit, characters):
    body = {"query": "a" * (characters // 2048), "documents": ["b"] * 2048}
    dialects.Player(kit.encoder("bert-pairs")[0]).api.open(RERANK, body)


def several_models(kit, count):
    models = [f"{kit.tiny},name=m{i},kv_cache_tokens=64" for i in range(count)]
    Service(read_specs(models, {}, (), None), Settings()).close()


def labelling(kit, labels=2, examples=0):
    inputs = inputs_for(load_model(kit.tiny), 2**17)
    call = Call(["a"], map(str, range(labels)), [("a", "0")] * examples, None, False)
    next(call.start(lambda *_: [inputs]))


def columns(kit, count):
    Fields({"type": "object", "properties": {f"p{i}": {} for i in range(count)}})


def adapters(kit, count=1, rank=1):
    settings = peft.LoraConfig(r=rank, target_modules=["q_proj"])
    peft.get_peft_model(copy.deepcopy(kit.oracle), settings).save_pretrained(kit.folder)
    with LLM(kit.tiny, lora={f"a{i}": kit.folder for i in range(count)}, **SMALL) as llm:
        assert llm.generate("a", greedy(1, lora=f"a{count - 1}"))[0].token_ids


def recurrent(name, setting):
    def run(kit, size):
        family, settings = checkpoints.VARIANTS[name]
        checkpoints.save(checkpoints.random_model(family, settings | {setting: size}), kit.folder)
        with LLM(kit.folder, **SMALL) as llm:
            assert llm.generate("abcdefghi", greedy(2))[0].token_ids

    return run


def matrices(kit, experts=1, width=64):
    sizes = checkpoints.SIZES | {"num_local_experts": experts, "intermediate_size": width}
    named = {"model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"]}
    graph = build_graph(named | sizes | {"num_experts_per_tok": 1}, Placeholders("BF16"))
    NativeBackend.footprint(graph, EngineOptions())


def stored(kit, size):
    """One response is recalled after others have brought the key's to this many bytes."""
    (store := LocalStore()).put("key", "first", "[]\n[]")
    store.put("key", "others", "x" * (size - 5))
    History(store, "key").through("first")


def recalled(kit, size):
    history = History(LocalStore(), "key")
    history.save({"id": "first", "output": []}, [{"": "x" * (size - 7)}])
    history.through("first")


def waiting_bodies(kit, size):
    queue = Queue(MAX_UNREAD, {"key": 1})
    with ExitStack() as held:
        for start in range(0, size, 2**23):
            held.enter_context(queue.reserve("key", min(size - start, 2**23)))


def weight(kit, value):
    read_keys([], [f"name:{value}=secret"])


# The row, a call for a size, the limit, a size past it, and a word of the refusal.
CALLS = [
    (
        "`stop_token_ids`",
        field("logit_bias", lambda n: dict.fromkeys(range(n), 1)),
        4096,
        4097,
        "4,096",
    ),
    ("`choice`", field("choice", lambda n: [*map(str, range(n))]), 65536, 65537, "65,536"),
    ("a tool's name", tool_name, 256, 257, "name"),
    ("texts to embed", lambda kit, n: embedding(kit, ["a"] * n), 2048, 2049, "2,048"),
    ("texts to embed", lambda kit, n: embedding(kit, "a" * n), 2**20, 2**20 + 1, "1,048,576"),
    ("texts to embed", tokens_to_embed, 300, 301, "300"),
    ("a rerank query", reranking, 2**23, 2**23 + 2048, "8,388,608"),
    ("models in one server", several_models, 16, 17, "16"),
    ("API keys", lambda kit, n: read_keys([*map(str, range(n))], []), 1024, 1025, "1,024"),
    ("API keys", weight, 1000, 1000.1, "weight"),
    ("API keys", weight, 0.001, 0.0009, "weight"),
    ("stored responses", stored, 2**26, 2**26 + 1, "no longer"),
    ("stored responses", recalled, 2**23, 2**23 + 1, "8 MiB"),
    ("bodies that wait", waiting_bodies, 2**29, 2**29 + 1, "full"),
    ("labels", labelling, 1024, 1025, "1,024"),
    ("labelled examples", lambda kit, n: labelling(kit, examples=n), 100_000, 100_001, "100,000"),
    ("columns to extract", columns, 1024, 1025, "1,024"),
    ("adapters", adapters, 256, 257, "256"),
    ("adapters", lambda kit, n: adapters(kit, rank=n), 512, 513, "512"),
    ("a matrix", lambda kit, n: matrices(kit, width=n), 2**17, 2**17 + 1, "131,?072"),
    ("a matrix", lambda kit, n: matrices(kit, 1024, n), 2048, 2049, "4,194,304"),
    ("a recurrent layer", recurrent("lfm2", "conv_L_cache"), 8, 9, "8"),
    ("a recurrent layer", recurrent("qwen3_5", "linear_conv_kernel_dim"), 8, 9, "8"),
    ("a recurrent layer", recurrent("qwen3_5", "linear_key_head_dim"), 256, 257, "256"),
]


@pytest.mark.parametrize("case", CALLS, ids=lambda case: f"{case[0]} {case[2]}")
def test_a_call(variant, encoder, tmp_path, case):
    _, call, limit, past, named = case
    tiny, oracle = variant("llama3")
    kit = SimpleNamespace(tiny=tiny, oracle=oracle, encoder=encoder, folder=tmp_path)
    with memory_cap(2048):
        call(kit, limit)
        with pytest.raises(ChairliftError, match=named):
            call(kit, past)


@pytest.mark.parametrize(
    ("limit", "past"), [("[" * 62 + "]" * 62, "[" * 64 + "]" * 64), ("1e308", "1e309")]
)
def test_arguments_past_a_limit_stay_text(limit, past):
    def parse(value):
        text = f'<tool_call>{{"name": "f", "arguments": {{"a": {value}}}}}</tool_call>'
        shown, calls = CallParser(HERMES, [{"function": {"name": "f"}}]).push(text, last=True)
        return shown == text, [json.loads(call.arguments) for call in calls]

    with memory_cap(64):
        assert parse(limit) == (False, [{"a": json.loads(limit)}])
        assert parse(past) == (True, [])
