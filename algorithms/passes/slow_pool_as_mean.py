"""`pool_as_mean` for a target to ask for: only where the pool is slow, and MEAN is not."""

from collections.abc import Iterator

from ptq.plugin import Operator, PassContext, Status

from ._lowering import Lowering, Replacement
from .pool_as_mean import as_mean, is_global_average


class SlowPoolAsMean(Lowering):
    keeps_activations = False  # The sums run in another order, which shows in the last bits.
    is_optional = True
    kinds = ("AVERAGE_POOL_2D",)
    note = "For speed, MEAN replaces these pools over the whole image: {}."

    def is_wanted(self, op: Operator, status: Status, context: PassContext) -> bool:
        is_free = op.operands[0].is_float and not context.is_named(op)
        return status is Status.SLOW and is_free and is_global_average(op)

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        yield Replacement(op, [as_mean(op)])
