"""Traces, the simulator, records and the planner."""

import json
import shlex
import tracemalloc
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest
from helpers import SAMPLES, chairlift, greedy, in_process, random_prompts
from hypothesis import given
from hypothesis import strategies as st

from chairlift import LLM, OptionError
from chairlift.cli import build_parser
from chairlift.config import EngineOptions
from chairlift.files.table import Reading, Table
from chairlift.files.text import TextFile
from chairlift.loading.profile import Profile
from chairlift.scheduling.shape import Shape
from chairlift.simulate.run import HANDOFF, simulate, simulate_range
from chairlift.simulate.timeline import Timeline
from chairlift.simulate.traces import read_trace
from chairlift.simulate.workload import Arrival, Workload, named, synthetic

SAMPLE = SAMPLES / "profile-1.json"
PROFILE = Profile.load(SAMPLE)


def trace(tmp_path, content):
    (path := tmp_path / "trace").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return read_trace(path)


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 23:59:59.6805900,1200,4\r\n2023-11-17 00:00:01.1805900,7,8",
        '{"timestamp": 0, "input_length": 1200, "output_length": 4, "hash_ids": [0]}\n'
        '{"timestamp": 1500, "input_length": 7, "output_length": 8, "hash_ids": [1]}\n',
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n5,a,1200,4,1204,x\n6,a,9,0,9,x\n6.5,a,7,8,15,x",
        "arrival,input,output\n1.5,7,8\n0,1200,4\n",
        "\ufeffLoad test\r\n\r\nArrival;Input;Output\r\n0;1.200;4,0\r\n;;\r\n1,5;7;8\r\n",
        'Arrival (ms)\tInput\tOutput\n0\t"1,200"\t4\n1500\t7\t8\n'.encode("utf-16"),
        "time,input,output\n11/16/2023 6:15:46 PM,1200,4\n11/16/2023 6:15:47.5 PM,7,8\n",
        "time,input,output\n01.02.2024 10:00:00,1200,4\n01.02.2024 10:00:01.5,7,8\n",
        "time,input,output\n30-Nov-23 23:59:59,1200,4\n1-Dec-23 0:00:00.5,7,8\n",
        "time;input;output\nNovember 16, 2023 6:15 PM;1200;4\nNov 16, 2023 6:15:01.5 PM;7;8\n",
        "time,input,output\n2024/01/31 23:59:59.0000000,1200,4\n2024/02/01 0:00:00.5000000,7,8\n",
        "time;input;output\n30 Sept 2024, 11:59:59pm;1200;4\n1 Oct 2024, 12:00:00,5am;7;8\n",
        "arrival,input,output\n0,1.200E+03,4\n1.500E+00,7,8\n",
        "arrival;input;output\n998,5;1200;4\n1.000;7;8\n",
        "arrival;input;output\n0.000;1200;4\n1.500;7;8\n",
    ],
    ids=lambda content: repr(content[-24:]),
)
def test_every_form_of_a_trace(tmp_path, content):
    assert [r[:3] for r in trace(tmp_path, content).requests] == [(0, 1200, 4), (1.5, 7, 8)]


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ("0,5,5\n1,five,5", "line 3, column input"),
        ("0,5,-1", "line 2, column output"),
        ("0,5.5,1", "line 2, column input"),
        ("0,1.000,1", "line 2, column input"),
        ("15:46.7,5,1", "line 2, column arrival"),
        ("31/02/2024 10:00,5,1", "line 2, column arrival"),
        ("13/02/2024 25:00,5,1", "line 2, column arrival"),
        ("nan,5,1", "line 2, column arrival"),
        ("0,5", "line 2, column output"),
        ("0,5,1,9", "line 2"),
        ("01/02/2024 10:00,5,1\n02/02/2024 10:00,5,1", "line 2, the arrival column"),
        ("1700000000000,5,1", "arrival_ms"),
        ("2024-01-01T10:00:00+02:00,5,1\n2024-01-01 10:00:01,5,1", "line 3, the arrival"),
        ("", "no requests"),
    ],
)
def test_a_bad_or_ambiguous_row_is_named(tmp_path, rows, named):
    with pytest.raises(OptionError, match=named):
        trace(tmp_path, f"arrival,input,output\n{rows}")


def test_an_arrival_with_either_mark_is_refused(tmp_path):
    with pytest.raises(OptionError, match=r"line 3.*decimal"):
        trace(tmp_path, "arrival_ms\tinput\toutput\n0\t5\t1\n1,500\t5\t1")


def test_a_cell_may_open_with_a_quoted_word(tmp_path):
    (path := tmp_path / "t").write_text('x\ty\n1\t"Best" phone\n2\t"open\n3\t"a ""b"""\n')
    with TextFile(path) as file:
        rows = list(Table(file, {"x", "y"}.issubset, ""))
    assert [row.problem or row.values["y"] for row in rows] == [
        '"Best" phone',
        "a quote is not closed",
        'a "b"',
    ]


PIECES = [",", ";", '"', "\n", "\r", "1", "0.5", "-", ":", "/", "e999", "{", "}", "\0", " ", "é"]


