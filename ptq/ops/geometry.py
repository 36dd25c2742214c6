"""Which positions a window, resize, slice or reduction reads."""

from math import prod
from typing import NamedTuple

from ptq.graph import Operator, Tensor
from ptq.ops.precision import is_stored
from ptq.ops.table import Role, spec_of

_REDUCTIONS = ("MEAN", "SUM", "ARG_MAX", "ARG_MIN")
_ALONG_ROWS = ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "TOPK_V2")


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
        """The length of the window, with its dilation."""
        return (self.taps - 1) * self.dilation + 1


def first_data(op: Operator) -> Tensor | None:
    """The first input in the role of data, or else the first input."""
    return op.input(spec_of(op).position(Role.DATA) or 0)


def integers(op: Operator, position: int) -> list[int]:
    """The values of a constant integer input; empty if it is anything else."""
    tensor = op.input(position)
    is_known = tensor and tensor.is_constant and tensor.dtype.is_integer and not tensor.sparsity
    return tensor.stored().ravel().tolist() if tensor and is_known else []


def kernel_of(op: Operator) -> list[int]:
    """The height and width of a convolution's or a pool's window; 1 and 1 for other operators."""
    weights = op.input(spec_of(op).position(Role.WEIGHTS))
    if weights and op.option("stride_w"):
        return list(weights.shape[1:3])
    return [op.option("filter_height", 1), op.option("filter_width", 1)]


def image_sizes(op: Operator) -> list[tuple[int, int]]:
    """(input, output) for the height and then the width; empty unless both have rank 4."""
    image = first_data(op)
    if not (image and op.outputs and len(image.shape) == len(op.outputs[0].shape) == 4):
        return []
    return list(zip(image.shape[1:3], op.outputs[0].shape[1:3], strict=True))


def sides_of(op: Operator) -> list[Side]:
    """The vertical and horizontal geometry of a 2D window; empty for other operators."""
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
    """The vertical and horizontal factors of a resize; empty if its input is a single pixel."""
    sizes, corners = image_sizes(op), bool(op.option("align_corners"))
    if not op.kind.startswith("RESIZE_") or any(old < 1 for old, _ in sizes):
        return []
    if all(old == 1 for old, _ in sizes):
        return []
    return [(new - corners) / (old - corners) if old > 1 else new for old, new in sizes]


def reduced_axes(op: Operator) -> list[int]:
    """The axes that a reduction names, counted from 0 and sorted."""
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


def computed_tensors(op: Operator) -> list[Tensor]:
    """The inputs and outputs that are not constants."""
    return [tensor for tensor in op.operands + op.outputs if not is_stored(tensor)]


def axis_lengths(op: Operator) -> list[int]:
    """The lengths of the axes that an operator reduces or normalizes, or else of all its axes."""
    shape = op.operands[0].shape if op.operands else ()
    if op.kind in _ALONG_ROWS:
        return list(shape[-1:])
    if shape and (op.kind in _REDUCTIONS or op.kind.startswith("REDUCE_")):
        return [shape[axis] for axis in reduced_axes(op)] or list(shape)
    return [size for tensor in computed_tensors(op) for size in tensor.shape]


def summed_values(op: Operator) -> int:
    """How many values a layer, a reduction or a pool combines into one."""
    spec = spec_of(op)
    if (weights := op.input(spec.position(Role.WEIGHTS))) is not None:
        return prod(n for axis, n in enumerate(weights.shape) if axis != spec.channel_axis)
    return prod(kernel_of(op) if op.option("filter_width") else axis_lengths(op))
