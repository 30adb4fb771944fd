"""A cost profile: all that a simulation has to know of one model on one machine."""

import json
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from chairlift.errors import OptionError
from chairlift.files.formats import check_stamp, stamp
from chairlift.files.json import parse_json
from chairlift.files.text import TextFile
from chairlift.scheduling.cost import Costs


@dataclass(frozen=True, kw_only=True)
class Profile:
    model: str
    weights: str
    isa: str
    threads: int
    processor: str
    context: int
    block_bytes: int
    spare_memory: int  # what was left for KV
    costs: Costs
    move: float  # seconds to swap one block

    def as_json(self) -> str:
        return json.dumps(
            stamp("profile") | asdict(self) | {"costs": self.costs._asdict()}, indent=1
        )

    def save(self, path: Path) -> None:
        path.write_text(self.as_json() + "\n")

    @classmethod
    def load(cls, path: Path) -> "Profile":
        with TextFile(path) as file:
            text = "".join(file.lines())
        try:
            content = parse_json(text)
            check_stamp(content, "profile", path)
            values = {field.name: content[field.name] for field in fields(cls)}
            values["costs"] = Costs(**values["costs"])
            for field in fields(cls):
                if not isinstance(values[field.name], field.type):  # type: ignore[arg-type]
                    raise ValueError(f"{field.name} has the wrong type")
            profile = cls(**values)
            numbers = [*profile.costs, profile.move, profile.context, profile.block_bytes]
            if not all(0 < number < math.inf for number in numbers):
                raise ValueError("its numbers must be positive")
        except OptionError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise OptionError(
                f"{path} is not a usable profile ({error}): measure it again"
            ) from None
        return profile