@given(
    st.sampled_from(["", "arrival,input,output\n"]),
    st.lists(st.sampled_from(PIECES)),
    st.binary(max_size=3),
)
def test_any_file_is_read_or_refused_clearly(tmp_path, header, pieces, junk):
    with suppress(OptionError):
        requests = trace(tmp_path, (header + "".join(pieces)).encode() + junk).requests
        assert all(r.time >= 0 and r.input > 0 and r.output > 0 for r in requests)


@given(
    st.lists(st.lists(st.text('a,;"\n\t\r\\ é'), min_size=2, max_size=2)), st.sampled_from(",;\t")
)
def test_what_the_csv_module_writes_is_read_back(tmp_path, rows, separator):
    import csv

    rows = [["k" + a, "k" + b] for a, b in rows]
    with (path := tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["x", "y"], *rows])
    with TextFile(path) as file:
        table = Table(file, {"x", "y"}.issubset, "", reading=Reading(multiline=True))
        assert [list(row.values.values()) for row in table] == rows


def test_a_lone_request_takes_what_the_profile_says():
    figures = simulate(Workload("", [Arrival(3.0, 100, 2)]), PROFILE, EngineOptions())
    prefill, decode = (PROFILE.costs.predict(Shape().plus(*run, 1)) for run in [(0, 100), (100, 1)])
    assert figures["first_token_max_ms"] == pytest.approx(1000 * (HANDOFF + prefill))
    assert figures["gap_max_ms"] == pytest.approx(1000 * decode)


def test_a_range_follows_the_spread_and_a_queue_widens_it():
    def ratios(workload):
        figures = simulate_range(workload, replace(PROFILE, spread=0.1), EngineOptions())
        return [end / figures["latency_p50_s"] for end in figures["range"]["latency_p50_s"]]

    assert ratios(named("single")) == pytest.approx([1 / 1.1, 1.1], rel=1e-3)
    busy = synthetic(100, (32, 128), (16, 128))
    low, high = ratios(
        busy.at_rate(0.8 * simulate(busy, PROFILE, EngineOptions())["requests_per_s"])
    )
    assert low < 0.88 and high > 1.13


def test_a_request_sent_as_another_ends_misses_the_next_step():
    short, long = Arrival(0.0, 1, 2), Arrival(0.0, 1, 9)
    figures = simulate(Workload("", [short, long, short], concurrency=2), PROFILE, EngineOptions())
    assert figures["first_token_max_ms"] > 1.8 * figures["gap_p50_ms"]


