"""Warns of a variable whose name starts with CHAIRLIFT_, and that nothing reads."""

import difflib
import logging
import os
import re
from collections.abc import Collection
from functools import cache

from chairlift.config import ENGINE_OPTIONS
from chairlift.errors import brief
from chairlift.options import PREFIX

log = logging.getLogger("chairlift")

# Kubernetes sets these in every pod, for each service whose name starts as ours does.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT(_\d+_|$)")
_TYPO = 0.82  # of likeness, which no variable of the server's has with an engine option


def check_environment(servers: Collection[str] = ()) -> None:
    """The library does not know the server's names, so it speaks only of near misses."""
    engines = [name for option in ENGINE_OPTIONS.values() for name in option.names]
    known = [name.upper() for name in (*engines, "model", *servers)]
    for variable in sorted(os.environ):
        name = variable.removeprefix(PREFIX)
        if name != variable and name not in known and not _SERVICE_LINK.search(variable):
            near = difflib.get_close_matches(name.upper(), known, 1, 0.6 if servers else _TYPO)
            if near or servers:
                _warn_once(variable, *near)


@cache
def _warn_once(variable: str, meant: str = "") -> None:
    remedy = f": did you mean {PREFIX}{meant}?" if meant else ""
    log.warning("%s has no effect%s", brief(variable), remedy)
