"""Fair shares, in the simulator's own time."""

import json
import random
from dataclasses import replace

import pytest
from helpers import SAMPLES, chairlift

from chairlift import OptionError
from chairlift.config import EngineOptions
from chairlift.loading.profile import Profile
from chairlift.scheduling.client import ANYONE, Client
from chairlift.simulate.run import simulate
from chairlift.simulate.traces import read_trace
from chairlift.simulate.workload import Arrival, Workload, synthetic

SAMPLE = SAMPLES / "profile-1.json"
COMPUTING = Profile.load(SAMPLE)
READING = replace(  # many cores: a step's first forty rows are nearly free
    COMPUTING, costs=COMPUTING.costs._replace(weights=0.015, row=4e-4, output=2e-4, pair=1e-7)
)
KINDS = {
    "chat": (200, (32, 128), (16, 128)),
    "documents": (40, (800, 1500), (8, 24)),
    "essays": (70, (16, 32), (200, 400)),
}
ANN, BOB = Client("ann"), Client("bob")


def sent(kind, client, count=None, seed=0):
    usual, *lengths = KINDS[kind]
    return synthetic(count or usual, *lengths, seed).dealt([client]).requests


def run(requests, profile=COMPUTING, **options):
    return simulate(Workload("", requests), profile, EngineOptions(**options))


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    ("kind", "length", "options"),
    [
        ("chat", 200, {"max_gap_ms": 100}),
        ("documents", 200, {}),
        *slow(
            ("essays", 8, {"slots": 1}),
            ("essays", 2000, {"max_gap_ms": 100}),
            ("documents", 2000, {"max_gap_ms": 100}),
            ("documents", 2000, {}),
            ("chat", 1000, {"kv_cache_tokens": 2048}),
        ),
    ],
)
def test_a_flood_does_not_hold_up_another_clients_first_token(tmp_path, kind, length, options):
    mine = Arrival(6.03, length, 1, client=BOB)
    flood = [request._replace(priority=-(10**6)) for request in sent(kind, ANN, 34)]
    flood += [Arrival(0.0, 8, 1, client=ANN)] * 500
    idle = run([mine], **options)["first_token_max_ms"]
    figures = run([*flood, mine], record=(path := tmp_path / "record"), **options)
    steps = [e for e in map(json.loads, path.read_text().splitlines()) if "work" in e]
    step = max(e["end"] - e["start"] for e in steps if e["end"] > 6 and e["waiting"] >= 500)
    assert figures["clients"][1]["first_token_max_ms"] <= 2 * idle + 2000 * step


@pytest.mark.parametrize(
    ("first", "second", "weight", "gap", "profile"),
    [
        ("chat", "chat", 3, 100, COMPUTING),
        *slow(
            ("documents", "essays", 1, 0, COMPUTING),
            ("documents", "essays", 3, 100, COMPUTING),
            ("essays", "documents", 2, 0, COMPUTING),
            ("chat", "documents", 1, 75, READING),
            ("essays", "chat", 1, 0, READING),
        ),
    ],
)
def test_busy_clients_get_their_shares_at_little_cost(first, second, weight, gap, profile):
    requests = sent(first, Client("ann", weight)) + sent(second, BOB, seed=1)
    random.Random(0).shuffle(requests)
    fair = run(requests, profile, max_gap_ms=gap)
    unnamed = run([r._replace(client=ANYONE) for r in requests], profile, max_gap_ms=gap)
    shares = [client["share"] for client in sorted(fair["clients"], key=lambda c: c["client"])]
    assert shares == pytest.approx([weight / (weight + 1), 1 / (weight + 1)], rel=0.1)
    assert fair["seconds"] < 1.03 * unnamed["seconds"]


@pytest.mark.slow
def test_asking_for_little_saves_up_little():
    """Bob has one stream going all along, and then floods too."""
    late = [request._replace(time=30.0) for request in sent("chat", BOB, 60, seed=1)]
    figures = run([Arrival(0.0, 8, 400, client=BOB), *sent("chat", ANN, 150), *late], slots=8)
    assert figures["clients"][0]["share"] == pytest.approx(0.5, rel=0.1)


def test_a_stream_within_its_share_keeps_the_gap_target():
    stream, long = Arrival(0.0, 8, 200, client=Client("cy")), Arrival(4.0, 1500, 1, client=BOB)
    figures = run([stream, *sent("essays", ANN, 30), long], max_gap_ms=100)
    assert figures["clients"][0]["gap_max_ms"] <= 100 < figures["clients"][1]["gap_max_ms"]


def test_clients_come_from_a_flag_a_table_or_a_record(tmp_path):
    record, flags = tmp_path / "record", ["--profile", SAMPLE, "--requests", 4]
    shown = chairlift("simulate", *flags, "--clients", "ann=2.5,bob", "--record", record).stdout
    assert "| ann    | 2.5" in shown
    (table := tmp_path / "table").write_text(
        "arrival;input;output;Client;Weight\n0;5;5;ann;2,5\n1;5;5;bob;\n"
    )
    assert read_trace(record).clients == read_trace(table).clients == [Client("ann", 2.5), BOB]
    assert read_trace(SAMPLES / "record-1.jsonl").clients == [ANYONE]
    table.write_text("arrival,input,output,client,weight\n0,5,5,ann,0\n")
    with pytest.raises(OptionError, match="line 2, column weight"):
        read_trace(table)
