"""The text that weights are fitted to, written for this: many subjects, forms and languages."""

from importlib.resources import files

from chairlift.backends.native.precision import INTEGERS, SUB_BYTE
from chairlift.graph.graph import Graph
from chairlift.graph.ops import Experts, Linear
from chairlift.models.model import Model

Sample = list[list[int]]

LONGEST = 256  # tokens in a text
SHORT = 3  # texts are enough for balancing. Error feedback takes them all
_CHARACTERS = 600  # after which a text ends with its paragraph
_TOKENS, _COPIES = 5000, 5


def fitting_bytes(graph: Graph, precision: str) -> int:
    """About the most that a fit holds besides the weights: a few copies of its widest rows."""
    if precision not in INTEGERS:
        return 0
    widths = [op.x.width for op in graph.each(Linear)]
    widths += [op.routes.top_k * len(op.gate[0]) for op in graph.each(Experts)]
    rows = _TOKENS if precision in SUB_BYTE else SHORT * LONGEST
    return _COPIES * 4 * rows * max(widths)


def sample_for(model: Model, precision: str) -> Sample:
    if precision not in INTEGERS:
        return []
    texts = [""]
    for paragraph in files(__package__).joinpath("sample.txt").read_text("utf-8").split("\n\n"):
        if len(texts[-1]) > _CHARACTERS:
            texts.append("")
        texts[-1] += paragraph + "\n\n"
    if precision not in SUB_BYTE:
        texts = texts[:SHORT]
    graph = model.graph
    encoded = (model.tokenizer.encode(text)[: min(LONGEST, graph.context)] for text in texts)
    return [[token % graph.vocabulary for token in tokens] or [0] for tokens in encoded]
