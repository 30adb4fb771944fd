"""chairlift's own files begin by naming their format and its version."""

from typing import Any

from chairlift.errors import OptionError, brief

VERSIONS = {"profile": 2, "record": 1, "job": 3, "bench": 1, "weights": 1, "costs": 1, "prefix": 1}


def stamp(kind: str) -> dict[str, Any]:
    return {"format": f"chairlift-{kind}", "version": VERSIONS[kind]}


def check_stamp(content: Any, kind: str, name: object) -> None:
    if not isinstance(content, dict) or content.get("format") != f"chairlift-{kind}":
        raise OptionError(f"{name} is not a chairlift {kind}")
    if content.get("version") not in range(1, VERSIONS[kind] + 1):
        raise OptionError(
            f"{name} is a {kind} of version {brief(content.get('version'))}, and this chairlift "
            f"reads up to version {VERSIONS[kind]}: upgrade it"
        )
