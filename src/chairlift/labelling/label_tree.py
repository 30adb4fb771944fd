"""Labels as a tree of tokens. Only its forks need the model: elsewhere there is no choice."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from chairlift.request import Result

Tokens = tuple[int, ...]
Edge = tuple[Tokens, int]  # the path to a fork, and one way on from there

END = -1  # the way of a label that is the start of another
_LEAST_END = 1e-6  # float32 logprobs cannot tell a smaller remainder from none


def common_start(sequences: Sequence[Sequence[int]]) -> Tokens:
    alike = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False))
    return tuple(tokens[0] for tokens in alike)


class LabelTree:
    def __init__(self, spellings: Sequence[Tokens]) -> None:
        """They must all differ."""
        self.size = len(spellings)
        self.forks: dict[Tokens, dict[int, list[int]]] = {}  # the labels that lie each way
        groups = [list(range(self.size))]
        for group in groups:
            path = common_start([spellings[label] for label in group])
            ways = defaultdict(list)
            for label in group:
                ways[(*spellings[label], END)[len(path)]].append(label)
            self.forks[path] = dict(ways)
            groups += [labels for labels in ways.values() if len(labels) > 1]
        self.deepest = max(self.forks, key=len)

    def onward(self, path: Tokens) -> tuple[set[int], set[int], int]:
        """What leads from a fork to later ones, the ways of those, and the most steps."""
        later = [fork for fork in self.forks if fork != path and fork[: len(path)] == path]
        leading = {token for fork in later for token in fork[len(path) :]}
        ways = {way for fork in later for way in self.forks[fork] if way != END}
        return (
            leading,
            ways - self.forks[path].keys(),
            max(map(len, [path, *later])) - len(path) + 1,
        )


@dataclass
class Evidence:
    """What the model has said at the forks, after one prompt."""

    tree: LabelTree
    logprobs: dict[Tokens, dict[int, float]] = field(default_factory=dict)
    ceilings: dict[Tokens, float] = field(default_factory=dict)  # of the tokens not in `logprobs`

    def absorb(self, path: Tokens, result: Result) -> None:
        """Takes a continuation of `path`, for every fork that it passes."""
        steps = zip(result.token_ids, result.logprobs or (), result.top_logprobs or (), strict=True)
        for token, logprob, likeliest in steps:
            if path in self.tree.forks:
                self.logprobs.setdefault(path, {}).update(likeliest | {token: logprob})
                self.ceilings[path] = min(likeliest.values())
            path += (token,)

    def unknown(self) -> Iterator[tuple[Tokens, int | None, list[int]]]:
        """Forks that can be visited next, and unscored ways of the others, with their labels."""
        reachable = set(range(self.tree.size))
        for path, ways in self.tree.forks.items():
            if (known := self.logprobs.get(path)) is not None:
                yield from ((path, w, ways[w]) for w in ways if w != END and w not in known)
            elif reachable.issuperset(
                labels := [label for group in ways.values() for label in group]
            ):
                reachable.difference_update(labels)
                yield path, None, labels

    def shares(self) -> dict[Edge, float]:
        """The log of each way's share of its fork. An unscored way gets the most it can have."""
        shares: dict[Edge, float] = {}
        for path, known in self.logprobs.items():
            ways = self.tree.forks[path]
            scores = {way: known.get(way, self.ceilings[path]) for way in ways if way != END}
            if END in ways:
                scores[END] = math.log(max(1 - sum(map(math.exp, scores.values())), _LEAST_END))
            total = float(np.logaddexp.reduce(list(scores.values())))
            shares |= {(path, way): logprob - total for way, logprob in scores.items()}
        return shares

    def scores(self, bias: dict[Edge, float]) -> NDArray[np.float64]:
        """Logits, without `bias`. A fork that has not been visited favours none of its labels."""
        scores = np.zeros(self.tree.size)
        for (path, way), share in sorted(self.shares().items()):
            scores[self.tree.forks[path][way]] += share - bias.get((path, way), 0.0)
        return scores
