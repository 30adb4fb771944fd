"""Packed weights, costs and prefixes on disk: they save work, and never change an answer."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from checkpoints import SMOL
from helpers import SAMPLES, answer, eventually, greedy, make_guesses_cheap, random_prompts

from chairlift import LLM, EngineError, OptionError
from chairlift.checkpoint.tensor import Tensor
from chairlift.checkpoint.views import from_mxfp4
from chairlift.cli import main
from chairlift.config import EngineOptions
from chairlift.files.store import HEADER, DiskStore, entry_name
from chairlift.graph.ops import Embed
from chairlift.loading import cache_keys, loader, stores
from chairlift.loading.calibration import guess_costs
from chairlift.scheduling.cost import Costs

PROMPT = random_prompts([300])[0]
PARAMS = greedy(8, logprobs=2, ignore_eos=True)


@contextmanager
def engine(model, **options):
    with LLM(model, **{"threads": 1} | options) as llm:
        cost = llm.loaded.runner.scheduler.cost  # a tiny model computes as quickly as a disk reads
        cost.move, cost.observe_moves = 1e-12, lambda *_: None
        yield llm


def mapped(llm):
    """Whether the weights come from the cache's file, for the model and any draft."""
    return [bool(cache.mapped_weights) for cache in llm.loaded.runner.resources.weight_caches]


def run(model, **options):
    """The answer, whether the weights were mapped, and the cached tokens."""
    with engine(model, **options) as llm:
        result = llm.generate([PROMPT], PARAMS)[0]
        return answer(result), mapped(llm) == [True], llm.stats.cached_tokens


def files(folder, kind):
    return sorted(folder.rglob(f"*.chairlift-{kind}"))


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


