"""What a model's layers keep, as sizes. The cache, the backends and the simulator all follow it."""

from typing import NamedTuple

from pydantic import PositiveInt

from chairlift.config import BLOCK


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class Group(NamedTuple):
    """Layers with equal needs. A block holds their KV of 32 tokens, or else their whole state."""

    block_bytes: PositiveInt
    window: PositiveInt | None = None
    recurrent: bool = False

    def most_blocks(self, length: int, chunk: int) -> int:
        """That a sequence holds at one time, if a step computes up to `chunk` of its tokens."""
        if self.recurrent:
            return 2  # a snapshot, and the state that goes on from it
        if self.window:
            return min(blocks_for(length), blocks_for(self.window - 1 + chunk) + 1)
        return blocks_for(length)


class Layout(NamedTuple):
    groups: tuple[Group, ...]

    @property
    def block_bytes(self) -> int:
        """Of 32 tokens' KV in every layer. A pool's size is stated in such blocks."""
        return sum(group.block_bytes for group in self.groups if not group.recurrent)

    @property
    def state_bytes(self) -> int:
        return sum(group.block_bytes for group in self.groups if group.recurrent)

    @property
    def swap_bytes(self) -> int:
        """Of one place in the scratch file. A larger block takes several."""
        return min(group.block_bytes for group in self.groups if not group.recurrent)

    def places(self, group: int) -> int:
        """That one of its blocks takes there. Moves are priced by these."""
        return -(-self.groups[group].block_bytes // self.swap_bytes)

    def capacity(self, blocks: int) -> int:
        """The bytes that all groups share: enough for one sequence of so many blocks."""
        return blocks * self.block_bytes + 2 * self.state_bytes

    def counts(self, blocks: int) -> list[int]:
        """The blocks that each group would have if it took all of that."""
        return [min(self.capacity(blocks) // g.block_bytes, 2**30) for g in self.groups]

    def most_bytes(self, length: int, chunk: int) -> int:
        return sum(g.block_bytes * g.most_blocks(length, chunk) for g in self.groups)
