"""Moves the stride of a 1x1 convolution into a 1x1 pool before it, which only picks pixels."""

from collections.abc import Iterator

from ptq.plugin import Operator, Options, PassContext

from ._lowering import Lowering, Replacement


class UnstridePointwise(Lowering):
    is_optional = True
    kinds = ("CONV_2D",)
    note = "unstride_pointwise: a 1x1 MAX_POOL_2D takes over the stride of {}."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        (x, filters, *_), [result] = op.operands, op.outputs
        strides = {key: op.option(key) for key in ("stride_h", "stride_w")}
        if op.options is None or filters.shape[1:3] != (1, 1) or max(strides.values()) == 1:
            return
        new = Replacement(op)
        pool = Options("Pool2DOptions", padding="VALID", filter_height=1, filter_width=1, **strides)
        picked = new.add("MAX_POOL_2D", x, options=pool, shape=(*result.shape[:3], x.shape[3]))
        picked.shape_signature = (*result.open_shape[:3], x.shape[3])
        new.add(op.kind, picked, *op.inputs[1:], options=op.options.replace(stride_h=1, stride_w=1))
        yield new
