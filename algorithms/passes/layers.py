"""Passes that rewrite a layer which the target refuses, or computes wrongly, as it stands."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ptq.plugin import (
    DType,
    Editor,
    Model,
    OpBuilder,
    Operator,
    Options,
    Pass,
    PassContext,
    Precision,
    Rewrite,
    Status,
    Tensor,
    bias_of,
)

_MOST_CONCATENATED = 10
"""TFLite Micro's CONCATENATION takes no more inputs."""


class FlattenDense(Pass):
    """Reshapes the input of FULLY_CONNECTED to rank 2, and its output back."""

    keeps_activations = True
    is_optional = True
    replaces = ("FULLY_CONNECTED",)
    note = "flatten_dense: {} got an input of rank 2, which the target needs."

    def status(self, op: Operator, context: PassContext) -> Status:
        return _closeness(op, context)

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        (x, weights, *_), [result] = op.operands, op.outputs
        units, depth = weights.shape
        if x.shape[1:] == (depth,) or not x.size or result.open_shape.count(-1) > 1:
            return
        new = OpBuilder(op)
        rows = new.reshape(x, (-1, depth))
        options = op.options and op.options.replace(keep_num_dims=False)
        y = new.add(op.kind, rows, *op.inputs[1:], options=options, shape=(rows.shape[0], units))
        y.shape_signature = rows.shape_signature and (-1, units)
        if len(result.shape) != 2:
            new.reshape(y, result.open_shape)
        yield new


class UnfuseBias(Pass):
    """Adds the bias of FULLY_CONNECTED with an ADD, where the target would lose it."""

    keeps_activations = True
    is_optional = True
    replaces = ("FULLY_CONNECTED",)
    note = "unfuse_bias: an ADD takes over the bias of {}."

    def status(self, op: Operator, context: PassContext) -> Status:
        return _closeness(op, context)

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        if bias := bias_of(op):
            new = OpBuilder(op)
            options = op.options and op.options.replace(fused_activation_function="NONE")
            product = new.add(op.kind, *op.inputs[:2], None, options=options)
            new.ops[0].version = op.version
            new.binary("ADD", product, bias, fused=op.fused)
            yield new


def _closeness(op: Operator, context: PassContext) -> Status:
    """Rates how close to the recipe an operator runs, rather than how fast.

    From best to worst: exactly as asked, in the mode that was asked, in float, or not at all.
    """
    if context.target.check(op, context.asked(op)).runs:
        return Status.FAST
    if context.status(op) is not Status.REFUSED:
        return Status.SLOW
    return Status.RISKY if context.target.check(op, Precision("float")).runs else Status.REFUSED


class UnfuseActivations(Pass):
    """Makes a fused activation a separate operator, where the target fails on the fused one."""

    keeps_activations = True
    is_optional = True
    replaces = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
    note = "unfuse_activations: the activation of {} became an operator of its own."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        if op.options and op.fused in ("RELU", "RELU6", "RELU_N1_TO_1"):
            new, options = OpBuilder(op), op.options.replace(fused_activation_function="NONE")
            new.add(op.fused, new.add(op.kind, *op.inputs, options=options))
            # Version 4 of TRANSPOSE_CONV stands for the activation, and a GPU takes only 3.
            new.ops[0].version = 3 if op.kind == "TRANSPOSE_CONV" else op.version
            yield new


