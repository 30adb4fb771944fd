"""How a model sees: its tower, and the rule by which pictures are cut for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field

from chairlift.graph.builder import Builder
from chairlift.graph.tower import Tower
from chairlift.models.config import Config, Factor
from chairlift.pictures.tiling import Tiling

Pixels = Annotated[int, Field(ge=1, le=2**14)]
Channels = Annotated[list[float], Field(min_length=3, max_length=3)]
Deviations = Annotated[list[Factor], Field(min_length=3, max_length=3)]
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Vision:
    tower: Tower
    tiling: Tiling
    feature_parts: int = 1  # the first is a token's embedding, and each other is added to a layer's
    stand_in: int = 0  # the token at which tables are read for a picture's rows


class Files(NamedTuple):
    """What a checkpoint's JSON says."""

    config: Settings
    processor: Settings  # of images
    width: int  # of the text model


class Processing(BaseModel):
    """The keys of every image processor. A family gives its own defaults."""

    model_config = Config.model_config

    image_mean: Channels = Field(default=[0.5] * 3)
    image_std: Deviations = Field(default=[0.5] * 3)
    resample: Annotated[int, Field(ge=0, le=5)]


Build = TypeVar("Build", bound=Callable[[Builder, Files], Vision])

TOWERS: dict[str, Callable[[Builder, Files], Vision]] = {}


def tower(*model_types: str) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        TOWERS.update(dict.fromkeys(model_types, build))
        return build

    return register
