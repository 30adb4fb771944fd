"""Tags, split sets, revisions and the local cache, against a mock of the hub."""

import json
import shutil

import ggufs
import numpy as np
import pytest
from helpers import chairlift, in_process
from hubs import mock_hub
from huggingface_hub import hf_hub_download

from chairlift import LLM, ModelError, OptionError
from chairlift.checkpoint import tags
from chairlift.models.lora import load_adapter
from chairlift.models.model import load_model

REPOSITORY = "owner/tiny-GGUF"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("published"), ggufs.random_model("phi3")
    for dtype in ("F16", "BF16", "Q8_0"):
        ggufs.write(model, folder / f"tiny.{dtype.lower()}.gguf", dtype)
    (folder / "Q4_0").mkdir()
    ggufs.write(model, folder / "Q4_0" / "tiny-Q4_0.gguf", "Q4_0", per_split=8)
    unsupported = {"output.weight": (np.zeros((1, 66), np.uint8), "IQ2_XXS")}
    for tag in ("IQ2_XXS", "UD-Q2_K_XL"):
        ggufs.write(model, folder / f"tiny-{tag}.gguf", tensors=unsupported)
    (folder / "mmproj-F16.gguf").write_text("a vision tower")
    for name in ("dflash-tiny-BF16", "eagle3-tiny-Q4_0", "dspark-tiny-Q5_K_M"):
        (folder / f"{name}.gguf").write_text("a draft")
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.publish(REPOSITORY, published)
        yield hub


def downloaded(tmp_path):
    """Of the models' own files."""
    return [path.name for path in tmp_path.glob("cache/*/snapshots/**/tiny*.gguf")]


def stored_as(name, **options):
    return load_model(name, **options).graph.output.table.dtype


@pytest.mark.parametrize(("tag", "files"), [("F16", 1), ("bf16", 1), ("Q4_0", 2)])
def test_a_tag_is_downloaded_once_and_then_needs_no_hub(hub, tmp_path, tag, files):
    assert stored_as(f"{REPOSITORY}:{tag}") == tag.upper()
    assert len(downloaded(tmp_path)) == files
    hub.requests.clear()
    assert stored_as(f"{REPOSITORY}:{tag}") == tag.upper()
    assert hub.requests == []


def test_a_broken_download_of_a_split_set_is_completed(hub, tmp_path):
    load_model(f"{REPOSITORY}:Q4_0")
    next(tmp_path.glob("cache/**/*-00002-of-00002.gguf")).unlink()
    assert stored_as(f"{REPOSITORY}:Q4_0") == "Q4_0"


@pytest.mark.parametrize("suffix", [":tiny.q8_0.gguf", ":Q8_0", ""])
def test_nothing_is_sent_when_offline(hub, monkeypatch, suffix):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"(?i)offline|outgoing traffic"):
        load_model(REPOSITORY + suffix)
    assert hub.requests == []


def test_a_file_name_needs_no_listing(hub):
    hub.lists = False
    with pytest.raises(ModelError, match="could not be listed"):
        load_model(f"{REPOSITORY}:Q8_0")
    assert stored_as(f"{REPOSITORY}:tiny.q8_0.gguf") == "Q8_0"


@pytest.mark.parametrize(
    ("suffix", "named"),
    [
        (":Q5_K_M", "no tag 'Q5_K_M': use one of its tags BF16, F16, Q4_0, Q8_0, UD-Q2_K_XL$"),
        (
            ":Q2_K_XL",
            "as IQ2_XXS, which is not supported: use one of its tags BF16, F16, Q4_0, Q8_0$",
        ),
        (":tiny", "could mean"),
        (":other.gguf", "the hub has no such file"),
        ("", f"has GGUF files and no config.json.*{REPOSITORY}:BF16"),
    ],
)
def test_refusals_name_what_would_work_and_download_nothing(hub, tmp_path, suffix, named):
    with pytest.raises(ModelError, match=named):
        load_model(REPOSITORY + suffix)
    assert downloaded(tmp_path) == []


def test_what_cannot_run_is_not_downloaded(hub, tmp_path, monkeypatch):
    (folder := tmp_path / "other").mkdir()
    ggufs.write_raw(folder / "m-F16.gguf", "mamba", {}, {})
    ggufs.write(ggufs.random_model("llama3"), folder / "m-F32.gguf")
    hub.publish("owner/other", folder)
    with pytest.raises(ModelError, match="'mamba' is not supported"):
        LLM("owner/other:F16")
    monkeypatch.setattr("chairlift.machine.available_memory", lambda: 1000)
    with pytest.raises(ModelError, match="needs"):
        LLM("owner/other:F32")
    assert downloaded(tmp_path) == []


def test_a_revision_pins_a_tag(hub, published, tmp_path):
    (older := tmp_path / "older").mkdir()
    shutil.copy(published / "tiny.bf16.gguf", older / "tiny.f16.gguf")
    commit = hub.publish(REPOSITORY, older, "v1")
    for _ in ("from the hub", "from the cache"):
        hub.requests.clear()
        found = [stored_as(f"{REPOSITORY}:F16", revision=each) for each in (None, "v1", commit)]
        assert found == ["F16", "BF16", "BF16"]
    assert hub.requests == []


