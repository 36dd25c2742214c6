"""Which positions a window, resize, slice or reduction reads, and the sizes that targets limit."""

from collections.abc import Callable, Iterable, Iterator
from math import ceil, prod
from typing import NamedTuple

from ptq.graph import Operator, Tensor
from ptq.ops.precision import is_stored
from ptq.ops.table import Role, spec_of


class Side(NamedTuple):
    """A convolution or a pool, along the height or the width of its image."""

    size: int
    result: int
    taps: int
    stride: int
    dilation: int
    padding: tuple[int, int]
    """Before and after the input; for a transposed convolution, what is cut off its result."""

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def first_data(op: Operator) -> Tensor | None:
    return op.input(spec_of(op).position(Role.DATA) or 0)


def integers(op: Operator, position: int) -> list[int]:
    """The values of an operand, if they are known."""
    tensor = op.input(position)
    is_known = tensor and tensor.is_constant and tensor.dtype.is_integer and not tensor.sparsity
    return tensor.stored().ravel().tolist() if tensor and is_known else []


def kernel_of(op: Operator) -> list[int]:
    weights = op.input(spec_of(op).position(Role.WEIGHTS))
    if weights and op.option("stride_w"):
        return list(weights.shape[1:3])
    return [op.option("filter_height", 1), op.option("filter_width", 1)]


def image_sizes(op: Operator) -> list[tuple[int, int]]:
    """The heights of its input and its result, and then their widths."""
    image = first_data(op)
    if not (image and op.outputs and len(image.shape) == len(op.outputs[0].shape) == 4):
        return []
    return list(zip(image.shape[1:3], op.outputs[0].shape[1:3], strict=True))


def sides_of(op: Operator) -> list[Side]:
    sides = []
    for axis, (size, result), taps in zip("hw", image_sizes(op), kernel_of(op), strict=False):
        if (stride := op.option(f"stride_{axis}", 0)) < 1:
            return []
        side = Side(size, result, taps, stride, op.option(f"dilation_{axis}_factor", 1), (0, 0))
        length = result if op.kind == "TRANSPOSE_CONV" else size
        total = max(side.reach - 1 - (length - 1) % stride, 0) * (op.option("padding") == "SAME")
        sides.append(side._replace(padding=(total // 2, total - total // 2)))
    return sides if len(sides) == 2 else []


def scale_factors(op: Operator) -> list[float]:
    """Of a resize, down and across. A single pixel is only repeated, and has none."""
    sizes, corners = image_sizes(op), bool(op.option("align_corners"))
    if not op.kind.startswith("RESIZE_") or any(old < 1 for old, _ in sizes):
        return []
    if all(old == 1 for old, _ in sizes):
        return []
    return [(new - corners) / (old - corners) if old > 1 else new for old, new in sizes]


def reduced_axes(op: Operator) -> list[int]:
    """Counted from 0, in order."""
    rank = len(op.operands[0].shape) if op.operands else 0
    return sorted({axis % rank for axis in integers(op, 1)}) if rank else []


def sliced_ranges(op: Operator) -> list[range]:
    """What a STRIDED_SLICE keeps of each axis of its input."""

    def has(mask: str, position: int) -> bool:
        return bool(op.option(f"{mask}_mask", 0) >> position & 1)

    begin, end, strides = (integers(op, position) for position in (1, 2, 3))
    if op.kind != "STRIDED_SLICE" or not len(begin) == len(end) == len(strides) or 0 in strides:
        return []
    shape, spans, gap = op.operands[0].shape, list[slice](), len(begin)
    for i, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        first = None if has("begin", i) else start
        if has("ellipsis", i):
            gap = len(spans)
        elif has("new_axis", i):
            continue
        elif has("shrink_axis", i):
            spans.append(slice(first, (first or 0) + 1 or None))
        else:
            stop += (first or 0) * op.option("offset", False)
            spans.append(slice(first, None if has("end", i) else stop, step))
    spans[gap:gap] = [slice(None)] * (len(shape) - len(spans))
    return [range(size)[span] for size, span in zip(shape, spans, strict=False)] if begin else []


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
