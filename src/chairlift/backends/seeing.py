"""Gives a tower the part of each step that the model's own rows leave."""

import logging
import time
from typing import Any, Protocol

from chairlift.backends.base import Backend
from chairlift.errors import ModelError
from chairlift.pictures.tile import Tile
from chairlift.scheduling.batch import Batch, Encoded, Outcome

log = logging.getLogger("chairlift")


class Encoder(Protocol):
    """What runs a tower. It loads its weights as a part of its first tile."""

    def advance(self, tile: Tile, seconds: float, rate: float) -> tuple[Any, float]:
        """Goes on with the tile for about so long, at `rate` seconds for a multiply-add.

        Gives its features, or None until they are whole, and the rate that it found. The work on
        any other tile is lost.
        """


class SeeingBackend(Backend):
    def __init__(self, backend: Backend, encoder: Encoder) -> None:
        self._backend, self._encoder = backend, encoder
        self._fault: ModelError | None = None  # in the tower's weights. Text is still served

    def advance(self, batch: Batch, seconds: float) -> Outcome | None:
        began = time.perf_counter()
        outcome = self._backend.advance(batch, seconds)
        if not outcome or not (encoding := batch.encoding):
            return outcome
        passed = time.perf_counter()
        left = min(encoding.until, seconds) - (passed - began)
        features, rate, error = None, encoding.rate, self._fault
        try:
            if not error:
                features, rate = self._encoder.advance(encoding.tile, left, rate)
        except ModelError as fault:
            error = self._fault = fault
        except MemoryError:
            error = ModelError("the system refused the memory for the vision tower")
        except (OSError, RuntimeError, ValueError) as cause:  # its files are opened only now
            log.error("the vision tower failed: %s", cause)
            error = ModelError("the vision tower could not be read or started: the log says why")
        outcome.encoded = Encoded(features, time.perf_counter() - passed, rate, error)
        return outcome
