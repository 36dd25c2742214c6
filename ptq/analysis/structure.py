"""Checks that a graph is one that ptq can work on: well formed, and not quantized throughout."""

from collections.abc import Iterable, Iterator
from typing import get_args

from ptq.analysis.folding import is_folded
from ptq.errors import ModelError, RecipeError
from ptq.graph import Model, Operator, Subgraph
from ptq.ops.precision import FLOAT_PRECISION, Mode, Precision, precision_of
from ptq.ops.table import CONVERSIONS, OPERATORS, bias_of, spec_of
from ptq.ops.weights import Weights, weights_of

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_WEIGHT_RANKS = dict.fromkeys(_CONVOLUTIONS, 4) | {"FULLY_CONNECTED": 2}
_CLEARLY_SMALLER = 0.9
_COMPRESSED = "COMPRESSION_METADATA"


class NothingLeftError(ModelError, RecipeError):
    """The recipe asks nothing of a quantized model that it does not have."""


def require_float_model(model: Model, label: object = None) -> None:
    """Raises if the model is damaged, or none of its operators has float tensors any more."""
    label = label or model.path or "the model"
    for graph in model.subgraphs:
        for fault in faults(graph):
            raise ModelError(f"{label} is damaged: {fault}; export or download it again")
    if (op := already_quantized(model)) and not any(map(_is_open, model.operators)):
        raise ModelError(f"{_quantized(label, op)}; start from the float model")
    if any(name == _COMPRESSED for name, _ in model.metadata):
        raise ModelError(f"{label} has compressed weights; start from the uncompressed float model")
    if model.unknown_tables:
        raise ModelError(
            f"{label} has fields from a newer schema, in {', '.join(model.unknown_tables)}, and "
            "might compute something else without them; upgrade ptq and ai-edge-litert, or export "
            "it with an older converter"
        )


def require_change(
    model: Model, label: object, recipe: str, got: Iterable[tuple[int, Precision]]
) -> None:
    """Refuses a quantized model whose operators, by their numbers, only get what they have."""
    if op := already_quantized(model):
        have = {each.number: precision_of(each) for each in model.operators}
        if all(precision in (FLOAT_PRECISION, have[number]) for number, precision in got):
            is_hybrid = precision_of(op).mode == "dynamic"
            raise NothingLeftError(
                f"{_quantized(label, op)}, and {recipe} finds nothing left to quantize; "
                f"{'ask for fewer bits, or ' * is_hybrid}start from the float model"
            )


def seem_swapped(original: Model, quantized: Model) -> bool:
    """Whether `original` holds integers and `quantized` is no more quantized than it."""

    def progress(model: Model) -> int:
        ops = (op for op in model.operators if op.kind not in CONVERSIONS)
        return sum(get_args(Mode).index(precision_of(op).mode) for op in ops)

    def sizes(model: Model) -> tuple[int, int]:
        """The bytes of its stored constants, and of its inputs, which hold any KV caches."""
        stored = {t.buffer for t in model.tensors if t.buffer and not t.producer}
        inputs = (t for entry in model.entries for t in entry.inputs.values())
        return sum(each.nbytes for each in stored), sum(t.dtype.nbytes(t.size) for t in inputs)

    has_integers = any(t.form.is_quantized for op in original.operators for t in op.operands)
    if not has_integers or progress(original) < progress(quantized):
        return False
    pairs = zip(sizes(original), sizes(quantized), strict=True)
    return all(new >= _CLEARLY_SMALLER * old for old, new in pairs)


def already_quantized(model: Model) -> Operator | None:
    """An operator that computes in integers, if the model has one."""
    quantized = [tensor for tensor in model.tensors if tensor.form.is_quantized]
    return next((op for t in quantized for op in t.readers if computes_in_integers(op)), None)


def computes_in_integers(op: Operator) -> bool:
    if op.kind in CONVERSIONS or not any(tensor.form.is_quantized for tensor in op.operands):
        return False
    return not is_folded(op) and precision_of(op).mode in ("static", "dynamic")


def _is_open(op: Operator) -> bool:
    return op.has_floats and op.kind in OPERATORS and not is_folded(op)


def _quantized(label: object, op: Operator) -> str:
    return f"{label} is already quantized: {op} is {precision_of(op)}"


def faults(graph: Subgraph) -> Iterator[str]:
    """A sentence for each way in which the subgraph is malformed."""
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
        return (
            None if len(op.operands) == len(op.outputs) == 1 else "needs one input and one output"
        )
    if not spec.is_static:
        return None
    if not all(map(op.input, spec.required)) or not (op.outputs or op.kind == "ASSIGN_VARIABLE"):
        return "lacks an operand"
    return next(filter(None, map(_fault_of_layer, weights_of(op))), None)


def _fault_of_layer(weights: Weights) -> str | None:
    op, shape, data = weights.op, weights.tensor.shape, weights.input
    if data is None:
        return None
    is_convolution = op.kind in _CONVOLUTIONS
    if len(shape) != _WEIGHT_RANKS.get(op.kind, max(len(shape), 2)):
        return f"has weights of shape {list(shape)}"
    if is_convolution != (min(op.option("stride_h", 0), op.option("stride_w", 0)) > 0):
        return "has the wrong options, or no stride"
    if is_convolution and len(data.shape) == 4 and (patches := weights.patches):
        groups = data.shape[3] / patches.depth
        if groups < 1 or groups % 1 or weights.channels % groups:
            return f"has weights of shape {list(shape)} for an input of {list(data.shape)}"
    bias = bias_of(op)
    if bias and bias.is_constant and bias.size != weights.channels:
        return f"has {weights.channels} channels and {bias.size} biases"
    return None
