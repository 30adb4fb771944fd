"""Lists the tensors in safetensors files.

The format is a JSON header and raw bytes. The safetensors package would copy every slice, and
needs ml_dtypes for bf16, whose import alone can take longer than packing a small model.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from chairlift.checkpoint.folder import weight_files
from chairlift.checkpoint.hub import refuse_pointer
from chairlift.checkpoint.tensor import STORED_AS, Tensor
from chairlift.errors import ModelError

MAX_HEADER = 100 * 2**20

_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def list_tensors(folder: Path) -> dict[str, Tensor]:
    files = (tensors_in(folder / name) for name in weight_files(folder))
    return {name: tensor for file in files for name, tensor in file.items()}


def tensors_in(path: Path) -> dict[str, Tensor]:
    try:
        return dict(_contents(path))
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}: weights must be safetensors") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
    except _DAMAGE as error:
        raise ModelError(f"{path} is truncated or damaged ({error}): fetch it again") from None


def _contents(path: Path) -> Iterator[tuple[str, Tensor]]:
    with path.open("rb") as file:
        refuse_pointer(path, start := file.read(8))
        length, size = int.from_bytes(start, "little"), path.stat().st_size
        if not 0 < length <= min(size - 8, MAX_HEADER):
            raise ValueError("it has no whole header")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        begin, end = (8 + length + int(offset) for offset in entry["data_offsets"])
        tensor = Tensor(path, str(entry["dtype"]), tuple(map(int, entry["shape"])), begin)
        if not 8 + length <= begin <= end <= size:
            raise ValueError(f"{name} goes past its end")
        stored = STORED_AS.get(tensor.dtype)
        if stored is not None and end - begin != math.prod(tensor.shape) * stored.itemsize:
            raise ValueError(f"{name} has the wrong size for its shape")
        yield name, tensor
