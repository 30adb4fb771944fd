"""A tokenizer as llguidance has to see it: one that gives back exactly the text it is given."""

import json
from collections.abc import Collection, Iterator
from typing import Any


def faithful(definition: str, markup: Collection[str]) -> str:
    """llguidance tokenises forced text, and takes every added token in angle brackets for special.

    So those become ordinary tokens, or keep their ids under names that no text spells.
    """
    whole = json.loads(definition)
    model, added, renamed = whole["model"], [], {}
    known = dict(model["vocab"])  # Unigram has a list of pairs
    for token in whole.get("added_tokens") or ():
        text, bracketed = token["content"], token["content"][:1] + token["content"][-1:] == "<>"
        if token["special"] or (bracketed and (text in markup or text not in known)):
            renamed[text] = f"<\uffff{token['id']}>"
            added.append(token | {"content": renamed[text], "special": True})
        elif not bracketed:
            added.append(token | {"lstrip": False, "rstrip": False, "single_word": False})
    if not known.keys().isdisjoint(renamed):
        _rename(model, renamed)
    replacements = [
        step
        for step in steps(whole.get("normalizer"))
        if step["type"] == "Replace" and step["pattern"] == {"String": " "}
    ]
    for step in steps(whole.get("pre_tokenizer")):
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    whole |= {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": replacements},
        "truncation": None,
        "padding": None,
    }
    return json.dumps(whole)


def _rename(model: dict[str, Any], renamed: dict[str, str]) -> None:
    if isinstance(model["vocab"], list):
        model["vocab"] = [[renamed.get(text, text), score] for text, score in model["vocab"]]
        return
    model["vocab"] = {renamed.get(text, text): i for text, i in model["vocab"].items()}
    model["unk_token"] = renamed.get(model.get("unk_token", ""), model.get("unk_token"))
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", ()))
    model["merges"] = [p for p in pairs if renamed.keys().isdisjoint([*p, "".join(p)])]


def steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A normaliser or a pre-tokenizer, and all that it is a sequence of."""
    if stage:
        yield stage
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from steps(inner)
