"""A checkpoint's tensors, handed out by name and shape. What nobody takes is refused too."""

import re
from pathlib import Path

from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.checkpoint.tensor import FLOATS, Tensor
from chairlift.errors import ModelError, brief

# Where the decoder lies, and its head: alone, without a head, or beside a vision model.
_LAYOUTS = {
    "model.": "",
    "": "",
    "language_model.model.": "language_model.",
    "model.language_model.": "",
    "model.text_model.": "",
}
# The names of vision and audio towers, which text never passes through.
TOWERS = (
    r"visual|vision_(embedder|model)|(vision|audio)_tower|embed_(vision|audio)"
    r"|multi_modal_projector|connector"
)
_UNUSED = re.compile(rf"\.inv_freq$|^(model\.)?({TOWERS}|mtp)\.")


class Inventory:
    def __init__(self, tensors: dict[str, Tensor], folder: Path, quantised: bool = False) -> None:
        self._tensors = tensors
        self._matrix_types = tuple(BLOCK_TYPES) if quantised else ()
        self._folder = folder
        self._taken: set[str] = set()
        present = (p for p in _LAYOUTS if any(name.startswith(f"{p}layers.") for name in tensors))
        self.decoder_prefix = next(present, "model.")
        self.head_prefix = _LAYOUTS[self.decoder_prefix]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name].shape if name in self else None

    def take(self, name: str, *shape: int, dtypes: tuple[str, ...] = FLOATS) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"the checkpoint in {self._folder} has no tensor {name}")
        if tensor.shape != shape:
            raise ModelError(f"{name} has the shape {tensor.shape}, but config.json means {shape}")
        quantised = self._matrix_types if len(shape) == 2 else ()
        if tensor.dtype not in dtypes + quantised:
            wanted = " or ".join(dtypes)
            raise ModelError(f"{name} is stored as {brief(tensor.dtype)}, not as {wanted}")
        self._taken.add(name)
        return tensor

    def pass_over(self, *prefixes: str) -> None:
        self._taken.update(name for name in self._tensors if name.startswith(prefixes))

    def refuse_leftovers(self) -> None:
        """An unknown tensor is a part of the model that would be silently left out."""
        left = [n for n in self._tensors if n not in self._taken and not _UNUSED.search(n)]
        if left:
            others = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise ModelError(
                f"the checkpoint in {self._folder} has the tensor {brief(left[0])}{others}, for "
                "which the model in config.json has no place"
            )


class Placeholders(Inventory):
    """Has whatever is asked for, so that a config can be tried before its weights are fetched."""

    def __init__(self, dtype: str) -> None:
        super().__init__({}, Path())
        self._dtype = dtype

    def take(self, name: str, *shape: int, dtypes: tuple[str, ...] = FLOATS) -> Tensor:
        return Tensor(Path(name), self._dtype, shape, 0)
