"""Passes that replace slow operators, and `pool_as_mean`, which shares their rewrite."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from ptq.plugin import (
    DType,
    OpBuilder,
    Operator,
    Options,
    Pass,
    PassContext,
    Status,
    Tensor,
    sides_of,
)

from .layers import as_convolution

_HOSTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL", "MAX_POOL_2D")
"""Every runtime honours these operators' `fused_activation_function`, in every precision."""
_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")
_WIDEST_SPREAD = 5
"""The greatest factor over the least. Folding costs some weights that much of their resolution."""
_MOST_CHANNELS = 16
"""A diagonal convolution has the square of this many weights."""
_MOST_PIECES = 4
"""Each piece of a split kernel adds a rounding error."""


class FuseActivations(Pass):
    """Fuses a RELU into the operator before it, where the target's separate RELU is slow."""

    keeps_activations = True
    replaces = _CLAMPS
    note = "For speed, fused into the operator before: {}."

    def replacement(self, op: Operator, context: PassContext) -> OpBuilder | None:
        between = op.operands[0]
        host = between.producer
        if host is None or host.kind not in _HOSTS or host.options is None:
            return None
        if not between.is_float or host.fused != "NONE":
            return None
        if context.status(op) is not Status.SLOW or context.is_named(op):
            return None
        if not _may_vanish(between, context) or context.asked(op).activations is not DType.INT8:
            return None
        fused = host.rewired(host.inputs[:], op.outputs[:])
        fused.options = host.options.replace(fused_activation_function=op.kind)
        is_no_slower = context.status(fused) <= context.status(host)
        return OpBuilder(host, [fused], op) if is_no_slower else None


class FoldScalings(Pass):
    """Folds a slow 1x1 depthwise layer, which only scales channels, into the next convolution."""

    is_optional = True
    replaces = ("DEPTHWISE_CONV_2D",)
    note = "For speed, folded into the convolution after: {}."

    def replacement(self, op: Operator, context: PassContext) -> OpBuilder | None:
        is_slow_scaling = _is_scaling(op) and context.status(op) is Status.SLOW
        if not (is_slow_scaling and _may_vanish(op.outputs[0], context)):
            return None
        [host] = op.outputs[0].readers
        return OpBuilder(host, [_folded(op, host)], op) if _folds(op, host, context) else None


def _folds(op: Operator, host: Operator, context: PassContext) -> bool:
    if host.kind != "CONV_2D" or host.operands[1].shape[3:] != op.outputs[0].shape[3:]:
        return False
    if host.option("padding") != "VALID" and host.operands[1].shape[1:3] != (1, 1):
        return False  # The offsets would be added to the padding too.
    constants = op.operands[1:] + host.operands[1:]
    if not all(_has_plain_values(tensor) and tensor not in context.keep for tensor in constants):
        return False
    if not all(_is_free_int8(layer, context) for layer in (op, host)):
        return False
    factors = np.abs(op.operands[1].stored())
    return bool(factors.max() <= _WIDEST_SPREAD * factors.min())


def _is_scaling(op: Operator) -> bool:
    return (
        op.operands[1].shape == (1, 1, 1, *op.operands[0].shape[3:])
        and op.option("stride_h") == op.option("stride_w") == 1
        and op.fused == "NONE"
    )


def _is_free_int8(layer: Operator, context: PassContext) -> bool:
    """Whether a layer is to be int8 throughout, and no rule names it."""
    asked = context.asked(layer)
    return asked.weights is asked.activations is DType.INT8 and not context.is_named(layer)


def _folded(scaling: Operator, host: Operator) -> Operator:
    biases = scaling.input(2), host.input(2)
    offsets, bias = (tensor.stored() if tensor else 0 for tensor in biases)
    new, filters = OpBuilder(host), host.operands[1].stored()
    weights = new.constant(filters * scaling.operands[1].stored())
    sums = new.constant(bias + (filters * offsets).sum((1, 2, 3)))
    return host.rewired([scaling.operands[0], weights, sums], host.outputs[:])


