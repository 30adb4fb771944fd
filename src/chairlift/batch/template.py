"""A prompt with columns in braces."""

import re

from chairlift.errors import OptionError
from chairlift.files.table import plain
from chairlift.files.values import as_text
from chairlift.protocol.schemas import Object

# Any other braces, such as those of an example in JSON, are only text.
_FIELD = re.compile(r"\{(\{[^{}\"':\n]+\})\}|\{([^{}\"':\n\w]*\w[^{}\"':\n]*)\}")


class Template:
    def __init__(self, prompt: str) -> None:
        self._prompt = prompt
        self.columns = [name for _, name in _FIELD.findall(prompt) if name]
        if not self.columns:
            raise OptionError("--prompt must name a column in braces, as in 'Classify: {text}'")

    def fill(self, values: Object) -> str:
        """Raises a ValueError that says what the row lacks."""
        cells = {name: cell(values, name) for name in self.columns}
        if not any(cells.values()):
            raise ValueError(f"it has nothing in {' or '.join(cells)}")
        return self._filled(cells)

    def fill_all(self, text: str) -> str:
        return self._filled(dict.fromkeys(self.columns, text))

    def _filled(self, cells: dict[str, str]) -> str:
        return _FIELD.sub(lambda found: found[1] or cells[found[2]], self._prompt)


def cell(values: Object, name: str) -> str:
    keys = [name] if name in values else [key for key in values if plain(key) == plain(name)]
    if len(keys) != 1:
        raise ValueError(f"it has {'several columns like' if keys else 'no'} {name}")
    return as_text(values[keys[0]]).strip()
