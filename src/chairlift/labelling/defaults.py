"""The models that label rows when the caller names none."""

import re
from collections.abc import Sequence
from functools import cache

from chairlift.config import DEFAULT_MODEL, EngineOptions, model_in_environment
from chairlift.errors import ModelError
from chairlift.labelling.problem import Problem
from chairlift.loading.loaded import LoadedModel
from chairlift.loading.loader import carry_out, plan_load
from chairlift.models.model import Model, load_model
from chairlift.text.tokenizer import Tokenizer

ENGLISH_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
EMBEDDERS = ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER
FEW_LABELS = 16  # with more, a small language model is slow and seldom right

_FOREIGN_SHARE = 0.1  # of the rows, from which the multilingual embedder is the better one
_TERSE = 6  # words. With fewer and no accent, English jargon and brands look like any language
_WORDS = re.compile(r"[^\W\d_]+")
_LAST_LATIN = "\u024f"
# Common in English, and rare in the languages that share its letters.
_ENGLISH = re.compile(
    r"\b(the|and|to|of|is|are|my|i|it|its|for|you|your|that|this|with|not|have|has|be|but|how|what"
    r"|why|can|from|at|by|we|they|he|she|his|or|as)\b"
)


def pins_model(options: EngineOptions) -> bool:
    """Whether a caller who passed no model has still said which one is to answer."""
    return bool(model_in_environment() or options.lora or options.revision)


def default_models(problem: Problem, sample: Sequence[str]) -> list[str]:
    """An embedder, after a language model if that can be of use."""
    tokenizer = _english_tokenizer()
    foreign = sum(is_foreign(problem.surroundings.remove(each), tokenizer) for each in sample)
    embedder = MULTILINGUAL_EMBEDDER if foreign > _FOREIGN_SHARE * len(sample) else ENGLISH_EMBEDDER
    if FEW_LABELS < len(problem.labels) <= len(problem.examples):
        return [embedder]
    return [DEFAULT_MODEL, embedder]


def load_embedder(name: str, beside: LoadedModel) -> LoadedModel:
    """On the same threads."""
    plan = plan_load(_open_embedder(name), embedder_options(beside.options))
    return carry_out(plan, device=beside.backend.device)


@cache
def _english_tokenizer() -> Tokenizer:
    return _open_embedder(ENGLISH_EMBEDDER).tokenizer


def _open_embedder(name: str) -> Model:
    try:
        return load_model(name)
    except ModelError as error:
        raise ModelError(
            f"labels need an embedder when no model is named: {error}. To go without, name a model"
        ) from None


def embedder_options(options: EngineOptions) -> EngineOptions:
    """Those that are about the machine. The others are meant for the language model."""
    names = ("backend", "isa", "threads", "slots", "cache_dir")
    return EngineOptions(**{name: getattr(options, name) for name in names})


def is_foreign(text: str, english: Tokenizer) -> bool:
    """Whether it is in another script, or its words fall to pieces and few are common English."""
    words = _WORDS.findall(text[:2000].lower())
    letters = "".join(words)
    if 3 * sum(letter > _LAST_LATIN for letter in letters) > len(letters):
        return True
    if len(words) < _TERSE and letters.isascii():
        return False
    joined = " ".join(words)
    if 10 * len(_ENGLISH.findall(joined)) >= len(words):
        return False
    return len(english.encode(joined, add_special_tokens=False)) >= 1.3 * len(words) + 1
