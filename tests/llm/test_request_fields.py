"""The fields that vLLM's clients send, with vLLM's meanings."""

import re

import pytest
import transformers
from checkpoints import SMOL
from helpers import APPLE, answer, greedy, make_guesses_cheap, random_prompts

from chairlift import LLM, OptionError, RequestError, SamplingParams
from chairlift.scheduling.client import Client

END = 2  # <|im_end|>
HI = [{"role": "user", "content": "Hi"}]
ENDING = {"logit_bias": {END: 100, APPLE: 60}}


def one(llm, params, prompt="Hello"):
    (result,) = llm.generate([prompt], params)
    deltas = list(llm.stream(prompt, params))
    assert "".join(delta.text for delta in deltas) == result.text
    assert deltas[-1].stop_reason == result.stop_reason
    return result


def test_min_tokens_holds_back_every_kind_of_end(smol):
    assert one(smol, greedy(9, min_tokens=3, **ENDING)).token_ids == [APPLE] * 3 + [END]
    stopped = one(smol, greedy(9, min_tokens=2, stop_token_ids=[APPLE], logit_bias={APPLE: 100}))
    assert (stopped.token_ids.index(APPLE), stopped.stop_reason) == (2, APPLE)
    cut = one(smol, greedy(9, min_tokens=2, stop="le a", logit_bias={APPLE: 100}))
    assert (cut.text, cut.stop_reason) == (" apple app", "le a")


def test_min_tokens_lengthens_a_constrained_answer_until_it_can_only_end(smol):
    for pattern, count in [("( apple)+", 4), ("( apple){1,2}", 2)]:
        assert one(smol, greedy(9, min_tokens=4, regex=pattern, **ENDING)).text == " apple" * count


def test_a_bad_word_loses_its_last_token(smol):
    prompt = "The capital of France is"
    assert one(smol, greedy(1), prompt).text == " Paris"
    assert "Paris" not in one(smol, greedy(4, bad_words=["Paris"]), prompt).text
    apples = one(
        smol, greedy(5, bad_words=["apple apple apple"], logit_bias={APPLE: 100}), " apple"
    )
    assert [token == APPLE for token in apples.token_ids] == [True, True, False, True, True]
    (cornered,) = smol.generate("a", greedy(4, bad_words=["x"], choice=["x"]))
    assert "bad_words forbids" in cornered.error


def test_what_ended_an_answer_can_be_kept(smol):
    keep = {"include_stop_str_in_output": True}
    assert one(smol, greedy(9, stop="le a", logit_bias={APPLE: 100}, **keep)).text == " apple a"
    assert one(smol, greedy(9, stop_token_ids=[APPLE], logit_bias={APPLE: 100}, **keep)).text
    ended = one(smol, greedy(9, skip_special_tokens=False, **keep, **ENDING))
    assert (ended.text, ended.stop_reason) == ("<|im_end|>", None)
    for skip, text in [(True, ""), (False, "<|im_end|>" * 2)]:
        assert (
            one(smol, greedy(2, ignore_eos=True, skip_special_tokens=skip, **ENDING)).text == text
        )


def test_top_p_of_zero_is_greedy(smol):
    sampled = SamplingParams(max_tokens=8, temperature=5, top_p=0)
    assert one(smol, sampled).text == one(smol, greedy(8)).text


@pytest.mark.parametrize(
    "grammar", ['start: "n=" DIGIT DIGIT\nDIGIT: /[0-9]/', 'root ::= "n=" d d\nd ::= [0-9]']
)
def test_a_grammar_in_lark_or_gbnf(smol, grammar):
    assert re.fullmatch(r"n=\d\d", one(smol, greedy(9, grammar=grammar), HI).text)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"grammar": "root ::= ("}, "neither Lark"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: /a/", "regex": "a"}, "regex and grammar"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"min_tokens": 8192}, "min_tokens is 8192"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"bad_words": "word"}, "bad_words"),
        ({"bad_words": ["a"] * 1025}, "1,024 words"),
        ({"stop_token_ids": [5] * 4097}, "4,096 ids"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "4,096 token ids"),
        ({"logit_bias": {5: 101}}, "from -100 to 100, not 101"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"truncate_prompt_tokens": 0}, "-1 for what fits"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 8192}, "keep nothing"),
        ({"truncation_side": "left"}, "needs truncate_prompt_tokens"),
    ],
)
def test_refusals_name_their_cause(smol, settings, named):
    with pytest.raises(RequestError, match=named):
        smol.generate("a", SamplingParams(**settings))


