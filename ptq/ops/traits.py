"""Kinds of operators that a target can single out, where neither options nor sizes can."""

from collections.abc import Callable

from ptq.graph import Operator
from ptq.ops.precision import is_stored
from ptq.ops.shape_traits import SHAPE_TRAITS
from ptq.ops.table import bias_of

_FEW_VALUES = 1024
_FEW_WEIGHTS = 4096
_FEW_CHANNELS = 8


def _filter_shape(op: Operator) -> tuple[int, ...]:
    filters = op.input(1)
    return filters.shape if filters and op.kind == "CONV_2D" else ()


def _is_grouped(op: Operator) -> bool:
    shape = _filter_shape(op)
    return len(shape) == 4 and op.operands[0].shape[3:] > shape[3:]


def _is_single_step(op: Operator) -> bool:
    shape = op.operands[0].shape if op.operands else ()
    return len(shape) == 3 and shape[0 if op.option("time_major") else 1] == 1


def _is_large(op: Operator) -> bool:
    data = op.operands[:1] + op.outputs
    return any(tensor.size > _FEW_VALUES or -1 in tensor.open_shape[1:] for tensor in data)


def _is_thin(op: Operator) -> bool:
    """A layer that does few multiplications for each value, or each pixel, that it reads."""
    if (weights := op.input(1)) is None or len(weights.shape) < 2:
        return False
    is_matrix = weights.size == weights.shape[0] * weights.shape[-1]
    return weights.size <= _FEW_WEIGHTS if is_matrix else weights.shape[-1] < _FEW_CHANNELS


def _is_thin_scaling(op: Operator) -> bool:
    filters = op.input(1) if op.kind == "DEPTHWISE_CONV_2D" else None
    return filters is not None and filters.shape[:3] == (1, 1, 1) and filters.size <= _FEW_CHANNELS


def _is_flattening(op: Operator) -> bool:
    return len({tensor.shape[-1:] for tensor in op.operands[:2]}) > 1


def _merges_rows(op: Operator) -> bool:
    shape = op.operands[0].shape if op.operands else ()
    return not op.option("keep_num_dims") and max(shape[1:-1], default=1) > 1


def _changes_depth(op: Operator) -> bool:
    return len({tensor.shape[-1:] for tensor in op.operands[:1] + op.outputs}) > 1


TRAITS: dict[str, Callable[[Operator], bool]] = SHAPE_TRAITS | {
    "pointwise": lambda op: _filter_shape(op)[1:3] == (1, 1),
    "grouped": _is_grouped,
    "single_step": _is_single_step,
    "flattening": _is_flattening,
    "merging_rows": _merges_rows,
    "changing_depth": _changes_depth,
    "computed_weights": lambda op: not all(map(is_stored, op.operands[1:2])),
    "constant_operand": lambda op: any(map(is_stored, op.operands)),
    "biased": lambda op: bias_of(op) is not None,
    "nested_indices": lambda op: any(len(t.shape) != 1 for t in op.operands[1:2]),
    "large": _is_large,
    "thin": _is_thin,
    "thin_scaling": _is_thin_scaling,
    "flat_slope": lambda op: abs(op.option("alpha", 1)) < 1 / 256,
    "odd_depth": lambda op: any(sum(t.shape[-1:]) % 2 for t in op.operands[1:2]),
    "second_zero_point": lambda op: any(t.form.zero_point.any() for t in op.operands[1:2]),
}
