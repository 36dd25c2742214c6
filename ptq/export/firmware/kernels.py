"""What TFLite Micro's reference kernels take from the arena, in bytes, with 64-bit pointers."""

from collections.abc import Callable, Mapping
from itertools import chain, repeat
from typing import NamedTuple, TypeVar

from ptq.graph import DType, Operator, Tensor

Row = TypeVar("Row")
Sizes = Callable[[Operator], list[int]]

ALIGNMENT = 16
_ABSENT = Tensor("", (0,))


class Needs(NamedTuple):
    options: int
    record: int
    """What the kernel keeps about any operator of its type."""
    tables: list[int]
    """Further persistent buffers, whose sizes depend on the tensors."""
    scratch: list[int]
    """Buffers that live only while it runs."""
    inspected: list[Tensor]
    """The tensors that it looks up as it prepares. Each look takes room until it is done."""


def needs_of(op: Operator) -> Needs:
    kind = op.custom_code or op.kind
    tables, scratch = (each[kind](op) if kind in each else [] for each in (_TABLES, _SCRATCH))
    return Needs(*_FIXED.get(kind, (0, 0)), tables, scratch, _inspected(op))


def _inspected(op: Operator) -> list[Tensor]:
    inputs, outputs = _LOOKS.get(op.kind, ((), 1))
    counts = zip(op.inputs, chain(inputs, repeat(1)), strict=False)
    return [
        tensor for tensor, count in counts if tensor for _ in range(count)
    ] + outputs * op.outputs


def is_known(op: Operator) -> bool:
    """Whether `needs_of` can tell. A custom kernel may ask for any amount."""
    return op.custom_code is None or op.custom_code in _FIXED


def aligned(count: int, alignment: int = ALIGNMENT) -> int:
    return count + -count % alignment


def nbytes(tensor: Tensor) -> int:
    return 4 if tensor.dtype is DType.RESOURCE else tensor.dtype.nbytes(tensor.size)


def operand(op: Operator, position: int) -> Tensor:
    """An operand, or an empty tensor if a damaged model lacks it."""
    return op.input(position) or _ABSENT


def result(op: Operator) -> Tensor:
    return op.outputs[0] if op.outputs else _ABSENT


def length(tensor: Tensor, axis: int) -> int:
    """The size of an axis, or 1 if the tensor lacks it."""
    return tensor.shape[axis] if -len(tensor.shape) <= axis < len(tensor.shape) else 1


def by_kind(rows: Mapping[str, Row]) -> dict[str, Row]:
    """A table by operator type, from one whose keys may each name several types."""
    return {kind: row for kinds, row in rows.items() for kind in kinds.split()}


def _shape(tensor: Tensor) -> int:
    return 4 + 4 * len(tensor.shape)


def _rescaling(axis: int) -> Sizes:
    """A multiplier and a shift for each channel, even in float."""
    return lambda op: 2 * [4 * length(operand(op, 1), axis)]


def _transposed_copies(op: Operator) -> list[int]:
    is_copied = (op.option("adj_x"), not op.option("adj_y"))
    copies = [operand(op, position) for position in (0, 1) if is_copied[position]]
    sizes = [size for tensor in copies for size in (24, _shape(tensor), nbytes(tensor))]
    return [28 * result(op).dtype.is_integer, *sizes, _shape(result(op))]


def _unpacked(op: Operator) -> list[int]:
    weights = operand(op, 1)
    return [weights.size] * (weights.dtype.bits < 8)


def _sums(op: Operator, width: int = 4) -> list[int]:
    return [width * result(op).size] * result(op).dtype.is_integer


def _indices(op: Operator) -> list[int]:
    return [4 * len(operand(op, 0).shape), 4 * operand(op, 1).size]


def _detections(op: Operator) -> list[int]:
    scores, most = operand(op, 1), max(length(result(op), 1), 10 * (not result(op).shape))
    boxes, classes = length(scores, 1), length(scores, 2)
    words = (4, classes, 1, 1, 1, most, most, most, max(classes, most), min(boxes, most))
    return [boxes, *(4 * boxes * count for count in words)]


