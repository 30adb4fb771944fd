"""Jobs with their real worker, which a row can hang or exhaust."""

import checkpoints
from jobs import read

from chairlift.cli import main
from chairlift.workers import pool

GREEDY = """{% set text = messages[-1].content %}
{%- if text == "large" %}{% set held = "a" * (text | length) ** 12 %}{{ spin(held) }}{% endif %}
{%- if text == "slow" %}{{ spin(text) }}{% endif %}{{ text }}"""
SPIN = "{% macro spin(held) %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endmacro %}"


def test_a_row_past_the_workers_limits_fails_alone(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "MAX_SECONDS", 0.5)
    monkeypatch.setattr(pool, "MAX_MEMORY", 2**25)
    (folder := tmp_path / "model").mkdir()
    model = checkpoints.edited(tiny, folder, "tokenizer_config.json", chat_template=SPIN + GREEDY)
    (tmp_path / "in.csv").write_text("text\na\nslow\nb\nlarge\nc\n")
    flags = ["--model", model, "--threads", 1, "--prompt", "{text}", "--max-tokens", 2]
    arguments = ["batch", tmp_path / "in.csv", "-o", tmp_path / "out.csv", *flags]
    assert main(list(map(str, arguments))) == 3
    errors = {row["text"]: row["error"] for row in read(tmp_path / "out.csv")}
    assert "0.5 seconds" in errors.pop("slow") and "32 MiB" in errors.pop("large")
    assert errors == {"a": "", "b": "", "c": ""}
