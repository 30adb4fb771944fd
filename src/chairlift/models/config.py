"""What config.json says of a decoder. A family adds its own keys, with transformers' defaults."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from chairlift.errors import ModelError, brief
from chairlift.graph.ops import Activation
from chairlift.graph.rope import TIME, RopeSpec

Size = Annotated[int, Field(ge=1, le=2**17)]
Vocabulary = Annotated[int, Field(ge=1, le=2**22)]
Count = Annotated[int, Field(ge=1, le=1024)]
Taps = Annotated[int, Field(ge=2, le=8)]
Positions = Annotated[int, Field(ge=1, le=2**24)]
Window = Annotated[int, Field(ge=1)]
Factor = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Switch = Annotated[bool | None, Field(strict=False)]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
}
_ROPE_LISTS = ("long_factor", "short_factor")
_ROPE_NUMBERS = (
    *("rope_theta", "partial_rotary_factor", "original_max_position_embeddings", "factor"),
    *("attention_factor", "low_freq_factor", "high_freq_factor", *_ROPE_LISTS),
)


def _check_rope(settings: dict[str, Any]) -> None:
    """A bad number here gives wrong angles, and no error."""
    for key, value in settings.items():
        if value is None or key not in _ROPE_NUMBERS:
            continue
        for each in value if isinstance(value, list) and key in _ROPE_LISTS else [value]:
            if not isinstance(each, int | float) or not 0 < each < 1e30:
                raise ModelError(f"RoPE's {key} must be a positive number, not {brief(each)}")


def _interleaved(sections: Sequence[int], pairs: int) -> tuple[int, ...]:
    """M-RoPE: pairs take the three coordinates in turn, each for as many as its section says."""
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else TIME for pair in range(pairs))


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    ROPE_EXTRAS: ClassVar[tuple[str, ...]] = ()  # keys beside RoPE's that this family reads
    ROPE_SECTIONS: ClassVar[tuple[int, ...]] = ()  # the default mrope_section, if it has M-RoPE

    vocab_size: Vocabulary
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Positions = 2048
    tie_word_embeddings: Switch = False
    attention_bias: Switch = False
    mlp_bias: Switch = False
    rms_norm_eps: Factor = 1e-6
    hidden_act: str | None = "silu"
    hidden_activation: str | None = None
    layer_types: list[str] | None = None
    sliding_window: Window | None = None

    # transformers 4 has these at the top, and 5 has them in rope_parameters.
    rope_theta: Factor | None = 1e4
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: Factor | None = None
    original_max_position_embeddings: Positions | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for kind in self.layer_types or ():
            if kind not in self.LAYER_TYPES:
                raise ModelError(f"layer_types has {brief(kind)}, which this family does not have")
        self.require_each_layer("layer_types", self.layer_types)
        heads, kv_heads = self.num_attention_heads, self.kv_heads
        if heads % kv_heads or heads // kv_heads > 64:
            raise ModelError(f"{heads} heads are not {kv_heads} KV heads times a number up to 64")
        if not 0 < self.head_size <= 512:
            raise ModelError(f"head_dim must be from 1 to 512, not {self.head_size}")
        return self

    def require_each_layer(self, key: str, items: list[Any] | None) -> None:
        if items and len(items) < self.num_hidden_layers:
            raise ModelError(f"{key} has {len(items)} items, for {self.num_hidden_layers} layers")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def attention_scale(self) -> float:
        return self.head_size**-0.5

    @property
    def activation(self) -> Activation:
        if (name := self.hidden_activation or self.hidden_act) not in _ACTIVATIONS:
            raise ModelError(f"the activation {brief(name)} is not supported")
        return _ACTIVATIONS[name]

    @property
    def causal(self) -> bool:
        return True

    def slides(self, layer: int) -> bool:
        """Whether a layer has a window, where layer_types does not say."""
        return False

    def recurs(self, layer: int) -> bool:
        """Whether a layer is recurrent, where layer_types does not say."""
        return False

    def layer_type(self, layer: int) -> str:
        if self.layer_types:
            return self.layer_types[layer]
        if self.recurs(layer):
            return self.LAYER_TYPES[-1]
        return "sliding_attention" if self.slides(layer) else "full_attention"

    def window(self, layer: int) -> int | None:
        if not self.sliding_window or self.layer_type(layer) != "sliding_attention":
            return None
        size = min(self.sliding_window, 2**24)
        return size if self.causal else size // 2 + 1  # half on each side

    def two_way(self, layer: int) -> bool:
        """Whether a picture's tokens all attend to each other in this layer."""
        return False

    def rope_settings(self, layer: int) -> dict[str, Any]:
        parameters = self.rope_parameters or {}
        return self.rope_scaling or parameters.get(self.layer_type(layer), parameters)

    def rope(self, layer: int) -> RopeSpec | None:
        settings: dict[str, Any] = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
            **self.rope_settings(layer),
        }
        if original := self.original_max_position_embeddings:
            settings["original_max_position_embeddings"] = original
        _check_rope(settings)
        whole = settings.get("rope_type") == "proportional"
        dims = int(self.head_size * (1 if whole else settings["partial_rotary_factor"]))
        theta = settings["rope_theta"]
        if dims % 2 or not 0 < dims <= self.head_size or not theta > 1:
            raise ValueError(f"RoPE over {dims} of {self.head_size} dimensions, at {theta}")
        axes: tuple[int, ...] = ()
        if self.ROPE_SECTIONS:
            axes = _interleaved(settings.get("mrope_section") or self.ROPE_SECTIONS, dims // 2)
        spec = RopeSpec(dims, settings, self.max_position_embeddings, axes)
        for length in (1, spec.reach):  # any fault shows now, before the weights are fetched
            spec.build(length)
        return spec


class Encoder(Config):
    """A model whose attention looks both ways."""

    hidden_act: str | None = "gelu"
    architectures: list[str] | None = None

    @property
    def causal(self) -> bool:
        return False

    @property
    def activation(self) -> Activation:
        if (self.hidden_activation or self.hidden_act) == "gelu":
            return "erf_gelu"
        return super().activation


class Mixture(BaseModel):
    """The keys of a family with experts. transformers writes either name for their number."""

    model_config = Config.model_config

    num_experts: Count | None = None
    num_local_experts: Count | None = None
    num_experts_per_tok: Count

    @property
    def experts(self) -> int:
        if not (count := self.num_local_experts or self.num_experts):
            raise ModelError("config.json has neither num_experts nor num_local_experts")
        if not 0 < self.num_experts_per_tok <= count:
            raise ModelError(f"a token cannot go to {self.num_experts_per_tok} of {count} experts")
        return count