def test_a_revision_pins_a_folder(hub, variant, monkeypatch):
    hub.publish("owner/tiny", variant("llama3")[0])
    hub.publish("owner/tiny", variant("qwen2")[0], "v1")

    def family(**options):
        with LLM("owner/tiny", **options) as llm:
            return "qwen2" if "qwen2" in llm.loaded.model.config_text else "llama"

    assert [family(), family(revision="v1")] == ["llama", "qwen2"]
    hub.requests.clear()
    monkeypatch.setenv("CHAIRLIFT_REVISION", "v1")
    assert (family(), hub.requests) == ("qwen2", [])


@pytest.mark.parametrize(
    "command",
    ["generate hi --model", "serve", "bench ops --model", "simulate --workload chat --model"],
)
def test_commands_pass_the_revision_on(hub, command):
    run = chairlift if command == "serve" else in_process  # a server takes over its process
    done = run(*command.split(), f"{REPOSITORY}:F16", "--revision", "v9", status=1)
    assert "check the name, the revision" in done.stderr


@pytest.fixture
def base(hub, tiny, tmp_path, monkeypatch):
    """The published folder of a model with no chat template."""
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    folder = shutil.copytree(tiny, tmp_path / "base")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    hub.publish("owner/base", folder)
    return folder


def cache_as_another_tool(*names):
    for name in ("config.json", "tokenizer.json", "model.safetensors", *names):
        hf_hub_download("owner/base", name)


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
def test_only_a_404_means_that_a_file_is_absent(hub, base, name):
    hub.failing = {name: 503}
    with pytest.raises(ModelError, match=f"{name} could not be downloaded.*503"):
        load_model("owner/base")
    hub.failing = {"chat_template.jinja": 404}  # bare, as a mirror gives it
    assert load_model("owner/base").sampling_defaults["temperature"] == 0.5


@pytest.mark.parametrize("status", [503, 401])
def test_a_cached_model_loads_while_the_hub_refuses(hub, base, status, caplog):
    cache_as_another_tool("tokenizer_config.json", "generation_config.json")
    hub.failing, hub.requests[:] = {"": status}, []
    assert load_model("owner/base").sampling_defaults["temperature"] == 0.5
    assert len(hub.requests) == 1 and "chat_template.jinja" in caplog.text


def test_what_another_tool_left_out_is_fetched_once(hub, base):
    cache_as_another_tool()
    for _ in range(2):
        hub.requests.clear()
        assert load_model("owner/base").sampling_defaults["temperature"] == 0.5
    assert hub.requests == []


def test_a_stale_index_is_passed_over(hub, base):
    (base / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert load_model("owner/base").name == "owner/base"


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("model.safetensors", "pytorch_model.bin", "only pytorch_model.bin: use a copy"),
        ("tokenizer.json", "tokenizer.model", "has no tokenizer.json on the hub$"),
        ("config.json", "adapter_config.json", "is an adapter: .* --lora NAME=owner/base"),
    ],
)
def test_a_missing_file_is_not_blamed_on_the_network(hub, base, old, new, named):
    (base / old).rename(base / new)
    with pytest.raises(ModelError, match=named):
        load_model("owner/base")


def test_an_adapter_on_the_hub_without_safetensors(hub, base):
    (base / "adapter_config.json").write_text("{}")
    with pytest.raises(
        ModelError, match=r"owner/base has no adapter_model\.safetensors on the hub"
    ):
        load_adapter("sql", "owner/base", load_model(base).graph)


def test_an_adapter_beside_a_model_is_named(hub, base, caplog):
    (base / "adapter_config.json").write_text("{}")
    for name in ("owner/base", base):
        load_model(name)
        assert f"--lora NAME={name}" in caplog.text


def test_a_revision_needs_the_hub(tiny, published):
    for path in (tiny, published / "tiny.f16.gguf"):
        with pytest.raises(OptionError, match="revision pins a model on the hub"):
            LLM(path, revision="main")
    for revision in ("", "a/../b"):
        with pytest.raises(OptionError, match="revision must be a branch, a tag or a commit"):
            LLM(REPOSITORY, revision=revision)


@pytest.mark.parametrize(
    ("file", "tag"),
    [
        ("Qwen3-0.6B-Q4_K_M.gguf", "Q4_K_M"),
        ("model.i1-IQ4_XS.gguf", "IQ4_XS"),
        ("UD-Q4_K_XL/gemma-UD-Q4_K_XL-00001-of-00002.gguf", "UD-Q4_K_XL"),
        ("gemma-3-1b-it-q4_0.gguf", "Q4_0"),
        ("gpt-oss-20b-mxfp4.gguf", "MXFP4"),
        ("model.gguf", "model.gguf"),
    ],
)
def test_tags_of_file_names(file, tag):
    assert tags.tag_of(file) == tag
