"""`chairlift check`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from textwrap import indent
from typing import Any

from rich.console import Console

from chairlift.check import generating, scoring
from chairlift.check.findings import Finding
from chairlift.cli.flags import (
    MODEL_HELP,
    Flags,
    Parser,
    add_engine,
    add_json,
    engine_given,
    only_adapter,
)
from chairlift.cli.output import printable, table
from chairlift.config import default_model
from chairlift.llm.llm import LLM

_VERDICTS = {"fault": "FAULT of the engine", "wrong": "the model is wrong", "ok": "ok"}


def add_flags(parser: Parser) -> None:
    parser.add_argument("model", nargs="?", default=default_model(), help=MODEL_HELP)
    add_json(parser)
    add_engine(parser)


def run(flags: Flags) -> int:
    findings = _examine(flags)
    faults = sum(finding.verdict == "fault" for finding in findings)
    if flags.json:
        rows = list(map(asdict, findings))
        print(json.dumps({"model": flags.model, "faults": faults, "findings": rows}))
    else:
        print(printable(_described(findings, faults)))
    return 1 if faults else 0


def _examine(flags: Flags) -> list[Finding]:
    findings: list[Finding] = []
    lora = only_adapter(flags)
    with (
        LLM(flags.model, **engine_given(flags)) as llm,
        Console(stderr=True).status("checking, which can take a few minutes") as status,
    ):

        def report(finding: Finding) -> None:
            findings.append(finding)
            status.update(f"checking: {len(findings)} answers so far")

        match llm.inputs.model.task:
            case "generate":
                generating.Examiner(llm, report, lora).run()
            case "embed":
                scoring.examine_embedder(llm, report)
            case "rerank":
                scoring.examine_reranker(llm, report)
    order = [scoring.CLOSEST, *generating.CHECKS]
    return sorted(findings, key=lambda finding: (order.index(finding.check), finding.asked))


def _described(findings: Sequence[Finding], faults: int) -> str:
    checks = dict.fromkeys(finding.check for finding in findings)
    parts = [table([_row(check, [f for f in findings if f.check == check]) for check in checks])]
    for finding in (f for f in findings if f.verdict in ("fault", "wrong")):
        lines = [f"{finding.check}: {_VERDICTS[finding.verdict]}: {finding.reason}"]
        if finding.asked:
            lines.append(f"  asked: {finding.asked}")
        if finding.raw:
            lines.append(indent(finding.raw, "  | ", lambda line: True))
        parts.append("\n".join(lines))
    mistakes = sum(finding.verdict == "wrong" for finding in findings)
    parts.append(f"Faults of the engine: {faults}. Mistakes of the model: {mistakes}.")
    return "\n\n".join(parts)


def _row(check: str, findings: Sequence[Finding]) -> dict[str, Any]:
    if not (tried := [finding.verdict for finding in findings if finding.verdict != "skipped"]):
        return {"check": check, "right": "", "verdict": f"skipped: {findings[0].reason}"}
    worst = next(words for verdict, words in _VERDICTS.items() if verdict in tried)
    return {"check": check, "right": f"{tried.count('ok')} of {len(tried)}", "verdict": worst}