_FIXED = by_kind(
    {
        "ABS RELU RSQRT PRELU": (0, 28),
        "ADD": (8, 60),
        "ARG_MAX ARG_MIN SHAPE SPLIT SPLIT_V CUMSUM": (4, 0),
        "ASSIGN_VARIABLE SPACE_TO_BATCH_ND SELECT_V2 RELU6": (0, 8),
        "AVERAGE_POOL_2D MAX_POOL_2D": (40, 32),
        "BATCH_MATMUL DIV LEAKY_RELU MIRROR_PAD": (4, 32),
        "CALL_ONCE L2_NORMALIZATION": (4, 8),
        "CAST GATHER PACK UNPACK": (8, 0),
        "CONCATENATION": (8, 80),
        "CONV_2D DEPTHWISE_CONV_2D": (28, 80),
        "DEPTH_TO_SPACE SPACE_TO_DEPTH RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": (4, 0),
        "ELU": (0, 256),
        "EMBEDDING_LOOKUP LOGISTIC TANH": (0, 16),
        "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL": (0, 32),
        "FULLY_CONNECTED": (32, 72),
        "HARD_SWISH QUANTIZE DEQUANTIZE": (0, 32),
        "IF WHILE": (8, 8),
        "L2_POOL_2D": (40, 0),
        "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL MUL": (4, 44),
        "PAD PADV2": (0, 56),
        "RESHAPE SQUEEZE": (36, 0),
        "SOFTMAX": (4, 80),
        "SQUARED_DIFFERENCE": (0, 112),
        "STRIDED_SLICE": (24, 84),
        "SUB": (8, 52),
        "SVDF": (12, 36),
        "TRANSPOSE_CONV": (20, 88),
        "UNIDIRECTIONAL_SEQUENCE_LSTM": (16, 688),
        "VAR_HANDLE": (20, 4),
        "TFLite_Detection_PostProcess": (0, 128),
        "ethos-u": (0, 16),
    }
)
"""The sizes of the parsed options, and of the kernel's record."""

_TABLES: dict[str, Sizes] = by_kind(
    {
        "CONV_2D TRANSPOSE_CONV": _rescaling(0),
        "DEPTHWISE_CONV_2D": _rescaling(3),
        "FULLY_CONNECTED": lambda op: _rescaling(0)(op) * (operand(op, 1).form.scale.size > 1),
        "BATCH_MATMUL": _transposed_copies,
        "SOFTMAX": lambda op: [1026, 1026] * (operand(op, 0).dtype is DType.INT16),
        "ADD_N CUMSUM LOG_SOFTMAX": lambda op: [48] * result(op).form.is_quantized,
        "DEPTH_TO_SPACE SPACE_TO_DEPTH EMBEDDING_LOOKUP GATHER GATHER_ND L2_POOL_2D": lambda op: [
            _shape(result(op))
        ],
    }
)

_SCRATCH: dict[str, Sizes] = by_kind(
    {
        "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED": _unpacked,
        "TRANSPOSE_CONV": lambda op: _sums(op, result(op).dtype.bits // 2),
        "MEAN SUM": lambda op: _sums(op) + _indices(op),
        "REDUCE_MAX REDUCE_MIN REDUCE_ALL": _indices,
        "MIRROR_PAD": lambda op: 2 * [4 * len(result(op).shape)],
        "ADD_N": lambda op: [8 * len(op.inputs)],
        "SVDF": lambda op: [4 * length(operand(op, 0), 0) * length(operand(op, 1), 0), *_sums(op)],
        "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda op: 4 * [nbytes(operand(op, 19))],
        "TFLite_Detection_PostProcess": _detections,
        "ethos-u": lambda op: 2 * [8 * (len(op.inputs) + len(op.outputs))],
    }
)

_LOOKS: dict[str, tuple[tuple[int, ...], int]] = by_kind(
    {
        "CONV_2D DEPTHWISE_CONV_2D MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL": ((2, 2), 2),
        "TRANSPOSE_CONV": ((0, 2, 2), 2),
        "CONCATENATION TANH": ((2,), 1),
        "RESHAPE": ((1, 0), 1),
        "SPLIT SPLIT_V UNPACK": ((), 0),
    }
)
"""How often a kernel looks up its first inputs, and each output, where that is not once."""
