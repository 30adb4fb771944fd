"""Talk to a model in the terminal."""

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from chairlift.cli.flags import (
    Flags,
    Parser,
    add_engine,
    add_model,
    add_sampling,
    engine_given,
    only_adapter,
    sampling_given,
)
from chairlift.cli.output import printable
from chairlift.cli.startup import without_collections
from chairlift.errors import RequestError
from chairlift.request import SamplingParams

if TYPE_CHECKING:
    from chairlift.engine.llm import LLM

Message = dict[str, str]

_HELP = "Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit leaves."


def add_flags(parser: Parser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    add_model(parser)
    add_sampling(parser)
    add_engine(parser)


def run(flags: Flags) -> int:
    with without_collections():
        import readline  # noqa: F401  (gives `input` its editing and history)

        from chairlift.engine.llm import LLM

    params = SamplingParams(**sampling_given(flags), lora=only_adapter(flags))
    opening = [{"role": "system", "content": flags.system}] if flags.system else []
    with LLM(flags.model, **engine_given(flags)) as llm:
        llm._engine.model.require("generate")
        _note(_HELP)
        messages = list(opening)
        while (line := _read()) != "/exit":
            if line == "/clear":
                messages = list(opening)
            elif line in ("/help", "/?"):
                _note(_HELP)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    messages = [*asked, _answer(llm, asked, params)]
                except RequestError as error:
                    too_long = error.code == "context_length_exceeded"
                    _note(f"chairlift: {error}" + ". /clear starts again" * too_long)
    return 0


def _read() -> str:
    try:
        return input("\n> " if sys.stdin.isatty() else "").strip()
    except KeyboardInterrupt:
        return ""
    except EOFError:
        _note("")
        return "/exit"


def _answer(llm: "LLM", messages: list[Message], params: SamplingParams) -> Message:
    """What was said before an interruption stays in the conversation."""
    before, began, times = llm.stats, time.perf_counter(), []
    text = reasoning = ending = ""
    deltas = llm.stream(messages, params)
    with suppress(KeyboardInterrupt):
        for delta in deltas:
            times += [time.perf_counter()] * len(delta.token_ids)
            thought = printable(delta.reasoning)
            if thought and sys.stderr.isatty():
                print(f"\x1b[2m{thought}\x1b[0m", end="", file=sys.stderr, flush=True)
            gap = "\n" * bool(reasoning and delta.text and not text)
            print(gap + printable(delta.text), end="", flush=True)
            text, reasoning = text + delta.text, reasoning + delta.reasoning
            ending = delta.finish_reason or ""
    del deltas  # which aborts the request
    print(flush=True)

    after = llm.stats
    read, cached = (
        getattr(after, n) - getattr(before, n) for n in ("prompt_tokens", "cached_tokens")
    )
    figures = [f"{read} tokens in, {cached} of them cached", f"{len(times)} out"]
    if times:
        figures.append(f"the first after {times[0] - began:.2f} s")
    if times and times[-1] - times[0] > 1e-3:
        figures.append(f"{(len(times) - 1) / (times[-1] - times[0]):.0f} a second")
    figures += {"": ["stopped"], "length": ["cut off at the limit"]}.get(ending, [])
    _note(f"[{'; '.join(figures)}]")
    return {"role": "assistant", "content": text} | ({"reasoning": reasoning} if reasoning else {})


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
