"""API keys, as flags and the environment give them. No message here may quote one."""

import ipaddress
import os
import re
import socket
from collections.abc import Sequence

from chairlift.errors import OptionError, brief
from chairlift.scheduling.client import WEIGHTS
from chairlift.server.settings import Key, Settings, digest
from chairlift.validation import number

MAX_KEYS = 1024

_NAMED = re.compile(r"([\w.@-]{1,64})(?::([\d.]+))?=(?!=)(.+)", re.ASCII)
_WEIGHT = number(float, *WEIGHTS)


def read_keys(plain: Sequence[str], named: Sequence[str]) -> list[Key]:
    """Plain ones are numbered. Several keys may have one name, as while one replaces another."""
    named = [text.replace(",", " ") for text in named]
    if not all(text.strip() for text in (*plain, *named)):
        raise OptionError("the API key is empty: give one, or leave it unset")
    keys = [Key(f"key-{n}", _digest(secret), named=False) for n, secret in enumerate(plain, 1)]
    numbered = {key.name for key in keys}
    for place, entry in enumerate(" ".join(named).split(), 1):
        if not (found := _NAMED.fullmatch(entry)):
            raise OptionError(
                f"named key {place} must be NAME=KEY or NAME:WEIGHT=KEY, with a name of up to 64 "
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


def check_access(settings: Settings) -> None:
    """Refuses a server that would be open by mistake, or whose settings name no key of its."""
    names = dict.fromkeys(key.name for key in settings.keys)
    if settings.keys and settings.no_auth:
        raise OptionError("--no-auth contradicts the API key: leave one of them out")
    if not names.keys() >= set(settings.operator):  # it is not quoted, since it may be the key
        known = f"these are: {', '.join(names)}" if names else "there is none"
        raise OptionError(f"--operator takes the name of a key, and {known}")
    if not (settings.keys or settings.no_auth or is_loopback(settings.host)):
        raise OptionError(
            f"anyone who can reach {settings.host} could use this server: set CHAIRLIFT_API_KEY "
            "or --api-key, or pass --no-auth if that is what you want"
        )


def is_loopback(host: str) -> bool:
    """Whether all of its addresses are."""
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {brief(host)} ({error}): change --host") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _digest(secret: str) -> bytes:
    """HTTP drops the space around a header's value, and a file of secrets ends in a line break."""
    return digest(os.fsencode(secret.strip()))
