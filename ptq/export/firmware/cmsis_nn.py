"""What TFLite Micro's CMSIS-NN kernels take from the arena, in bytes, on a 32-bit Cortex-M.

The sizes are those of CMSIS-NN's `*_get_buffer_size` functions, in a build that is optimized for
speed. Other operators have the reference kernels, whose records are no larger on 32 bits.
"""

from collections.abc import Callable
from enum import Enum, auto
from math import ceil, prod
from typing import NamedTuple

from ptq.export.firmware import kernels
from ptq.export.firmware.kernels import Needs, aligned, by_kind, length, operand, result
from ptq.graph import DType, Operator
from ptq.ops.geometry import Side, sides_of

_HELIUM_CHANNELS = 124
"""How many channels Helium's depthwise kernel takes at a time."""
_REVERSED_ABOVE = 16
"""With more channels in, a transposed convolution runs as a plain one, with reversed filters."""


class Core(Enum):
    """The code paths that ask for different buffers. Cores without either extension need less."""

    DSP = auto()
    """The Cortex-M4, M7 and M33."""
    DSP_WITH_ARM_COMPILER = auto()
    HELIUM = auto()
    """The Cortex-M52, M55 and M85."""


class _Buffers(NamedTuple):
    scratch: tuple[int, ...] = ()
    kernel_sums: tuple[int, ...] = ()
    """Sums of weights, which are made once and stay."""


def needs_of(op: Operator, core: Core) -> Needs:
    needs = kernels.needs_of(op)
    needs = needs._replace(record=_RECORDS.get(op.kind, needs.record))
    if op.kind == "CONV_2D":
        needs = needs._replace(inspected=needs.inspected + op.operands[2:])
    if op.kind not in _BUFFERS:
        return needs
    if not result(op).dtype.is_integer:
        return needs._replace(tables=[]) if op.kind in _WITHOUT_FLOAT_TABLES else needs
    scratch, kernel_sums = _BUFFERS[op.kind](op, core)
    return needs._replace(
        tables=[*needs.tables, *kernel_sums], scratch=[size for size in scratch if size]
    )


def _columns(terms: int, dtype: DType, core: Core) -> int:
    """The im2col buffer: four columns in whole vectors on Helium, and else two of 16 bits."""
    if core is Core.HELIUM:
        return 4 * aligned(dtype.nbytes(terms), 16)
    return 4 * aligned(terms, 4)


def _window(sides: list[Side], depth: int, core: Core) -> int:
    """The buffer of an int8 convolution without groups."""
    terms = depth * prod(side.taps for side in sides)
    if all(side.taps == side.dilation == 1 for side in sides):
        is_unstrided = all(side.stride == 1 for side in sides)
        return 4 * depth * (is_unstrided and core is Core.DSP_WITH_ARM_COMPILER)
    down, across = sides
    is_one_row = down.size == down.taps == across.dilation == 1 and across.stride * depth % 4 == 0
    padded_results = sum(ceil(each / across.stride) for each in across.padding)
    if core is Core.HELIUM and is_one_row and padded_results <= across.result:
        return terms + across.padding[0] * depth
    return _columns(terms, DType.INT8, core)


def _convolution(op: Operator, core: Core) -> _Buffers:
    image, filters = operand(op, 0), operand(op, 1)
    depth = length(image, 3)
    if image.dtype is DType.INT8 and length(filters, 3) == depth:
        return _Buffers((_window(sides_of(op), depth, core),))
    return _Buffers((_columns(depth * prod(filters.shape[1:3]), image.dtype, core),))


