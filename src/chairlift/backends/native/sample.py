"""The text that weights are fitted to, written for this: many subjects, forms and languages."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from chairlift.backends.fusion import Call
from chairlift.backends.native.precision import INTEGERS, SUB_BYTE
from chairlift.graph.ops import Experts
from chairlift.models.model import Model

Sample = list[list[int]]

LONGEST = 256  # tokens in a text
SHORT = 3  # texts are enough for balancing. Error feedback takes them all
_CHARACTERS = 600  # after which a text ends with its paragraph


def fitting_bytes(calls: Sequence[Call], precision: str) -> int:
    """About the most that a fit holds besides the weights.

    For each of the sample's tokens, that is two buffers of each width and three copies of an input.
    """
    if precision not in INTEGERS:
        return 0
    buffers = {sum(op.width for op in call.results) for call in calls[:-1]}
    inputs = [call.inputs[0].value.width for call in calls if call.inputs]
    mixtures = (call.core for call in calls if isinstance(call.core, Experts))
    inputs += [op.routes.top_k * len(op.gate[0]) for op in mixtures]
    return 4 * LONGEST * len(_texts(precision)) * (2 * sum(buffers) + 3 * max(inputs))


def sample_for(model: Model, precision: str) -> Sample:
    graph = model.graph

    def encode(text: str) -> list[int]:
        try:
            tokens = model.tokenizer.encode(text)
        except Exception:  # which is all that a vocabulary with no unknown token raises
            tokens = []
        return tokens or list(text.encode())

    return [
        [token % graph.vocabulary for token in encode(text)[: min(LONGEST, graph.context)]]
        for text in _texts(precision)
    ]


@cache
def _texts(precision: str) -> list[str]:
    if precision not in INTEGERS:
        return []
    texts = [""]
    for paragraph in files(__package__).joinpath("sample.txt").read_text("utf-8").split("\n\n"):
        if len(texts[-1]) > _CHARACTERS:
            texts.append("")
        texts[-1] += paragraph + "\n\n"
    return texts if precision in SUB_BYTE else texts[:SHORT]
