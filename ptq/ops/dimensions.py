"""The sizes of an operator on which a target can set limits."""

from collections.abc import Callable, Iterable, Iterator
from math import ceil, prod

from ptq.graph import Operator
from ptq.ops.geometry import first_data, integers, kernel_of, reduced_axes, scale_factors
from ptq.ops.precision import is_stored
from ptq.ops.table import Role, spec_of

_REDUCTIONS = ("MEAN", "SUM", "ARG_MAX", "ARG_MIN")
_ALONG_ROWS = ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "TOPK_V2")


def _shapes(op: Operator) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in op.operands + op.outputs if not is_stored(tensor)]


def _input_shape(op: Operator) -> tuple[int, ...]:
    return data.shape if (data := first_data(op)) else ()


def _options(op: Operator, *names: str) -> Iterator[int]:
    return (op.option(name, 1) for name in names)


def _strides(op: Operator) -> Iterable[int]:
    if op.kind == "STRIDED_SLICE":
        return map(abs, integers(op, 3))
    return _options(op, "stride_h", "stride_w")


def _axes(op: Operator) -> list[int]:
    """The lengths of the axes that it works along; for other operators, of all axes."""
    shape = op.operands[0].shape if op.operands else ()
    if op.kind in _ALONG_ROWS:
        return list(shape[-1:])
    if shape and (op.kind in _REDUCTIONS or op.kind.startswith("REDUCE_")):
        return [shape[axis] for axis in reduced_axes(op)] or list(shape)
    return [size for each in _shapes(op) for size in each]


def summed_values(op: Operator) -> int:
    """How many values a layer, a reduction or a pool takes into one."""
    spec = spec_of(op)
    if (weights := op.input(spec.position(Role.WEIGHTS))) is not None:
        return prod(n for axis, n in enumerate(weights.shape) if axis != spec.channel_axis)
    return prod(kernel_of(op) if op.option("filter_width") else _axes(op))


def _channels(op: Operator) -> int:
    """A SUM takes all that follows the first of its axes as channels."""
    shape = _input_shape(op)
    axes = reduced_axes(op) if op.kind == "SUM" else []
    return prod(shape[axes[0] + 1 :] if axes else shape[-1:])


def _planes(op: Operator) -> int:
    """Leading axes of size 1 do not count if a TRANSPOSE leaves them, and at most three others."""
    shape = _input_shape(op)
    leading = list(range(len(shape) - 3))
    if prod(shape[:-3]) == 1 and integers(op, 1)[:-3] == leading:
        shape = shape[-3:]
    return prod(sorted(shape)[2:])


DIMENSIONS: dict[str, Callable[[Operator], Iterable[int]]] = {
    "rank": lambda op: map(len, _shapes(op)),
    "batch": lambda op: (shape[0] for shape in _shapes(op) if len(shape) == 4),
    "stride": _strides,
    "dilation": lambda op: _options(op, "dilation_h_factor", "dilation_w_factor"),
    "kernel_size": kernel_of,
    "kernel_height": lambda op: kernel_of(op)[:1],
    "axis_length": _axes,
    "term_count": lambda op: [summed_values(op)],
    "channel_count": lambda op: [_channels(op)],
    "row_count": lambda op: [prod(_input_shape(op)[:-1])],
    "plane_count": lambda op: [_planes(op)],
    "scale_factor": lambda op: map(ceil, scale_factors(op)),
}
