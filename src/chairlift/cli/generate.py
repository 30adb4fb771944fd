"""`chairlift generate`."""

import json
import os
import stat
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from chairlift.cli import demo
from chairlift.cli.flags import (
    Flags,
    Parser,
    add_engine,
    add_image,
    add_json,
    add_model,
    add_sampling,
    add_thinking,
    engine_given,
    engine_value,
    greedy_unless_chosen,
    only_adapter,
    sampling_given,
    thinking_given,
)
from chairlift.cli.output import printable
from chairlift.config import EngineOptions
from chairlift.engine.stepper import clock
from chairlift.errors import OptionError
from chairlift.files.prompts import read_prompts
from chairlift.llm.llm import LLM, as_conversation
from chairlift.request import Result, SamplingParams


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "prompts", nargs="*", metavar="PROMPT", help="with none, standard input or a built-in set"
    )
    parser.add_argument(
        "-f", "--file", help="one prompt a line, or JSON lines in a .jsonl; - for standard input"
    )
    parser.add_argument("--raw", action="store_true", help="do not use the chat template")
    add_image(parser, "each prompt")
    add_thinking(parser)
    add_model(parser)
    add_json(parser)
    add_sampling(parser)
    add_engine(parser)


def run(flags: Flags) -> int:
    if flags.raw and flags.thinking is not None:
        raise OptionError("--thinking needs the chat template, which --raw leaves out")
    if flags.raw and flags.image:
        raise OptionError("--image needs the chat template, which --raw leaves out")
    options, sampling = engine_given(flags), sampling_given(flags)
    sampling["lora"] = only_adapter(flags)
    params, prompts = SamplingParams(**sampling), _prompts(flags)
    if flags.image and not prompts:
        prompts = ["Describe this picture."]
    if prompts:
        _, summary = _generate(flags, prompts, params, options)
    else:
        summary = _demonstrate(flags, SamplingParams(**demo.SAMPLING | sampling), options)
    return 1 if summary["failed"] else 0


def _demonstrate(flags: Flags, params: SamplingParams, options: dict[str, Any]) -> dict[str, Any]:
    options["slots"] = engine_value(flags, "slots") or demo.SLOTS
    results, summary = _generate(flags, demo.PROMPTS, params, options)
    resolved = EngineOptions.resolve(options)
    # A second run would write over these, or find the first one's prompts there.
    kept = resolved.record or resolved.save_profile or resolved.prefix_cache_dir
    if not (flags.json or kept or flags.policy or resolved.policy != "continuous"):
        print("\nThe same prompts again, in static batches:", file=sys.stderr)
        options |= {"policy": "static", "max_gap_ms": 0}
        again, static = _generate(flags, demo.PROMPTS, params, options, shown=False)
        same = [result.text for result in results] == [result.text for result in again]
        print(demo.comparison({"continuous": summary, "static": static}, same), file=sys.stderr)
        print(demo.next_steps(flags.model), file=sys.stderr)
    return summary


def _generate(
    flags: Flags,
    prompts: list[Any],
    params: SamplingParams,
    options: dict[str, Any],
    shown: bool = True,
) -> tuple[list[Result], dict[str, Any]]:
    results: list[Result] = []
    with LLM(flags.model, **options) as llm, _watched(llm, len(prompts)) as pause:
        llm.inputs.model.require("generate")
        params = greedy_unless_chosen(params, llm.inputs.model.has_own_sampling)
        began = clock()
        sent = prompts if flags.raw else [_asking(each, flags.image) for each in prompts]
        try:
            for result in llm.as_completed(sent, params, **thinking_given(flags)):
                results.append(result)
                if shown:
                    with pause():
                        _show(result, prompts, flags.json)
        finally:  # after Ctrl-C too, what has finished is kept
            results.sort(key=lambda result: result.index)
            summary = _summary(results, llm.stats, clock() - began)
            if flags.json:
                with pause():
                    print(json.dumps({"results": list(map(asdict, results)), "summary": summary}))
    if shown:
        print(_SUMMARY.format(**summary), file=sys.stderr)
    return results, summary


def _asking(prompt: Any, images: list[Path]) -> Any:
    if not images:
        return as_conversation(prompt)
    if not isinstance(prompt, str):
        raise OptionError("--image goes with prompts that are text")
    return [{"role": "user", "content": [*images, prompt]}]


def _watched(llm: LLM, total: int) -> AbstractContextManager[Any]:
    if not sys.stderr.isatty():
        return nullcontext(nullcontext)
    from chairlift.cli.live import live_slots

    return live_slots(llm, total)


def _prompts(flags: Flags) -> list[Any]:
    for text in flags.prompts:
        if os.path.lexists(text if text.endswith(".gguf") else f"{text}/config.json"):
            print(
                f"chairlift: {text} is taken as a prompt: a model goes after --model",
                file=sys.stderr,
            )
    if flags.file:
        if not (prompts := read_prompts(flags.file)):
            raise OptionError(f"{flags.file} has no prompts")
        return flags.prompts + prompts
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    piped = stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return flags.prompts or (read_prompts("-") if piped else [])


def _show(result: Result, prompts: list[Any], as_json: bool) -> None:
    if result.error:
        print(f"chairlift: prompt {result.index + 1}: {result.error}", file=sys.stderr)
    elif not as_json:
        asked = " ".join(str(prompts[result.index]).split())
        if len(asked) > 70:
            asked = f"{asked[:70]}..."
        text = result.text
        if len(prompts) > 1:
            text = f"[{result.index + 1}] {asked}\n{text}\n"
        print(printable(text) if sys.stdout.isatty() else text, flush=True)


def _summary(results: list[Result], stats: Any, seconds: float) -> dict[str, Any]:
    waits = sorted(result.timings.first_token for result in results if not result.error) or [0.0]
    return {
        **asdict(stats),
        "requests": len(results),
        "failed": sum(result.error is not None for result in results),
        "seconds": seconds,
        "output_tokens_per_second": stats.generated_tokens / seconds,
        "median_first_token": waits[len(waits) // 2],
        "longest_first_token": waits[-1],
    }


_SUMMARY = """\
requests            {requests} ({failed} failed) in {seconds:.1f} s and {steps} steps
tokens              {prompt_tokens} in ({cached_tokens} cached), {generated_tokens} out
throughput          {output_tokens_per_second:.1f} output tokens/s
slot utilisation    {slot_utilization:.0%} of {slots} slots
first token         {median_first_token:.2f} s median, {longest_first_token:.2f} s longest
longest decode gap  {longest_decode_gap:.3f} s
ran on              {isa}, threads: {threads}, weights: {weights}"""