def test_a_run_replays_with_the_profile_that_it_saved(tmp_path):
    """A run is simulated at a drifting speed, and only its record and its fitted costs are kept."""
    workload, record = synthetic(30, (20, 400), (5, 40)), tmp_path / "run.jsonl"
    real = simulate(workload, PROFILE, EngineOptions(record=record), None, lambda t: 1 + t // 3 % 2)
    positions, steps = Counter(), []
    for entry in map(json.loads, record.read_text().splitlines()):
        if shape := "work" in entry and Shape():
            for _, request, _, tokens in entry["work"]:
                start, positions[request] = positions[request], positions[request] + tokens
                shape = shape.plus(
                    start, tokens, positions[request] >= workload.requests[request].input
                )
            steps.append((shape, entry["end"] - entry["start"]))
    learned = PROFILE.slower(3).fitted_to(steps)
    replayed = simulate(read_trace(record), learned, EngineOptions())
    assert replayed["seconds"] == pytest.approx(real["seconds"], rel=0.01)
    assert learned.warning and not PROFILE.warning


def test_a_saved_profile_is_fitted_to_the_runs_steps(tiny, tmp_path):
    with LLM(tiny, save_profile=tmp_path / "p.json", speculate="off") as llm:
        assert (unfitted := Profile.load(tmp_path / "p.json")).spread == PROFILE.spread
        llm.generate("a", greedy(40, ignore_eos=True))
    assert Profile.load(tmp_path / "p.json").spread != unfitted.spread


def test_a_plan_warns_of_an_unsteady_profile_and_takes_a_named_policy(tmp_path, caplog):
    def plan(profile, *flags):
        traffic = (
            "--requests 12 --input 300 --output 9 --slots 4 --first-token-ms 3000 --gap-ms 100"
        )
        done = in_process("plan", "--profile", profile, *traffic.split(), "--json", *flags)
        return json.loads(done.stdout)

    steady = plan(SAMPLE)
    assert plan(SAMPLE, "--policy=continuous")["rate"] == steady["rate"] and not caplog.text
    replace(PROFILE, spread=0.4).save(tmp_path / "p.json")
    unsteady = plan(tmp_path / "p.json")
    assert "too unsteady" in caplog.text and unsteady["rate_range"][0] < steady["rate_range"][0]


def test_shared_prefixes_hit_the_cache():
    assert simulate(named("shared-prefix"), PROFILE, EngineOptions())["cached_tokens"] == 15 * 992


def test_memory_does_not_grow_with_the_steps():
    def peak(count):
        tracemalloc.start()
        options = EngineOptions(prefix_cache=False)
        simulate(replace(synthetic(count, (5, 5), (1000, 1000)), concurrency=1), PROFILE, options)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(2)[0] + 60_000 > peak(12)[0]  # 10,000 more steps


def test_the_simulated_schedule_is_the_real_one(tiny, tmp_path):
    settings = {"slots": 3, "prefill_budget": 40, "kv_cache_tokens": 256, "preemption": "recompute"}
    workload = synthetic(8, (10, 90), (5, 90))
    prompts = random_prompts([request.input for request in workload.requests])
    with LLM(tiny, record=tmp_path / "real", speculate="off", **settings) as llm:
        llm.loaded.runner.scheduler.cost.costs = PROFILE.costs
        llm.loaded.runner.scheduler.cost.observe = lambda *_: None
        llm.generate(
            prompts, [greedy(request.output, ignore_eos=True) for request in workload.requests]
        )
    simulate(workload, PROFILE, EngineOptions(record=tmp_path / "simulated", **settings))
    real, simulated = (
        Timeline(tmp_path / name, 0, 1e9).table(9999) for name in ("real", "simulated")
    )
    assert real == simulated and "!" in real
    assert [r[1:3] for r in read_trace(tmp_path / "real").requests] == [
        r[1:3] for r in workload.requests
    ]


def test_records_are_drawn(tmp_path):
    record = tmp_path / "r.jsonl"
    in_process(
        "simulate",
        "--profile",
        SAMPLE,
        "--input",
        9,
        "--output",
        3,
        "--requests",
        2,
        "--record",
        record,
    )
    assert "slot 2 B+ B B" in " ".join(in_process("timeline", record).stdout.split())
    for name in ("t.png", "t.svg", "t.json"):
        in_process("timeline", record, record, "-o", tmp_path / name)
    assert (tmp_path / "t.png").read_bytes()[1:4] == b"PNG" and "<svg" in (
        tmp_path / "t.svg"
    ).read_text()
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [e["name"] for e in events if e["ph"] == "X"][:4] == [
        "prefill A",
        "prefill B",
        "decode A",
        "decode B",
    ]
    record.write_text(record.read_text()[:-9])
    assert "middle of line" in chairlift("timeline", record).stderr


@pytest.mark.parametrize(
    ("sound", "damaged", "named"),
    [
        ('"prefill"', '"resting"', r"line 2, is damaged: work\[0\]\S*: .*'prefill'"),
        ("[1,1,", "[33,1,", "line 2, is damaged: .* 32 slots"),
        ('"arrival":0.0,', "", "line 4, is damaged: arrival: "),
        ('"input":9', '"input":"many"', "line 4, is damaged: input: "),
    ],
)
def test_damage_in_a_record_is_named(tmp_path, sound, damaged, named):
    with pytest.raises(OptionError, match=named):
        trace(tmp_path, SAMPLE.with_name("record-1.jsonl").read_text().replace(sound, damaged, 1))


def test_a_full_disk_ends_the_record_and_nothing_else(tiny, caplog):
    with LLM(tiny, record="/dev/full") as llm:
        assert llm.generate("a", greedy(2))[0].token_ids
    assert "record ends" in caplog.text


def test_options_side_by_side(tmp_path):
    flags = [
        "--workload",
        "stall",
        "--compare",
        "max-gap-ms=0,100",
        "--json",
        "--plot",
        tmp_path / "p.png",
    ]
    free, held = json.loads(in_process("simulate", "--profile", SAMPLE, *flags).stdout)["rows"]
    assert held["gap_max_ms"] <= 100 < 500 < free["gap_max_ms"] and (tmp_path / "p.png").exists()


def test_a_plan_meets_its_targets_or_says_why_not(tmp_path):
    traffic = ["--profile", SAMPLE, "--requests", 40, "--input", "50-200", "--output", "5-20"]
    targets = ["--first-token-ms", 1500, "--gap-ms", 100]
    plan = json.loads(
        in_process(
            "plan", *traffic, *targets, "--rate", 10, "--json", "--plot", tmp_path / "p.svg"
        ).stdout
    )
    assert (plan["replicas"] - 1) * plan["rate"] < 10 <= plan["replicas"] * plan["rate"]
    assert plan["rate_range"][0] < plan["rate"] < plan["rate_range"][1]
    served = build_parser().parse_args(shlex.split(plan["command"])[1:])
    options = ["--slots", served.slots, "--max-gap-ms", served.max_gap_ms, "--json"]

    def at(rate):
        return json.loads(in_process("simulate", *traffic, *options, "--rate", rate).stdout)[
            "rows"
        ][0]

    assert (
        at(plan["rate"])["first_token_p95_ms"] <= 1500 < at(2 * plan["rate"])["first_token_p95_ms"]
    )
    assert "decode step" in in_process("plan", *traffic, *targets[:3], 2, status=1).stdout
    assert (
        "prefill"
        in in_process("plan", *traffic, "--first-token-ms", 5, *targets[2:], status=1).stdout
    )
