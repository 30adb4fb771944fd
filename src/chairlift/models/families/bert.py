"""Encoders. Each sum is normalised, and attention looks both ways."""

from dataclasses import replace
from typing import Literal

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Attention, Lookup, Op, Pool
from chairlift.models.config import Count, Encoder, Factor, Positions
from chairlift.models.family import family
from chairlift.models.head import classifies


class Bert(Encoder):
    max_position_embeddings: Positions = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Factor = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def first_position(self) -> int:
        return 0


class Roberta(Bert):
    pad_token_id: int = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


def words(b: Builder, c: Encoder) -> Op:
    table = b.tensor("word_embeddings.weight", c.vocab_size, c.hidden_size)
    return Lookup(table, range(c.hidden_size))


def token_types(b: Builder, c: Bert, pairs: bool = False) -> Op:
    table = b.tensor("token_type_embeddings.weight", c.type_vocab_size, c.hidden_size)
    return Lookup(table if pairs else table.part(0, 1), range(c.hidden_size), by="part")


def positions(b: Builder, c: Bert) -> Op:
    b.inventory.pass_over(f"{b.prefix}position_ids")
    table = b.tensor("position_embeddings.weight", c.max_position_embeddings, c.hidden_size)
    used = table.part(c.first_position, len(table) - c.first_position)
    return Lookup(used, range(c.hidden_size), by="position")


def feed_forward(layer: Builder, x: Op, c: Bert) -> Op:
    inner = layer.linear("intermediate.dense", x, c.intermediate_size, bias=True)
    return _add(layer["output"], x, Activate(inner, c.activation))


def _add(b: Builder, x: Op, branch: Op) -> Op:
    return b.layer_norm("LayerNorm", x + b.linear("dense", branch, x.width, bias=True))


def encoder(b: Builder, c: Bert, pairs: bool = False) -> Op:
    b.pass_over("pooler")
    tables = b["embeddings"]
    x = words(tables, c) + token_types(tables, c, pairs) + positions(tables, c)
    x = tables.layer_norm("LayerNorm", x)
    for layer in b.layers(c.num_hidden_layers, "encoder.layer"):
        names = ("attention.self.query", "attention.self.key", "attention.self.value")
        q, k, v = (layer.linear(name, x, x.width, bias=True) for name in names)
        attended = Attention(q, k, v, c.head_size, c.attention_scale, None, None, causal=False)
        x = feed_forward(layer, _add(layer["attention.output"], x, attended), c)
    return x


def outline(b: Builder, c: Bert, name: str, head: tuple[str, str]) -> Op:
    """With a `head` of two layers if it scores pairs. A checkpoint with any head has a prefix."""
    b = replace(b, prefix="", epsilon=c.layer_norm_eps)
    b.pass_over("cls", "lm_head")
    body = b[name] if f"{name}.embeddings.word_embeddings.weight" in b else b
    if not classifies(c.architectures):
        return encoder(body, c)
    # RoBERTa does not mark the second text of a pair.
    first = Pool(encoder(body, c, pairs=name == "bert"), "first")
    hidden = Activate(b.linear(head[0], first, first.width, True, "float32"), "tanh")
    return b.linear(head[1], hidden, 1, True, "float32")


@family("bert", "BertModel", Bert)
def bert(b: Builder, c: Bert) -> Op:
    return outline(b, c, "bert", ("bert.pooler.dense", "classifier"))


@family("roberta", "RobertaModel", Roberta)
@family("xlm-roberta", "XLMRobertaModel", Roberta)
def roberta(b: Builder, c: Roberta) -> Op:
    return outline(b, c, "roberta", ("classifier.dense", "classifier.out_proj"))
