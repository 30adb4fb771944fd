"""Builds a file's graph with the family that a folder of the same model would use."""

from chairlift.checkpoint.gguf import Header
from chairlift.checkpoint.inventory import Inventory
from chairlift.graph.graph import Graph
from chairlift.models.family import build_graph
from chairlift.models.gguf.config import Decoder, Settings, config_of
from chairlift.models.gguf.tensors import tensors_of


def graph_of(header: Header, outline: bool = False) -> tuple[Graph, Settings]:
    """With the config behind it. An `outline` reads nothing past the header."""
    decoder = Decoder(header, outline)
    config, path = config_of(decoder), header.tensors["token_embd.weight"].path
    return build_graph(config, Inventory(tensors_of(decoder), path, quantised=True)), config
