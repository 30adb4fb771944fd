"""/api/pull, by way of `chairlift pull`. In a process of its own, a download can be stopped."""

import asyncio
import hashlib
import json
import os
import re
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress

from chairlift.checkpoint.gguf_source import TAGGED
from chairlift.checkpoint.hub import HUB_ID
from chairlift.checkpoint.names import naming_advice
from chairlift.errors import brief
from chairlift.protocol.errors import ApiError
from chairlift.protocol.schemas import Object

_LONGEST = 512  # characters of a name


class Puller:
    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._one_at_a_time = asyncio.Lock()  # or each would count on the same free space

    def check(self, name: str) -> None:
        if advice := naming_advice(name):
            raise _refusal(404, f"there is no model {brief(name)}: {advice}")
        if not _is_on_hub(name):
            raise _refusal(400, f"only a name on Hugging Face can be pulled, not {brief(name)}")
        if not self._allowed:
            raise _refusal(
                403,
                f"this server downloads nothing: run `chairlift pull {name}` on it, or start it "
                "with --on-demand --allow-pull",
            )

    async def progress(self, name: str) -> AsyncGenerator[Object, None]:
        """Closing it ends the download."""
        yield {"status": "pulling manifest"}
        async with self._one_at_a_time:
            pipe = asyncio.subprocess.PIPE
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "chairlift", "pull", "--json", name),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=pipe,
                stderr=asyncio.subprocess.DEVNULL,
            )
            assert child.stdout
            news = Object()
            try:
                async for line in child.stdout:
                    if "done" in (news := json.loads(line)):
                        yield _as_layer(name, news)
                await child.wait()
            finally:
                with suppress(ProcessLookupError):
                    child.terminate()
                await child.wait()
        if child.returncode:
            raise _refusal(400, news.get("error", f"the download of {name} was interrupted"))


def _is_on_hub(name: str) -> bool:
    """Whether it has the form of a hub's name, and cannot be taken for a path on this machine."""
    if len(name) > _LONGEST or not name.isascii() or ".." in name:
        return False
    has_form = re.fullmatch(HUB_ID, name) or TAGGED.fullmatch(name)
    return bool(has_form) and not os.path.lexists(name.partition("/")[0])


def _as_layer(name: str, news: Object) -> Object:
    """Clients draw a bar for each digest. Here the whole model has one."""
    digest = hashlib.sha256(name.encode()).hexdigest()
    sizes = {"total": news["bytes"], "completed": news["done"]}
    return {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}", **sizes}


def _refusal(status: int, message: str) -> ApiError:
    return ApiError(status, message, param="model", code="cannot_pull")
