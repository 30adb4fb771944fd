"""A slow grammar delays only its own request. Here a mask is held up until the test lets it go."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest
from helpers import answer, eventually, greedy, make_guesses_cheap, random_prompts

from chairlift import LLM, SamplingParams
from chairlift.engine.session import Session
from chairlift.grammar import compiler, masker
from chairlift.grammar.guide import Grammar, GrammarGuide

PATTERN = "(abc[a-z]{2} ){12}"


@pytest.mark.parametrize("held_at", ["first", "guess"])
def test_others_go_on_while_a_mask_is_made(tiny, monkeypatch, held_at):
    masks, held, go = GrammarGuide.masks, threading.Event(), threading.Event()

    def waiting(self, tokens, draft):
        if draft or held_at == "first":
            held.set()
            assert go.wait(60)
        return masks(self, tokens, draft)

    params = SamplingParams(regex=PATTERN, seed=1, n=2, logprobs=1)
    with LLM(tiny) as llm, closing(Session(llm.engine)) as session:
        make_guesses_cheap(llm)
        (alone,) = llm.generate("a", params)
        monkeypatch.setattr(GrammarGuide, "masks", waiting)
        session.submit([llm.inputs.request("a", params)])
        assert held.wait(60)
        assert len(llm.generate("b", greedy(20, ignore_eos=True))[0].token_ids) == 20
        go.set()
        assert answer(next(session.outputs()).result) == answer(alone)


def test_no_call_enters_a_lexer_that_another_mask_is_using(tiny, monkeypatch):
    """It would wait there with the GIL held, and every stream with it."""
    calls, held, go = [], threading.Event(), threading.Event()

    class Watched:
        def __init__(self, matcher):
            self.matcher = matcher

        def __getattr__(self, name):
            calls.append(name)
            if name == "compute_bitmask":
                held.set()
                assert go.wait(60)
            return getattr(self.matcher, name)

    copy_for = Grammar.copy_for
    monkeypatch.setattr(Grammar, "copy_for", lambda *both: Watched(copy_for(*both)))
    with LLM(tiny) as llm, ThreadPoolExecutor(2) as threads:
        jobs = [llm.inputs.request("a", SamplingParams(regex=PATTERN)) for _ in range(2)]
        first, second = guides = [llm.loaded.runner.guides.guides(job)[0] for job in jobs]
        prompt, letter = llm.tokenize("a"), llm.tokenize("a")[-1]
        go.set()
        for guide in guides:  # each takes its copy of the matcher
            guide.masks(prompt, [])
        go.clear(), held.clear(), calls.clear()
        masks = [threads.submit(first.masks, prompt, [])]
        assert held.wait(60)
        masks.append(threads.submit(second.masks, [*prompt, letter], []))
        try:
            assert not wait(masks, 0.1).done and calls == ["compute_bitmask"]
            assert second.forced([*prompt, letter]) == [] and calls == ["compute_bitmask"]
        finally:
            go.set()
        assert all(mask.result() for mask in masks) and second.forced([*prompt, letter])


def test_a_slow_grammar_gives_up_its_slots(tiny):
    slow = SamplingParams(regex="a{200000}", n=2)
    with LLM(tiny, slots=2) as llm, closing(Session(llm.engine)) as session:
        session.submit([llm.inputs.request("a", slow)])
        eventually(lambda: llm.stats.running == 2)
        llm.generate("b", greedy(1))
        assert llm.stats.preemptions and llm.stats.running + llm.stats.waiting == 2


def test_many_prompts_with_one_slow_grammar_share_one_thread(tiny, monkeypatch):
    masks, threads = GrammarGuide.masks, []

    def watched(self, tokens, draft):
        threads.append(threading.current_thread().name)
        return masks(self, tokens, draft)

    monkeypatch.setattr(GrammarGuide, "masks", watched)
    monkeypatch.setattr(masker, "PATIENCE", 1e-9)
    with LLM(tiny, speculate="off") as llm:
        llm.generate(["a"] * 24, greedy(2, regex=PATTERN))
    assert len(threads) == 48 and sum("slow" not in name for name in threads) <= 4


def test_answers_keep_their_bits_when_every_mask_is_late(tiny, monkeypatch):
    prompts = random_prompts([40, 50, 60, 70, 5])
    params = SamplingParams(regex=PATTERN, seed=2, n=2, logprobs=1, bad_words=["cab"])
    with LLM(tiny, slots=1, speculate="off") as llm:
        alone = llm.generate(prompts, params)
    monkeypatch.setattr(masker, "PATIENCE", 1e-5)
    monkeypatch.setattr(masker, "HOGGING", 1e-3)
    with LLM(tiny, slots=4, kv_cache_tokens=320, max_model_len=192) as llm:
        make_guesses_cheap(llm)
        ended = weakref.WeakSet()
        llm.loaded.runner.scheduler.on_end.append(lambda each: each.guide and ended.add(each))
        assert [*map(answer, llm.generate(prompts, params))] == [*map(answer, alone)]
        llm.generate("a", greedy(4, ignore_eos=True))  # so that the latest steps hold none of them

        def all_freed():
            gc.collect()
            return not ended

        eventually(all_freed)


def test_a_grammar_that_fails_midway_gives_its_own_reason(tiny, monkeypatch):
    monkeypatch.setitem(compiler.LIMITS, "max_items_in_row", 100)
    monkeypatch.delattr(Grammar, "renew")  # which would not help, and would restart the others
    ambiguous = "start: x\nx: x x x | x x | /[a-z]/"
    with LLM(tiny) as llm:
        (result,) = llm.generate("a", greedy(99, grammar=ambiguous, min_tokens=99))
    assert "constraint cannot be followed" in result.error and "items" in result.error


@pytest.mark.parametrize("speculate", ["off", "auto"])
def test_a_lexer_that_others_have_filled_harms_no_request(tiny, monkeypatch, speculate):
    monkeypatch.setitem(compiler.LIMITS, "max_lexer_states", 3000)
    pattern = "(b[a-z]{9}|c[cd]a{9000}|e[ef]g{2000}|h[hi]j{2000})"

    def starting_with(letters):
        biases = [{llm.tokenize(letter)[-1]: 100} for letter in letters]
        return [greedy(6, regex=pattern, logit_bias=bias, logprobs=1) for bias in biases]

    with LLM(tiny, speculate=speculate) as llm:
        make_guesses_cheap(llm)
        alone = {}
        for letter in "bceh":
            llm.loaded.runner.guides.compiler.compile.cache_clear()
            (alone[letter],) = llm.generate("a", *starting_with(letter))
        assert all(alone[x].text.startswith(x) and not alone[x].error for x in alone)
        for letters in ["e", "h", "c", "b", "bcehbe"]:
            together = llm.generate(["a"] * len(letters), starting_with(letters))
            assert [*map(answer, together)] == [answer(alone[letter]) for letter in letters]


def test_the_vocabulary_is_indexed_before_any_stream_that_has_a_target(tiny, monkeypatch):
    with LLM(tiny, max_gap_ms=100) as llm:
        monkeypatch.delattr("chairlift.grammar.compiler.faithful")
        assert llm.generate("a", greedy(4, choice=["b"]))[0].text == "b"