DAMAGE = {
    "first bit": lambda path: flip(path, HEADER),
    "last bit": lambda path: flip(path, -1),
    "header": lambda path: flip(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "foreign": lambda path: shutil.copy(SAMPLES / "cache" / entry_name("prefix", bytes(16)), path),
}


@pytest.mark.parametrize(
    ("name", "weights"),
    [("llama3", "auto"), ("qwen3_moe", "int4"), ("gemma4", "int8"), ("qwen3_5", "bf16")],
)
def test_a_restart_maps_the_weights_and_reads_the_prefix(variant, tmp_path, name, weights):
    options = {"weights": weights, "cache_dir": tmp_path, "prefix_cache_dir": tmp_path}
    first, mapped, cached = run(variant(name)[0], **options)
    assert not mapped and not cached
    again, mapped, cached = run(variant(name)[0], **options)
    assert again == first and mapped and cached >= 256


def test_weights_are_found_from_any_working_directory(stored, tmp_path, monkeypatch):
    """Some of Ministral 3's tensors follow from its config, and lie in no file."""
    model = stored("ministral3")
    run(model, cache_dir=tmp_path)
    monkeypatch.chdir(tmp_path)
    assert run(model, cache_dir=tmp_path)[1]


def test_the_reference_backend_keeps_prefixes_of_its_own(tiny, tmp_path):
    run(tiny, weights="float32", prefix_cache_dir=tmp_path)
    options = {"backend": "reference", "threads": None, "prefix_cache_dir": tmp_path}
    assert [run(tiny, cache_dir=tmp_path, **options)[2] for _ in range(2)] == [0, 288]


@pytest.mark.parametrize("change", ["weight", "config", "precision", "isa", "layout"])
def test_nothing_is_reused_after_a_change(tiny, tmp_path, monkeypatch, change):
    model = shutil.copytree(tiny, tmp_path / "model")
    options = {"weights": "int8", "cache_dir": tmp_path, "prefix_cache_dir": tmp_path}
    run(model, **options)
    if change == "weight":  # in place, and with the old modification time
        before = (path := model / "model.safetensors").stat()
        flip(path, before.st_size // 2)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "config":
        config = json.loads((path := model / "config.json").read_text())
        path.write_text(json.dumps(config | {"rms_norm_eps": 1e-3}))
    elif change == "layout":
        monkeypatch.setattr(cache_keys, "LAYOUT", -1)
    else:
        options |= {"weights": "int4"} if change == "precision" else {"isa": "portable"}
    assert run(model, **options)[1:] == (False, 0)


@pytest.mark.parametrize("change", ["kv", "arithmetic", "rope", "nothing that matters"])
def test_prefixes_depend_on_more_than_the_weights(tiny, tmp_path, monkeypatch, change):
    model = shutil.copytree(tiny, tmp_path / "model")
    config = json.loads((path := model / "config.json").read_text())
    pairs = config["head_dim"] // 2
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 400}
    rope |= {"short_factor": [1.0] * pairs, "long_factor": [2.0] * pairs}
    path.write_text(json.dumps(config | {"rope_parameters": rope}))
    options = {"max_model_len": 400, "cache_dir": tmp_path, "prefix_cache_dir": tmp_path}
    run(model, **options)
    if change == "arithmetic":
        monkeypatch.setattr(cache_keys.Footprint, "arithmetic", -1)
    harmless = {"threads": 2, "max_model_len": 350}
    changes = {"kv": {"kv_cache_dtype": "int8"}, "rope": {"max_model_len": 401}, "arithmetic": {}}
    expected = True, 0 if change in changes else 288
    assert run(model, **options | changes.get(change, harmless))[1:] == expected


def test_a_key_covers_every_file_that_a_view_reads(tmp_path):
    def key():
        blocks = Tensor(tmp_path / "blocks", "U8", (4, 1, 16), 0)
        table = from_mxfp4(blocks, Tensor(tmp_path / "scales", "U8", (4, 1), 0))
        model = SimpleNamespace(config_text="", graph=SimpleNamespace(ops=[Embed(table)]))
        return cache_keys.CacheKeys(model, SimpleNamespace(weights="bf16", isa="avx2")).weights

    for name in ("blocks", "scales"):
        (tmp_path / name).touch()
    before = key()
    assert key() == before
    (tmp_path / "scales").write_bytes(bytes(4))
    assert key() != before


def test_a_second_start_imports_nothing_that_it_does_not_need(smol_cache):
    script = f"""
import sys
from chairlift.cli import main
main(["generate", "hi", "--max-tokens=1", "--model={SMOL}", "--cache-dir={smol_cache()}"])
print(*sys.modules)
"""
    for _ in range(2):
        output = subprocess.check_output([sys.executable, "-c", script], text=True)
    unneeded = {"huggingface_hub.file_download", "filelock", "rich", "llguidance", "starlette"}
    assert "numpy" in output.split() and not unneeded.intersection(output.split())


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_entries_are_made_again(tiny, tmp_path, caplog, damage):
    options = {"cache_dir": tmp_path, "prefix_cache_dir": tmp_path, "max_gap_ms": 1e6}
    expected = run(tiny, **options)[0]
    for kind in ("weights", "costs", "prefix"):
        (path := files(tmp_path, kind)[0]).chmod(0o600)
        DAMAGE[damage](path)
    found, mapped, cached = run(tiny, **options)
    assert found == expected and not mapped and cached < 288
    assert ["is damaged" in warning for warning in warnings(caplog)] == [True] * 3
    assert run(tiny, **options) == (expected, True, 288)


@pytest.mark.parametrize("damage", ["first bit", "last bit", "cut", "empty"])
@pytest.mark.parametrize("whose", ["model", "draft"])
def test_no_answer_comes_from_weights_that_changed_in_use(tiny, tmp_path, damage, whose):
    options = {"cache_dir": tmp_path, "weights": "float32", "draft_model": tiny}
    expected = run(tiny, **options)[0]
    draft, model = sorted(files(tmp_path, "weights"), key=os.path.getsize)
    path = model if whose == "model" else draft
    assert not path.stat().st_mode & 0o222
    with engine(tiny, **options) as llm:
        modified = path.stat().st_mtime_ns
        assert run(tiny, **options)[0] == expected and path.stat().st_mtime_ns == modified
        os.utime(path, (1, 1))  # which is harmless
        assert answer(llm.generate([PROMPT], PARAMS)[0]) == expected
        path.chmod(0o600)
        DAMAGE[damage](path)
        with pytest.raises(EngineError, match=f"{path} was changed while in use"):
            llm.generate([PROMPT], PARAMS)
    assert run(tiny, **options)[0] == expected


def test_a_full_disk_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert not DiskStore(tmp_path, 2**30).write(entry_name("costs", bytes(16)), memoryview(b"1234"))
    assert "its disk is too full for an entry of 4,100 bytes" in caplog.text


def test_a_whole_block_under_another_name_is_not_used(tiny, tmp_path):
    expected = run(tiny, prefix_cache_dir=tmp_path)[0]
    shutil.copy(*files(tmp_path, "prefix")[:2])
    found, _, cached = run(tiny, prefix_cache_dir=tmp_path)
    assert found == expected and cached < 288


@pytest.mark.parametrize("name", ["llama3", "gemma3", "qwen3_5"])
def test_stored_prefixes_give_the_same_answers_under_pressure(variant, tmp_path, name):
    model, rng = variant(name)[0], random.Random(0)
    endings = random_prompts([rng.randint(1, 40) for _ in range(8)], vocabulary=3)
    prompts = [PROMPT[: rng.choice([64, 200, 290])] + ending for ending in endings]
    params = [greedy(70, logprobs=1, ignore_eos=True, priority=i % 3) for i in range(8)]
    with engine(model, slots=1, prefix_cache=False, speculate="off") as llm:
        expected = list(map(answer, llm.generate(prompts, params)))
    options = {"kv_cache_tokens": 448, "prefix_cache_tokens": 0, "prefix_cache_dir": tmp_path}
    cached = []
    for preemption in ("recompute", "swap"):
        with engine(model, preemption=preemption, prefill_budget=50, **options) as llm:
            make_guesses_cheap(llm)
            assert list(map(answer, llm.generate(prompts, params))) == expected
            cached.append(llm.stats.cached_tokens)
    assert cached[1] > cached[0]


def test_running_engines_find_what_the_others_save(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("chairlift.backends.prefixes.RESCAN", 0.01)
    with engine(tiny, prefix_cache_dir=tmp_path) as llm:
        run(tiny, prefix_cache_dir=tmp_path)
        names = {path.name for path in files(tmp_path, "prefix")}
        eventually(lambda: names <= llm.loaded.runner.stepper.backend.readable)
        llm.generate([PROMPT], PARAMS)
        assert llm.stats.cached_tokens == 288


def test_stored_costs_replace_the_warm_up_of_a_model_and_its_draft(tiny, tmp_path, monkeypatch):
    options = {"weights": "int8", "draft_model": tiny, "cache_dir": tmp_path}
    with engine(tiny, **options) as llm:
        learned = llm.loaded.runner.scheduler.cost.costs
        assert learned != guess_costs(llm.loaded.model.graph, llm.loaded.memory.footprint)
    monkeypatch.delattr(loader, "warm_up")
    with engine(tiny, **options) as llm:
        assert llm.loaded.runner.scheduler.cost.costs == learned
        assert mapped(llm) == [True, True]


def test_of_starts_that_race_one_packs_and_the_others_map(tiny, tmp_path):
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: run(tiny, cache_dir=tmp_path), range(3)))
    assert sorted(mapped for _, mapped, _ in runs) == [False, True, True]
    assert runs[0][0] == runs[1][0] == runs[2][0]


