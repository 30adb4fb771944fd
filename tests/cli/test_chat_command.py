import os
import pty
import re
import select
import signal
import subprocess

import pytest
from checkpoints import SMOL
from helpers import chairlift, command


@pytest.mark.usefixtures("fitted_smol")
def test_a_conversation_remembers_and_uses_the_cache():
    said = "My name is Zirbel. Just say OK.\n\nWhat is my name?\n/clear\nHi\n/exit\nHi\n"
    flags = "--model", SMOL, "--weights", "int8", "--max-tokens", 20
    done = chairlift("chat", *flags, stdin=said)
    assert "Zirbel" in done.stdout.splitlines()[-2]
    first, second, cleared = (
        tuple(map(int, turn)) for turn in re.findall(r"(\d+) tokens in, (\d+) of", done.stderr)
    )
    assert first[1] == 0 < second[1] and cleared[0] < first[0] < second[0]


def test_a_turn_that_does_not_fit_loses_nothing(tiny):
    flags = ["--model", tiny, "--max-tokens", 2, "--ignore-eos"]
    done = chairlift("chat", *flags, stdin=f"a\n{'b' * 2000}\nc\n")
    assert "too long" in done.stderr and done.stderr.count("cut off at the limit") == 2


def test_a_line_that_is_not_text_loses_no_other(tiny):
    done = subprocess.run(
        command("chat", "--model", tiny, "--max-tokens", 2),
        input=b"a\ncaf\xe9\nc\n",
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "utf-8:strict"},
        check=True,
    )
    assert b"not valid Unicode" in done.stderr and done.stderr.count(b"cut off at the limit") == 2


@pytest.mark.usefixtures("fitted_smol")
def test_ctrl_c_stops_an_answer_and_the_arrow_recalls_a_line():
    flags = "--model", SMOL, "--weights", "int8", "--ignore-eos", "--temperature", 0
    process, terminal = pty.fork()
    if not process:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execve(command()[0], command("chat", *flags), os.environ | {"TERM": "xterm"})

    def after(keys, expected):
        os.write(terminal, keys)
        seen = b""
        while expected not in seen:
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 4096)
        return seen

    try:
        after(b"", b"> ")
        after(b"What is the capital of France?\r", b"Paris")
        assert b"stopped]" in after(b"\x03", b"]\r\n\r\n> ")
        after(b"\x1b[A", b"capital of France?")
        os.write(terminal, b"\x15\x04")  # erases the line, and leaves
        assert os.waitpid(process, 0)[1] == 0
    except BaseException:
        os.kill(process, signal.SIGKILL)
        raise
    finally:
        os.close(terminal)
