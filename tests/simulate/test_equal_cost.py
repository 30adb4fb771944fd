import json

import pytest
from helpers import chairlift
from hypothesis import given
from hypothesis import strategies as st

from chairlift import simulate_continuous, simulate_static, with_arrivals
from chairlift.cli import main


@pytest.mark.parametrize(
    ("run", "iterations", "active", "finish"),
    [
        (lambda: simulate_static([2, 1, 2], 2), 4, 5, [2, 1, 4]),
        (lambda: simulate_continuous([2, 1, 2], 2), 3, 5, [2, 1, 3]),
        (lambda: simulate_static([2, 1, 2, 4, 1], 2), 7, 10, [2, 1, 4, 6, 7]),
        (lambda: simulate_continuous([2, 1, 2, 4, 1], 2), 6, 10, [2, 1, 3, 6, 4]),
        (lambda: with_arrivals([2, 1], [0, 4], 2), 5, 3, [2, 5]),
        (lambda: simulate_static([], 2), 0, 0, []),
    ],
)
def test_the_textbook_tables(run, iterations, active, finish):
    assert run() == {
        "iterations": iterations,
        "active": active,
        "capacity": 2 * iterations,
        "utilization": active / (2 * iterations) if iterations else 0.0,
        "finish": finish,
    }


@given(st.lists(st.tuples(st.integers(1, 70), st.integers(0, 50)), max_size=20), st.integers(1, 5))
def test_it_is_a_first_in_first_out_queue(requests, slots):
    free, finish = [0] * slots, {}
    for index in sorted(range(len(requests)), key=lambda i: requests[i][1]):
        length, arrival = requests[index]
        free.sort()
        finish[index] = free[0] = max(free[0], arrival) + length
    got = with_arrivals([r[0] for r in requests], [r[1] for r in requests], slots)
    assert got["finish"] == [finish[i] for i in range(len(requests))]


@pytest.mark.parametrize(
    "arguments", [([0], [0], 1), ([1.5], [0], 1), ([1], [-1], 1), ([1], [0, 0], 1), ([1], [0], 0)]
)
def test_bad_input(arguments):
    with pytest.raises(ValueError):
        with_arrivals(*arguments)


def test_the_command():
    flags = ["simulate", "--lengths", "2,1,2,4,1", "--slots", 2]
    lines = [" ".join(line.split()) for line in chairlift(*flags).stdout.splitlines()]
    assert lines[2:4] == ["slot 1 A A C C . . E", "slot 2 B . D D D D ."]
    assert lines[8:10] == ["slot 1 A A D D D D", "slot 2 B C C E . ."]
    assert json.loads(chairlift(*flags, "--json").stdout)["static"]["iterations"] == 7


def test_the_table_shows_chunks_beside_decodes(capsys):
    flags = (
        "simulate --lengths 7,7,2 --prompts 1,1,32 --arrivals 0,0,1 --slots 3 --prefill-budget 8"
    )
    assert main(flags.split()) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith(("slot 3", "tokens"))] == [
        *("slot 3 . C+32 C . . . .", "tokens 2 34 3 2 2 2 2"),
        *("slot 3 . C+8 C+8 C+8 C+8 C .", "tokens 2 10 10 10 10 3 2"),
    ]
