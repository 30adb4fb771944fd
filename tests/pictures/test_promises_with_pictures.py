"""What the engine promises of text holds for pictures."""

import shutil
import threading
from contextlib import closing

import pytest
from checkpoints import edited
from drawings import photo
from helpers import answer, greedy, make_guesses_cheap, random_prompts
from oracles import rewrite
from seeing import IMAGE, asking, encodings, one_quick, spelling

from chairlift import LLM, RequestError
from chairlift.engine.session import Session, run_all
from chairlift.scheduling.client import Client

FAMILIES = ["smolvlm", "qwen3_5-vision", "qwen3_vl", "gemma3-vision", "gemma4-two-way"]
A, B = photo(120, 90), photo(120, 90, 1)
PARAMS = greedy(24, logprobs=1, ignore_eos=True)


def request(llm, parts, params=PARAMS, **more):
    parts = [{"type": "text", "text": p} if isinstance(p, str) else {"image": p} for p in parts]
    return llm.inputs.request(asking(*parts), params, **more)


@pytest.mark.parametrize("name", one_quick(FAMILIES))
def test_the_same_bits_under_any_load(stored, name):
    prompts = [
        asking(A, "one " * 9),
        asking(A, "two " * 9),
        asking("x" * 29, B, A, "and again and again and again"),
        asking(B, "one " * 9),
        *random_prompts([90, 3]),
    ]
    with LLM(stored(name), slots=1, prefix_cache=False, speculate="off", threads=1) as llm:
        alone = llm.generate(prompts, PARAMS)
    assert answer(alone[0]) != answer(alone[3])
    longest = max(len(result.prompt_token_ids) for result in alone) + 32
    loads = [
        {"prefill_budget": 5, "threads": 3, "max_gap_ms": 0.01},
        {"prefill_budget": 33, "kv_cache_tokens": longest, "preemption": "recompute"},
        {"kv_cache_tokens": longest, "preemption": "swap", "prefix_cache": False},
        {"draft_model": stored(name), "prefill_budget": 70},
    ]
    for load in loads:
        with LLM(stored(name), **load) as llm:
            make_guesses_cheap(llm)
            for _ in range(2):  # the second time from the cache
                assert list(map(answer, llm.generate(prompts, PARAMS))) == list(map(answer, alone))
            assert llm.stats.drafted_tokens or "draft_model" not in load


@pytest.mark.parametrize("method", ["recompute", "swap"])
@pytest.mark.parametrize("name", ["qwen3_5-vision", "gemma3-vision"])
def test_a_prompt_that_is_preempted_at_any_step_keeps_its_bits(stored, name, method):
    options = {"prefill_budget": 20, "prefix_cache": False, "preemption": method}
    with LLM(stored(name), **options) as llm:
        (alone,) = llm.chat([prompt := asking("First ", A, " then ", B, "?")], PARAMS)
        scheduler, seen = llm.loaded.runner.scheduler, set()
        admit = scheduler.admit

        def preempting(now):
            admit(now)
            for sequence in [*scheduler.running]:
                if sequence.computed > max(seen, default=0) + 30 and sequence in scheduler.ready():
                    seen.add(sequence.computed)
                    scheduler.preempt(sequence)

        scheduler.admit = preempting
        assert answer(llm.chat([prompt], PARAMS)[0]) == answer(alone)
        assert llm.stats.preemptions >= 2


@pytest.mark.parametrize("name", ["smolvlm", "gemma3-vision"])
def test_a_picture_is_encoded_once_and_never_served_for_another(stored, name):
    with LLM(stored(name)) as llm:
        finished, _ = encodings(llm)
        (first,) = llm.chat([asking(A, "What is it?")], greedy(3, n=3))
        tiles = len(finished)
        assert sum(map(len, finished)) == first.prompt_token_ids.count(IMAGE)
        (again,) = llm.chat([asking(A, "Where is it?")], greedy(3))
        (moved,) = llm.chat([asking("Look: ", A)], greedy(3))
        assert len(finished) == tiles and again.cached_tokens >= 32 and not moved.cached_tokens

        (nearly := A.copy()).putpixel((0, 0), (1, 2, 3))
        (other,) = llm.chat([asking(nearly, "What is it?")], greedy(3))
        assert other.prompt_token_ids == first.prompt_token_ids and not other.cached_tokens
        assert not llm.generate([first.prompt_token_ids], greedy(1))[0].cached_tokens

        for params, client in [(greedy(1, cache_salt="s"), Client()), (PARAMS, Client(salt=b"k"))]:
            finished.clear()
            (output,) = run_all(llm.engine, [request(llm, [A, "What?"], params, client=client)])
            assert len(finished) == tiles and not output.usage.cached


