"""The manual's links lead somewhere, and its commands and programs run."""

import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from checkpoints import SMOL, edited
from helpers import ROOT
from seeing import SMOLVLM
from servers import serving

from chairlift.cli import build_parser, main
from chairlift.config import DEFAULT_MODEL, ENGINE_OPTIONS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASE = "232ad94"  # the commit whose manual users have followed
BENCHMARKS = {path.name for path in ROOT.glob("benchmarks/*.py")} - {"openvino_driver.py"}
BLOCK = re.compile(r"(<!-- not run: .+ -->\n\n)?^```(sh|python)\n((?s:.*?))^```", re.M)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(block):
    return [
        shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines() if line
    ]


def parse_commands(page):
    for _, language, block in BLOCK.findall(page.read_text()):
        for program, *arguments in commands(block) if language == "sh" else ():
            assert program != "./chairlift" or build_parser().parse_args(arguments).run


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_links_lead_somewhere_and_commands_parse(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    parse_commands(page)


def test_the_performance_tables_are_the_stored_results():
    tables = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
    assert tables["rewritten"]() == tables["PAGE"].read_text(), "run benchmarks/tables.py"


def test_every_option_is_documented():
    text = (ROOT / "docs/library.md").read_text()
    assert [name for name in ENGINE_OPTIONS if f"`{name}`" not in text] == []


@pytest.mark.parametrize("name", sorted(BENCHMARKS))
def test_a_benchmark_imports(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    assert runpy.run_path(str(ROOT / "benchmarks" / name))["__doc__"]


class Reader:
    """Follows a page from the top. A server stays up until the page starts another."""

    def __init__(self, model, cleanup):
        self._model, self._cleanup, self._names = model, cleanup, {"__name__": "example"}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]

    def follow(self, language, block):
        block = re.sub(r"127\.0\.0\.1:(8000|11434)", f"127.0.0.1:{self._port}", block)
        if language == "python":
            return exec(block.replace(DEFAULT_MODEL, SMOL), self._names)
        for program, *arguments in commands(re.sub(r'HuggingFaceTB/[^\s"]+', self._model, block)):
            if arguments[:2] == ["pull", self._model]:  # which may be a folder
                arguments[1] = SMOL
            if program != "./chairlift":
                assert b"error" not in subprocess.check_output([program, *arguments])
            elif arguments[0] == "serve":
                self._serve(arguments[1:])
            else:
                (typed := Path("typed")).write_text("Hi\n" * (arguments[0] == "chat"))
                with typed.open() as sys.stdin:
                    assert main(arguments) == 0, arguments

    def _serve(self, arguments):
        self._cleanup.close()
        count = next((i for i, word in enumerate(arguments) if word[0] == "-"), len(arguments))
        model, *others = arguments[:count] or [SMOL]
        flags = *arguments[count:], "--port", self._port, "--served-model-name", SMOL
        self._cleanup.enter_context(serving(model, *flags, others=others))


def runnable(page):
    blocks = BLOCK.findall(page.read_text())
    return [(language, block) for excuse, language, block in blocks if not excuse]


@pytest.fixture
def follow(tiny, tmp_path, monkeypatch, smol_folder):
    """Runs a page of the manual that lies under `root`, with that manual's examples."""

    def run(root, page):
        # These pages' answers have to make sense. The others' commands run long on a real model.
        real = page.name in ("README.md", "batch.md", "library.md", "server.md", "embeddings.md")
        real = real or page.name in ("moving.md", "ollama.md")
        model = SMOL if real else edited(tiny, tmp_path / "model", max_position_embeddings=8192)
        if page.name == "pictures.md":
            model = SMOLVLM
            monkeypatch.setenv("CHAIRLIFT_MAX_IMAGE_TOKENS", "64")
        shutil.copytree(root / "examples", tmp_path / "examples")
        shutil.copy(ROOT / "LICENSE", tmp_path)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "stdin", sys.stdin)
        monkeypatch.setenv("CHAIRLIFT_MODEL", str(model))
        monkeypatch.setenv("CHAIRLIFT_WEIGHTS", "int8")
        monkeypatch.setenv("CHAIRLIFT_CACHE_DIR", str(tmp_path / "cache"))
        with ExitStack() as cleanup:
            reader = Reader(str(model), cleanup)
            for language, block in runnable(page):
                reader.follow(language, block)

    return run


@pytest.mark.slow
@each_page
def test_a_page_runs_as_written(page, follow):
    follow(ROOT, page)


@pytest.mark.slow
def test_the_manuals_programs_pass_mypy_and_wrong_options_do_not(tmp_path):
    for page in PAGES:
        blocks = [block for language, block in runnable(page) if language == "python"]
        (tmp_path / f"page_{page.stem}.py").write_text("\n".join(blocks))
    (tmp_path / "wrong.py").write_text(
        'from chairlift import LLM\nLLM(wieghts="int8")\nLLM(slots="many")\nLLM(weights="int9")'
    )
    command = [sys.executable, "-m", "mypy", "--check-untyped-defs", "--ignore-missing-imports"]
    command += ["--cache-dir", ROOT / ".mypy_cache" / "manual", "."]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    faults = re.findall(r"^(\S+): error", report, re.M)
    assert faults == ["wrong.py:2", "wrong.py:3", "wrong.py:4"], report


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with the release's manual and examples, from git's history."""
    folder = tmp_path_factory.mktemp("released")
    archive = ["git", "-C", ROOT, "archive", RELEASE, "README.md", "docs", "examples"]
    subprocess.run(["tar", "-x", "-C", folder], input=subprocess.check_output(archive), check=True)
    return folder


@pytest.mark.slow
@each_page
def test_a_released_page_still_runs(page, released, follow):
    """Its commands that need a cluster or the reader's own files are only parsed."""
    if not (old := released / page.relative_to(ROOT)).exists():
        pytest.skip("the release had no such page")
    parse_commands(old)
    if runnable(old) != runnable(page):  # or the test above has run the very same
        follow(released, old)


@pytest.mark.slow
def test_no_released_page_is_left_out(released):
    assert {page.name for page in released.rglob("*.md")} <= {page.name for page in PAGES}


@pytest.mark.slow
def test_the_released_examples_still_run(released, tmp_path):
    (tmp_path / "lift.md").write_text("The Zirbel chairlift opens at 7:45.")
    ask = runpy.run_path(str(released / "examples" / "ask.py"))["ask"]
    assert "7:45" in ask(tmp_path, "When does the Zirbel chairlift open?", SMOL)[0]
    shown = subprocess.check_output([sys.executable, released / "examples" / "textbook.py"])
    assert b"longest decode gap" in shown
