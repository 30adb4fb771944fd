"""Tiny random checkpoints, saved by transformers, which is also their oracle.

torch and transformers take seconds to import, so each function imports what it needs.
"""

import json
import shutil
from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from chairlift.text import tokenizer as text

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE_1B = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
EOS = 256
VOCABULARY = 300  # more logits than the tokenizer has tokens
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}END\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# No size is a multiple of a tile, a strip or a quantisation group.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50000.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 64}
LONG = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2, 3, 4, 5, 6]}
VARIANTS = {
    "llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1, high_freq_factor=4, **ORIGINAL),
    ),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, **rope("linear", factor=2.0)},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, **rope("yarn", factor=16.0, **ORIGINAL)}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 80, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 24, "head_dim": 32}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "phi3": ("phi3", {"hidden_size": 96, "sliding_window": 50, "partial_rotary_factor": 0.75}),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 32,
            "sliding_window": 20,
            "query_pre_attn_scalar": 48,
            "sliding_window_pattern": 2,
        },
    ),
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
QWEN3_MOE = {"head_dim": 32, "moe_intermediate_size": 40, "num_experts_per_tok": 3}
VARIANTS |= {
    "granite": ("granite", GRANITE | {"tie_word_embeddings": False, "mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 5}),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE | {"num_experts": 19, "norm_topk_prob": True}),
    "qwen3_moe-mixed": (
        "qwen3_moe",
        QWEN3_MOE
        | {
            "num_experts": 4,
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
        },
    ),
}
QWEN3_5 = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    **rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True),
}
GEMMA4 = {
    "head_dim": 32,
    "sliding_window": 40,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": VOCABULARY,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
ROUTED = {"moe_intermediate_size": 40, "num_experts": 7, "num_experts_per_tok": 3}
VARIANTS |= {
    "qwen3_5": ("qwen3_5_text", QWEN3_5 | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | ROUTED | {"shared_expert_intermediate_size": 56}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "global_head_dim": 288,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 24,
        },
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | ROUTED
        | {
            "global_head_dim": 48,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "top_k_experts": 3,
        },
    ),
    "lfm2": ("lfm2", LFM2 | {"conv_bias": True, "block_multiple_of": 24}),
    "lfm2_moe": ("lfm2_moe", LFM2 | ROUTED | {"num_dense_layers": 1, "routed_scaling_factor": 1.5}),
    "gpt_oss": (
        "gpt_oss",
        {
            "hidden_size": 96,
            "intermediate_size": 160,
            "head_dim": 16,
            "sliding_window": 24,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            **rope("yarn", factor=16.0, truncate=False, **ORIGINAL),
        },
    ),
}
GRANITE4 = GRANITE | {"layer_types": ["attention"] * 2, "mamba_n_heads": 4}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 200}
MISTRAL_YARN = {"factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
VARIANTS |= {
    "ministral3": (
        "ministral3",
        {"head_dim": 32, **rope("yarn", original_max_position_embeddings=32, **MISTRAL_YARN)},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 40}),
    "granite4": ("granitemoehybrid", GRANITE4 | DENSE | {"position_embedding_type": "rope"}),
    "lfm3": ("lfm3", {"num_hidden_layers": 5, "head_dim": 32, "sliding_window": 24}),
}
# These differ from one of the above in too little to be run by every test.
NEAR_VARIANTS = {
    "ministral": (
        "ministral",
        {"head_dim": 32, "sliding_window": 24}
        | {"layer_types": ["full_attention", "sliding_attention"]},
    ),
    "granite4-experts-no-rope": (
        "granitemoehybrid",
        GRANITE4 | {"num_local_experts": 3, "shared_intermediate_size": 56},
    ),
    "lfm3-plain": (
        "lfm3",
        VARIANTS["lfm3"][1]
        | dict.fromkeys(("use_sandwich_norm", "use_attention_gate"), False)
        | dict.fromkeys(("attention_bias", "conv_bias"), True),
    ),
}
LONGROPE = (
    "phi3",
    {"hidden_size": 96, **ORIGINAL, **rope("longrope", partial_rotary_factor=0.75, **LONG)},
)


def stored_tensors(model):
    saved = model.state_dict()
    return [
        *model.named_parameters(),
        *(each for each in model.named_buffers() if each[0] in saved),
    ]


def random_model(model_type, settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(SIZES | settings))
    )
    return randomise(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    )


def randomise(model):
    import torch

    with torch.no_grad():
        for name, tensor in stored_tensors(model):
            if "gate_up_proj_bias" in name:  # so that gpt-oss's limits bind
                tensor.normal_(0, 4)
            elif "A_log" in name:  # from heads that forget at once to some that hardly do
                tensor.copy_(torch.linspace(-6, 1, len(tensor)))
            elif tensor.ndim >= 2:
                tensor.normal_(0, 1.5 / tensor.shape[-1] ** 0.5)
            else:
                tensor.add_(torch.randn_like(tensor) * (0.2 if "norm" in name else 0.3))
    return model.eval()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<eos>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@cache
def smol_oracle():
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()


def oracle_logprobs(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def edited(source, target, file="config.json", drop=(), **changes):
    """A copy of a folder with one JSON file changed. Large files are linked, not copied."""
    target.mkdir(exist_ok=True)
    for path in source.iterdir() if source != target else ():
        if path.is_dir():
            shutil.copytree(path, target / path.name)
        elif path.stat().st_size > 2**23:
            (target / path.name).symlink_to(path.resolve())
        else:
            shutil.copy(path, target)
    content = json.loads((target / file).read_text()) | changes
    (target / file).write_text(json.dumps({k: v for k, v in content.items() if k not in drop}))
    return target


QWEN3_06B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    **rope("default", rope_theta=1e6),
}


def sentencepiece(metaspace):
    pieces = ["<unk>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b", "▁a", "▁▁", "é", "▁é"]
    merges = [("▁", "a"), ("▁", "▁"), ("▁", "é")]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    made = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    if metaspace:
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        made.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return text.Tokenizer(made.to_str())
