"""All that the scheduler knows of what layers keep. Lengths are in tokens, and sizes in bytes."""

from collections.abc import Collection, Container, Sequence

from chairlift.cache.hashes import BlockHashes
from chairlift.cache.kind import Kind
from chairlift.cache.layout import Group, Layout
from chairlift.cache.paged import Paged
from chairlift.cache.pool import BlockPool, Budget
from chairlift.cache.recurrent import Recurrent
from chairlift.config import BLOCK

Entries = dict[tuple[int, int], int]  # blocks, by their group and their index in its table
Stored = Sequence[Container[bytes]]  # for each group, the keys of the blocks that are on disk

_TOKENS_PER_SNAPSHOT = 512  # of the idle limit


class Cache:
    """A pool for each group of layers, under one budget. A step has up to `chunk` of a sequence."""

    def __init__(
        self, layout: Layout, blocks: int, chunk: int, caching: bool, idle_tokens: int
    ) -> None:
        self.layout = layout
        self._budget = budget = Budget(layout.capacity(blocks))
        self.capacity = budget.capacity
        self._block_bytes, self._state_bytes = layout.block_bytes, layout.state_bytes
        self.snapshot_bytes = layout.state_bytes if caching else 0

        def kind(group: Group) -> Kind:
            if not group.recurrent:
                pool = BlockPool(budget, group.block_bytes, idle_tokens // BLOCK)
                return Paged(pool, caching, group.window, chunk)
            # Regular snapshots take half as much memory as the KV between them.
            spacing = BLOCK * -(-2 * group.block_bytes // layout.block_bytes)
            kept = -(-idle_tokens // min(spacing, _TOKENS_PER_SNAPSHOT))
            return Recurrent(BlockPool(budget, group.block_bytes, kept), caching, spacing)

        self.kinds = [kind(group) for group in layout.groups]

    @property
    def available(self) -> int:
        """What no sequence holds, cached or not."""
        return self._budget.available

    def longest_hit(self, hashes: BlockHashes, limit: int, stored: Stored = ()) -> int:
        """How many leading tokens, up to `limit`, need not be computed.

        A window or a snapshot serves one length and no shorter one, so all have to agree.
        """
        while True:
            hit = limit
            for group, kind in enumerate(self.kinds):
                hit = kind.hit(hashes, hit, stored[group] if stored else ())
            if hit >= limit or len(self.kinds) == 1:
                return hit
            limit = hit

    def bytes_needed(
        self, hashes: BlockHashes, length: int, reusable: int = 0, guesses: int = 0
    ) -> int:
        """The most that reaching `length` takes from `available`, after adopting to `reusable`."""
        if reusable and (hit := self.longest_hit(hashes, reusable)) > self._computed(hashes):
            return self._bytes_needed_from(hashes, hit, length)
        total = 0
        for kind in self.kinds:
            total += kind.missing(hashes, length, guesses) * kind.pool.block_bytes
        return total

    def most_bytes(self, sequences: int, tokens: int) -> int:
        """A quick bound on what so many sequences need, if they have so many tokens in all."""
        blocks = tokens // BLOCK + sequences
        return blocks * self._block_bytes + 2 * sequences * self._state_bytes

    def grow(self, hashes: BlockHashes, guesses: int = 0) -> None:
        """Takes what its next step needs, for its tokens and so many guesses."""
        for kind in self.kinds:
            kind.grow(hashes, len(hashes.tokens), guesses)

    def try_grow(self, hashes: BlockHashes, guesses: int = 0) -> bool:
        if self.bytes_needed(hashes, len(hashes.tokens), guesses=guesses) > self.available:
            return False
        self.grow(hashes, guesses)
        return True

    def adopt(self, hashes: BlockHashes, limit: int) -> int:
        """Skips what is cached, if there is room, and returns how many tokens then have state."""
        if (hit := self.longest_hit(hashes, limit)) > self._computed(hashes):
            self._skip_to(hashes, hit)
        return self._computed(hashes)

    def publish(self, hashes: BlockHashes, start: int, known: int, end: int) -> None:
        """The coming step computes these, with guesses from `known` on. Later chunks may adopt."""
        for kind in self.kinds:
            kind.publish(hashes, start, known, end)

    def commit(self, hashes: BlockHashes, length: int) -> None:
        """The state up to here is computed, and no wrong guess is part of it."""
        for kind in self.kinds:
            kind.commit(hashes, length)

    def release(self, hashes: BlockHashes) -> None:
        for kind in self.kinds:
            kind.release(hashes)

    def edits(self, hashes: BlockHashes, slot: int, everything: bool) -> list[int]:
        """What has changed in its tables since this was last asked: slot, group, index, block."""
        flat: list[int] = []
        for group, kind in enumerate(self.kinds):
            if (table := kind.tables[hashes]).edits or everything:
                entries = table.blocks | table.edits if everything else table.edits
                for index, block in entries.items():
                    flat += slot, group, index, block
                table.edits = {}
        return flat

    def discards(self) -> list[tuple[int, int]]:
        """The groups and blocks whose memory has gone to other groups since this was last asked."""
        taken, self._budget.discards = self._budget.discards, []
        return taken

    def bytes_freed(self, hashes: BlockHashes) -> int:
        """The bytes that releasing it would make available."""
        return sum(
            (len(kind.alone(hashes)) + len(kind.table(hashes).blank)) * kind.pool.block_bytes
            for kind in self.kinds
        )

    def unshared(self, hashes: BlockHashes) -> Entries:
        """What it has computed and still needs, and nobody else holds."""
        entries: Entries = {}
        for group, kind in enumerate(self.kinds):
            needs = kind.needs(self._computed(hashes))
            entries |= {(group, i): block for i, block in kind.alone(hashes).items() if i in needs}
        return entries

    def shared(self, hashes: BlockHashes) -> int:
        """How many of its leading tokens have KV that someone else holds too."""
        kind, whole = self.kinds[0], self._computed(hashes) // BLOCK
        blocks = kind.table(hashes).blocks
        alone = (i for i in range(whole) if i not in blocks or kind.pool.holders(blocks[i]) == 1)
        return BLOCK * next(alone, whole)

    def find(self, group: int, key: bytes) -> int | None:
        return self.kinds[group].pool.find(key)

    def unfound(self, hashes: BlockHashes, length: int) -> list[tuple[int, int]]:
        """The groups and indices that skipping to `length` needs, and that are not cached."""
        return [
            (group, index)
            for group, kind in enumerate(self.kinds)
            for index in kind.needs(length)
            if kind.find(hashes, index, length) is None
        ]

    def key(self, hashes: BlockHashes, group: int, index: int) -> bytes:
        return self.kinds[group].key(hashes, index)

    def restore(
        self, hashes: BlockHashes, length: int, saved: Collection[tuple[int, int]]
    ) -> Entries | None:
        """Skips to `length`, if all that it needs is cached or `saved`. Returns what to read."""
        unfound = self.unfound(hashes, length)
        if not all(entry in saved for entry in unfound) or not self._skip_to(hashes, length):
            return None
        return {(g, index): self.kinds[g].tables[hashes].blocks[index] for g, index in unfound}

    def _computed(self, hashes: BlockHashes) -> int:
        return self.kinds[0].table(hashes).computed

    def _bytes_needed_from(self, hashes: BlockHashes, start: int, length: int) -> int:
        return sum(k.missing_from(hashes, start, length) * k.pool.block_bytes for k in self.kinds)

    def _skip_to(self, hashes: BlockHashes, length: int) -> bool:
        if self._bytes_needed_from(hashes, length, len(hashes.tokens)) > self.available:
            return False
        for kind in self.kinds:  # all share before any grows, which may evict
            kind.skip_to(hashes, length)
        self.grow(hashes)
        return True
