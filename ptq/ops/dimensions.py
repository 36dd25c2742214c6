"""The sizes of an operator on which a target can set limits."""

from collections.abc import Callable, Iterable, Iterator
from math import prod

from ptq.graph import Operator
from ptq.ops.precision import is_stored
from ptq.ops.table import Role, spec_of

_REDUCTIONS = ("MEAN", "SUM", "ARG_MAX", "ARG_MIN")
_ALONG_ROWS = ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "TOPK_V2")


def _shapes(op: Operator) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in op.operands + op.outputs if not is_stored(tensor)]


def _options(op: Operator, *names: str) -> Iterator[int]:
    return (op.option(name, 1) for name in names)


def _constant(op: Operator, position: int) -> list[int]:
    tensor = op.input(position)
    is_known = tensor and tensor.is_constant and tensor.dtype.is_integer and not tensor.sparsity
    return tensor.stored().ravel().tolist() if tensor and is_known else []


def _strides(op: Operator) -> Iterable[int]:
    if op.kind == "STRIDED_SLICE":
        return map(abs, _constant(op, 3))
    return _options(op, "stride_h", "stride_w")


def _window(op: Operator) -> list[int]:
    weights = op.input(spec_of(op).position(Role.WEIGHTS))
    if weights and op.option("stride_w"):
        return list(weights.shape[1:3])
    return list(_options(op, "filter_height", "filter_width"))


def _axes(op: Operator) -> list[int]:
    """The lengths of the axes that it works along; for other operators, of all axes."""
    shape = op.operands[0].shape if op.operands else ()
    if op.kind in _ALONG_ROWS:
        return list(shape[-1:])
    if shape and (op.kind in _REDUCTIONS or op.kind.startswith("REDUCE_")):
        return [shape[axis] for axis in {n % len(shape) for n in _constant(op, 1)}] or list(shape)
    return [size for each in _shapes(op) for size in each]


def summed_values(op: Operator) -> int:
    """How many values a reduction or a pool takes into one."""
    return prod(_window(op) if op.option("filter_width") else _axes(op))


DIMENSIONS: dict[str, Callable[[Operator], Iterable[int]]] = {
    "rank": lambda op: map(len, _shapes(op)),
    "batch": lambda op: (shape[0] for shape in _shapes(op) if len(shape) == 4),
    "stride": _strides,
    "dilation": lambda op: _options(op, "dilation_h_factor", "dilation_w_factor"),
    "kernel_size": _window,
    "axis_length": _axes,
}