@pytest.mark.parametrize("fault", ["not a folder", "read-only", "full", "too large"])
def test_a_disk_that_cannot_be_written_costs_one_warning(
    tiny, tmp_path, monkeypatch, caplog, fault
):
    def refuse(*_, **__):
        raise OSError(code := errno.ENOSPC if fault == "full" else errno.EROFS, os.strerror(code))

    expected, folder = run(tiny)[0], tmp_path / "cache"
    if fault == "not a folder":
        folder.touch()
    elif fault == "too large":
        monkeypatch.setattr(stores, "MODEL_BYTES", 1000)
    else:
        monkeypatch.setattr(Path, "replace" if fault == "full" else "touch", refuse)
    assert run(tiny, cache_dir=folder, max_gap_ms=1e6)[0] == expected
    assert len(warnings(caplog)) == 1 and str(folder) in caplog.text
    assert not [path for path in tmp_path.rglob("*.chairlift-*") if path.suffix != ".lock"]


def test_a_store_drops_what_was_used_longest_ago(tmp_path):
    store, names = DiskStore(tmp_path, 3 * (HEADER + 100)), []
    for name in ("notes.txt", dead := f"{entry_name('costs', bytes(16))}.{'0' * 16}.part"):
        (tmp_path / name).write_bytes(bytes(10_000))
        os.utime(tmp_path / name, (0, 0))
    for age in range(1, 5):
        names.append(entry_name("costs", bytes([age] * 16)))
        assert store.write(names[-1], memoryview(bytes(100)))
        os.utime(tmp_path / names[-1], (age, age))
        store.map(names[0])
    kept = {path.name for path in tmp_path.iterdir()}
    assert dead not in kept and kept == {"notes.txt", names[0], *names[2:]}


