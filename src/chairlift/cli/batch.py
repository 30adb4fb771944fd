"""`chairlift batch`."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from chairlift.batch.accuracy_chart import draw
from chairlift.batch.job import RunOptions, run_job
from chairlift.batch.labels import LabelFlags
from chairlift.batch.local import LocalRunner
from chairlift.batch.requesting import as_begun, with_fields, with_schema_file
from chairlift.batch.spec import JobSpec
from chairlift.batch.tasks import Runner
from chairlift.batch.written import ORDERS
from chairlift.cli.flags import (
    MODEL_HELP,
    Flags,
    Parser,
    add_engine,
    add_json,
    add_ray,
    add_sampling,
    add_thinking,
    engine_given,
    flag,
    number,
    only_adapter,
    sampling_given,
)
from chairlift.cli.job_summary import summary
from chairlift.cli.output import printable
from chairlift.cli.progress import job_progress
from chairlift.config import EngineOptions, default_model
from chairlift.errors import ChairliftError, OptionError
from chairlift.labelling.defaults import EMBEDDERS, embedder_options, pins_model
from chairlift.request import SamplingParams
from chairlift.simulate.plots import check_plot

SOME_ROWS_FAILED = 3

# A flag, and those of which it needs one.
_NEEDS = dict.fromkeys(
    ("system", "labels", "examples", "fields", "embed", "sheet"), ("prompt",)
) | {
    "truncate": ("embed",),
    "dates": ("fields",),
    "describe": ("labels", "examples"),
    "priors": ("labels", "examples"),
    "multi_label": ("labels", "examples"),
    "truth": ("labels", "examples"),
    "plot": ("truth",),
}


def add_flags(parser: Parser) -> None:
    parser.set_defaults(began=None)
    add = parser.add_argument
    tables = "CSV, TSV, JSONL, Excel or Parquet"
    add(
        "input",
        metavar="INPUT",
        help=f"OpenAI's Batch JSONL; with --prompt a folder, or any {tables}",
    )
    add("-o", "--output", type=Path, required=True, help=f"a .jsonl; with --prompt any {tables}")
    add("--prompt", help="with columns in braces, as in 'Classify: {text}'")
    add("--system", metavar="TEXT", help="a system prompt to go with --prompt")
    add("--model", help=f"{MODEL_HELP}; for labels, by default with an embedder's help")
    add(
        "--served-model-name",
        action="append",
        default=[],
        metavar="NAME",
        help="what rows call the model",
    )
    add_ray(parser)
    add_json(parser)

    add = parser.add_argument_group("labels").add_argument
    add("--labels", metavar="A,B,C|FILE", help="pick one of these for each row, with a confidence")
    add(
        "--describe",
        nargs=2,
        action="append",
        metavar=("LABEL", "TEXT"),
        help="what a label means; repeatable",
    )
    add("--examples", metavar="FILE", help="rows like the input's, with a label column")
    add(
        "--priors",
        metavar="A=N,B=N|equal",
        help="the labels' shares of the rows, as counts or percentages; 85,15 follows the order "
        "of the labels (default: estimated)",
    )
    add(
        "--multi-label",
        action="store_true",
        default=None,
        help="a row may have any number of labels, each with a probability",
    )
    add("--truth", metavar="COLUMN", help="report the accuracy against these true labels")
    add("--plot", type=Path, metavar="FILE", help="draw that report as a .png or an .svg")

    add = parser.add_argument_group("fields, each of which gets a column").add_argument
    add(
        "--fields",
        metavar="LIST",
        help="as in 'name, age:int, tags:text[], mood:happy|sad'; a ? allows null",
    )
    add("--dates", choices=ORDERS, help="how to read 03/04/2027 (default: as the other dates show)")
    add("--schema", metavar="FILE", help="a JSON Schema that every answer follows")

    add = parser.add_argument_group("vectors").add_argument
    add("--embed", action="store_true", default=None, help="answer with each prompt's vector")
    add("--truncate", action="store_true", default=None, help="cut a text that is too long")

    add = parser.add_argument_group("files and runs").add_argument
    add("--limit", type=number(int, 1), metavar="N", help="only the first rows, for a trial")
    add("--retry-failed", action="store_true", help="do the rows that failed again")
    add("--overwrite", action="store_true", help="discard the output, and start again")
    add("--sheet", metavar="NAME", help="of a workbook (default: the one with the columns)")
    add("--encoding", metavar="NAME", help="of the input, labels and examples (default: detected)")
    add(
        "--multiline",
        action="store_true",
        help="a quoted CSV cell is one cell, even if its lines look like rows",
    )
    add(
        "--no-escape",
        dest="escape",
        action="store_false",
        help="put no ' before a CSV cell that a spreadsheet would run as a formula",
    )
    add_thinking(parser, "off for labels, fields and schemas, or else the model's")
    add_sampling(parser)
    add_engine(parser)


def run(flags: Flags) -> int:
    _check_flags(flags)
    check_plot(flags.plot)
    options = EngineOptions.resolve(engine_given(flags))
    named = default_model() if flags.model is None else flags.model
    names = [*flags.served_model_name, named]
    spec = _spec(flags, [*names, *(options.lora or ())])
    spec = replace(spec, picks_models=flags.model is None and not pins_model(options))
    how = RunOptions(**{field.name: getattr(flags, field.name) for field in fields(RunOptions)})
    labels = LabelFlags(
        flags.labels, flags.examples, flags.describe, flags.priors, bool(flags.multi_label)
    )

    def start(begun_with: Mapping[str, Any], picked: Sequence[str]) -> Runner:
        model, *helpers = picked or [named]
        suited = embedder_options(options) if picked and model in EMBEDDERS else options
        resumed = as_begun(suited, begun_with)
        if not flags.ray:
            return LocalRunner(model, resumed, names, *helpers)
        from chairlift.cluster.connect import connect

        wanted = [(model, resumed), *((name, embedder_options(options)) for name in helpers)]
        (model, portable), *_ = cleanup.enter_context(connect(flags.ray, *wanted))
        from chairlift.cluster.batch import RayRunner

        return RayRunner(model, portable, names, *helpers)

    with ExitStack() as cleanup:
        try:
            with job_progress() as watch:
                stats = run_job(flags.input, flags.output, spec, start, watch, how, labels)
        except ChairliftError as error:
            # Said now, since Ray ends the process as it leaves a cluster whose node has died.
            print(f"chairlift: {error}", file=sys.stderr)
            return 1
    stats.seconds = time.perf_counter() - flags.began
    for line in stats.first_failures:
        print(printable(line), file=sys.stderr)
    print(json.dumps(asdict(stats)) if flags.json else printable(summary(stats, flags.output)))
    if flags.plot and stats.accuracy:
        draw(stats.accuracy, flags.plot)
    return SOME_ROWS_FAILED if stats.failed else 0


def _check_flags(flags: Flags) -> None:
    given = {name for name, value in vars(flags).items() if value is not None}
    for name, needed in _NEEDS.items():
        if name in given and given.isdisjoint(needed):
            raise OptionError(f"{flag(name)} goes with {flag(needed[0])}")
    if given >= {"schema", "fields"}:
        raise OptionError("--schema and --fields cannot be used together")
    for name in ("priors", "plot"):
        if given >= {name, "multi_label"}:
            raise OptionError(f"{flag(name)} is for one label a row, so not for --multi-label")
    if flags.overwrite and flags.retry_failed:
        raise OptionError("--overwrite leaves no rows for --retry-failed: give one of them")
    unused = [name for name in ("schema", "fields", *sampling_given(flags)) if name in given]
    if unused and given & {"labels", "examples"}:
        raise OptionError(f"labels are scored, not generated, so leave out {flag(unused[0])}")
    if flags.thinking and given & {"labels", "examples"}:
        raise OptionError(
            "labels are scored with no thinking: for a model to think and then choose, use "
            "--fields 'label:a|b' with --thinking on"
        )
    unused += [name for name in ("labels", "examples", "system", "thinking") if name in given]
    if unused and flags.embed:
        raise OptionError(f"--embed gives vectors, not text, so leave out {flag(unused[0])}")


def _spec(flags: Flags, names: list[str]) -> JobSpec:
    defaults = sampling_given(flags)
    SamplingParams(**defaults)  # for the limits on all of --stop's texts together
    if flags.prompt is not None and (adapter := only_adapter(flags)):
        defaults["model"] = adapter
    spec = JobSpec(
        prompt=flags.prompt,
        system=flags.system,
        seed=defaults.pop("seed", 0),
        defaults=defaults,
        names=names,
        dates=flags.dates,
        embeds=bool(flags.embed),
        truncates=bool(flags.truncate),
        thinking=flags.thinking,
    )
    if flags.fields is not None:
        return with_fields(spec, flags.fields)
    return with_schema_file(spec, flags.schema) if flags.schema else spec