def _depthwise(op: Operator, core: Core) -> _Buffers:
    image, filters, sides = operand(op, 0), operand(op, 1), sides_of(op)
    depth, channels, area = length(image, 3), length(filters, 3), prod(filters.shape[1:3])
    if image.dtype is not DType.INT8:
        return _Buffers()
    has_int8_weights = filters.dtype is DType.INT8
    if core is Core.HELIUM and has_int8_weights and depth == 1 < channels:
        # It runs as a convolution, with a transposed copy of the filters.
        return _Buffers((_window(sides, depth, core) + filters.size,))
    if depth != channels or length(image, 0) != 1 or any(side.dilation != 1 for side in sides):
        return _Buffers()
    if core is Core.HELIUM:
        return _Buffers((4 * _HELIUM_CHANNELS * area,))
    has_own_kernel = has_int8_weights and filters.shape[1:3] == (3, 3)
    return _Buffers() if has_own_kernel else _Buffers((2 * depth * area,))


def _transposed_convolution(op: Operator, core: Core) -> _Buffers:
    image, filters, sides = operand(op, 2), operand(op, 1), sides_of(op)
    if image.dtype is not DType.INT8 or not sides:
        return _Buffers(tuple(kernels.needs_of(op).scratch))
    (down, across), depth = sides, length(image, 3)
    if max(down.stride, across.stride) <= 2 and depth > _REVERSED_ABOVE:
        return _Buffers(
            (_columns(depth * down.taps * across.taps, image.dtype, core), filters.size)
        )
    width = (across.size - 1) * across.stride + max(across.taps, down.stride, across.stride)
    return _Buffers((4 * width * max(down.taps, down.stride) * length(filters, 0),))


def _fully_connected(op: Operator, core: Core) -> _Buffers:
    weights, output = operand(op, 1), result(op)
    depth, channels = length(weights, -1), length(output, -1)
    if not output.dtype is weights.dtype is DType.INT8:
        return _Buffers()
    if len(output.shape) > 2 and depth % 4 == 0:
        # It runs as a 1x1 convolution, which wants a multiplier and a shift for each channel.
        rescaling = 8 * channels * (weights.form.scale.size == 1)
        return _Buffers((rescaling, 4 * depth * (core is Core.DSP_WITH_ARM_COMPILER)))
    return _Buffers(kernel_sums=(4 * channels * (core is Core.HELIUM),))


def _matmul(op: Operator, core: Core) -> _Buffers:
    has_sums = core is Core.HELIUM and result(op).dtype is DType.INT8
    return _Buffers((4 * length(result(op), -1) * has_sums,))


def _average_pool(op: Operator, core: Core) -> _Buffers:
    return _Buffers((4 * length(result(op), 3) * (core is not Core.HELIUM),))


def _svdf(op: Operator, core: Core) -> _Buffers:
    sums = 4 * length(operand(op, 1), 0) * (core is Core.HELIUM)
    return _Buffers(tuple(kernels.needs_of(op).scratch), (sums,))


def _lstm(op: Operator, _core: Core) -> _Buffers:
    """Each of the eight matrices has its sums, in the type of the biases."""
    sums = result(op).dtype.bits // 2 * length(operand(op, 19), -1)
    return _Buffers(tuple(kernels.needs_of(op).scratch), 8 * (sums,))


_BUFFERS: dict[str, Callable[[Operator, Core], _Buffers]] = {
    "AVERAGE_POOL_2D": _average_pool,
    "BATCH_MATMUL": _matmul,
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "FULLY_CONNECTED": _fully_connected,
    "SVDF": _svdf,
    "TRANSPOSE_CONV": _transposed_convolution,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
}
"""The buffers of the integer kernels."""

_WITHOUT_FLOAT_TABLES = ("CONV_2D", "DEPTHWISE_CONV_2D")

_RECORDS = by_kind(
    {
        "AVERAGE_POOL_2D MAX_POOL_2D BATCH_MATMUL": 36,
        "CONV_2D DEPTHWISE_CONV_2D": 60,
        "FULLY_CONNECTED": 72,
        "SVDF": 44,
        "UNIDIRECTIONAL_SEQUENCE_LSTM": 912,
    }
)
"""The size of the kernel's record, where it is not the reference kernel's."""
