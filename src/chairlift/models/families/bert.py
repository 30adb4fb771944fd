"""Encoders. Each sum is normalised, and attention looks both ways."""

from dataclasses import replace
from typing import Literal

from chairlift.checkpoint.tensor import Tensor
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Activation, Attention, Lookup, Op, Pool
from chairlift.models.config import Config, Count, Factor, Positions
from chairlift.models.family import family
from chairlift.models.head import classifies


class Bert(Config):
    max_position_embeddings: Positions = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Factor = 1e-12
    hidden_act: str | None = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    architectures: list[str] | None = None

    @property
    def activation(self) -> Activation:
        return "erf_gelu" if self.hidden_act == "gelu" else super().activation

    @property
    def first_position(self) -> int:
        return 0


class Roberta(Bert):
    pad_token_id: int = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


def embeddings(b: Builder, c: Bert, pairs: bool) -> Op:
    def table(name: str, rows: int) -> Tensor:
        return b.tensor(f"{name}_embeddings.weight", rows, c.hidden_size)

    b.inventory.pass_over(f"{b.prefix}position_ids")
    columns = range(c.hidden_size)
    words, parts = table("word", c.vocab_size), table("token_type", c.type_vocab_size)
    places = table("position", c.max_position_embeddings)
    places = places.part(c.first_position, len(places) - c.first_position)
    x = Lookup(words, columns) + Lookup(parts if pairs else parts.part(0, 1), columns, by="part")
    return b.layer_norm("LayerNorm", x + Lookup(places, columns, by="position"))


def encoder(b: Builder, c: Bert, pairs: bool = False) -> Op:
    def add(b: Builder, x: Op, branch: Op) -> Op:
        return b.layer_norm("LayerNorm", x + b.linear("dense", branch, x.width, bias=True))

    b.pass_over("pooler")
    x = embeddings(b["embeddings"], c, pairs)
    for layer in b.layers(c.num_hidden_layers, "encoder.layer"):
        names = ("attention.self.query", "attention.self.key", "attention.self.value")
        q, k, v = (layer.linear(name, x, x.width, bias=True) for name in names)
        attended = Attention(q, k, v, c.head_size, c.attention_scale, None, None, causal=False)
        x = add(layer["attention.output"], x, attended)
        inner = layer.linear("intermediate.dense", x, c.intermediate_size, bias=True)
        x = add(layer["output"], x, Activate(inner, c.activation))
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
