"""`chairlift list`, `pull` and `rm`, against a mock of the hub."""

import io
import json
import shutil
from types import SimpleNamespace

import pytest
from checkpoints import edited
from hubs import mock_hub
from huggingface_hub import hf_hub_download

from chairlift import LLM
from chairlift.cli import main

MODEL = "owner/tiny"


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("CHAIRLIFT_CACHE_DIR", str(tmp_path / "packed"))
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.publish(MODEL, tiny)
        yield hub


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*words, status=0, answer=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        capsys.readouterr()
        assert main([*map(str, words)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def listed(run):
    return {row.pop("model"): row for row in json.loads(run("list", "--json"))}


def test_a_model_is_pulled_listed_and_removed(hub, run, tiny, tmp_path):
    assert "No model is downloaded" in run("list")
    assert "is here" in run("pull", f"hf.co/{MODEL}")
    hub.requests.clear()
    for model in (MODEL, tiny):
        LLM(model).close()
    row = listed(run)[MODEL]
    assert row["task"] == "generate" and row["download"] > row["packed"] > 0
    assert f"| {MODEL}" in run("list") and hub.requests == []

    for answer in ("", "n\n"):
        assert "nothing was removed" in run("rm", MODEL, status=1, answer=answer)
    assert listed(run)[MODEL] == row
    assert "removed" in run("rm", MODEL, answer="y\n")
    assert [*listed(run)] == [str(tiny)] and not [*tmp_path.glob("cache/models--*")]
    run("rm", tiny)
    assert listed(run) == {} and (tiny / "model.safetensors").exists()
    assert "is not here" in run("rm", MODEL, status=1)


def test_pull_fetches_no_weights_that_would_not_fit_or_run(hub, run, tiny, tmp_path, monkeypatch):
    hub.publish("owner/alien", edited(tiny, tmp_path / "alien", model_type="mamba"))
    assert "A similar model that works" in run("pull", "owner/alien", status=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))
    assert "has 0.1 MB free" in run("pull", MODEL, status=1)
    assert not [*tmp_path.glob("cache/**/*.safetensors")] and listed(run) == {}


@pytest.mark.parametrize(
    "words", [("pull", "llama3.2"), ("pull", "llama3.2:3b"), ("rm", "llama3.2")]
)
def test_a_name_of_ollamas_is_shown_the_form_to_use(hub, run, words):
    assert "owner/name:TAG, such as bartowski/Llama-3.2" in run(*words, status=1)


def test_a_tag_goes_from_every_snapshot_with_the_tower_that_only_it_uses(hub, run, tmp_path):
    (folder := tmp_path / "published").mkdir()
    for name in ("a-Q4_0", "a-Q8_0", "mmproj-a-F16", "b-Q5_0", "mmproj-b-F16"):
        (folder / f"{name}.gguf").write_text(name)
    for branch in ("main", "v1"):
        hub.publish("owner/gguf", folder, branch)
        for path in folder.iterdir():
            hf_hub_download("owner/gguf", path.name, revision=branch)

    def left_after(tag):
        run("rm", f"owner/gguf:{tag}", "--yes")
        return sorted(blob.read_text() for blob in tmp_path.glob("cache/*/blobs/*"))

    assert left_after("Q4_0") == ["a-Q8_0", "b-Q5_0", "mmproj-a-F16", "mmproj-b-F16"]
    assert left_after("Q8_0") == ["b-Q5_0", "mmproj-b-F16"]
    assert left_after("Q5_0") == []


@pytest.mark.slow
def test_one_tag_goes_and_the_others_stay(hub, run, tmp_path):
    import ggufs

    (folder := tmp_path / "published").mkdir()
    model = ggufs.random_model("phi3")
    ggufs.write(model, folder / "tiny-Q8_0.gguf", "Q8_0")
    ggufs.write(model, folder / "tiny-Q4_0.gguf", "Q4_0", per_split=8)
    hub.publish("owner/gguf", folder)
    for tag in ("Q8_0", "Q4_0"):
        run("pull", f"owner/gguf:{tag}")
    assert [*listed(run)] == ["owner/gguf:Q4_0", "owner/gguf:Q8_0"]
    for loose in ("owner/gguf:", "owner/gguf:Q4"):
        assert "is not here" in run("rm", loose, "--yes", status=1)
    run("rm", "owner/gguf:q4_0", "--yes")
    assert [*listed(run)] == ["owner/gguf:Q8_0"]
    (blob,) = tmp_path.glob("cache/*/blobs/*")
    assert blob.read_bytes() == (folder / "tiny-Q8_0.gguf").read_bytes()
