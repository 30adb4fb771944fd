"""A GGUF model with its mmproj file answers as transformers does with the same weights."""

import re
import shutil

import gguf
import ggufs
import numpy as np
import pytest
import seeing
from drawings import photo
from helpers import greedy
from hubs import mock_hub
from seeing import asking

from chairlift import LLM, RequestError
from chairlift.checkpoint.tags import projector_for
from chairlift.models.model import load_model

TEXT = {"type": "text", "text": "What is it of?"}
KINDS = {
    "smolvlm": ("idefics3", {"projector.scale_factor": 2, "preproc_image_size": 252}),
    "gemma3-vision": ("gemma3", {"projector.scale_factor": 2}),
    "qwen3_vl": ("qwen3vl_merger", {"spatial_merge_size": 2}),
    "qwen3_5-vision": ("qwen3vl_merger", {"spatial_merge_size": 2}),
    "gemma4-vision": ("gemma4v", {}),
    "gemma4-two-way": ("gemma4v", {}),
}
# A file has no key for a picture's size, so these have the families' defaults.
DEFAULT_SIZES = {
    "qwen3vl_merger": {"size": {"shortest_edge": 65536, "longest_edge": 2**24}},
    "gemma4v": {"max_soft_tokens": 280},
}


def write_text_model(name, model, folder, path):
    import transformers

    config, inner = model.config.text_config, model.model
    settings = config.to_dict() | {"tie_word_embeddings": False}
    kind = settings.pop("model_type")
    if kind == "qwen3_vl_text":  # which has no class of its own with a head
        text = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**settings))
        text.config.model_type = "qwen3vl"
    else:
        text = transformers.AutoModelForCausalLM.from_config(config)
    text.model = inner.text_model if name == "smolvlm" else inner.language_model
    text.lm_head = model.lm_head
    vocabulary = ggufs.byte_vocabulary(config.vocab_size)
    for at, token in enumerate(seeing.spelling(name)[1:], seeing.BEFORE):
        vocabulary["tokenizer.ggml.tokens"][at] = token
        vocabulary["tokenizer.ggml.token_type"][at] = 3
    vocabulary["tokenizer.chat_template"] = (folder / "chat_template.jinja").read_text()
    vocabulary["tokenizer.ggml.padding_token_id"] = config.pad_token_id
    if sections := config.rope_parameters.get("mrope_section"):
        architecture = "qwen3vl" if kind == "qwen3_vl_text" else "qwen35"
        vocabulary[f"{architecture}.rope.dimension_sections"] = [*sections, 0]
    return ggufs.write(text, path, metadata=vocabulary)


def converted(name, tensor, tower):
    """As llama.cpp's converter names a tensor and lays it out."""
    if "patch_embed.proj.weight" in name:
        return {"v.patch_embd.weight": tensor[:, :, 0], "v.patch_embd.weight.1": tensor[:, :, 1]}
    if found := re.search(r"deepstack_merger_list\.(\d+)\.(?:linear_)?(.*)", name):
        return {
            f"v.deepstack.{tower['deepstack_visual_indexes'][int(found[1])]}.{found[2]}": tensor
        }
    if found := re.search(r"merger\.(\w+)\.(\w+)", name):
        module = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[found[1]]
        return {f"{module}.{found[2]}": tensor}
    if "input_proj.weight" in name:
        side = tower["patch_size"]
        tensor = tensor.reshape(-1, side, side, 3).transpose(0, 3, 1, 2)
    name = name.replace("_weight", ".weight").replace("_table", "_table.weight")
    name = name.replace(".linear.", ".")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3)
    own = re.sub(r"^(model\.)?(vision_tower\.)?(vision_model\.)?", "", name)
    roots = ("", "model.", "vision_model.", "vision_tower.vision_model.", "vision_model.model.")
    suffixes = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
    candidates = [root + own for root in (*roots, "model.vision_tower.")]
    candidates += [f"vision_model.model.{own.removeprefix('encoder.')}"]
    stored = next(filter(None, (names.get_name(each, suffixes) for each in candidates)), None)
    assert stored, name
    return {stored: np.atleast_1d(tensor + ("soft_emb_norm" in name))}


