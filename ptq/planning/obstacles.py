"""What keeps one operator from a precision on any target: its kernels, shapes and weights."""

from collections.abc import Callable

from ptq.graph import DType, Operator
from ptq.ops import OPERATORS, Precision, Role, Weights, data_inputs, spec_of
from ptq.planning.constants import Constants

FLOAT16_MAX = 65504.0
FLOAT16_MIN = 2.0**-14
"""Below this, float16 loses digits."""
FILLER = 1e8
"""No trained table holds such values, but masks do."""


def _has_two_batch_axes(weights: Weights, precision: Precision) -> bool:
    data = weights.op.operands[0]
    return sum(size != 1 for size in data.open_shape[:-2]) > 1


def _has_groups_and_one_scale(weights: Weights, precision: Precision) -> bool:
    return precision.granularity == "tensor" and bool(
        weights.patches and weights.patches.groups > 1
    )


_DYNAMIC_FAULTS: dict[str, tuple[Callable[[Weights, Precision], bool], str]] = {
    "BATCH_MATMUL": (_has_two_batch_axes, "with more than one batch axis"),
    "BIDIRECTIONAL_SEQUENCE_RNN": (lambda w, _: w.op.option("time_major"), "in time-major order"),
    "CONV_2D": (_has_groups_and_one_scale, "with groups and a single scale"),
}


def obstacle(
    op: Operator, weights: list[Weights], precision: Precision, constants: Constants
) -> str | None:
    if precision.mode == "float":
        return None
    if op.kind not in OPERATORS:
        return "it is a custom operator" if op.custom_code else "it has no integer kernel"
    why = _against_compute(op, weights, precision)
    for each in weights if precision.weights else ():
        why = why or _against_storage(each, precision, constants.peak(each.tensor, each.axis))
    return why


def _against_compute(op: Operator, weights: list[Weights], precision: Precision) -> str | None:
    spec = spec_of(op)
    if precision.mode == "weight_only":
        return None
    if precision.mode == "static" and spec.version(precision.activations) is None:
        if op.options and op.options.callees:
            return "values enter and leave its subgraphs as floats"
        return f"there is no kernel for it with {precision.activations} activations"
    if precision.mode == "dynamic" and (spec.hybrid is None or weights[0].role is Role.CARGO):
        return "there is no kernel for it with integer weights and float activations"
    if precision.mode == "dynamic" and op.kind in _DYNAMIC_FAULTS:
        is_faulty, case = _DYNAMIC_FAULTS[op.kind]
        if is_faulty(weights[0], precision):
            return f"its dynamic kernel fails {case}"
    for _, role, tensor in spec.with_roles(op):
        if not tensor.is_constant and role is Role.WEIGHTS:
            return "its weights are computed at run time"
        if tensor.sparsity:
            return "it reads sparse weights directly"
        if precision.mode == "static" and role is Role.BIAS and not tensor.is_constant:
            return "its bias is computed at run time"
    if precision.mode == "static":
        if any(tensor.is_variable for tensor in data_inputs(op).values()):
            return "it reads a state tensor"
        if not weights and spec.position(Role.WEIGHTS) is not None:
            return "its weights are empty, or not float32"
    return None


def _against_storage(weights: Weights, precision: Precision, peak: float) -> str | None:
    if precision.weights is DType.FLOAT16 and not (peak == 0 or FLOAT16_MIN <= peak <= FLOAT16_MAX):
        return f"its weights {weights.tensor} reach {peak:.3g}, outside the range of float16"
    if precision.weights is not DType.FLOAT16 and weights.input is None and peak >= FILLER:
        return f"{weights.tensor} holds filler values of size {peak:.3g}"
    if isinstance(size := precision.granularity, int):
        rows, width = weights.channels, weights.tensor.shape[-1]
        if len(weights.tensor.shape) != 2 or weights.axis != 0:
            return "only matrices can be cut into blocks"
        if width % size or size % 2:
            return f"its rows of {width} weights cannot be cut into even blocks of {size}"
        if rows < 4 or width < 32:
            return "blockwise kernels need at least 4 rows of 32 weights"
        if not 32 * FLOAT16_MIN <= peak <= FLOAT16_MAX:
            return f"its weights reach {peak:.3g}, which the float16 scales of blocks cannot follow"
    return None
