"""Sampling noise as a function of the seed, the choice and the position, and of nothing else."""

_WORD = 2**64 - 1


def mix(seed: int, index: int) -> int:
    """Output number `index` of the SplitMix64 generator."""
    x = (seed + (index + 1) * 0x9E3779B97F4A7C15) & _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


def uniform(seed: int, position: int) -> float:
    """The draw from [0, 1) for the token at a position, exact in float32."""
    return (mix(seed, position) >> 40) / 2**24
