"""Tiny random checkpoints that see, and what transformers makes of pictures with them."""

import json

import pytest
from checkpoints import GEMMA4, QWEN3_5, SIZES, VARIANTS, randomise, rope, save
from tokenizers import Tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Heads of 24 and patches of 588 values are no multiples of a tile or a rotation.
_WIDTHS = {"hidden_size": 48, "intermediate_size": 88}
_SIGLIP = _WIDTHS | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 14}
_QWEN = _WIDTHS | {"depth": 3, "num_heads": 2, "patch_size": 4, "out_hidden_size": 72}
_QWEN |= {"num_position_embeddings": 49}
_GEMMA4 = _SIGLIP | {"num_key_value_heads": 1, "head_dim": 24, "patch_size": 4}
_GEMMA4 |= {"position_embedding_size": 256}
_QWEN_PIXELS = {"patch_size": 4, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.3, 0.4]}
_QWEN_PIXELS |= {"size": {"shortest_edge": 1024, "longest_edge": 6400}}
_GEMMA4_PIXELS = {"patch_size": 4, "max_soft_tokens": 70}
_SECTIONS = rope("default", mrope_section=[8, 4, 4], mrope_interleaved=True)
_TWO_WAY = {"use_bidirectional_attention": "vision", "pad_token_id": 7}
_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 48}

# For each: its type, its text model, its tower, the rest of its config, and its image processor.
SEEING = {
    "smolvlm": (
        "idefics3",
        ("llama", {"pad_token_id": 0}),
        _SIGLIP | {"image_size": 84},
        {"scale_factor": 2, "pad_token_id": 0},
        {"size": {"longest_edge": 252}, "max_image_size": {"longest_edge": 84}},
    ),
    "qwen3_5-vision": ("qwen3_5", ("qwen3_5_text", QWEN3_5), _QWEN, {}, _QWEN_PIXELS),
    "qwen3_vl": (
        "qwen3_vl",
        ("qwen3_vl_text", {"head_dim": 32, "num_hidden_layers": 3}, _SECTIONS),
        _QWEN | {"deepstack_visual_indexes": [0, 1]},
        {},
        _QWEN_PIXELS,
    ),
    "gemma3-vision": (
        "gemma3",
        VARIANTS["gemma3"],
        _SIGLIP | {"image_size": 196, "vision_use_head": False},
        {"mm_tokens_per_image": 49},
        {"size": {"height": 196, "width": 196}},
    ),
    "gemma4-vision": (
        "gemma4",
        (*VARIANTS["gemma4"], {"pad_token_id": 7}),
        _GEMMA4 | {"use_clipped_linears": True},
        {},
        _GEMMA4_PIXELS,
    ),
    "gemma4-two-way": (
        "gemma4",
        (*VARIANTS["gemma4-experts"], _TWO_WAY),
        _GEMMA4 | {"standardize": True},
        {},
        _GEMMA4_PIXELS,
    ),
    "gemma4-unified": (
        "gemma4_unified",
        ("gemma4_unified_text", GEMMA4, _LAYERS, _TWO_WAY),
        {"patch_size": 4, "mm_embed_dim": 56, "output_proj_dims": 56, "mm_posemb_size": 80},
        {},
        _GEMMA4_PIXELS,
    ),
}
# What a template writes for a picture, and then the tokens before, in and after a tile.
_SPELLINGS = {
    "idefics3": ("<image>", "<fake_token_around_image>", "<image>", "<global-img>"),
    "qwen3": (
        "<|vision_start|><|image_pad|><|vision_end|>",
        *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    ),
    "gemma3": ("<start_of_image>", "<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    "gemma4": ("<|image|>", "<|image>", "<|image|>", "<image|>"),
}
BEFORE, IMAGE, AFTER = 257, 258, 259
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'PLACEHOLDER' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %};{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def spelling(name):
    return next(each for kind, each in _SPELLINGS.items() if SEEING[name][0].startswith(kind))


def make(name, folder):
    """Saves it, and gives its oracle."""
    import torch
    import transformers

    kind, (family, *settings), tower, rest, pixels = SEEING[name]
    text = SIZES | {key: value for each in settings for key, value in each.items()}
    ids = {"image_token_id": IMAGE, "video_token_id": 1000, "audio_token_id": 1001}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=json.loads(json.dumps(text | {"model_type": family})),
        vision_config=dict(tower),
        **({"image_token_index": IMAGE} if kind == "gemma3" else ids) | rest,
    )
    torch.manual_seed(0)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith(("_min", "_max")):  # so that they bind
                tensor.fill_(-1.5 if key.endswith("_min") else 1.8)
            elif key.endswith(("std_bias", "std_scale")):
                tensor.normal_(1, 0.5)
            elif "patch_embed" in key and tensor.ndim > 3:
                tensor.normal_(0, 1.5 / tensor[0].numel() ** 0.5)
    save(model, folder)
    placeholder, *tokens = spelling(name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("PLACEHOLDER", placeholder))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return model