def test_prefixes_are_private(tiny, tmp_path):
    run(tiny, prefix_cache_dir=tmp_path)
    (folder,) = tmp_path.iterdir()
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}
    folder.chmod(0o750)
    with pytest.raises(OptionError, match=r"prefix_cache_dir.*closed to all others"):
        LLM(tiny, prefix_cache_dir=tmp_path)


def test_the_options(tmp_path, monkeypatch):
    with pytest.raises(OptionError, match=r"prefix_cache_dir.*prefix_cache=off"):
        EngineOptions(prefix_cache=False, prefix_cache_dir=tmp_path)
    with pytest.raises(OptionError, match=r"cache_dir.*empty"):
        EngineOptions(cache_dir="")
    monkeypatch.setenv("CHAIRLIFT_PREFIX_CACHE_DIR", str(tmp_path))
    for given in ({"prefix_cache": False}, {"prefix_cache_dir": "off"}):
        assert EngineOptions.resolve(given).prefix_cache_dir is None
    assert stores.model_store(EngineOptions.resolve({}).cache_dir) is None
    assert stores.model_store(None).folder.name == "chairlift"


def test_the_command_lists_and_clears_only_its_own(tiny, tmp_path, capsys):
    run(tiny, cache_dir=tmp_path, prefix_cache_dir=tmp_path, max_gap_ms=1e6)
    (folder,) = tmp_path.glob("prefixes-*")
    others = {tmp_path / "model.chairlift-weights", folder / "notes.txt"}
    for path in others:
        path.touch()
    (link := tmp_path / entry_name("weights", bytes(16))).symlink_to(folder / "notes.txt")
    flags = ["--cache-dir", str(tmp_path), "--prefix-cache-dir", str(tmp_path)]
    assert main(["cache", "--json", *flags]) == 0
    listed = [entry for each in json.loads(capsys.readouterr().out) for entry in each["entries"]]
    assert sorted(entry["kind"] for entry in listed) == ["costs", "prefix", "weights"]
    assert main(["cache", *flags]) == 0 and str(tiny) in capsys.readouterr().out
    assert main(["cache", "clear", *flags]) == 0
    assert set(tmp_path.rglob("*")) == {folder, link, *others}
    assert main(["cache"]) == 1 and "is off" in capsys.readouterr().err


_UNTIL_KILLED = """
import os, random, signal, sys
from chairlift import LLM, SamplingParams

model, folder, *prompt = sys.argv[1:]
rng = random.Random(0)
for _ in sys.stdin:
    calls = rng.randrange(14)
    if child := os.fork():
        print(os.waitpid(child, 0)[1] == signal.SIGKILL, flush=True)
        continue
    countdown = iter(range(calls))

    def at_each_change(event, arguments):
        if event in ("open", "os.rename") and str(arguments[0]).endswith(".part"):
            if next(countdown, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(at_each_change)
    with LLM(model, threads=1, cache_dir=folder, prefix_cache_dir=folder, max_gap_ms=1e6) as llm:
        llm.generate([list(map(int, prompt))], SamplingParams(max_tokens=1))
    os._exit(0)
"""


def test_being_killed_at_random_moments_spoils_neither_cache(variant, tmp_path, caplog):
    """Each kill falls within a write, where one at a random time would seldom land."""
    model = variant("qwen3_5")[0]
    expected = run(model)[0]
    command = [sys.executable, "-c", _UNTIL_KILLED, model, tmp_path, *map(str, PROMPT)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        for _ in range(8):
            assert (
                main(["cache", "clear", *(f"--{o}cache-dir={tmp_path}" for o in ("", "prefix-"))])
                == 0
            )
            parent.stdin.write(b"\n")
            parent.stdin.flush()
            assert parent.stdout.readline() == b"True\n"
            assert run(model, cache_dir=tmp_path, prefix_cache_dir=tmp_path)[0] == expected
    assert not warnings(caplog)


def test_stored_entries_of_version_1_open(tmp_path):
    store = DiskStore(shutil.copytree(SAMPLES / "cache", tmp_path / "cache"), 2**20)
    assert store.map(entry_name("weights", bytes(16))).contents == bytes(range(64))
    store.read(entry_name("prefix", bytes(16)), block := memoryview(bytearray(64)))
    assert block == bytes(range(64))
    learned = json.loads(bytes(store.map(entry_name("costs", bytes(16))).contents))
    assert Costs(**learned["costs"]).weights == 0.01 and learned["spread"] == 0.85
