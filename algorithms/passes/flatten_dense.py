"""Gives FULLY_CONNECTED a matrix to read, with a RESHAPE before it and one after."""

from collections.abc import Iterator

from ptq.plugin import Operator, PassContext

from ._lowering import Replacement
from ._nearest import NearestLowering


class FlattenDense(NearestLowering):
    kinds = ("FULLY_CONNECTED",)
    note = "flatten_dense: {} got an input of rank 2, which the target needs."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        (x, weights, *_), [result] = op.operands, op.outputs
        units, depth = weights.shape
        if x.shape[1:] == (depth,) or not x.size or result.open_shape.count(-1) > 1:
            return
        new = Replacement(op)
        rows = new.reshape(x, (-1, depth))
        options = op.options and op.options.replace(keep_num_dims=False)
        y = new.add(op.kind, rows, *op.inputs[1:], options=options, shape=(rows.shape[0], units))
        y.shape_signature = rows.shape_signature and (-1, units)
        if len(result.shape) != 2:
            new.reshape(y, result.open_shape)
        yield new