class PointwiseAsMatmul(Pass):
    """Writes a 1x1 convolution as FULLY_CONNECTED, where the target runs that faster."""

    keeps_activations = True
    replaces = ("CONV_2D",)
    replaces_if = (Status.SLOW,)
    note = "For speed, FULLY_CONNECTED replaces these 1x1 convolutions: {}."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        image, filters = op.operands[:2]
        is_strided = (op.option("stride_h"), op.option("stride_w")) != (1, 1)
        is_pointwise = filters.shape[1:] == (1, 1, *image.shape[3:])
        if is_strided or not is_pointwise or not _has_plain_values(filters):
            return
        matrix = Tensor(filters.name, filters.shape[::3], filters.form, filters.buffer)
        options = Options(
            "FullyConnectedOptions", fused_activation_function=op.fused, keep_num_dims=True
        )
        new = OpBuilder(op)
        new.add("FULLY_CONNECTED", image, matrix, op.input(2), options=options)
        yield new


class MatmulAsPointwise(Pass):
    """Writes FULLY_CONNECTED as a 1x1 convolution over its rows, where that is faster."""

    keeps_activations = True
    is_optional = True
    replaces = ("FULLY_CONNECTED",)
    replaces_if = (Status.SLOW,)
    note = "For speed, 1x1 convolutions replace these: {}."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        (x, matrix, *_), [result] = op.operands, op.outputs
        if not _may_change_filters(op, context) or op.fused not in ("NONE", *_CLAMPS):
            return
        if not x.size or result.open_shape.count(-1) > 1:
            return
        new, (units, depth) = OpBuilder(op), matrix.shape
        image = new.reshape(x, (1, -1, 1, depth))
        filters = Tensor(matrix.name, (units, 1, 1, depth), matrix.form, matrix.buffer)
        bias = op.input(2) or new.constant(np.zeros(units))
        options = Options(
            "Conv2DOptions", stride_h=1, stride_w=1, fused_activation_function=op.fused
        )
        y = new.add(
            "CONV_2D", image, filters, bias, options=options, shape=(*image.shape[:3], units)
        )
        y.shape_signature = image.shape_signature and (1, -1, 1, units)
        new.reshape(y, result.open_shape)
        yield new

    def status(self, op: Operator, context: PassContext) -> Status:
        """With int8 activations, even a slow convolution over several rows is the faster one."""
        status, is_int8 = context.status(op), context.asked(op).activations is DType.INT8
        has_rows = op.kind == "CONV_2D" and op.operands[0].shape[1] > 1
        return Status.FAST if status is Status.SLOW and is_int8 and has_rows else status


