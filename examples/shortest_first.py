"""A policy of one's own: shortest job first.

./chairlift simulate --lengths 6,5,1,2,1 --slots 2 --policy examples.shortest_first:ShortestFirst
"""

from chairlift import Policy


class ShortestFirst(Policy):
    """Of those that wait, the one that asks for the fewest tokens starts next."""

    def rank(self, sequence):
        return sequence.max_tokens
