"""Reasoning in the field that clients send back unread: a signature, or `encrypted_content`."""

from base64 import b64decode, b64encode
from contextlib import suppress

_MARK = "chairlift:"


def seal(reasoning: str) -> str:
    return _MARK + b64encode(reasoning.encode()).decode()


def unseal(sealed: object) -> str:
    """Nothing, if another provider sealed it."""
    if isinstance(sealed, str) and sealed.startswith(_MARK):
        with suppress(ValueError):
            return b64decode(sealed.removeprefix(_MARK)).decode()
    return ""