def processed(name, pictures, **changes):
    """The model's inputs from transformers' processor, and the text for each picture."""
    import torch
    import transformers

    kind, *_, pixels = SEEING[name]
    _, before, token, after = spelling(name)
    pixels = pixels | changes
    if kind == "idefics3":
        processor = transformers.Idefics3ImageProcessorPil(**pixels)
        inputs = dict(processor([pictures], return_tensors="pt", return_row_col_info=True))
        texts = []
        for rows, columns in zip(inputs.pop("rows")[0], inputs.pop("cols")[0], strict=True):
            lines = (
                "".join(f"{before}<row_{r + 1}_col_{c + 1}>{token * 9}" for c in range(columns))
                for r in range(rows)
            )
            grid = "\n".join(lines) + "\n\n" if rows else ""
            texts.append(f"{grid}{before}{after}{token * 9}{before}")
        return inputs, texts
    if kind == "gemma3":
        inputs = transformers.Gemma3ImageProcessorPil(**pixels)(pictures, return_tensors="pt")
        text = f"\n\n{before}{token * 49}{after}\n\n"
        return {"pixel_values": inputs["pixel_values"]}, [text] * len(pictures)
    if kind.startswith("qwen3"):
        inputs = dict(
            transformers.Qwen2VLImageProcessorPil(**pixels)(pictures, return_tensors="pt")
        )
        counts = inputs["image_grid_thw"].prod(-1) // 4
    else:
        if kind == "gemma4_unified":  # its own needs torchvision, and gives one patch for a token
            pixels = pixels | {"patch_size": 3 * pixels["patch_size"], "pooling_kernel_size": 1}
        inputs = dict(transformers.Gemma4ImageProcessorPil(**pixels)(pictures, return_tensors="pt"))
        counts = torch.as_tensor(inputs.pop("num_soft_tokens_per_image"))
    return inputs, [before + token * count + after for count in counts.tolist()]


def oracle_answer(name, folder, model, parts, count):
    """For one message of texts and pictures: its tokens, and the answer's with their logprobs."""
    import torch

    inputs, texts = processed(name, [part for part in parts if not isinstance(part, str)])
    content = "".join(part if isinstance(part, str) else texts.pop(0) for part in parts)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(f"<user>{content};<assistant>").ids
    ids, kind = torch.tensor([prompt]), SEEING[name][0]
    if kind != "idefics3":
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE).int()
    made = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        **inputs,
        max_new_tokens=count,
        eos_token_id=1002,  # which it cannot say
        # With any other cache, this one model lets a picture look ahead in its full layers too.
        cache_implementation="static" if kind == "gemma4_unified" else None,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = made.sequences[0, len(prompt) :].tolist()
    scores = zip(made.logits, tokens, strict=True)
    return prompt, tokens, [logits[0].log_softmax(-1)[token].item() for logits, token in scores]


def one_quick(names):
    """Only the first is among the quick tests."""
    first, *rest = names
    return [first, *(pytest.param(name, marks=pytest.mark.slow) for name in rest)]


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def encodings(llm):
    """From now on: the features of each tile that is finished, and each of the tower's turns."""
    finished, turns, pictures = [], [], llm.loaded.runner.scheduler.pictures
    commit = pictures.commit

    def spy(encoded):
        turns.append(encoded)
        if encoded.features is not None:
            finished.append(encoded.features)
        commit(encoded)

    pictures.commit = spy
    return finished, turns
