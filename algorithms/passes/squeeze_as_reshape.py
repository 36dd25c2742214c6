"""Writes SQUEEZE and EXPAND_DIMS as RESHAPE, which more accelerators have."""

from collections.abc import Iterator

from ptq.plugin import Operator, PassContext

from ._lowering import Lowering, Replacement


class SqueezeAsReshape(Lowering):
    kinds = ("EXPAND_DIMS", "SQUEEZE")
    note = "squeeze_as_reshape: RESHAPE replaces {}."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        (x, *axis), [result] = op.operands, op.outputs
        is_known = all(each.is_constant for each in axis) and result.open_shape.count(-1) < 2
        if is_known and 0 < x.size == result.size:
            (new := Replacement(op)).reshape(x, result.open_shape)
            yield new
