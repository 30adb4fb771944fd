"""That each part measures the right thing. How fast it is, no test says."""

import hashlib
import json

import ggufs
import pytest
from checkpoints import SIZES
from helpers import chairlift
from servers import serving

from chairlift.cli import main
from chairlift.loading.profile import Profile
from chairlift.simulate.traffic import Targets, Traffic
from chairlift.simulate.workload import Arrival, Workload


@pytest.fixture
def bench(tiny, tmp_path, capsys):
    def run(part, *flags, model=tiny):
        plot = tmp_path / "plot.png"
        source = ["--model", model] if model else []
        assert main(list(map(str, ["bench", part, *source, "--json", "--plot", plot, *flags]))) == 0
        report = json.loads(capsys.readouterr().out)
        assert plot.stat().st_size and report["environment"]["processor"] and report["version"] == 1
        return report

    return run


def test_figures():
    traffic = Traffic(Workload("", [Arrival(0, 10, 3), Arrival(1, 10, 2), Arrival(1, 9, 9)]))
    assert (traffic.due(0.5), traffic.next_time, traffic.due(1.2)) == ([0], 1, [1, 2])
    for index, time in [(0, 1.5), (0, 1.6), (0, 2.0), (1, 3.9), (1, 4.0)]:
        traffic.record_tokens(index, time, 1)
    traffic.ended(0), traffic.ended(1), traffic.ended(2, "refused")
    figures = traffic.figures(Targets(first_token_ms=2000, gap_ms=500))
    wanted = {
        "output_tokens_per_s": 1.25,
        "first_token_max_ms": 2900,
        "gap_p50_ms": 100,
        "gap_max_ms": 400,
    }
    wanted |= {"failed": 1, "within_targets": 1 / 3}
    assert {key: figures[key] for key in wanted} == pytest.approx(wanted, rel=0.002)


def test_serve_locally_and_at_a_url(bench, tiny, monkeypatch):
    rows = bench(
        "serve", "--workload", "chat,stall", "--length-scale", 0.3, "--compare", "slots=2,8"
    )["rows"]
    assert [(row["workload"], row["slots"], row["requests"]) for row in rows] == [
        ("chat", 2, 32),
        ("chat", 8, 32),
        ("stall", 2, 5),
        ("stall", 8, 5),
    ]
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    with serving(tiny, "--api-key", "k", key="k") as server:
        flags = [
            "--url",
            server.url,
            "--vocabulary",
            256,
            "--rate",
            50,
            "--requests",
            10,
            "--output",
            7,
        ]
        (row,) = bench("serve", *flags, model=None)["rows"]
        assert row["output_tokens_per_s"] * row["seconds"] == pytest.approx(70)
        assert server.metric("generation_tokens_total") == 70
        assert "--url" in chairlift("bench", "serve", *flags, "--slots", 2, status=1).stderr


@pytest.mark.slow  # it starts twelve processes
def test_chunked_prefill_keeps_its_record(bench):
    report = bench("chunked-prefill", "--repeat", 2)
    text = json.dumps(report["token_ids"], separators=(",", ":"))
    assert hashlib.sha256(text.encode()).hexdigest() == report["token_ids_sha256"]
    assert report["process_order"] == report["process_order"][::-1] and len(report["rows"]) == 6
    runs = [run for row in report["rows"] for run in row["runs"]]
    assert len({run["output_sha256"] for run in runs}) == 1 and all(
        run["decode_gaps_ms"] for run in runs
    )


def test_policies(bench):
    *_, static, continuous = bench("policies")["rows"]
    assert static["slot_utilization"] < continuous["slot_utilization"]


def test_preemption(bench):
    recompute, swap, _, free = bench("preemption")["rows"]
    assert recompute["recomputed_tokens"] and swap["swapped_mb"] and not free["preemptions"]
    assert not swap["recomputed_tokens"] and not recompute["swapped_mb"]


def test_quality_ranks_the_precisions(bench):
    rows = bench("quality", __file__, "--tokens", 600)["rows"]
    assert [row["weights"] for row in rows] == ["bf16", "int8", "int7", "int6", "int5", "int4"]
    divergences = [row["kl"] for row in rows]
    assert divergences == sorted(divergences) and divergences[0] >= 0 and rows[0]["tokens"] == 600


@pytest.mark.slow
def test_a_quantised_file_is_measured_with_its_own_values(bench, tmp_path):
    file = ggufs.write(ggufs.random_model("llama3", wide=True), tmp_path / "m.gguf", "Q8_0")
    (row,) = bench("quality", __file__, "--tokens", 64, model=file)["rows"]
    assert row["weights"] == "auto" and row["kl"] > 0
    (row,) = bench("limits", "--repeat", 1, model=file)["rows"]
    assert row["weights"] == "auto" and row["peak_share"] > 0


def test_ops_account_for_each_step(bench):
    rows = bench("ops", "--repeat", 2, "--weights", "int8")["rows"]
    assert {row["step"] for row in rows} == {"prefill 256", "decode 1", "decode 16"}
    lone = {row["op"]: row for row in rows if row["step"] == "decode 1"}
    assert sum(row["share"] for row in lone.values()) == pytest.approx(1)
    assert lone["attention"]["calls"] == SIZES["num_hidden_layers"] and lone["logits"]["calls"] == 1


def test_limits_speculation_and_profile(bench, tmp_path):
    (row,) = bench("limits", "--weights", "int8", "--repeat", 1)["rows"]
    assert row["bandwidth_share"] > 0 and row["peak_share"] > 0
    rows = bench("speculation", "--repeat", 1)["rows"]
    assert not any(row["accepted_tokens"] for row in rows if row["speculate"] == "off")
    bench("profile", "-o", tmp_path / "p.json")
    assert Profile.load(tmp_path / "p.json").context == 1024
