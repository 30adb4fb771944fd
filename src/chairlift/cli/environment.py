"""The variables whose names start with CHAIRLIFT_."""

import difflib
import logging
import os
import re
from collections.abc import Iterable

from chairlift.config import SPECS
from chairlift.errors import brief

log = logging.getLogger("chairlift")

_PREFIX = "CHAIRLIFT_"
_ALIASES = {"max_num_seqs": "slots"}
# Kubernetes sets these in every pod, for each service whose name starts as ours does.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT(_\d+_|$)")


def check_environment(more: Iterable[str]) -> None:
    """Takes vLLM's names for options, and warns of a variable that nothing reads."""
    for alias, name in _ALIASES.items():
        if text := os.environ.get(variable := _PREFIX + alias.upper()):
            SPECS[name].parse(variable, text)
            os.environ.setdefault(_PREFIX + name.upper(), text)
    known = [name.upper() for name in (*SPECS, *_ALIASES, "model", *more)]
    for variable in sorted(os.environ):
        name = variable.removeprefix(_PREFIX)
        if name != variable and name not in known and not _SERVICE_LINK.search(variable):
            near = difflib.get_close_matches(name.upper(), known, n=1)
            remedy = "".join(f": did you mean {_PREFIX}{each}?" for each in near)
            log.warning("%s has no effect%s", brief(variable), remedy)
