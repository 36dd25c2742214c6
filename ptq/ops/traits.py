"""Kinds of operators that a target can single out, where neither type nor size tells them apart."""

from collections.abc import Callable
from math import log2

from ptq.graph import DType, Operator, Tensor
from ptq.ops.geometry import image_sizes, reduced_axes, scale_factors, sides_of, sliced_ranges
from ptq.ops.precision import is_stored
from ptq.ops.table import Role, bias_of, spec_of

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


def _computed(op: Operator) -> list[Tensor]:
    return [tensor for tensor in op.operands + op.outputs if not is_stored(tensor)]


def _has_computed_parameters(op: Operator) -> bool:
    operands = spec.with_roles(op) if (spec := spec_of(op)).is_static else ()
    return any(role is Role.OTHER and not tensor.is_constant for _, role, tensor in operands)


def _follows_pad(op: Operator) -> bool:
    source = op.operands[0].producer if op.operands else None
    while source and source.kind in _RESHAPES:
        source = source.operands[0].producer
    return source is not None and source.kind in ("PAD", "PADV2")


def _has_irregular_size(op: Operator) -> bool:
    """A transposed convolution gives another size than its input, stride and kernel suggest."""
    is_valid = op.option("padding") == "VALID"
    return any(
        side.result != side.size * side.stride + max(side.taps - side.stride, 0) * is_valid
        for side in sides_of(op)
    )


def _has_uneven_stride(op: Operator) -> bool:
    """The flat axis of a one-dimensional convolution does not count."""
    sides = sides_of(op)
    return len({side.stride for side in sides if side.size * side.taps * side.stride > 1}) > 1


def _has_uneven_scale(op: Operator) -> bool:
    axes = zip(scale_factors(op), image_sizes(op), strict=False)
    return len({factor for factor, sizes in axes if sizes != (1, 1)}) > 1


def _reduces_channels(op: Operator) -> bool:
    """Of an image whose height, width and depth are all above 1."""
    shape = op.operands[0].shape if op.operands else ()
    return len(shape) > 2 and min(shape[-3:]) > 1 and len(shape) - 1 in reduced_axes(op)


def _works_on_inner_axis(op: Operator) -> bool:
    """A GATHER along another axis than its first after the batch, or a reduction than its last."""
    rank = max(len(op.operands[0].shape), 1) if op.operands else 1
    if op.kind == "GATHER":
        return bool(op.option("axis", 0) % rank != op.option("batch_dims", 0))
    return reduced_axes(op) != [rank - 1]


def _strides_outside_image(op: Operator) -> bool:
    """Height and width are the two axes before the last."""
    steps = [each.step for each in sliced_ranges(op)]
    return any(step != 1 for step in steps[:-3] + steps[-1:])


SHAPE_TRAITS: dict[str, Callable[[Operator], bool]] = {
    "free_size": lambda op: any(-1 in tensor.open_shape[1:] for tensor in _computed(op)),
    "scalar": lambda op: any(not tensor.shape for tensor in _computed(op)),
    "empty": lambda op: any(0 in tensor.shape for tensor in _computed(op)),
    "int64": lambda op: any(tensor.dtype is DType.INT64 for tensor in _computed(op)),
    "boolean": lambda op: any(tensor.dtype is DType.BOOL for tensor in _computed(op)),
    "computed_parameters": _has_computed_parameters,
    "padded": lambda op: any(any(side.padding) for side in sides_of(op)),
    "dilated": lambda op: any(side.dilation > 1 for side in sides_of(op)),
    "follows_pad": _follows_pad,
    "irregular_size": _has_irregular_size,
    "uneven_stride": _has_uneven_stride,
    "uneven_scale": _has_uneven_scale,
    "irregular_scale": lambda op: any(f < 1 or log2(f) % 1 for f in scale_factors(op)),
    "unscaled_axis": lambda op: 1 in scale_factors(op),
    "reduces_channels": _reduces_channels,
    "inner_axis": _works_on_inner_axis,
    "backwards": lambda op: any(each.step < 0 for each in sliced_ranges(op)),
    "strided_outside_image": _strides_outside_image,
}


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
