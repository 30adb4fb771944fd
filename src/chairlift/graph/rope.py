"""Rotary position embeddings. A position's angles never depend on its sequence's length."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.errors import ModelError, brief

TIME, ROW, COLUMN = range(3)  # a row's coordinates. In text, all three are its position


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of rotated dimensions
    amplitude: float = 1.0
    axes: tuple[int, ...] = ()  # for each pair, the coordinate that turns it


@dataclass(frozen=True)
class RopeSpec:
    dims: int
    settings: dict[str, Any]  # in the form of transformers 5's rope_parameters
    max_positions: int
    axes: tuple[int, ...] = ()

    @property
    def kind(self) -> str:
        return self.settings.get("rope_type") or self.settings.get("type") or "default"

    @property
    def original(self) -> int:
        return self.settings.get("original_max_position_embeddings") or self.max_positions

    @property
    def factor(self) -> float:
        return self.settings.get("factor") or self.max_positions / self.original

    @property
    def reach(self) -> int:
        """The longest context. YaRN is often switched on without raising the config's own limit."""
        stretched = int(self.original * self.factor) if self.kind == "yarn" else 0
        return max(self.max_positions, stretched)

    def build(self, max_model_len: int) -> Rope:
        exponents = np.arange(0, self.dims, 2, dtype=np.float32) / np.float32(self.dims)
        # One by one, since the last bit of NumPy's vectorised power depends on the processor.
        theta = np.float32(self.settings["rope_theta"])
        frequencies: Any = 1 / np.array([theta**exponent for exponent in exponents])
        amplitude = 1.0
        match self.kind:
            case "default":
                pass
            case "linear":
                frequencies = frequencies / self.settings["factor"]
            case "proportional":  # the pairs span the whole head, and only the first ones turn
                turning = int(self.settings["partial_rotary_factor"] * self.dims // 2)
                frequencies[turning:] = 0
                frequencies = frequencies / self.settings.get("factor", 1)
            case "axial" if set(self.axes) == {ROW, COLUMN}:  # only a tower's
                # Each half of the pairs has the frequencies of a head half as large.
                frequencies = np.tile(frequencies[::2], 2)
            case "llama3":
                low, high = self.settings["low_freq_factor"], self.settings["high_freq_factor"]
                turns = self.original * frequencies / (2 * math.pi)
                frequencies = self._stretch(frequencies, (high - turns) / (high - low))
            case "yarn":
                frequencies = self._stretch(frequencies, self._yarn_ramp())
                amplitude = self._yarn_amplitude()
            case "longrope":
                factors = "long_factor" if max_model_len > self.original else "short_factor"
                frequencies = frequencies / np.array(self.settings[factors], np.float32)
                amplitude = math.sqrt(1 + math.log(max(self.factor, 1)) / math.log(self.original))
            case "dynamic":
                raise ModelError(
                    "dynamic RoPE scaling is not supported: it changes with a sequence's length, "
                    "so chunking and caching would change the answer"
                )
            case other:
                raise ModelError(f"the RoPE type {brief(other)} is not supported")
        if divisors := self.settings.get("frequency_divisors"):  # GGUF's form of some types
            frequencies = frequencies / np.array(divisors, np.float32).reshape(frequencies.shape)
        amplitude = self.settings.get("attention_factor") or amplitude
        return Rope(tuple(frequencies.astype(np.float32).tolist()), amplitude, self.axes)

    def _stretch(self, frequencies: NDArray[Any], share: NDArray[Any]) -> NDArray[Any]:
        """Slows each frequency by the factor, to the extent of its share."""
        share = np.clip(share, 0, 1)
        return frequencies * (1 - share) + frequencies / self.factor * share

    def _yarn_ramp(self) -> NDArray[Any]:
        def pair_turning(turns: float) -> float:
            wavelength = self.original / (2 * math.pi * turns)
            return self.dims / 2 * math.log(wavelength, self.settings["rope_theta"])

        low = pair_turning(self.settings.get("beta_fast") or 32)
        high = pair_turning(self.settings.get("beta_slow") or 1)
        if self.settings.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.dims - 1)
        return (np.arange(self.dims // 2) - low) / (high - low or 0.001)

    def _yarn_amplitude(self) -> float:
        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(self.factor, 1))

        above, below = self.settings.get("mscale"), self.settings.get("mscale_all_dim")
        return gain(above) / gain(below) if above and below else gain(1)