class GroupDepthwise(Pass):
    """Writes a depthwise convolution as a grouped one, which computes the same.

    With int16 activations, a kernel reads an int32 bias only if an option says so. CONV_2D has that
    option, and DEPTHWISE_CONV_2D does not.
    """

    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        has_narrow_bias = context.target.bias_type(DType.INT16) is DType.INT32
        return has_narrow_bias and any(_needs_groups(op, context) for op in model.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        numbers, filters = [], dict[Tensor, Tensor]()
        for editor in map(Editor, model.subgraphs):
            for op in [op for op in editor.graph.operators if _needs_groups(op, context)]:
                if (old := op.operands[1]) not in filters:
                    filters[old] = Tensor.constant(old.name, old.stored().swapaxes(0, 3).copy())
                new = as_convolution(op, filters[old], *op.inputs[2:])
                if context.runs_as_asked(new.ops[0]):
                    new.apply(editor)
                    numbers.append(f"#{op.number}")
        note = (
            "DEPTHWISE_CONV_2D cannot take an int32 bias with int16 activations, so these became "
            f"grouped CONV_2D, with the same results: {', '.join(numbers)}."
        )
        return Rewrite(note) if numbers else None


def _needs_groups(op: Operator, context: PassContext) -> bool:
    if op.kind != "DEPTHWISE_CONV_2D" or not op.operands[1].is_constant or op.operands[1].sparsity:
        return False
    return context.asked(op).activations is DType.INT16 and not context.runs_as_asked(op)


def as_convolution(depthwise: Operator, *constants: Tensor | None) -> OpBuilder:
    """Returns a CONV_2D with these filters and bias, and the options of the depthwise layer."""
    new, fields = OpBuilder(depthwise), dict(depthwise.options or {})
    fields.pop("depth_multiplier", None)
    new.add("CONV_2D", depthwise.inputs[0], *constants, options=Options("Conv2DOptions", **fields))
    return new


class UngroupConvolutions(Pass):
    """Writes a grouped convolution as a depthwise one, or as a plain one for each group."""

    keeps_activations = True
    is_optional = True
    replaces = ("CONV_2D",)
    note = "ungroup_convolutions: rewrote {} without groups, which the target computes wrongly."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        x, *constants = op.operands
        if len(x.shape) != 4 or not all(t.is_constant and not t.sparsity for t in constants):
            return
        if (groups := x.shape[3] // constants[0].shape[3]) > 1:
            yield _as_depthwise(op, groups) if groups == x.shape[3] else _per_group(op, groups)


def _as_depthwise(op: Operator, groups: int) -> OpBuilder:
    new, (x, filters, *bias) = OpBuilder(op), op.operands
    fields = {"depth_multiplier": filters.shape[0] // groups, **(op.options or {})}
    del fields["quantized_bias_type"]
    options = Options("DepthwiseConv2DOptions", **fields)
    taps = new.constant(filters.stored().swapaxes(0, 3))
    new.add("DEPTHWISE_CONV_2D", x, taps, *bias, options=options)
    return new


def _per_group(op: Operator, groups: int) -> OpBuilder:
    """Slices the input into groups, convolves each, and concatenates the results."""
    new, (x, *constants), [result] = OpBuilder(op), op.operands, op.outputs
    depth, width, parts = x.shape[3] // groups, result.shape[3] // groups, []
    splits = [np.split(tensor.stored(), groups) for tensor in constants]
    for group, own in enumerate(zip(*splits, strict=True)):
        bounds = (0, 0, 0, group * depth), (-1, -1, -1, depth)
        part = new.add("SLICE", x, *(new.constant(each, np.int32) for each in bounds), like=x)
        y = new.add(
            op.kind, _set_channels(part, depth), *map(new.constant, own), options=op.options
        )
        parts.append(_set_channels(y, width))
    while len(parts) > 1:
        joined, parts = parts[:_MOST_CONCATENATED], parts[_MOST_CONCATENATED:]
        y = new.add("CONCATENATION", *joined, options=Options("ConcatenationOptions", axis=3))
        parts.insert(0, _set_channels(y, sum(part.shape[3] for part in joined)))
    return new


def _set_channels(image: Tensor, channels: int) -> Tensor:
    """Sets the number of channels of a new tensor, in place, and returns the tensor."""
    image.shape_signature = (*image.open_shape[:3], channels)
    image.shape = (*image.shape[:3], channels)
    return image


class UnstridePointwise(Pass):
    """Moves the stride of a 1x1 convolution into a 1x1 pool before it."""

    keeps_activations = True
    is_optional = True
    replaces = ("CONV_2D",)
    note = "unstride_pointwise: a 1x1 MAX_POOL_2D takes over the stride of {}."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        (x, filters, *_), [result] = op.operands, op.outputs
        strides = {key: op.option(key) for key in ("stride_h", "stride_w")}
        if op.options is None or filters.shape[1:3] != (1, 1) or max(strides.values()) == 1:
            return
        new = OpBuilder(op)
        pool = Options("Pool2DOptions", padding="VALID", filter_height=1, filter_width=1, **strides)
        picked = new.add("MAX_POOL_2D", x, options=pool, shape=(*result.shape[:3], x.shape[3]))
        picked.shape_signature = (*result.open_shape[:3], x.shape[3])
        new.add(op.kind, picked, *op.inputs[1:], options=op.options.replace(stride_h=1, stride_w=1))
        yield new
