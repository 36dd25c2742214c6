"""Convolutions, matrix products and lookups."""

import struct
from dataclasses import replace

import numpy as np

from ptq.export.onnx.graph import NCHW, Converter, Graph, Inexpressible, Order, plain
from ptq.export.onnx.movement import extended
from ptq.export.onnx.windows import padding, strides
from ptq.graph import Array, DType, Form, Operator, Options, Tensor
from ptq.ops import precision_of

_CHANNELS_LAST_FIRST = (3, 0, 1, 2)
_MOST_BIAS = 0.9 * 2**31


def _bias(op: Operator, position: int, x: Tensor, weights: Tensor) -> list[Tensor]:
    """The bias, if any. Kernels add its integers to the products, whatever scale the file names."""
    if (bias := op.input(position)) is None:
        return []
    if not (bias.dtype.is_integer and bias.is_constant):
        return [bias]
    scale = x.form.scale * weights.form.scale
    return [replace(bias, form=Form(bias.dtype, scale, axis=0 if scale.size > 1 else None))]


def _constants(
    g: Graph, op: Operator, position: int, x: Tensor, weights: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The weights, and the bias if there is one."""
    bias = _bias(op, position, x, weights)
    if g.style.node_units and bias and bias[0].dtype is DType.INT64 and weights.is_constant:
        weights = _with_room(weights, bias[0].stored().ravel())
        form = Form(DType.INT32, x.form.scale * weights.form.scale, axis=bias[0].form.axis)
        bias = [Tensor.constant(bias[0].name, form.encode(bias[0].real()), form)]
    return weights, bias


def _with_room(weights: Tensor, bias: Array) -> Tensor:
    """Coarser steps for channels whose weights are so slight that the bias overflows 32 bits."""
    factors = np.maximum(np.abs(bias) / _MOST_BIAS, 1)
    if factors.max() == 1:
        return weights
    scale = weights.form.scale * (factors if weights.form.axis is not None else factors.max())
    form = replace(weights.form, scale=scale.astype(np.float32))
    return Tensor.constant(weights.name, form.encode(weights.real()), form)


def _convolution(g: Graph, op: Operator) -> None:
    x = op.operands[0]
    weights, bias = _constants(g, op, 2, x, op.operands[1])
    order = NCHW if op.kind == "CONV_2D" else _CHANNELS_LAST_FIRST
    _, depth, *kernel = (weights.shape[axis] for axis in order)
    dilations = [op.option("dilation_h_factor"), op.option("dilation_w_factor")]
    y = g.node(
        "Conv",
        g.real(x, NCHW),
        g.real(weights, order),
        *map(g.real, bias),
        group=x.shape[3] // depth,
        kernel_shape=kernel,
        strides=strides(op),
        dilations=dilations,
        **padding(op, kernel, dilations),
    )
    g.finish(op, y, order=NCHW)


def _transposed_convolution(g: Graph, op: Operator) -> None:
    x = op.operands[2]
    weights, bias = _constants(g, op, 3, x, op.operands[1])
    kernel, steps = np.array(weights.shape[1:3]), np.array(strides(op))
    before, after = np.array(x.open_shape[1:3]), np.array(op.outputs[0].open_shape[1:3])
    if min(*before, *after) < 0:
        raise Inexpressible("its height and width must be fixed")
    # The padding is that of the convolution which leads from the output back to the input.
    overhang = np.maximum((after - 1) // steps * steps + kernel - after, 0)
    start = overhang // 2 * (op.option("padding") == "SAME")
    end = (before - 1) * steps + kernel - start - after
    y = g.node(
        "ConvTranspose",
        g.real(x, NCHW),
        g.real(weights, _CHANNELS_LAST_FIRST),
        *map(g.real, bias),
        kernel_shape=kernel.tolist(),
        strides=steps.tolist(),
        pads=[*start.tolist(), *np.maximum(end, 0).tolist()],
        output_padding=np.maximum(-end, 0).tolist(),
    )
    g.finish(op, y, order=NCHW)


def _mediapipe_transposed_convolution(g: Graph, op: Operator) -> None:
    code, across, down = struct.unpack_from("<3i", op.opaque["custom_options"])
    pad = {1: "SAME", 2: "VALID"}[code]
    options = Options("TransposeConvOptions", padding=pad, stride_h=down, stride_w=across)
    x, weights, bias = op.operands
    _transposed_convolution(g, replace(op, inputs=[x, weights, x, bias], options=options))


def _fully_connected(g: Graph, op: Operator) -> None:
    if op.option("weights_format"):
        raise Inexpressible("shuffled weights are not supported")
    weights, bias = _constants(g, op, 2, *op.operands[:2])
    if not g.style.node_units:
        # OpenCV refuses a DequantizeLinear here, and onnxruntime finds the integers again.
        bias = [Tensor.constant(b.name, b.real()) if b.is_constant else b for b in bias]
    g.finish(op, _linear(g, op, weights, (0, 1), bias, op.option("keep_num_dims")))


def _linear(
    g: Graph, op: Operator, weights: Tensor, order: Order, bias: list[Tensor], keeps_rank: bool
) -> str:
    """The product with a matrix, which `order` makes [outputs, inputs]."""
    x = op.operands[0]
    units, depth = (weights.shape[axis] for axis in order)
    rows = g.real(x)
    if x.shape[1:] != (depth,):
        rows = g.rounded(g.node("Reshape", rows, g.ints([-1, depth])), x)
    # onnxruntime rounds the float input of a MatMul with integer weights to int8, but not a Gemm's.
    if precision_of(op).mode == "dynamic":
        y = g.node("MatMul", rows, g.real(weights, order[::-1]))
        y = g.node("Add", y, *map(g.real, bias)) if bias else y
    else:
        y = g.node("Gemm", rows, g.real(weights, order), *map(g.real, bias), transB=1)
    if not keeps_rank or len(x.shape) == 2:
        return y
    y = g.rounded(y, op.outputs[0])
    return g.node("Reshape", y, extended(g, x, plain(len(x.shape) - 1), [units]))


def _batch_matmul(g: Graph, op: Operator) -> None:
    def side(tensor: Tensor, adjoint: bool) -> str:
        *batch, rows, columns = plain(len(tensor.shape))
        return g.real(tensor, (*batch, columns, rows) if adjoint else None)

    a, b = op.operands
    if g.constant(b) and len(b.shape) == 2 and not op.option("adj_x"):
        y = _linear(g, op, b, (0, 1) if op.option("adj_y") else (1, 0), [], keeps_rank=True)
    else:
        y = g.node("MatMul", side(a, op.option("adj_x")), side(b, op.option("adj_y")))
    g.finish(op, y)


def _gather(g: Graph, op: Operator) -> None:
    if op.option("batch_dims"):
        raise Inexpressible("batch_dims is not supported")
    table, indices = op.operands if op.kind == "GATHER" else reversed(op.operands)
    g.finish(op, g.node("Gather", g.real(table), g.indices(indices), axis=op.option("axis", 0)))


def _gather_nd(g: Graph, op: Operator) -> None:
    table, indices = op.operands
    g.finish(op, g.node("GatherND", g.real(table), g.indices(indices)))


CONVERTERS: dict[str, Converter] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "TRANSPOSE_CONV": _transposed_convolution,
    "Convolution2DTransposeBias": _mediapipe_transposed_convolution,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "EMBEDDING_LOOKUP": _gather,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
}
