"""The named properties of an operator that a target's limits compare.

docs/target-files.md defines each. A property gives one value, or a list with one for each tensor,
axis or side. The list is empty where the property does not apply.
"""

from collections.abc import Callable
from math import inf, prod
from typing import Any

from ptq.graph import Operator, Tensor
from ptq.ops.geometry import (
    axis_lengths,
    computed_tensors,
    first_data,
    image_sizes,
    integers,
    kernel_of,
    reduced_axes,
    scale_factors,
    sides_of,
    sliced_ranges,
    summed_values,
)
from ptq.ops.precision import is_stored, unconverted
from ptq.ops.recurrent import activation_of, lstm_features
from ptq.ops.table import Role, bias_of, spec_of
from ptq.ops.weights import weights_of

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


def _input_shape(op: Operator) -> tuple[int, ...]:
    return data.shape if (data := first_data(op)) else ()


def _first_shape(op: Operator) -> tuple[int, ...]:
    """The shape of the first operand, whatever its role."""
    return op.operands[0].shape if op.operands else ()


def _second(op: Operator) -> list[Tensor]:
    return op.operands[1:2]


def _producer(op: Operator) -> str | None:
    source = op.operands[0].producer if op.operands else None
    while source and source.kind in _RESHAPES:
        source = source.operands[0].producer
    return source.kind if source else None


def _free_axes(op: Operator) -> list[int]:
    shapes = (tensor.open_shape for tensor in computed_tensors(op))
    return [axis for shape in shapes for axis, size in enumerate(shape) if size == -1]


def _io_sizes(op: Operator) -> list[float]:
    return [inf if -1 in t.open_shape[1:] else t.size for t in op.operands[:1] + op.outputs]


def _broadcast_rank(op: Operator) -> list[int]:
    shapes = {tensor.shape for tensor in op.operands}
    return [max(map(len, shapes))] if len(shapes) > 1 else []


def _channel_count(op: Operator) -> int:
    shape = _input_shape(op)
    axes = reduced_axes(op) if op.kind == "SUM" else []
    return prod(shape[axes[0] + 1 :] if axes else shape[-1:])


def _plane_count(op: Operator) -> int:
    shape = _input_shape(op)
    leading = list(range(len(shape) - 3))
    if prod(shape[:-3]) == 1 and integers(op, 1)[:-3] == leading:
        shape = shape[-3:]  # A TRANSPOSE leaves these leading axes of size 1 in place.
    return prod(sorted(shape)[2:])


def _time_steps(op: Operator) -> list[int]:
    shape = _first_shape(op)
    return [shape[0 if op.option("time_major") else 1]] if len(shape) == 3 else []


def _groups(op: Operator) -> float:
    filters = op.input(1) if op.kind == "CONV_2D" else None
    if filters is None or len(filters.shape) != 4 or len(image := op.operands[0].shape) < 4:
        return 1
    return image[3] / max(filters.shape[3], 1)


def _strides(op: Operator) -> list[int]:
    if op.kind == "STRIDED_SLICE":
        return [abs(step) for step in integers(op, 3)]
    return [op.option("stride_h", 1), op.option("stride_w", 1)]


def _has_computed_parameters(op: Operator) -> bool:
    operands = spec.with_roles(op) if (spec := spec_of(op)).is_static else ()
    return any(role is Role.OTHER and not tensor.is_constant for _, role, tensor in operands)


def _last_axes_differ(tensors: list[Tensor]) -> bool:
    return len({tensor.shape[-1:] for tensor in tensors}) > 1


def _has_irregular_size(op: Operator) -> bool:
    is_valid = op.option("padding") == "VALID"
    return any(
        side.result != side.size * side.stride + max(side.taps - side.stride, 0) * is_valid
        for side in sides_of(op)
    )


def _has_uneven_stride(op: Operator) -> bool:
    # The flat axis of a one-dimensional convolution does not count.
    sides = [side for side in sides_of(op) if side.size * side.taps * side.stride > 1]
    return len({side.stride for side in sides}) > 1


def _has_uneven_scale(op: Operator) -> bool:
    axes = zip(scale_factors(op), image_sizes(op), strict=False)
    return len({factor for factor, sizes in axes if sizes != (1, 1)}) > 1


def _reduces_channels(op: Operator) -> bool:
    shape = _first_shape(op)
    return len(shape) > 2 and min(shape[-3:]) > 1 and len(shape) - 1 in reduced_axes(op)


