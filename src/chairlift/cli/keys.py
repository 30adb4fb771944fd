"""API keys, as flags and the environment give them. No message here may quote one."""

import os
import re
from collections.abc import Sequence

from chairlift.config import Spec
from chairlift.errors import OptionError
from chairlift.scheduling.client import WEIGHTS
from chairlift.server.settings import Key, digest

MAX_KEYS = 1024

_NAMED = re.compile(r"([\w.@-]{1,64})(?::([\d.]+))?=(?!=)(.+)", re.ASCII)
_WEIGHT = Spec("", float, least=WEIGHTS[0], most=WEIGHTS[1])


def read_keys(plain: Sequence[str], named: Sequence[str]) -> list[Key]:
    """Plain ones are numbered. Several keys may have one name, as while one replaces another."""
    named = [text.replace(",", " ") for text in named]
    if not all(text.strip() for text in (*plain, *named)):
        raise OptionError("the API key is empty: give one, or leave it unset")
    keys = [Key(f"key-{n}", _digest(secret), named=False) for n, secret in enumerate(plain, 1)]
    numbered = {key.name for key in keys}
    for number, entry in enumerate(" ".join(named).split(), 1):
        if not (found := _NAMED.fullmatch(entry)):
            raise OptionError(
                f"named key {number} must be NAME=KEY or NAME:WEIGHT=KEY, with a name of up to 64 "
                "letters, digits and . _ @ -. Models go before --named-key"
            )
        name, weight, secret = found.groups("1")
        if name in numbered:
            raise OptionError(f"{name} is what a key from --api-key is called: choose another name")
        keys.append(Key(name, _digest(secret), _WEIGHT.parse(f"the weight of {name}", weight)))
    if len(keys) > MAX_KEYS:
        raise OptionError(f"there are {len(keys):,} API keys, and the limit is {MAX_KEYS:,}")
    if len({key.digest for key in keys}) < len(keys):
        raise OptionError("one API key is given twice")
    if len({(key.name, key.weight) for key in keys}) > len({key.name for key in keys}):
        raise OptionError("API keys of one name must have one weight")
    return keys


def _digest(secret: str) -> bytes:
    """HTTP drops the space around a header's value, and a file of secrets ends in a line break."""
    return digest(os.fsencode(secret.strip()))
