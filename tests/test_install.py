"""Installations outside the checkout, at both ends of the ranges that matter."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from checkpoints import SMOL
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

USE = """
import importlib.resources, importlib.util, sys, urllib.request, subprocess, re
from chairlift import LLM, SamplingParams
assert not importlib.util.find_spec("torch")
assert importlib.util.find_spec("chairlift").origin.startswith(sys.prefix)
assert importlib.resources.files("chairlift").joinpath("py.typed").is_file()
with LLM(sys.argv[1]) as llm:
    ask = lambda **s: llm.chat("What is the capital of France?", SamplingParams(temperature=0, max_tokens=9, **s))[0]
    assert "Paris" in ask().text and ask(choice=["🦊"]).text == "🦊"
server = subprocess.Popen([sys.executable, "-m", "chairlift", "serve", sys.argv[1], "--port", "0"], stderr=-1, text=True)
try:
    url = next(line for line in server.stderr if "listening" in line).split()[-1]
    assert b"<canvas" in urllib.request.urlopen(url).read()
    assert b"choices" in urllib.request.urlopen(url + "/v1/completions", b'{"prompt": "a"}').read()
    assert b"vllm:" in urllib.request.urlopen(url + "/metrics").read()
    assert b"messages" in urllib.request.urlopen(url + "/openapi.json").read()
finally:
    server.kill()
subprocess.run([f"{sys.prefix}/bin/chairlift", "generate", "--model", sys.argv[1], "--max-tokens", "2", "Hi"], check=True)
"""


@pytest.fixture(autouse=True)
def quick_builds(monkeypatch):
    """The installation under test has built the other kernels from the same files."""
    monkeypatch.setenv("CMAKE_ARGS", "-DCHAIRLIFT_ISAS=portable")


def newest_python():
    installed = Path(os.environ.get("PYENV_ROOT", "/nonexistent")).glob(
        "versions/3.1[2-9]*/bin/python"
    )
    on_path = filter(None, (shutil.which(f"python3.{minor}") for minor in range(19, 11, -1)))
    working = (
        p for p in [*sorted(installed, reverse=True), *on_path] if not subprocess.call([p, "-V"])
    )
    return next(working, sys.executable)


def install_and_use(folder, python, *packages):
    subprocess.run([python, "-m", "venv", folder / "env"], check=True)
    python = folder / "env/bin/python"
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-compile", *packages],
        check=True,
        cwd=folder,
    )
    subprocess.run([python, "-c", USE, SMOL], check=True, cwd=folder)


def test_a_wheel_from_the_sdist_with_the_oldest_dependencies(tmp_path, smol_folder, monkeypatch):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    ranges = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = [re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in ranges]
    for compiler in ("CC", "CXX"):
        monkeypatch.setenv(compiler, "false")
    install_and_use(tmp_path, sys.executable, wheel, *oldest)


def test_the_clones_command_runs_from_anywhere(tmp_path):
    shown = subprocess.check_output([ROOT / "chairlift", "--version"], cwd=tmp_path, text=True)
    assert re.fullmatch(r"chairlift [\d.]+\n", shown)


def test_a_git_url_on_the_newest_python_with_tokenizers_1(tmp_path, smol_folder):
    install_and_use(tmp_path, newest_python(), f"git+{ROOT.as_uri()}", "tokenizers>=1")
