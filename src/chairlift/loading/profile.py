"""A cost profile: all that a simulation has to know of one model on one machine."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from chairlift.cache.layout import Group, Layout
from chairlift.errors import OptionError
from chairlift.files.formats import check_stamp, stamp
from chairlift.files.json import parse_json
from chairlift.files.text import TextFile
from chairlift.scheduling.cost import Costs
from chairlift.scheduling.fitting import fit
from chairlift.scheduling.shape import Shape, Structure

_LEAST_STEPS = 32  # to fit ten costs to
_STEADY = 0.25  # the widest spread at which a prediction is still of use


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What version 1 did not have takes its default."""

    __pydantic_config__ = {"allow_inf_nan": False}  # noqa: RUF012

    model: str
    weights: str
    kv_cache_dtype: str = "auto"
    isa: str
    threads: int
    processor: str
    context: PositiveInt
    block_bytes: PositiveInt
    groups: tuple[Group, ...] = ()  # none where every layer keeps all its KV
    spare_memory: int  # what was left for KV
    costs: Costs
    move: PositiveFloat  # seconds to swap one block
    structure: Structure = Structure()  # noqa: RUF009  (immutable)
    spread: NonNegativeFloat = 0.15  # the drift that was seen while measuring: see Fit

    def __post_init__(self) -> None:
        if self.layout.groups[0].recurrent:
            raise ValueError("its first group has to be of attention layers")

    @property
    def layout(self) -> Layout:
        return Layout(self.groups or (Group(self.block_bytes),))

    @property
    def warning(self) -> str | None:
        if self.spread <= _STEADY:
            return None
        return (
            f"the machine's speed was too unsteady while this profile was measured, so times may "
            f"be {self.spread:.0%} off: stop other programs, and measure it again"
        )

    def fitted_to(self, steps: Collection[tuple[Shape, float]]) -> "Profile":
        """With the costs and the spread of these steps and their seconds, if there are enough."""
        if len(steps) < _LEAST_STEPS:
            return self
        costs, spread = fit(self.costs, steps)
        return replace(self, costs=costs, spread=spread)

    def slower(self, factor: float) -> "Profile":
        return replace(self, costs=Costs(*(cost * factor for cost in self.costs)))

    def as_json(self) -> str:
        named: dict[str, Any] = {"groups": [group._asdict() for group in self.groups]}
        named |= {"costs": self.costs._asdict(), "structure": self.structure._asdict()}
        return json.dumps(stamp("profile") | asdict(self) | named, indent=1)

    def save(self, path: Path) -> None:
        path.write_text(self.as_json() + "\n")

    @classmethod
    def load(cls, path: Path) -> "Profile":
        with TextFile(path) as file:
            text = "".join(file.lines())
        try:
            check_stamp(content := parse_json(text), "profile", path)
            return TypeAdapter(cls).validate_python(content)
        except OptionError:
            raise
        except ValidationError as error:
            fault = error.errors()[0]
            cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].lower()}"
        except ValueError as error:
            cause = str(error)
        raise OptionError(f"{path} is not a usable profile ({cause}): measure it again")
