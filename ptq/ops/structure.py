"""Checks that a graph is one that ptq can work on: well formed, and computing in float."""

from collections.abc import Iterator

from ptq.errors import ModelError
from ptq.graph import Model, Operator, Subgraph
from ptq.ops.precision import is_stored, precision_of
from ptq.ops.table import CONVERSIONS, OPERATORS, Role, spec_of
from ptq.ops.weights import weights_of

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_WEIGHT_RANKS = dict.fromkeys(_CONVOLUTIONS, 4) | {"FULLY_CONNECTED": 2}
_COMPRESSED = "COMPRESSION_METADATA"


def require_float_model(model: Model) -> None:
    label = model.path or "the model"
    for graph in model.subgraphs:
        for fault in faults(graph):
            raise ModelError(f"{label} is damaged: {fault}; export or download it again")
    for op in model.operators:
        if op.kind not in CONVERSIONS and precision_of(op).mode in ("static", "dynamic"):
            raise ModelError(
                f"{label} is already quantized: {op} is {precision_of(op)}; "
                "start from the float model"
            )
    if any(name == _COMPRESSED for name, _ in model.metadata):
        raise ModelError(f"{label} has compressed weights; start from the uncompressed float model")


def faults(graph: Subgraph) -> Iterator[str]:
    written = set(graph.inputs)
    for op in graph.operators:
        for tensor in op.operands:
            if tensor.producer and tensor not in written:
                yield f"{op} reads {tensor} before it is computed"
        for tensor in op.outputs:
            if tensor in written:
                yield f"{tensor} is written twice"
            written.add(tensor)
        if fault := _fault_of(op):
            yield f"{op} {fault}"


def _fault_of(op: Operator) -> str | None:
    spec = spec_of(op)
    if op.kind in CONVERSIONS:
        is_sound = len(op.operands) == len(op.outputs) == 1
        is_sound = is_sound and (
            not is_stored(op.operands[0]) or op.operands[0].size == op.outputs[0].size
        )
        return None if is_sound else "needs one input and one output of the same size"
    if op.kind not in OPERATORS or not (spec.int8 or spec.int16):
        return None
    letters = enumerate(spec.operands.rstrip("*"))
    required = [i for i, letter in letters if letter not in (Role.BIAS, Role.OTHER)]
    if not all(map(op.input, required)) or not (op.outputs or op.kind == "ASSIGN_VARIABLE"):
        return "lacks an operand"
    if op.kind not in _WEIGHT_RANKS:
        is_flat = op.kind == "BATCH_MATMUL" and any(len(t.shape) == 1 for t in op.operands)
        return "has an operand of the wrong rank" if is_flat else None
    bias = op.input(spec.position(Role.BIAS))
    for weights in weights_of(op):
        if len(weights.tensor.shape) != _WEIGHT_RANKS[op.kind]:
            return f"has weights of shape {list(weights.tensor.shape)}"
        if bias and bias.is_constant and bias.size != weights.channels:
            return f"has {weights.channels} channels and {bias.size} biases"
    if op.kind in _CONVOLUTIONS and min(op.option(f"stride_{s}", 0) for s in "hw") < 1:
        return "has no stride"
    return None