class ScalingAsConvolution(Pass):
    """Writes a slow 1x1 depthwise layer as a convolution with diagonal weights."""

    keeps_activations = False  # A convolution needs other measures of its input for rounding.
    is_optional = True
    replaces = ("DEPTHWISE_CONV_2D",)
    replaces_if = (Status.SLOW,)
    note = "For speed, CONV_2D replaces these 1x1 depthwise layers: {}."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        image, filters = op.operands[:2]
        if not _may_change_filters(op, context):
            return
        if op.options is None or filters.shape[:3] != (1, 1, 1) or filters.size > _MOST_CHANNELS:
            return
        depth = image.shape[-1]
        matrix = np.eye(depth).repeat(filters.size // depth, 0) * filters.stored().reshape(-1, 1)
        yield as_convolution(op, OpBuilder(op).constant(matrix[:, None, None]), op.input(2))


class SplitDepthwise(Pass):
    """Splits a large depthwise kernel, which is slow, into smaller ones whose results are added."""

    keeps_activations = False  # The sums run in another order, which shows in the last bits.
    is_optional = True
    replaces = ("DEPTHWISE_CONV_2D",)
    replaces_if = (Status.SLOW,)
    note = "For speed, sums of smaller kernels replace these: {}."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        """Yields the splits, those with the fewest pieces first."""
        if not (_may_change_filters(op, context) and sides_of(op)):
            return
        if min(op.operands[0].open_shape[1:]) <= 0:
            return
        height, width = op.operands[1].shape[1:3]
        for count in range(2, _MOST_PIECES + 1):
            for down in (n for n in range(count, 0, -1) if count % n == 0):
                if down <= height and count // down <= width:
                    yield _in_pieces(op, (down, count // down))


def _in_pieces(op: Operator, counts: tuple[int, int]) -> OpBuilder:
    assert op.options is not None
    new, sides, shape = OpBuilder(op), sides_of(op), op.outputs[0].shape
    image = new.pad(op.operands[0], [side.padding for side in sides])
    options = op.options.replace(padding="VALID", fused_activation_function="NONE")
    runs = (np.array_split(range(side.taps), n) for side, n in zip(sides, counts, strict=True))
    bias, parts = op.input(2), []
    for rows, columns in product(*runs):
        read = {
            axis: range(
                taps[0] * side.dilation,
                taps[-1] * side.dilation + (side.result - 1) * side.stride + 1,
            )
            for axis, side, taps in zip((1, 2), sides, (rows, columns), strict=True)
        }
        piece = new.slice(image, read)
        filters = new.constant(op.operands[1].stored()[:, rows][:, :, columns])
        parts.append(new.batched(op.kind, piece, filters, bias, shape=shape, options=options))
        bias = new.constant(np.zeros(shape[3]))
    total = parts[0]
    for part in parts[1:]:
        activation = op.fused if part is parts[-1] else "NONE"
        total = new.binary("ADD", total, part, fused=activation)
    return new


class PoolAsMean(Pass):
    """Replaces an average pool over the whole image by MEAN, for accuracy.

    AVERAGE_POOL_2D must write in the scale of its input, of which averages use a small part. In a
    classifier this is often the largest error of all. MEAN has its own output scale.
    """

    replaces = ("AVERAGE_POOL_2D",)
    note = "pool_as_mean: MEAN replaces {}."

    def replacement(self, op: Operator, context: PassContext) -> OpBuilder | None:
        new = _as_mean(op) if _is_global_average(op) else None
        return new if new and context.runs_as_asked(new.ops[0]) else None


def _as_mean(pool: Operator) -> OpBuilder:
    axes = Tensor.constant(f"{pool.name}_axes", np.array([1, 2], np.int32))
    options = Options("ReducerOptions", keep_dims=True)
    new = OpBuilder(pool)
    new.add("MEAN", pool.inputs[0], axes, options=options, result=pool.outputs[0])
    return new


def _is_global_average(op: Operator) -> bool:
    image, window = op.operands[0], (op.option("filter_height"), op.option("filter_width"))
    is_global = image.open_shape[1:3] == window and op.outputs[0].shape[1:3] == (1, 1)
    return is_global and op.fused == "NONE"


class SlowPoolAsMean(Pass):
    """The variant of `pool_as_mean` for targets: it acts only where MEAN is faster."""

    keeps_activations = False  # The sums run in another order, which shows in the last bits.
    is_optional = True
    replaces = ("AVERAGE_POOL_2D",)
    replaces_if = (Status.SLOW,)
    note = "For speed, MEAN replaces these pools over the whole image: {}."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        if op.operands[0].is_float and not context.is_named(op) and _is_global_average(op):
            yield _as_mean(op)


def _may_vanish(between: Tensor, context: PassContext) -> bool:
    """Whether a tensor can be removed: it has one reader, is no output, and need not be kept."""
    is_output = any(between in graph.outputs for graph in context.model.subgraphs)
    return len(between.readers) == 1 and not is_output and between not in context.keep


def _has_plain_values(tensor: Tensor) -> bool:
    """Whether a constant is stored as dense floats, so that a copy loses no layout or scales."""
    if tensor.producer and tensor.producer.kind == "DEQUANTIZE":
        tensor = tensor.producer.operands[0]
    is_special = tensor.producer or tensor.sparsity or tensor.form.is_quantized
    return tensor.is_constant and not is_special


def _may_change_filters(op: Operator, context: PassContext) -> bool:
    """Whether a layer is static, and neither the recipe nor its weights forbid a rewrite."""
    if context.is_named(op) or context.asked(op).mode != "static":
        return False
    return _has_plain_values(op.operands[1]) and op.operands[1] not in context.keep
