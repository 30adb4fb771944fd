"""The manual's links lead somewhere, its commands parse, and its library examples run."""

import re
import runpy
import shlex

import pytest
from checkpoints import SMOL
from helpers import ROOT

from chairlift.cli import build_parser
from chairlift.config import DEFAULT_MODEL, SPECS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for line in re.findall(
        r"^chairlift ([a-z]+ .*)$", "".join(blocks(page, "sh")).replace("\\\n", ""), re.M
    ):
        assert build_parser().parse_args(shlex.split(line, comments=True)).run


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def test_the_performance_tables_are_the_stored_results():
    tables = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
    assert tables["rewritten"]() == tables["PAGE"].read_text(), "run benchmarks/tables.py"


def test_every_option_is_documented():
    text = (ROOT / "docs/library.md").read_text()
    assert [name for name in SPECS if f"`{name}`" not in text] == []


def test_the_library_examples_run(smol_folder, capsys):
    code = "".join(
        blocks(ROOT / "README.md", "python")
        + blocks(ROOT / "docs/library.md", "python")
        + blocks(ROOT / "docs/embeddings.md", "python")
    )
    exec(code.replace(DEFAULT_MODEL, SMOL), {"__name__": "example"})
    assert "Paris" in capsys.readouterr().out
