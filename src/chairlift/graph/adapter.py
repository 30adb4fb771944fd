"""A LoRA adapter, as what it adds to some of a graph's linear ops."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chairlift.checkpoint.tensor import Tensor
from chairlift.graph.ops import Op


class Term(NamedTuple):
    """`scale * up[rows] @ down @ x`. An op may have only some rows of the module that was tuned."""

    down: Tensor
    up: Tensor
    rows: Sequence[int]
    scale: float

    def read_up(self) -> NDArray[np.float32]:
        return self.up.read()[list(self.rows)] * np.float32(self.scale)


class Adapter(NamedTuple):
    name: str
    digest: bytes  # of its content, which is what keeps its cached state apart
    terms: Mapping[Op, Term]
