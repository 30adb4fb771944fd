"""A model's vision tower: sized with the model, and loaded only when a picture first comes."""

from contextlib import ExitStack
from typing import Any, NamedTuple

from chairlift.backends.base import Footprint
from chairlift.backends.native.tower import NativeEncoder, tower_footprint
from chairlift.backends.seeing import Encoder
from chairlift.config import EngineOptions
from chairlift.errors import ModelError
from chairlift.files.store import DiskStore
from chairlift.graph.ops import Attention, Linear
from chairlift.loading.cache_keys import file_stamp
from chairlift.loading.weight_cache import WeightCache
from chairlift.models.model import Model
from chairlift.scheduling.pictures import KEPT_FEATURE_BYTES, Sight


class TowerPlan(NamedTuple):
    sight: Sight
    tile_tokens: int  # at most
    weights: WeightCache
    bytes: int  # that it takes once it has been used

    @property
    def whole_rows(self) -> int:
        """The most rows that a step has to take in one chunk."""
        return self.tile_tokens if self.sight.two_way else 0


def plan_tower(
    model: Model, footprint: Footprint, options: EngineOptions, store: DiskStore | None
) -> TowerPlan | None:
    if not (vision := model.vision):
        return None
    tower, layers = vision.tower, model.graph.each(Attention)
    tokens = vision.tiling.largest_tile(options.max_image_tokens)
    own, working = tower_footprint(tower, footprint, tokens * tower.side**2)
    sight = Sight(
        work=tower.work,
        two_way=any(op.two_way for op in layers),
        gridded=any(op.rope and op.rope.axes for op in layers),
        stand_in=vision.stand_in,
    )
    size = own.weight_bytes + working + KEPT_FEATURE_BYTES
    return TowerPlan(sight, tokens, WeightCache(store, model.as_tower(), own), size)


def start_encoder(
    model: Model, plan: TowerPlan, options: EngineOptions, device: Any, cleanup: ExitStack
) -> Encoder:
    assert model.vision
    tower, cache = model.vision.tower, plan.weights
    if options.backend == "reference":
        from chairlift.backends.reference.tower import ReferenceEncoder

        return ReferenceEncoder(tower)
    paths = {op.weight.path for op in tower.each(Linear)}
    stamps = {path: file_stamp(path)[:3] for path in paths}  # no ctime, which a new link changes

    def stored() -> memoryview | None:
        if any(file_stamp(path)[:3] != stamp for path, stamp in stamps.items()):
            raise ModelError("the model's files have changed since it started: start it again")
        return cache.weights()

    patches = plan.tile_tokens * tower.side**2
    encoder = NativeEncoder(tower, cache.footprint, patches, device, stored, cache.keep_weights)
    cleanup.callback(cache.close)
    cleanup.callback(encoder.close)
    return encoder
