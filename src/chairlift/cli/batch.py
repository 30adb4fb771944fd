"""Answer every row of a file. Run the same command again to resume."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from chairlift.cli.flags import (
    Flags,
    Parser,
    add_engine,
    add_json,
    add_model,
    add_ray,
    add_sampling,
    engine_given,
    only_adapter,
    sampling_given,
)
from chairlift.cli.output import printable
from chairlift.config import EngineOptions
from chairlift.errors import OptionError
from chairlift.files.json import parse_json
from chairlift.files.text import TextFile
from chairlift.request import SamplingParams

SOME_ROWS_FAILED = 3


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="OpenAI's Batch JSONL; with --prompt any CSV, TSV or JSONL")
    add(
        "-o", "--output", type=Path, required=True, help="a .jsonl; with --prompt also .csv or .tsv"
    )
    add("--prompt", help="with columns in braces, as in 'Classify: {text}'")
    add("--system", metavar="TEXT", help="a system prompt to go with --prompt")
    add("--schema", metavar="FILE", help="a JSON Schema that every answer follows")
    add_model(parser)
    add(
        "--served-model-name",
        action="append",
        default=[],
        metavar="NAME",
        help="what rows call the model",
    )
    add_ray(parser)
    add_json(parser)
    add_sampling(parser)
    add_engine(parser)


def run(flags: Flags) -> int:
    from chairlift.batch.inputs import Recipe
    from chairlift.batch.job import run_job
    from chairlift.batch.tasks import Runner
    from chairlift.cli.progress import job_progress

    if flags.system and flags.prompt is None:
        raise OptionError("--system goes with --prompt")
    options, defaults = EngineOptions.resolve(engine_given(flags)), sampling_given(flags)
    SamplingParams(**defaults)
    if flags.schema:
        defaults["response_format"] = {
            "type": "json_schema",
            "json_schema": {"schema": _schema(flags.schema)},
        }
    names, seed = [*flags.served_model_name, flags.model], defaults.pop("seed", 0)
    if flags.prompt is not None and (adapter := only_adapter(flags)):
        defaults["model"] = adapter
    recipe = Recipe(
        prompt=flags.prompt,
        system=flags.system,
        defaults=defaults,
        seed=seed,
        names=[*names, *(options.lora or ())],
    )

    def start(begun_with: int | None) -> Runner:
        nonlocal options
        if not (options.max_model_len or options.kv_cache_tokens):  # or it would follow free memory
            options = replace(options, max_model_len=begun_with)
        if not flags.ray:
            from chairlift.batch.local import LocalRunner

            return LocalRunner(flags.model, options, names)
        from chairlift.cluster.connect import connect

        model, options = cleanup.enter_context(connect(flags.ray, flags.model, options))
        from chairlift.cluster.batch import RayRunner

        return RayRunner(model, options, names)

    with ExitStack() as cleanup, job_progress() as watch:
        tally = run_job(flags.input, flags.output, recipe, start, watch)
    for line in tally.first_failures:
        print(printable(line), file=sys.stderr)
    if flags.json:
        print(json.dumps(asdict(tally)))
    else:
        answered = tally.done - tally.failed
        counts = f"{answered:,} row{'s' * (answered != 1)} answered and {tally.failed:,} failed"
        earlier = f", {tally.resumed:,} of them before this run" if tally.resumed else ""
        print(f"{counts}{earlier}: {flags.output} ({tally.seconds:.1f} s)")
    return SOME_ROWS_FAILED if tally.failed else 0


def _schema(path: str) -> dict[str, Any]:
    with TextFile(path) as file:
        text = "".join(file.lines())
    try:
        if isinstance(schema := parse_json(text), dict):
            return schema
        raise ValueError("it is not an object")
    except ValueError as error:
        raise OptionError(f"{path} is not a JSON Schema: {error}") from None
