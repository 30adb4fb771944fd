"""The forms in which models write calls, one to a file, and which one a chat template teaches."""

from functools import lru_cache
from itertools import pairwise

from jinja2 import Environment

from chairlift.chat.tools.dialect import Dialect
from chairlift.chat.tools.dialects.gemma4 import Gemma4
from chairlift.chat.tools.dialects.granite import Granite
from chairlift.chat.tools.dialects.harmony import Harmony
from chairlift.chat.tools.dialects.hermes import HERMES
from chairlift.chat.tools.dialects.lfm2 import Lfm2
from chairlift.chat.tools.dialects.llama3 import Llama3
from chairlift.chat.tools.dialects.mistral import MISTRAL
from chairlift.chat.tools.dialects.phi4 import Phi4
from chairlift.chat.tools.dialects.qwen35 import Qwen35

# The first that fits is taken.
DIALECTS: tuple[Dialect, ...] = (
    Phi4(),
    HERMES,
    Granite(),
    Llama3(),
    Qwen35(),
    Gemma4(),
    Harmony(),
    Lfm2(),
    *MISTRAL,
)
FALLBACK = HERMES  # taught in the system message, where the template teaches none

# Tags that a grammar or a guide may name by their ids.
MARKUP = frozenset(
    tag
    for d in DIALECTS
    for tag in (*d.openings, d.closing, *d.markup, d.markers.opening, d.markers.closing)
)


@lru_cache(maxsize=16)
def takes_tools(template: str) -> bool:
    """Whether `tools` is a variable there, and not only a word or somebody's field."""
    tokens = [(kind, text) for _, kind, text in Environment().lex(template) if kind != "whitespace"]
    return any(
        token == ("name", "tools") and before[1] != "." for before, token in pairwise(tokens)
    )


@lru_cache(maxsize=16)
def dialect_of(template: str) -> Dialect | None:
    """None where the template has no way with tools that can be parsed."""
    taught = (dialect for dialect in DIALECTS if dialect.taught_by(template))
    return next((d for d in taught if d.lists_tools or takes_tools(template)), None)
