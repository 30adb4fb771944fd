"""Matrices in 8-bit floats, with a scale for each block or for the whole, read as wider floats."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.checkpoint.tensor import FLOATS, Tensor, to_bf16
from chairlift.checkpoint.views import View
from chairlift.errors import ModelError


def _values() -> NDArray[np.float32]:
    """Of each byte: a sign, four bits of exponent with a bias of 7, and three of mantissa."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(mantissas + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_E4M3 = _values()


def is_fp8(config: Mapping[str, Any]) -> bool:
    stated = config.get("quantization_config")
    return isinstance(stated, dict) and stated.get("quant_method") == "fp8"


def widened(tensors: Mapping[str, Tensor], dtype: str) -> dict[str, Tensor]:
    """In BF16 or F32, as transformers has them on a CPU. It leaves activations unscaled too."""
    found = {name: t for name, t in tensors.items() if not name.endswith(".activation_scale")}
    for name, tensor in tensors.items():
        if tensor.dtype == "F8_E4M3" and len(tensor.shape) == 2 and f"{name}_scale_inv" in found:
            found[name] = _scaled(name, tensor, found.pop(f"{name}_scale_inv"), dtype)
    return found


def _scaled(name: str, matrix: Tensor, scales: Tensor, dtype: str) -> Tensor:
    grid = scales.shape if scales.shape not in ((), (1,)) else (1, 1)
    fits = len(grid) == 2 and all(grid) and not np.remainder(matrix.shape, grid).any()
    if not fits or scales.dtype not in FLOATS:
        raise ModelError(f"{name} cannot have {scales.dtype} scales of the shape {scales.shape}")
    height, width = matrix.shape[0] // grid[0], matrix.shape[1] // grid[1]

    def rows(first: int, count: int) -> NDArray[Any]:
        by_row = replace(scales, shape=grid).read()[np.arange(first, first + count) // height]
        values = _E4M3[matrix.part(first, count).raw()].reshape(count, -1, width)
        values = (values * by_row[..., None]).reshape(count, -1)
        return to_bf16(values) if dtype == "BF16" else values

    return View(matrix.path, dtype, matrix.shape, 0, rows)
