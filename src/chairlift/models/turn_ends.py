"""Finds the tokens that end an assistant's turn, from what a chat template writes."""

import re
from collections.abc import Iterator
from contextlib import suppress

from chairlift.chat.template import ChatTemplate
from chairlift.errors import RequestError
from chairlift.text.control import LOOKS_SPECIAL
from chairlift.text.tokenizer import Tokenizer

# What ends a turn or a text in the families that chairlift runs.
USUAL_ENDS = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|return|>", "<|call|>"),
)
_ANSWER = "Zermatt"
_EXCHANGE = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": _ANSWER}]


def turn_ends(template: ChatTemplate, tokenizer: Tokenizer) -> Iterator[int]:
    """The marker after a last answer, the template's `eos_token`, and any usual end it spells.

    Of these, a dialect's markup ends only a part of a turn.
    """
    ends = {template.special_tokens.get("eos_token", "")}
    ends |= {end for end in USUAL_ENDS if any(end in each for each in template.sources.values())}
    with suppress(RequestError):  # there may be no template, or it may want other messages
        text = template.render(_EXCHANGE, {"add_generation_prompt": False})
        if after := re.search(rf"{_ANSWER}\s*(.+)", text, re.S):
            ends |= {
                marker
                for marker, token in tokenizer.added.items()
                if after[1].startswith(marker)
                and (token in tokenizer.special_ids or LOOKS_SPECIAL.fullmatch(marker))
            }
    return (tokenizer.added[end] for end in ends - template.markup if end in tokenizer.added)
