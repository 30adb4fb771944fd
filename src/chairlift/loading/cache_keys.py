"""Keys for what is kept on disk. Each covers all that its entry's bytes depend on."""

import hashlib
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from types import FunctionType

from xxhash import xxh3_128_digest

import chairlift._native as native
from chairlift import machine
from chairlift.backends.base import Footprint
from chairlift.backends.native.packing import LAYOUT
from chairlift.backends.native.sample import sample_for
from chairlift.checkpoint.views import NO_FILE
from chairlift.files.formats import VERSIONS
from chairlift.graph.ops import Attention, Op
from chairlift.models.model import Model


class CacheKeys:
    """The keys of a model's weights, costs and prefixes, for one backend on this machine.

    Its files are not read. They are known by their inode, size and times, and no program can
    write to a file without moving its change time.
    """

    def __init__(self, model: Model, footprint: Footprint) -> None:
        self._graph, self._footprint = model.graph, footprint
        self._numbers = {op: number for number, op in enumerate(model.graph.ops)}
        self._files: dict[Path, tuple[int, ...]] = {}
        ops = [self._fields(op) for op in model.graph.ops]
        precision = footprint.weights, sample_for(model, footprint.weights)
        self._key = _digest(model.config_text, ops, precision, footprint.isa, _kernels())

    @property
    def current(self) -> bool:
        """Whether the files are still as they were."""
        try:
            return all(file_stamp(path) == version for path, version in self._files.items())
        except OSError:
            return False

    @property
    def weights(self) -> bytes:
        return _digest(self._key, VERSIONS["weights"], LAYOUT)

    @property
    def costs(self) -> bytes:
        setting = self._footprint.kv, self._footprint.threads, machine.processor()
        return _digest(self.weights, VERSIONS["costs"], setting)

    def prefixes(self, max_model_len: int) -> bytes:
        """It takes `max_model_len` because LongRoPE's angles depend on that."""
        ropes = {repr(op.rope): op.rope for op in self._graph.each(Attention) if op.rope}
        angles = [rope.build(max_model_len) for rope in ropes.values()]
        state = self._footprint.kv, self._footprint.layout, angles
        return _digest(self.weights, VERSIONS["prefix"], self._footprint.arithmetic, state)

    def _fields(self, item: object) -> list[object]:
        names = item.__dataclass_fields__  # type: ignore[attr-defined]
        return [type(item).__name__, *(self._described(getattr(item, name)) for name in names)]

    def _described(self, value: object) -> object:
        """In terms that are the same in every process."""
        if value is NO_FILE:
            return None
        if isinstance(value, Path):
            return self._files.get(value) or self._files.setdefault(value, file_stamp(value))
        if isinstance(value, Op):
            return self._numbers.get(value)
        if isinstance(value, tuple | list):
            return [*map(self._described, value)]
        if is_dataclass(value):
            return self._fields(value)
        if isinstance(value, FunctionType):  # a view's, which may read tensors in other files
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__qualname__, self._described(cells)
        return value


def file_stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def _kernels() -> tuple[bytes, bool]:
    """The kernels' build, and whether avx512 means the variant with BF16 instructions."""
    return xxh3_128_digest(Path(native.__file__).read_bytes()), machine.has_feature("avx512_bf16")


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