def test_stored_prefixes_know_their_pictures_and_their_tower(stored, tmp_path):
    folder = edited(stored("smolvlm"), tmp_path / "model")
    options = {"prefix_cache_dir": tmp_path / "prefixes", "cache_dir": tmp_path / "cache"}

    def start(picture):
        with LLM(folder, **options) as llm:
            llm.loaded.runner.scheduler.cost.move = 0.0  # so that reading always pays
            return llm.chat([asking(picture, "What is it?")], PARAMS)[0]

    first, other, again = start(A), start(B), start(A)
    assert not other.cached_tokens and again.cached_tokens and answer(again) == answer(first)
    assert len([*(tmp_path / "cache").glob("*weights")]) == 2


def test_the_tower_works_between_a_streams_tokens(stored):
    with LLM(stored("gemma4-vision"), prefill_budget=1, speculate="off") as llm:
        (_, steps), seen = encodings(llm), []

        def observe(step):
            if step.plan.encoding:
                seen.append(any(progress.sampled for progress in step.progress))

        llm.loaded.runner.stepper.observers.append(observe)
        stream = llm.inputs.request([1], greedy(1000, ignore_eos=True), client=Client("ann"))
        with closing(Session(llm.engine)) as session:
            session.submit([stream, request(llm, [A], greedy(1), client=Client("bob"))])
            assert next(session.outputs()).request is not stream
    assert len(steps) > 6 and all(seen)  # more parts than it has layers


def test_a_request_that_leaves_in_the_middle_of_a_tile_harms_no_other(stored):
    with LLM(stored("gemma4-vision"), prefill_budget=1, prefix_cache=False) as llm:
        (alone,) = llm.chat([asking(B)], PARAMS)
        leaving, begun = request(llm, [A]), threading.Event()

        def leave(step):
            if step.plan.encoding and not begun.is_set():
                begun.set()
                llm.engine.abort([leaving])

        llm.loaded.runner.stepper.observers.append(leave)
        outputs = run_all(llm.engine, [leaving, request(llm, [B])])
    results = {output.request is leaving: output.result for output in outputs}
    assert results[True].finish_reason == "abort" and answer(results[False]) == answer(alone)


def test_a_damaged_tower_fails_only_pictures_and_only_once_one_comes(stored, tmp_path):
    folder = edited(stored("smolvlm"), tmp_path)
    name = "model.vision_model.encoder.layers.1.mlp.fc1.weight"
    rewrite(folder, lambda tensors: tensors | {name: tensors[name] * float("nan")})
    with LLM(folder) as llm:
        for _ in range(2):
            results = llm.as_completed([asking(A), [1, 2, 3]], greedy(2))
            errors = {result.index: result.error for result in results}
            assert "fc1.weight has a value that is not a finite" in errors[0] and not errors[1]

    rewrite(folder, lambda tensors: {n: t for n, t in tensors.items() if n != name})
    with LLM(folder) as llm:
        assert llm.chat("Hello", greedy(2))[0].token_ids
        with pytest.raises(RequestError, match=r"only text is supported: .*no tensor .*fc1.weight"):
            llm.chat([asking(A)])


def test_a_tower_whose_file_has_gone_or_changed_fails_only_pictures(stored, tmp_path):
    folder = shutil.copytree(stored("smolvlm"), tmp_path / "copy")
    file = folder / "model.safetensors"
    with LLM(folder) as llm:
        content = file.read_bytes()
        for change, why in [
            (file.unlink, "not be read"),
            (lambda: file.write_bytes(content), "changed"),
        ]:
            change()
            results = llm.as_completed([asking(A), [1, 2, 3]], greedy(2))
            errors = {result.index: result.error for result in results}
            assert why in errors[0] and not errors[1]


@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
def test_a_typed_placeholder_is_no_picture(stored, name, control):
    with LLM(stored(name), control_tokens_in_messages=control) as llm:
        plain, typed = (request(llm, [text, A]) for text in ("", spelling(name)[0]))
    assert [tile.digest for tile in typed.tiles] == [tile.digest for tile in plain.tiles]
    assert typed.tiles[0].start > plain.tiles[0].start
    assert typed.tokens.count(IMAGE) == plain.tokens.count(IMAGE) + control
