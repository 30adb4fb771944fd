"""Reasoning that a client asked not to see travels in the signature, and comes back from there."""

from base64 import b64decode, b64encode
from contextlib import suppress

_MARK = "chairlift:"


def as_signature(reasoning: str) -> str:
    return _MARK + b64encode(reasoning.encode()).decode()


def from_signature(signature: object) -> str:
    if isinstance(signature, str) and signature.startswith(_MARK):
        with suppress(ValueError):
            return b64decode(signature.removeprefix(_MARK)).decode()
    return ""
