"""Reads and writes by a grammar, with no model."""

import random
from functools import cache

from checkpoints import EOS
from dialects import FAMILIES, checkpoint

from chairlift import SamplingParams
from chairlift.chat.tools.dialects import DIALECTS, FALLBACK, MARKUP, dialect_of
from chairlift.chat.tools.grammar import reply_grammar
from chairlift.chat.tools.parser import CallParser
from chairlift.grammar.compiler import Compiler
from chairlift.grammar.constraints import answer_rule
from chairlift.grammar.json_schema.repeats import sets_of, without_repeats
from chairlift.text.tokenizer import Tokenizer

NAMED = {type(dialect).__name__.lower(): dialect for dialect in DIALECTS}


class Walker:
    """Writes random texts that a grammar allows."""

    def __init__(self, definition, dialect=None, eos=EOS):
        self.dialect, self.eos = dialect, eos
        self.tokenizer = Tokenizer(definition, MARKUP)
        self.compiler = Compiler(self.tokenizer, self.tokenizer.size, frozenset([eos]), MARKUP)
        ends = ["\n</parameter>", '<|"|>', *"\"']})", '",', ",", "\\", "0", "a", "@", ".", ":"]
        self._favourites = [[eos], *(self.tokenizer.encode(end) for end in ends)]

    def start(self, tools=(), answer=None):
        dialect, added = self.dialect or FALLBACK, self.tokenizer.added
        lark = reply_grammar(dialect, added, answer, tools, several=False)
        return self.compiler.compile(lark).start

    def answering(self, schema):
        return self.start(answer=answer_rule(SamplingParams(json_schema=schema)))

    def allows(self, start, text):
        tokens = [*self.tokenizer.encode(text), self.eos]
        return start.deep_copy().validate_tokens(tokens) == len(tokens)

    def walk(self, start, rng, steps=600):
        """None if the text does not end in time."""
        matcher, tokens, plan = start.deep_copy(), [], []
        while len(tokens) < steps:
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            assert not matcher.is_error(), (self.tokenizer.decode(tokens), matcher.get_error())
            if not (plan and mask >> plan[0] & 1):
                liked = [each for each in self._favourites if mask >> each[0] & 1]
                above = mask >> (first := rng.randrange(mask.bit_length()))
                other = [first + (above & -above).bit_length() - 1]
                plan = [*(rng.choice(liked) if liked and rng.random() < 0.6 else other)]
            if (token := plan.pop(0)) == self.eos:
                return self.tokenizer.decode(tokens)
            matcher.consume_token(token)
            tokens.append(token)

    def answer(self, written):
        """As it reaches the parser. The guide writes the start of a header."""
        markers = self.dialect.markers
        return markers.begin(markers.header + written)[1] if markers.header else written

    def values(self, schema, count):
        """As answers, or as a tool's arguments where there is a dialect."""
        rng, tools = random.Random(0), [tool(schema)]
        start = self.start(tools) if self.dialect else self.answering(schema)
        for written in filter(None, (self.walk(start, rng) for _ in range(count))):
            if self.dialect:
                shown, calls = CallParser(self.dialect, tools).push(self.answer(written), last=True)
                assert not shown and len(calls) == 1, written
                written = calls[0].arguments
            yield without_repeats(sets_of(schema), written)


def tool(schema, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


def walkers(tiny, tmp_path_factory):
    """Gives the one for answers, or for the calls of a dialect."""

    @cache
    def make(form="answer"):
        dialect, folder = NAMED.get(form), tiny
        for name in (name for name in FAMILIES if dialect_of(FAMILIES[name].template) is dialect):
            folder = checkpoint(tiny, tmp_path_factory.mktemp(name), name)
        return Walker((folder / "tokenizer.json").read_text(), dialect)

    return make
