import io
import os
import random
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import chairlift._native as native
import numpy as np
import pytest

from chairlift import SamplingParams
from chairlift.cli import main

APPLE = 11977
ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "tests" / "samples"


def greedy(max_tokens, **settings):
    return SamplingParams(max_tokens=max_tokens, temperature=0, **settings)


def random_prompts(lengths, seed=0, vocabulary=256):
    rng = random.Random(seed)
    return [[rng.randrange(vocabulary) for _ in range(length)] for length in lengths]


def answer(result):
    """All that must be the same under any load."""
    return result.choices, result.prompt_logprobs, result.prompt_top_logprobs, result.error


def make_guesses_cheap(llm):
    """So that they are always run, whatever this machine's timing."""
    cost = llm.loaded.runner.scheduler.cost
    cost.costs, cost.observe = cost.costs._replace(weights=1.0), lambda *_: None


def command(*arguments):
    return [sys.executable, "-m", "chairlift", *map(str, arguments)]


def chairlift(*arguments, stdin="", status=0, **options):
    done = subprocess.run(
        command(*arguments), input=stdin, capture_output=True, text=True, **options
    )
    assert done.returncode in (status if isinstance(status, tuple) else (status,)), done.stderr
    assert "Traceback" not in done.stderr
    return done


def in_process(*arguments, status=0):
    """Like `chairlift`, without the half second that a process takes. The log goes to `caplog`."""
    with (
        Path(os.devnull).open() as nothing,
        patch("sys.stdin", nothing),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as errors,
    ):
        assert main(list(map(str, arguments))) == status, errors.getvalue()
    return SimpleNamespace(stdout=out.getvalue(), stderr=errors.getvalue())


def case(*values, quick):
    """A test's parameters, which only `make test-full` runs unless they are `quick`."""
    return pytest.param(*values, marks=() if quick else pytest.mark.slow)


def eventually(condition, seconds=60):
    """The deadline only guards against a hang: it does not measure speed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def raw_logits(program, rows):
    """Of a native program that has slot 0 open, for the tokens 0, 1, 2 and so on."""
    batch = native.Batch([*range(rows)], [rows], [0], [0], [0], [rows], [], [])
    return program.step(batch, keep_logits=True)[2].reshape(rows, -1)


def packed(device, precision, values, inputs=None, damping=1.0):
    """A native matrix, rounded with error feedback if it has `inputs`."""
    size = (native.Format[precision], *values.shape)
    matrix = native.Matrix(device, native.Arena(native.Matrix.bytes(*size)), *size)
    feedback = None if inputs is None else native.Feedback(matrix, inputs, damping)
    rows = np.array(values, np.float32).view(np.uint8)
    matrix.fill(native.Source.F32, rows, 0, feedback=feedback)
    return matrix