def write_projector(name, model, path, **changes):
    (kind, own), (_, _, tower, _, pixels) = KINDS[name], seeing.SEEING[name]
    keys = {
        "projection_dim": model.config.text_config.hidden_size,
        "image_size": tower.get("image_size"),
        "patch_size": tower["patch_size"],
        "embedding_length": tower["hidden_size"],
        "feed_forward_length": tower["intermediate_size"],
        "block_count": tower.get("depth") or tower["num_hidden_layers"],
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": pixels.get("image_mean", [0.5] * 3),
        "image_std": pixels.get("image_std", [0.5] * 3),
    }
    keys = {f"clip.vision.{key}": value for key, value in (keys | own | changes).items()}
    tower = model.config.vision_config.to_dict()
    tensors = {
        stored: (np.ascontiguousarray(values), "F32")
        for key, tensor in model.state_dict().items()
        if not re.search("language_model|text_model|lm_head", key)
        for stored, values in converted(key, tensor.numpy(), tower).items()
    }
    return ggufs.write_raw(path, "clip", keys | {"clip.projector_type": kind}, tensors)


def write_pair(name, folder):
    model = seeing.make(name, folder)
    write_projector(name, model, folder / "mmproj-F32.gguf")
    return model, write_text_model(name, model, folder, folder / "tiny-F32.gguf")


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return write_pair("smolvlm", tmp_path_factory.mktemp("smolvlm"))


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_pair_of_files_answers_as_transformers_does(name, tmp_path, monkeypatch):
    kind, text, tower, rest, pixels = seeing.SEEING[name]
    text += ({"max_position_embeddings": 2048}, ggufs.IMPLIED.get(kind, {}))
    pixels = pixels | DEFAULT_SIZES.get(KINDS[name][0], {})
    monkeypatch.setitem(seeing.SEEING, name, (kind, text, tower, rest, pixels))
    model, path = write_pair(name, tmp_path)
    parts = [photo(150, 90), TEXT["text"]]
    prompt, tokens, logprobs = seeing.oracle_answer(name, tmp_path, model, parts, 6)
    with LLM(path, weights="float32", max_image_tokens=2048 if "qwen" in name else None) as llm:
        (answer,) = llm.chat(asking(parts[0], TEXT), greedy(6, logprobs=0, ignore_eos=True))
    assert (answer.prompt_token_ids, answer.token_ids) == (prompt, tokens)
    assert answer.logprobs == pytest.approx(logprobs, abs=0.001)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"projection_dim": 64}, "made for another model"),
        ({"projector_type": "pixtral"}, "does not run the vision tower of .pixtral"),
        ({"block_count": 3}, "layers.2"),
        ({"patch_size": 0}, "patch_size"),
        (None, "GGUF"),
    ],
)
def test_a_model_whose_tower_cannot_run_reads_text_and_says_why(smolvlm, tmp_path, changes, why):
    projector = tmp_path / "mmproj-F32.gguf"
    if changes:
        write_projector("smolvlm", smolvlm[0], projector, **changes)
    else:
        projector.write_text("cut short")
    with LLM(shutil.copy(smolvlm[1], tmp_path)) as llm:
        assert llm.chat(asking(TEXT), greedy(1))[0].token_ids
        with pytest.raises(RequestError, match=f"mmproj-F32.gguf.*{why}"):
            llm.chat(asking(photo(30, 30)))


@pytest.mark.slow
@pytest.mark.parametrize("by_file", [False, True])
def test_a_download_brings_its_tower_once(smolvlm, tmp_path, monkeypatch, by_file):
    name = f"owner/tiny:{smolvlm[1].name if by_file else 'F32'}"
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.publish("owner/tiny", smolvlm[1].parent)
        assert load_model(name).vision
        hub.requests.clear()
        assert load_model(name).vision
        assert not hub.requests


@pytest.mark.parametrize(
    ("others", "wanted"),
    [
        ("mmproj-Tiny-2B-Q8_0 mmproj-Tiny-2B-f16 mmproj-Tiny-9B-BF16", "mmproj-Tiny-2B-f16"),
        ("mmproj-F32 mmproj-BF16 Tiny-2B-Q8_0 BF16/Tiny-2B-BF16-00001-of-00002", "mmproj-BF16"),
        ("mmproj-model-f16", "mmproj-model-f16"),
        ("Tiny-2B.mmproj-Q8_0 Other-Q8_0", "Tiny-2B.mmproj-Q8_0"),
        ("mmproj-F16 Other-Q8_0", None),
        ("mmproj-Other-F16", None),
    ],
)
def test_a_tower_is_taken_only_if_its_name_fits(others, wanted):
    files = [f"{name}.gguf" for name in ("Tiny-2B-UD-Q4_K_XL", *others.split())]
    assert projector_for(files[0], files) == (wanted and f"{wanted}.gguf")
