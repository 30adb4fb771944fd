"""Every family that sees, against transformers."""

import numpy as np
import pytest
import seeing
from drawings import photo, sign
from helpers import greedy
from seeing import SEEING, SMOLVLM, asking, encodings, oracle_answer, processed

from chairlift import LLM
from chairlift.backends.patches import PatchReader
from chairlift.models.model import load_model
from chairlift.pictures.tile import Tile

MESSAGES = [
    [photo(150, 97), "What is this?"],
    ["Compare ", photo(40, 131, 1), photo(33, 30, 2), " with ", photo(300, 60, 3), "."],
]


@pytest.mark.parametrize("name", seeing.one_quick(SEEING))
def test_answers_match_with_one_picture_and_with_several(tmp_path, name):
    model = seeing.make(name, tmp_path)
    expected = [oracle_answer(name, tmp_path, model, parts, 6) for parts in MESSAGES]
    for backend in ("native", "reference"):
        with LLM(tmp_path, weights="float32", backend=backend, prefill_budget=37) as llm:
            params = greedy(6, logprobs=0, ignore_eos=True)
            results = llm.chat([asking(*parts) for parts in MESSAGES], params)
        for result, (prompt, tokens, logprobs) in zip(results, expected, strict=True):
            assert (result.prompt_token_ids, result.token_ids) == (prompt, tokens)
            assert result.logprobs == pytest.approx(logprobs, abs=0.001)


def pixel_values(vision, picture, most=None):
    """Every value that enters the tower, in order of size. The test above checks their order."""
    reader, tower, values = PatchReader(vision.tower), vision.tower, []
    for tile in vision.tiling.cut(picture, most):
        if isinstance(tile, Tile):
            rows = reader.rows(tile, reader.coordinates(tile, 0, tile.tokens * tower.side**2))
            values.append(rows[:, : tower.patches.width])
    return np.sort(np.concatenate(values), None)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3-vision", "gemma4-vision"])
def test_pixels_equal_those_of_transformers(stored, name):
    vision = load_model(stored(name)).vision
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (84, 84), (199, 1), (2, 301), (252, 168), *rng.integers(4, 400, (12, 2))]
    for seed, size in enumerate(sizes):
        picture = photo(*map(int, size), seed)
        if name == "smolvlm" and max(size) > 100 * min(size):
            continue  # transformers makes a side of 0 of it
        inputs, _ = processed(name, [picture])
        theirs = inputs["pixel_values"].numpy()
        if name == "gemma4-vision":  # its model does the rest, and leaves out the padding
            theirs = 2 * (theirs[(inputs["image_position_ids"][..., 0] >= 0).numpy()] - 0.5)
        frames = 2 if name == "qwen3_vl" else 1
        assert np.array_equal(pixel_values(vision, picture), np.sort(theirs, None)[::frames]), size


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma4-vision"])
def test_no_picture_passes_the_limit_on_its_tokens(stored, name):
    tiling = load_model(stored(name)).vision.tiling
    least = {"smolvlm": 9, "qwen3_vl": 1, "gemma4-vision": 70}[name]
    for most in (1, 7, 30, 80, 300):
        for size in ((1, 1), (600, 3), (5, 500), (300, 200)):
            tiles = [t for t in tiling.cut(photo(*size), most) if isinstance(t, Tile)]
            assert 0 < sum(tile.tokens for tile in tiles) <= max(most, least)
            assert max(tile.tokens for tile in tiles) <= tiling.largest_tile(most)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma4-vision", "gemma4-unified"])
def test_other_precisions_give_nearly_the_same_features(stored, name):
    features = {}
    for weights in ("float32", "bf16", "int8"):
        with LLM(stored(name), weights=weights, threads=2) as llm:
            finished, _ = encodings(llm)
            llm.chat([asking(*MESSAGES[0])], greedy(1))
        features[weights] = np.concatenate(finished)
    exact = features.pop("float32")
    for each in features.values():
        assert 0 < np.linalg.norm(each - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.slow
def test_smolvlm_gets_the_prompt_and_the_pixels_of_its_own_processor():
    from transformers import AutoProcessor

    pictures = [photo(640, 480), photo(300, 1000, 1)]
    content = [{"type": "image"}, {"type": "text", "text": "\nAnd "}, {"type": "image"}]
    processor = AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    text = processor.apply_chat_template(asking(*content), add_generation_prompt=True)
    theirs = processor(text=text, images=pictures, return_tensors="np")
    with LLM(SMOLVLM) as llm:
        assert llm.tokenize(asking(pictures[0], "\nAnd ", pictures[1])) == [*theirs.input_ids[0]]
        ours = np.concatenate([pixel_values(llm.loaded.model.vision, each) for each in pictures])
        assert np.array_equal(np.sort(ours), np.sort(theirs.pixel_values, None))
        (result,) = llm.chat(
            [asking(sign("OPEN", "blue"), "What colour is the circle?")], greedy(9)
        )
    assert "blue" in result.text.lower()
