"""For rewrites that let an operator keep a precision which it would otherwise have to give up."""

from ptq.plugin import Operator, PassContext, Precision, Status

from ._lowering import Lowering


class NearestLowering(Lowering):
    """Prefers the way that comes nearest to what the rules ask, not only one that runs."""

    is_optional = True

    def status(self, op: Operator, context: PassContext) -> Status:
        """Stands for nearness, not speed: as asked, in the mode that was asked, or in float."""
        if context.target.check(op, context.asked(op)).runs:
            return Status.FAST
        if context.status(op) is not Status.REFUSED:
            return Status.SLOW
        return Status.RISKY if context.target.check(op, Precision("float")).runs else Status.REFUSED

    def way_status(self, op: Operator, context: PassContext) -> Status:
        return self.status(op, context)
