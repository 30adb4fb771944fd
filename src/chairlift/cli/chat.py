"""`chairlift chat`."""

import io
import readline  # noqa: F401  (gives `input` its editing and history)
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from chairlift.cli.flags import (
    Flags,
    Parser,
    add_engine,
    add_image,
    add_model,
    add_sampling,
    add_thinking,
    engine_given,
    greedy_unless_chosen,
    only_adapter,
    sampling_given,
    thinking_given,
)
from chairlift.cli.output import printable
from chairlift.engine.stats import Stats
from chairlift.errors import RequestError
from chairlift.llm.llm import LLM
from chairlift.request import SamplingParams

Message = dict[str, Any]

_HELP = "Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit leaves."
_DIM = "\x1b[2m{}\x1b[0m"


def add_flags(parser: Parser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    add_image(parser, "the first message")
    add_thinking(parser)
    add_model(parser)
    add_sampling(parser)
    add_engine(parser)


def run(flags: Flags) -> int:
    if isinstance(sys.stdin, io.TextIOWrapper):  # so that a bad byte spoils only its own line
        sys.stdin.reconfigure(errors="surrogateescape")
    params = SamplingParams(**sampling_given(flags), lora=only_adapter(flags))
    opening = [{"role": "system", "content": flags.system}] if flags.system else []
    with LLM(flags.model, **engine_given(flags)) as llm:
        llm.inputs.model.require("generate")
        params = greedy_unless_chosen(params, llm.inputs.model.has_own_sampling)
        if flags.image:  # so that one which cannot be used is refused before anything is typed
            llm.tokenize([{"role": "user", "content": flags.image}])
        _note(_HELP)
        messages = list(opening)
        while (line := _read()) != "/exit":
            if line == "/clear":
                messages = list(opening)
            elif line in ("/help", "/?"):
                _note(_HELP)
            elif line:
                is_first = len(messages) == len(opening)
                content = [*flags.image, line] if flags.image and is_first else line
                asked = [*messages, {"role": "user", "content": content}]
                try:
                    messages = [*asked, _answer(llm, asked, params, thinking_given(flags))]
                except RequestError as error:
                    too_long = error.code == "context_length_exceeded"
                    remedy = ". /clear starts again" if too_long else ""
                    _note(f"chairlift: {error}{remedy}")
    return 0


def _read() -> str:
    try:
        return input("\n> " if sys.stdin.isatty() else "").strip()
    except KeyboardInterrupt:
        return ""
    except EOFError:
        _note("")
        return "/exit"


def _answer(
    llm: LLM, messages: list[Message], params: SamplingParams, variables: dict[str, Any]
) -> Message:
    """What was said before an interruption stays in the conversation."""
    before, began = llm.stats, time.perf_counter()
    waits: list[float] = []  # for each token, from the start
    text = reasoning = ending = ""
    deltas = llm.stream(messages, params, **variables)
    with suppress(KeyboardInterrupt):
        for delta in deltas:
            waits += [time.perf_counter() - began] * len(delta.token_ids)
            if sys.stderr.isatty() and delta.reasoning:
                print(_DIM.format(printable(delta.reasoning)), end="", file=sys.stderr, flush=True)
            reasoning += delta.reasoning
            if sys.stderr.isatty() and reasoning and delta.text and not text:
                _note("")
            text += delta.text
            print(printable(delta.text), end="", flush=True)
            ending = delta.finish_reason or ""
    del deltas  # which aborts the request
    print(flush=True)
    _note(f"[{'; '.join(_figures(before, llm.stats, waits, ending))}]")
    return {"role": "assistant", "content": text} | ({"reasoning": reasoning} if reasoning else {})


def _figures(before: Stats, after: Stats, waits: list[float], ending: str) -> Iterator[str]:
    read = after.prompt_tokens - before.prompt_tokens
    yield f"{read} tokens in, {after.cached_tokens - before.cached_tokens} of them cached"
    yield f"{len(waits)} out"
    if waits:
        yield f"the first after {waits[0]:.2f} s"
    if waits and waits[-1] - waits[0] > 1e-3:
        yield f"{(len(waits) - 1) / (waits[-1] - waits[0]):.0f} a second"
    if not ending:
        yield "stopped"
    elif ending == "length":
        yield "cut off at the limit"


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
