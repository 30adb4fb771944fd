"""A tokenizer as llguidance has to see it: one that gives back exactly the text it is given."""

import json
from collections.abc import Collection, Iterator
from typing import Any


def faithful(definition: str, markup: Collection[str]) -> tuple[str, list[str]]:
    """The definition, and the added tokens that no constraint may spell.

    llguidance tokenises forced text, and takes every added token in angle brackets for special.
    """
    whole = json.loads(definition)
    vocabulary, added, reserved = whole["model"]["vocab"], [], []
    for token in whole.get("added_tokens") or ():
        text = token["content"]
        token |= {"lstrip": False, "rstrip": False, "single_word": False}
        if not token["special"] and not (text.startswith("<") and text.endswith(">")):
            added.append(token)
        elif text not in vocabulary:  # it keeps its id, and its text is spelled with other tokens
            added.append(token | {"content": f"<\uffff{token['id']}>", "special": True})
        elif token["special"] or text in markup:
            added.append(token)
            reserved.append(text)
    replacements = [
        step
        for step in _steps(whole.get("normalizer"))
        if step["type"] == "Replace" and step["pattern"] == {"String": " "}
    ]
    for step in _steps(whole.get("pre_tokenizer")):
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    whole |= {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": replacements},
        "truncation": None,
        "padding": None,
    }
    return json.dumps(whole), reserved


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if stage:
        yield stage
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(inner)