def test_truncation(smol):
    def kept(tokens, **settings):
        return smol.inputs.request(tokens, SamplingParams(**settings)).tokens

    assert kept([3, 4, 5], truncate_prompt_tokens=2) == [4, 5]
    assert kept([3, 4, 5], truncate_prompt_tokens=2, truncation_side="right") == [3, 4]
    assert kept([3, 4, 5], truncate_prompt_tokens=9) == [3, 4, 5]
    long, room = list(range(9000)), smol.stats.max_model_len - 100
    assert kept(long, truncate_prompt_tokens=-1, max_tokens=100) == long[-room:]


def test_a_last_message_is_continued_as_in_transformers(smol):
    inputs, oracle = smol.inputs, transformers.AutoTokenizer.from_pretrained(SMOL)
    messages, going_on = [*HI, {"role": "assistant", "content": "1, 2, "}], {}
    going_on["continue_final_message"] = True
    expected = oracle.apply_chat_template(messages, tokenize=False, **going_on)
    assert inputs.detokenize(inputs.tokenize(messages, going_on)) == expected
    assert smol.chat(messages, greedy(1), **going_on)[0].text == "3"
    with pytest.raises(RequestError, match="add_generation_prompt"):
        smol.chat(messages, add_generation_prompt=True, **going_on)


def test_only_equal_salts_share_kv_even_on_disk(tiny, tmp_path):
    (prompt,) = random_prompts([100])

    def cached(llm, salts):
        return [llm.generate(prompt, greedy(1, cache_salt=s))[0].cached_tokens for s in salts]

    with LLM(tiny, prefix_cache_dir=tmp_path) as llm:
        assert cached(llm, ["a", "b", None, "a", None]) == [0, 0, 0, 96, 96]
    with LLM(tiny, prefix_cache_dir=tmp_path) as llm:
        llm.loaded.runner.scheduler.cost.recompute = lambda start, end: 1e9  # so that reading pays
        assert cached(llm, ["c", "a"]) == [0, 96]


def test_bans_give_the_same_answer_under_load(tiny):
    settings = {"min_tokens": 70, "bad_words": ["aaa", "ab"], "stop_token_ids": [66]}
    params = [
        SamplingParams(max_tokens=90, seed=1, logit_bias={64: 9, 65: 7, 66: 7}, **settings, **own)
        for own in ({}, {"regex": "[a-z]+"}, {"n": 2}, {"temperature": 0})
    ]
    prompts = random_prompts([40, 50, 60, 70])
    with LLM(tiny, slots=1, speculate="off", prefix_cache=False) as llm:
        alone = llm.generate(prompts, params)
    with LLM(tiny, kv_cache_tokens=320, max_model_len=192) as llm:
        make_guesses_cheap(llm)
        assert [*map(answer, llm.generate(prompts, params))] == [*map(answer, alone)]
        assert llm.stats.preemptions and llm.stats.accepted_tokens
    for result in alone:
        said = "".join(chr(token + 33) for token in result.token_ids)
        assert len(said) > 70 and "aa" in said and not re.search("aaa|ab", said)


def test_a_prompt_is_looked_up_once_for_all_its_choices(tiny, monkeypatch):
    with LLM(tiny, slots=1) as llm:
        cache, before = llm.loaded.runner.scheduler.cache, []
        hit, waiting = cache.longest_hit, llm.loaded.runner.scheduler.waiting
        monkeypatch.setattr(cache, "longest_hit", lambda *a: before.append(len(waiting)) or hit(*a))
        llm.generate(random_prompts([100]), greedy(1, n=16))
    assert before[:2] == [0, 16]


def test_a_weight_is_checked():
    with pytest.raises(OptionError, match="weight of 'ann'"):
        Client("ann", 0)
