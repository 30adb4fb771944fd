"""A fixed sample of the rows, which shows what they are like before any is labelled."""

from collections import Counter
from collections.abc import Iterable, Sequence
from zlib import crc32

SAMPLE_ROWS = 1024
ENOUGH_ROWS = 32  # fewer say too little of the labels' shares

_ROW_CHARACTERS = 2**14
_ALL_CHARACTERS = 2**18


def sampled_positions(count: int) -> set[int]:
    """One from each of equal stretches, at a place that no period in the rows can follow."""
    if count <= SAMPLE_ROWS:
        return set(range(count))
    return {(i * count + crc32(b"%d" % i) % count) // SAMPLE_ROWS for i in range(SAMPLE_ROWS)}


def sample_of(prompts: Iterable[str]) -> list[str]:
    """Those at the sampled positions, shuffled by their content, so that any start is a sample."""
    seen, keyed = Counter[str](), []
    for prompt in prompts:
        text = prompt[:_ROW_CHARACTERS]
        seen[text] += 1  # or equal texts would lie together
        keyed.append((crc32(f"{text}{seen[text]}".encode(errors="replace")), text))
    shuffled = [text for _, text in sorted(keyed)]
    return shuffled[: count_within(shuffled, _ALL_CHARACTERS, ENOUGH_ROWS)]


def count_within(texts: Sequence[str], characters: int, least: int) -> int:
    """How many of the first texts have so many characters, or `least` of them if that is more."""
    for count, text in enumerate(texts):
        characters -= len(text)
        if characters < 0 and count >= least:
            return count
    return len(texts)
