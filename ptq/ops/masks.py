"""What a mask is: a value that only means "leave out", so that its size must not set a scale."""

from collections.abc import Sequence

from ptq.graph import Operator, Tensor
from ptq.ops.precision import unconverted
from ptq.ops.table import Scale, spec_of

HUGE = 1e8
"""Nothing trained is this large, so such a value is a mask wherever it stands apart."""
DEEP = -512.0
"""Below this, a value is a mask on its way to SOFTMAX, or if it stands apart from all others."""
SHALLOW = -50.0
"""Added to much narrower scores on their way to SOFTMAX, even this can only be meant to mask."""


def carries_masks(op: Operator) -> bool:
    return spec_of(op).scale is Scale.SAME or op.kind in ("ADD", "SUB", "MUL", "DIV")


def absorbs(op: Operator, mask: float) -> bool:
    """Whether the mask loses every comparison in the operator, as -inf does in a maximum."""
    return spec_of(op).keeps * mask < 0


def before_softmax(operators: Sequence[Operator]) -> set[Tensor]:
    """The tensors from which a mask would reach a SOFTMAX."""
    found: set[Tensor] = set()
    for op in reversed(operators):
        is_softmax = op.kind in ("SOFTMAX", "LOG_SOFTMAX")
        if is_softmax or (carries_masks(op) and found.intersection(op.outputs)):
            found.update(map(unconverted, op.operands))
    return found
