"""Which precision a model gets, and each of its matrices."""

from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.checkpoint.tensor import Tensor
from chairlift.graph.graph import Graph
from chairlift.graph.ops import Add, Attention, Conv, DeltaRule, Experts, Logits, Norm, Precision
from chairlift.graph.work import usual_dtype

INTEGERS = ("int4", "int5", "int6", "int7", "int8")  # from the smallest
SUB_BYTE = INTEGERS[:3]


def default_precision(graph: Graph) -> str:
    """int7 for the kinds of model whose quality was measured with it, on real weights.

    Embedders and rerankers get int8, since int7 moves some vectors below a cosine of 0.999.
    """
    if (stored := usual_dtype(graph)) in BLOCK_TYPES:
        return stored
    recurrent = any(isinstance(op, Conv | DeltaRule) for op in graph.ops)
    sinks = any(op.sinks for op in graph.each(Attention))
    normalised_branches = any(isinstance(op.b, Norm) for op in graph.each(Add))
    quantised_experts = any(op.gate[0].block_type for op in graph.each(Experts))
    unmeasured = recurrent or sinks or normalised_branches or quantised_experts
    if unmeasured or not isinstance(graph.output, Logits):
        return "int8"
    return "int7"


def precision_of(tensor: Tensor, wanted: str, floor: Precision) -> str:
    """Nothing is quantised twice. Beside quantised tensors, the others are kept as they are too."""
    if "float32" in (wanted, floor):
        return "float32"
    if tensor.block_type:
        return tensor.dtype
    if wanted in BLOCK_TYPES:
        return exact_precision(tensor.dtype)
    return max(wanted, floor, key=INTEGERS.index) if wanted in INTEGERS else wanted


def exact_precision(dtype: str) -> str:
    return {"BF16": "bf16", "F16": "float32", "F32": "float32"}.get(dtype, dtype)
