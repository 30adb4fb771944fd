"""How a family of models differs from plain Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Config = Mapping[str, Any]
LayerRule = Callable[[Config, int], bool]


def never(config: Config, layer: int) -> bool:
    return False


def always(config: Config, layer: int) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    # What transformers assumes for the keys that a config.json leaves out.
    defaults: Config = field(default_factory=dict)
    # Settings that the family's code fixes, whatever the config says.
    fixed: Config = field(default_factory=dict)
    qkv_bias: bool = False
    qk_norm: bool = False  # an RMS norm on each head's query and key
    fused: bool = False  # qkv_proj and gate_up_proj are single tensors
    output_norms: bool = False  # attention's and the MLP's outputs are normalised too
    gain_offset: float = 0.0  # added to every norm's weights
    scaled_embedding: bool = False  # by the square root of the hidden size
    slides: LayerRule = never  # whether a layer has a window, where layer_types does not say
    rotates: LayerRule = always

    @property
    def bare_architecture(self) -> str:
        """The name under which transformers saves the same model without its head."""
        return self.architecture.replace("ForCausalLM", "Model")
