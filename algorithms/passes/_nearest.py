"""For rewrites that let an operator keep a precision which it would otherwise have to give up."""

from ptq.plugin import Operator, PassContext, Precision, Status

from ._lowering import Lowering


class NearestLowering(Lowering):
    """Prefers the way that comes nearest to what the rules ask, not only one that runs."""

    is_optional = True

    def status(self, op: Operator, context: PassContext) -> Status:
        status = context.status(op)
        if not any(tensor.is_float for tensor in op.operands + op.outputs):
            return status
        if status is Status.REFUSED:
            return Status.RISKY if context.target.check(op, Precision("float")).runs else status
        is_as_asked = context.target.check(op, context.asked(op)).runs
        return status if is_as_asked else max(status, Status.SLOW)

    def way_status(self, op: Operator, context: PassContext) -> Status:
        return self.status(op, context)
