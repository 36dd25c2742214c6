"""Kinds of operators that a target can single out, where neither options nor sizes can."""

from collections.abc import Callable

from ptq.graph import Operator


def _filter_shape(op: Operator) -> tuple[int, ...]:
    filters = op.input(1)
    return filters.shape if filters and op.kind == "CONV_2D" else ()


def _is_grouped(op: Operator) -> bool:
    shape = _filter_shape(op)
    return len(shape) == 4 and op.operands[0].shape[3:] > shape[3:]


def _is_single_step(op: Operator) -> bool:
    shape = op.operands[0].shape if op.operands else ()
    return len(shape) == 3 and shape[0 if op.option("time_major") else 1] == 1


TRAITS: dict[str, Callable[[Operator], bool]] = {
    "pointwise": lambda op: _filter_shape(op)[1:3] == (1, 1),
    "grouped": _is_grouped,
    "single_step": _is_single_step,
}
