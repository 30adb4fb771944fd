"""The live page. It is sent as one file, so it needs no further routes and works under any path."""

import re
from functools import cache
from importlib.resources import files


@cache
def page_html() -> str:
    """page.html, with each {{NAME}} replaced by that file."""

    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    return re.sub(r"{{(.+)}}", lambda found: read(found[1]), read("page.html"))
