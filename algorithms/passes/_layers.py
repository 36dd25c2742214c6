"""How layers and the operators between them treat the channels of the last axis."""

from __future__ import annotations

import numpy as np

from ptq.plugin import Array, Operator, Tensor, Weights, bias_of, weights_of

_HOMOGENEOUS = (
    *("RELU", "LEAKY_RELU", "PRELU", "ABS", "MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR"),
    *("RESIZE_NEAREST_NEIGHBOR", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "PAD", "MEAN", "SUM"),
)
_SUMS = ("ADD", "SUB")


def layer_weights(op: Operator) -> Weights | None:
    """The weights of a layer that reads and writes channels along the last axis."""
    weights = next(iter(weights_of(op)), None)
    if weights is None or not weights.tensor.is_float or weights.tensor.sparsity:
        return None
    patches, data = weights.patches, weights.input
    if patches is None or data is None or data.is_constant or patches.channels_first:
        return None
    bias = bias_of(op)
    is_plain = data.shape[-1:] == (patches.groups * patches.depth,) and (
        not bias or bias.is_constant
    )
    return weights if is_plain and op.outputs[0].shape[-1:] == (weights.channels,) else None


def by_input_channel(weights: Weights) -> Array:
    """The magnitudes as [groups, outputs, taps, input channels]."""
    assert weights.patches is not None
    matrix = np.abs(weights.matrix(weights.tensor.stored()))
    return matrix.reshape(*matrix.shape[:2], -1, weights.patches.depth)


def on_grid(factors: Array) -> Array:
    """The nearest positive factors that an int8 constant holds exactly."""
    step = factors.max() / 255
    return np.asarray(np.maximum(np.rint(factors / step), 1) * step)


def is_linear(op: Operator) -> bool:
    """Whether its fused activation lets a positive factor through."""
    return op.option("fused_activation_function", "NONE") in ("NONE", "RELU")


def input_of(layer: Operator) -> Tensor:
    [weights] = weights_of(layer)
    assert weights.input is not None
    return weights.input


def carried(op: Operator) -> list[Tensor]:
    """The tensors that a factor passes through together."""
    if not is_linear(op):
        return []
    if op.kind in _SUMS:
        return op.operands + op.outputs
    if op.kind == "MUL" and len({*op.operands}) == 2:
        # A product follows either factor. In a gate, the one straight from a layer is the free one.
        from_layer = [t for t in op.operands if t.producer and layer_weights(t.producer)]
        return from_layer[-1:] + op.outputs if from_layer else []
    # As a slope too, a tensor would take its factor twice.
    if op.kind not in _HOMOGENEOUS or not op.operands[0].shape or op.operands[0] in op.operands[1:]:
        return []
    if op.kind in ("MEAN", "SUM"):
        axes, rank = op.operands[1], len(op.operands[0].shape)
        if not axes.is_constant or rank - 1 in axes.stored().ravel() % rank:
            return []
    if op.kind == "PAD" and not (
        op.operands[1].is_constant and not op.operands[1].stored()[-1].any()
    ):
        return []
    return [op.operands[0], op.outputs[0]]


def constant_position(op: Operator) -> int | None:
    """Of a MUL's one constant."""
    found = [at for at, tensor in enumerate(op.operands) if tensor.is_constant and tensor.is_float]
    if op.kind != "MUL" or len(found) != 1:
        return None
    return found[0] if op.operands[1 - found[0]].shape[-1:] == op.outputs[0].shape[-1:] else None
