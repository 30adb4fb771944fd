"""A file of prompts: one a line, as plain text or as JSON."""

from typing import Any

from chairlift.errors import OptionError
from chairlift.files.json import parse_json
from chairlift.files.text import TextFile, flaw


def read_prompts(path: str) -> list[Any]:
    as_json = path.lower().endswith((".jsonl", ".ndjson"))
    prompts = []
    with TextFile(path) as file:
        for number, line in enumerate(file.lines(), 1):
            try:
                if problem := flaw(line):
                    raise ValueError(problem)
                if line.strip():
                    prompts.append(_from_json(line) if as_json else line.strip())
            except ValueError as error:
                raise OptionError(f"{file.name}, line {number}: {error}") from None
    return prompts


def _from_json(line: str) -> Any:
    value = parse_json(line)
    if not isinstance(value, dict):
        return value
    for key, prompt in value.items():
        if key.lower() in ("prompt", "messages"):
            return prompt
    raise ValueError('an object needs "prompt" or "messages"')
