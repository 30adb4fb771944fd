"""A few spare bytes go to the matrices whose errors matter most."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from chairlift.backends.native.packing import Stack
from chairlift.backends.native.precision import SUB_BYTE

_SPARE_BITS = 0.2  # for each weight
_WIDER = {"int4": "int5", "int5": "int6", "int6": "int8"}  # int7 is no smaller than int8
_NOISE = {"int4": 85, "int5": 27, "int6": 9, "int8": 1}  # a product's squared error, in 1e-4


def spare_bytes(stacks: Sequence[Stack]) -> int:
    added = sum(
        replace(s, precision=wider).bytes - s.bytes for s, wider in beside_experts(stacks).items()
    )
    return added + int(_SPARE_BITS / 8 * sum(s.count for s in stacks if s.precision in SUB_BYTE))


def beside_experts(stacks: Sequence[Stack]) -> dict[Stack, str]:
    """Only a mixture's experts are int7. Errors before a router send tokens to other experts."""
    if all(len(stack.groups) == 1 for stack in stacks):
        return {}
    return {s: "int8" for s in stacks if s.precision == "int7" and len(s.groups) == 1}


def widen(sensitivities: Mapping[Stack, float], spare: int) -> dict[Stack, str]:
    """Again and again, takes the step up that removes the most error for its bytes."""
    chosen = {stack: stack.precision for stack in sensitivities if stack.precision in _WIDER}
    size = cache(lambda stack, precision: replace(stack, precision=precision).bytes)

    def cost(stack: Stack) -> int:
        return size(stack, _WIDER[chosen[stack]]) - size(stack, chosen[stack])

    def worth(stack: Stack) -> float:
        removed = _NOISE[chosen[stack]] - _NOISE[_WIDER[chosen[stack]]]
        return sensitivities[stack] * removed / cost(stack)

    while affordable := [s for s in chosen if chosen[s] in _WIDER and cost(s) <= spare]:
        best = max(affordable, key=worth)
        spare -= cost(best)
        chosen[best] = _WIDER[chosen[best]]
    return chosen