def _works_on_inner_axis(op: Operator) -> bool:
    rank = max(len(_first_shape(op)), 1)
    if op.kind == "GATHER":
        return bool(op.option("axis", 0) % rank != op.option("batch_dims", 0))
    return reduced_axes(op) != [rank - 1]


def _steps_outside_image(op: Operator) -> list[int]:
    steps = [each.step for each in sliced_ranges(op)]
    return steps[:-3] + steps[-1:]


NUMBERS: dict[str, Callable[[Operator], Any]] = {
    # Computed tensors
    "rank": lambda op: [len(t.shape) for t in computed_tensors(op)],
    "size": lambda op: [t.size for t in computed_tensors(op)],
    "batch": lambda op: [t.shape[0] for t in computed_tensors(op) if len(t.shape) == 4],
    "free_axis": _free_axes,
    "axis_length": axis_lengths,
    "io_size": _io_sizes,
    # Inputs
    "has_input": lambda op: [at for at, tensor in enumerate(op.inputs) if tensor],
    "lacks_input": lambda op: [at for at, tensor in enumerate(op.inputs) if not tensor],
    "constant_count": lambda op: sum(map(is_stored, op.operands)),
    "broadcast_rank": _broadcast_rank,
    "input_rank": lambda op: len(_input_shape(op)),
    "channel_count": _channel_count,
    "row_count": lambda op: prod(_input_shape(op)[:-1]),
    "plane_count": _plane_count,
    "middle_length": lambda op: list(_first_shape(op)[1:-1]),
    "batch_axes": lambda op: sum(n != 1 for t in op.operands[:1] for n in t.open_shape[:-2]),
    "time_steps": _time_steps,
    # The second input
    "weights_rank": lambda op: [len(t.shape) for t in _second(op)],
    "weights_size": lambda op: [t.size for t in _second(op)],
    "weights_rows": lambda op: [t.shape[0] for t in _second(op) if t.shape],
    "weights_depth": lambda op: [t.shape[-1] for t in _second(op) if t.shape],
    "weights_window": lambda op: [prod(t.shape[1:-1]) for t in _second(op) if len(t.shape) > 1],
    # Windows, resizes and slices
    "kernel_size": lambda op: max(kernel_of(op), default=0),
    "kernel_height": lambda op: kernel_of(op)[:1],
    "stride": _strides,
    "dilation": lambda op: [op.option("dilation_h_factor", 1), op.option("dilation_w_factor", 1)],
    "padding": lambda op: [amount for side in sides_of(op) for amount in side.padding],
    "groups": _groups,
    "term_count": summed_values,
    "scale_factor": scale_factors,
    "slice_step": lambda op: [each.step for each in sliced_ranges(op)],
    "outer_slice_step": _steps_outside_image,
}
BLOCK_NUMBERS: dict[str, Callable[[Operator, int], Any]] = {
    "block_size": lambda op, size: size,
    "blocks_per_row": lambda op, size: [w.tensor.shape[-1] / size for w in weights_of(op)],
    "block_remainder": lambda op, size: [t.shape[-1] % size for t in _second(op) if t.shape],
}
"""These also take the block size, since planning asks before the weights have one."""
NAMES: dict[str, Callable[[Operator], Any]] = {
    "type": lambda op: op.kind,
    "producer": _producer,
    "custom_code": lambda op: op.custom_code,
    "dtype": lambda op: [t.dtype for t in computed_tensors(op)],
    "input_dtype": lambda op: [t.dtype for t in op.operands[:1]],
    "output_dtype": lambda op: [t.dtype for t in op.outputs[:1]],
    "activation": activation_of,
    "lstm_feature": lstm_features,
}
FLAGS: dict[str, Callable[[Operator], bool]] = {
    "biased": lambda op: bias_of(op) is not None,
    "computed_weights": lambda op: not all(map(is_stored, _second(op))),
    "sparse_weights": lambda op: any(unconverted(t).sparsity for t in _second(op)),
    "computed_parameters": _has_computed_parameters,
    "second_zero_point": lambda op: any(t.form.zero_point.any() for t in _second(op)),
    "flattening": lambda op: _last_axes_differ(op.operands[:2]),
    "changing_depth": lambda op: _last_axes_differ(op.operands[:1] + op.outputs),
    "irregular_size": _has_irregular_size,
    "uneven_stride": _has_uneven_stride,
    "uneven_scale": _has_uneven_scale,
    "reduces_channels": _reduces_channels,
    "inner_axis": _works_on_inner_axis,
}
PROPERTIES = NUMBERS | NAMES | FLAGS
