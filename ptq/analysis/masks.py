"""What a mask is: a value that only means "leave out", so that its size must not set a scale."""

from collections.abc import Iterable, Sequence

from ptq.graph import Model, Operator, Tensor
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


def mask_inputs(model: Model) -> set[Tensor]:
    """The inputs that may hold minus infinity, since it would reach a SOFTMAX."""
    found: set[Tensor] = set()
    calls = [op for op in model.operators if op.options and op.options.callees]
    while True:
        grown = before_softmax(model.operators, found)
        for op in calls:
            for callee in (model.subgraphs[i] for i in op.options.callees) if op.options else ():
                pairs = zip(op.operands[op.kind == "IF" :], callee.inputs, strict=False)
                grown.update(outer for outer, inner in pairs if inner in grown)
        if grown == found:
            return {t for entry in model.entries for t in entry.inputs.values() if t in found}
        found = grown


def before_softmax(operators: Sequence[Operator], known: Iterable[Tensor] = ()) -> set[Tensor]:
    """The tensors from which a mask would reach a SOFTMAX, or one of those `known`."""
    found = set(known)
    for op in reversed(operators):
        is_softmax = op.kind in ("SOFTMAX", "LOG_SOFTMAX")
        if is_softmax or (carries_masks(op) and found.intersection(op.outputs)):
            found.update(map(unconverted, op.operands))
    return found
