"""The trials of a model that generates."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Any

import jsonschema

from chairlift.chat.tools.functions import read_tools, with_plain_calls
from chairlift.chat.tools.history import Message
from chairlift.check import tasks
from chairlift.check.findings import Finding, Report, Trial, Verdict, run_trials
from chairlift.check.symptoms import fault_in
from chairlift.check.tasks import Errand, Question
from chairlift.config import BLOCK
from chairlift.engine.rounds import Rounds, generate
from chairlift.labelling.label_tree import common_start
from chairlift.llm.llm import LLM
from chairlift.messages import GenerationRequest
from chairlift.request import Result, SamplingParams

ENDS = "an answer ends by itself"
THINKING_ON, THINKING_OFF, THINKING_CAPPED = "thinking on", "thinking off", "thinking capped"
CALL, FORCED_CALL = "a tool call", "a forced call"
RESULT, BARE_RESULT = "the turn after a result", "the same, reasoning not sent back"
SCHEMA, CACHE, LOAD = "a schema", "a second turn hits the cache", "the same bits under load"
CHECKS = (
    *(ENDS, THINKING_ON, THINKING_OFF, THINKING_CAPPED),
    *(CALL, FORCED_CALL, RESULT, BARE_RESULT, SCHEMA, CACHE, LOAD),
)

_ANSWER, _THOUGHT = 160, 640  # most tokens


class Examiner:
    """Asks greedily, so that a failure can be repeated."""

    def __init__(self, llm: LLM, report: Report, lora: str | None = None) -> None:
        self._llm, self._report, self._lora = llm, report, lora
        self._tokenizer, template = llm.inputs.model.tokenizer, llm.inputs.model.template_for(lora)
        self._chats = "default" in template.sources
        self._reasons = self._chats and template.reasons({}, self._tokenizer.added)
        self._alone: Result | None = None

    def run(self) -> None:
        run_trials(self._llm, [(LOAD, self._story())], self._report)
        run_trials(self._llm, self._trials(), self._report)

    def _trials(self) -> Iterator[Trial]:
        if not self._chats:
            self._report(Finding(ENDS, "skipped", "the model has no chat template"))
        elif not self._reasons:
            self._report(Finding(THINKING_ON, "skipped", "it is not a reasoning model"))
        if self._chats:
            yield from ((CALL, self._errand(errand)) for errand in tasks.ERRANDS)
            yield from ((ENDS, self._unthinking(question)) for question in tasks.QUESTIONS)
            yield FORCED_CALL, self._forced(tasks.ERRANDS[0])
            yield CACHE, self._two_turns()
        if self._reasons:
            yield THINKING_ON, self._thinking(THINKING_ON, tasks.QUESTIONS[0], None)
            for question, cap in zip(tasks.QUESTIONS, tasks.CAPS, strict=True):
                yield THINKING_CAPPED, self._thinking(THINKING_CAPPED, question, cap)
        yield SCHEMA, self._schema()
        yield from ((LOAD, self._story()) for _ in range(2))

    def _unthinking(self, question: Question) -> Rounds[None]:
        (result,) = yield from generate([self._request([_user(question.text)], thinking=False)])
        self._judge(ENDS, question.text, result, _lacks(question.answer, result))
        if self._reasons:
            fault = "it reasoned" if result.reasoning.strip() else None
            self._judge(THINKING_OFF, question.text, result, fault=fault)

    def _thinking(self, check: str, question: Question, cap: int | None) -> Rounds[None]:
        request = self._request([_user(question.text)], thinking=True, thinking_token_budget=cap)
        (result,) = yield from generate([request])
        thought = len(self._tokenizer.encode(result.reasoning.strip(), add_special_tokens=False))
        over = cap is not None and thought > cap + 2  # text may be tokenised anew in another way
        fault = f"it reasoned for {thought} tokens, with a cap of {cap}" if over else None
        mistake = _lacks(question.answer, result) if thought else "it did not reason"
        self._judge(check, question.text, result, mistake, fault)

    def _errand(self, errand: Errand) -> Rounds[None]:
        asked = _user(errand.text)
        (result,) = yield from generate([self._request([asked], tool_choice="auto")])
        self._judge(CALL, errand.text, result, _miscalled(errand, result))
        if not result.tool_calls:  # the next turn can be tried all the same
            (result,) = yield from generate(
                [self._request([asked], thinking=False, tool_choice=errand.tool)]
            )
        said = {"role": "assistant", "content": result.text, "tool_calls": result.tool_calls}
        turns = {RESULT: said}
        if result.reasoning.strip():
            turns = {RESULT: said | {"reasoning": result.reasoning}, BARE_RESULT: said}
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": errand.result}
            for call in result.tool_calls
        ]
        if not results:
            return self._report(Finding(RESULT, "skipped", "the model finished no call"))
        answers = yield from generate(
            [self._request([asked, turn, *results], tool_choice="auto") for turn in turns.values()]
        )
        for check, answer in zip(turns, answers, strict=True):
            mistake = "it called again" if answer.tool_calls else _lacks(errand.answer, answer)
            self._judge(check, f"{errand.text} Result: {errand.result}", answer, mistake)

    def _forced(self, errand: Errand) -> Rounds[None]:
        request = self._request([_user(errand.text)], thinking=False, tool_choice=errand.tool)
        (result,) = yield from generate([request])
        lost = result.finish_reason == "stop" and not result.tool_calls
        fault = "the call that it had to make was not found" if lost else None
        self._judge(FORCED_CALL, errand.text, result, _miscalled(errand, result), fault)

    def _schema(self) -> Rounds[None]:
        prompt = [_user(tasks.EXTRACTION)] if self._chats else f"{tasks.EXTRACTION}\n"
        (result,) = yield from generate(
            [self._request(prompt, thinking=False, json_schema=tasks.SCHEMA)]
        )
        fault = None
        try:
            if result.finish_reason == "stop":
                jsonschema.validate(json.loads(result.text), tasks.SCHEMA)
        except (ValueError, jsonschema.ValidationError):
            fault = "the answer does not follow the schema"
        self._judge(SCHEMA, tasks.EXTRACTION, result, _lacks(tasks.EXTRACTED, result), fault)

    def _two_turns(self) -> Rounds[None]:
        salt, asked = secrets.token_hex(8), _user(tasks.FIRST_TURN.text)
        (first,) = yield from generate([self._request([asked], thinking=False, cache_salt=salt)])
        said = {"role": "assistant", "content": first.text}
        messages = [asked, said, _user(tasks.SECOND_TURN.text)]
        second, fresh = yield from generate(
            [
                self._request(messages, thinking=False, cache_salt=each, logprobs=0)
                for each in (salt, secrets.token_hex(8))
            ]
        )
        shared = len(common_start([first.prompt_token_ids, second.prompt_token_ids]))
        fault = None
        if second.choices != fresh.choices:
            fault = "the answer from the cache is not the one without it"
        elif self._llm.loaded.options.prefix_cache and second.cached_tokens < shared - 2 * BLOCK:
            fault = f"{second.cached_tokens} tokens came from the cache, of {shared} that it had"
        mistake = _lacks(tasks.SECOND_TURN.answer, second)
        self._judge(CACHE, tasks.SECOND_TURN.text, second, mistake, fault)

    def _story(self) -> Rounds[None]:
        """The first run is alone. It is sampled, since that would show the least difference."""
        params = SamplingParams(
            max_tokens=16,
            temperature=1,
            seed=0,
            logprobs=5,
            ignore_eos=True,
            lora=self._lora,
            cache_salt=secrets.token_hex(8),
        )
        (result,) = yield from generate([self._llm.inputs.request(tasks.STORY, params)])
        if not self._alone:
            self._alone = result
        elif result.choices == self._alone.choices:
            self._report(Finding(LOAD, "ok"))
        else:
            reason = "its tokens or logprobs are not those that it got alone"
            self._report(Finding(LOAD, "fault", reason, tasks.STORY, result.text))

    def _request(
        self, prompt: Any, thinking: bool | None = None, tool_choice: str = "none", **params: Any
    ) -> GenerationRequest:
        """With `thinking` left as None, the model does as it would by default."""
        tools, calling = read_tools(tasks.TOOLS, tool_choice)
        variables: dict[str, Any] = {"tools": tools} if calling.tools else {}
        variables |= {} if thinking is None else {"enable_thinking": thinking}
        thinks = self._reasons and thinking is not False
        most = _ANSWER + ((params.get("thinking_token_budget") or _THOUGHT) if thinks else 0)
        settings = SamplingParams(max_tokens=most, temperature=0, lora=self._lora, **params)
        prompt = prompt if isinstance(prompt, str) else list(map(with_plain_calls, prompt))
        return self._llm.inputs.request(prompt, settings, variables, calling)

    def _judge(
        self,
        check: str,
        asked: str,
        result: Result,
        mistake: str | None = None,
        fault: str | None = None,
    ) -> None:
        names = [tool["function"]["name"] for tool in tasks.TOOLS]
        fault = fault_in(result.choices[0], self._tokenizer, names) or fault
        if result.finish_reason == "length":
            mistake = f"it had not finished after {len(result.token_ids)} tokens"
        verdict: Verdict = "fault" if fault else "wrong" if mistake else "ok"
        raw = self._tokenizer.decode(result.token_ids)
        self._report(Finding(check, verdict, fault or mistake or "", asked, raw))


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _lacks(pattern: str, result: Result) -> str | None:
    right = re.search(pattern, result.text, re.IGNORECASE | re.DOTALL)
    return None if right else "the answer is not the right one"


def _miscalled(errand: Errand, result: Result) -> str | None:
    if not result.tool_calls:
        return "it made no call"
    call = result.tool_calls[0]
    right = call.name == errand.tool and errand.argument in str(call.arguments)
    return None if right else "it made the wrong call"
