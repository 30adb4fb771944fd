"""From a request's grammar and bans, which are data, to the guides that steer its choices."""

from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from chairlift.chat.tools.dialects import MARKUP
from chairlift.errors import RequestError
from chairlift.grammar.bans import BadWords, Bans
from chairlift.grammar.compiler import Compiler
from chairlift.grammar.guide import Grammar, GrammarGuide
from chairlift.inputs.description import ModelDescription
from chairlift.inputs.processor import shared_union
from chairlift.memo import client_cache, for_client
from chairlift.messages import EngineRequest, GenerationRequest
from chairlift.scheduling.sequence import Guide
from chairlift.text.reasoning import Thinking


def needs_guides(request: EngineRequest) -> bool:
    return isinstance(request, GenerationRequest) and (_is_steered(request) or _has_bans(request))


class GuideMaker:
    """It can take seconds, mostly without the GIL. So it runs on any thread but the loop's."""

    def __init__(self, model: ModelDescription) -> None:
        self.compiler = Compiler(model.tokenizer, model.vocabulary, model.eos_ids, MARKUP)
        self._model = model
        self._compiled: WeakKeyDictionary[GenerationRequest, Grammar] = WeakKeyDictionary()
        self._bad_words = client_cache(32)(BadWords.of)

    def prepare(self) -> None:
        """Indexes the vocabulary. That holds the GIL, so it is best done while nothing streams."""
        if self._model.task == "generate":
            with suppress(RequestError, OSError):  # a request with a constraint will try again
                self.compiler.prepare()

    def compile(self, request: GenerationRequest) -> Grammar | None:
        """It raises RequestError. The grammar is kept until the request's guides are made."""
        if request.grammar and request not in self._compiled:
            work = partial(self.compiler.compile, request.grammar)
            self._compiled[request] = for_client(request.client.salt, work)
        return self._compiled.get(request)

    def guides(self, request: GenerationRequest) -> list[Guide | None]:
        """One for each choice."""
        grammar = self.compile(request)
        self._compiled.pop(request, None)
        return [self._guide(request, grammar) for _ in range(request.params.n)]

    def _guide(self, request: GenerationRequest, grammar: Grammar | None) -> Guide | None:
        model, params, length = self._model, request.params, len(request.tokens)
        guide: Guide | None = None
        if _is_steered(request):
            guide = GrammarGuide(
                model.tokenizer,
                model.vocabulary,
                request.ends,
                grammar,
                request.form.thinking,
                request.thinking_budget,
                length,
                request.form.markers,
            )
        if _has_bans(request):
            words = for_client(request.client.salt, partial(self._bad_words, request.banned_runs))
            ends = shared_union(request.ends, request.stop_ids)
            guide = Bans(guide, model.vocabulary, length, words, ends, params.min_tokens)
        return guide


def _is_steered(request: GenerationRequest) -> bool:
    form = request.form
    return bool(request.grammar) or form.reasons or form.thinking is not Thinking.NO


def _has_bans(request: GenerationRequest) -> bool:
    return bool(request.params.min_tokens or request.banned_runs)
