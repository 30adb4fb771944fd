"""Reads a head from the files that sentence-transformers keeps beside a model."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from chairlift.checkpoint.folder import read_json, read_text
from chairlift.checkpoint.safetensors import tensors_in
from chairlift.checkpoint.tensor import FLOATS
from chairlift.errors import ModelError, brief
from chairlift.files.json import parse_json
from chairlift.models.head import Dense, Head, classifies

Fetch = Callable[[str], Path]  # a file of the model's, which may not exist
Settings = dict[str, Any]

_POOLINGS = {"cls": "first", "lasttoken": "last", "mean": "mean", "max": "max"}
_OLD_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "GELU": "erf_gelu", "Sigmoid": "sigmoid"}

# Qwen3-Reranker was trained on this, and its first release says so only in its README.
_QWEN3_RERANKER = Head(
    task="rerank",
    answers=(9693, 2152),
    default_prompt="Given a web search query, retrieve relevant passages that answer the query",
    pair_template="<|im_start|>system\nJudge whether the Document meets the requirements based on "
    'the Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
    "<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n"
    "<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)


def read_head(name: str, config: Mapping[str, Any], fetch: Fetch) -> Head | None:
    """None if the folder describes no embedder or reranker."""
    scores = classifies(config.get("architectures"))
    if not (listing := fetch("modules.json")).exists():
        if "qwen3-reranker" in Path(name).name.lower() and not scores:
            return _QWEN3_RERANKER
        return Head(task="rerank", raw_scores=_raw_scores(config, {})) if scores else None
    try:
        return _from_modules(parse_json(read_text(listing)), config, fetch, scores)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise ModelError(f"{listing} or a module's config makes no sense ({cause})") from None


def _from_modules(modules: Any, config: Mapping[str, Any], fetch: Fetch, scores: bool) -> Head:
    general = read_json(fetch("config_sentence_transformers.json"), optional=True)
    transformer = read_json(fetch("sentence_bert_config.json"), optional=True)
    if (kind := general.get("model_type")) not in (None, "SentenceTransformer", "CrossEncoder"):
        raise ModelError(f"a {brief(kind)} is not supported: only embedders and rerankers are")
    prompts = {str(key): str(text or "") for key, text in (general.get("prompts") or {}).items()}
    head: Settings = {
        "task": "rerank" if scores or kind == "CrossEncoder" else "embed",
        "raw_scores": _raw_scores(config, general),
        "prompts": prompts,
        "default_prompt": prompts.get(general.get("default_prompt_name") or "", ""),
        "lowercase": bool(transformer.get("do_lower_case")),
        "max_length": _max_length(transformer),
    }
    for index, module in enumerate(modules):
        kind, folder = module["type"].rpartition(".")[2], PurePosixPath(module["path"])
        if folder.is_absolute() or ".." in folder.parts:
            raise ValueError(f"{brief(module['path'])} is outside the folder")
        if kind == "Transformer" and index == 0 and not folder.parts:
            continue
        if kind == "Normalize":
            head["normalises"] = True
        elif kind in ("Pooling", "LogitScore") and index == 1:
            settings = read_json(fetch(f"{folder}/config.json"))
            head |= _pooling(settings) if kind == "Pooling" else _answers(settings)
        elif kind == "Dense" and index > 1 and "normalises" not in head:
            head["layers"] = (*head.get("layers", ()), _dense(folder, fetch))
        else:
            raise ModelError(
                f"modules.json has {brief(kind)} as step {index}, which is not supported"
            )
    if head["task"] == "embed":
        _refuse_other_vectors(general, transformer)
    return Head(**head)


def _max_length(transformer: Settings) -> int | None:
    length = float(transformer.get("max_seq_length") or 0)
    if not 0 <= length < math.inf:
        raise ModelError(
            f"max_seq_length must be a count, not {brief(transformer['max_seq_length'])}"
        )
    return int(length) or None


def _refuse_other_vectors(general: Settings, transformer: Settings) -> None:
    """Each of these changes a text's tokens or its vector."""
    if "message" in (transformer.get("modality_config") or ()):
        raise ModelError("an embedder whose texts go through a chat template is not supported")
    for settings, key in ((general, "truncate_dim"), (transformer, "processing_kwargs")):
        if settings.get(key):
            raise ModelError(f"the embedder sets {key}, which chairlift does not implement")


def _pooling(settings: Settings) -> Settings:
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if on is True]
    old = [_OLD_POOLINGS.get(flag, flag) for flag in flags if flag not in settings]
    given = settings.get("pooling_mode") or old or "mean"
    mode, *others = [given] if isinstance(given, str) else given
    if others or mode not in _POOLINGS:
        raise ModelError(f"the pooling {brief(given)} is not one of {', '.join(_POOLINGS)}")
    return {"pooling": _POOLINGS[mode], "skips_prompt": not settings.get("include_prompt", True)}


def _answers(settings: Settings) -> Settings:
    tokens = settings["true_token_id"], settings.get("false_token_id")
    return {"task": "rerank", "answers": tuple(int(t) for t in tokens if t is not None)}


def _dense(folder: PurePosixPath, fetch: Fetch) -> Dense:
    settings = read_json(fetch(f"{folder}/config.json"))
    tensors = tensors_in(fetch(f"{folder}/model.safetensors"))
    weight, bias = tensors["linear.weight"], tensors.get("linear.bias")
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if settings.get("use_residual") or activation not in _ACTIVATIONS:
        what = "a residual" if settings.get("use_residual") else brief(activation)
        raise ModelError(f"{folder} has {what}, which is not supported")
    if any(t.dtype not in FLOATS for t in tensors.values()) or (bias and len(bias) != len(weight)):
        raise ValueError(f"the tensors in {folder} are not a dense layer's")
    return Dense(weight, bias, _ACTIVATIONS[activation])  # type: ignore[arg-type]


def _raw_scores(config: Mapping[str, Any], general: Settings) -> bool:
    """Three versions of the library name the last function in three places."""
    section = config.get("sentence_transformers")
    named = (
        general.get("activation_fn")
        or (section.get("activation_fn") if isinstance(section, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    if (name := str(named or "Sigmoid").rpartition(".")[2]) not in ("Identity", "Sigmoid"):
        raise ModelError(f"the scores go through {brief(name)}, which is not supported")
    return name == "Identity"
