"""Finds float weights that were rounded to integers before the export, from their values alone.

Quantization-aware training leaves each weight a multiple of a step that a block, a channel or the
tensor shares. However the step was chosen, the group's greatest magnitude is a whole number of
steps, and there are few such numbers to try.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from ptq.analysis.prequantized import Prequantized, PrequantizedBuffer, prequantized_of
from ptq.graph import Array, Buffer, DType, Model, Tensor
from ptq.ops.precision import unconverted
from ptq.ops.table import Role
from ptq.ops.weights import weights_of

_BLOCKS = (256, 128, 64, 32, 16)
_LEAST_GROUP, _LEAST_CHANNELS = 8, 8
"""Fewer values can lie on a grid by chance."""
_RELATIVE_ERROR, _GREATEST_ERROR, _LEAST_ERROR = 2.0**-7, 1 / 8, 2.0**-14
"""How far a value may be from its multiple, in steps: checkpoints are often saved in bfloat16."""
_LEAST_STEP, _LEAST_BLOCK_STEP = 2.0**-60, 2.0**-14
"""For groups of zeros. The second is the least normal float16."""
_PIECE_BYTES = 1 << 18


def mark_grids(model: Model) -> bool:
    """Marks the weights that lie on a grid as prequantized. Returns whether there are any."""
    stored: dict[Buffer | None, tuple[Tensor, int]] = {}
    for weights in (weights for op in model.operators for weights in weights_of(op)):
        source, channels = unconverted(weights.tensor), weights.channels
        is_float = source.dtype in (DType.FLOAT32, DType.FLOAT16) and not source.sparsity
        is_large = channels >= _LEAST_CHANNELS and source.size >= _LEAST_GROUP * channels
        is_known = prequantized_of(weights.tensor) or weights.role is Role.OPERAND
        if is_float and is_large and not is_known and source.shape == weights.tensor.shape:
            stored.setdefault(source.buffer, (source, weights.axis))
    marked: dict[Buffer | None, Buffer] = {}
    with np.errstate(all="ignore"):
        for tensor, axis in _suspects(list(stored.values())):
            if tensor.buffer and (grid := _grid(tensor, axis)):
                marked[tensor.buffer] = PrequantizedBuffer(tensor.buffer, grid)
    for tensor in model.tensors if marked else ():
        tensor.buffer = marked.get(tensor.buffer, tensor.buffer)
    return bool(marked)


def _suspects(weights: list[tuple[Tensor, int]]) -> list[tuple[Tensor, int]]:
    """Those in which a few neighbouring values lie on a grid. Ordinary weights cost no more."""
    samples = np.zeros((min(_BLOCKS), len(weights)), np.float32)
    for column, (tensor, axis) in enumerate(weights):
        values = tensor.stored()[(slice(None),) * axis + (tensor.shape[axis] // 2,)]
        first = values.flat[: len(samples)]
        samples[: len(first), column] = first
    fits = ~np.isnan(_steps(samples, DType.INT8))
    fits |= ~np.isnan(_steps(samples, DType.INT4))
    return [each for each, is_suspect in zip(weights, fits, strict=True) if is_suspect]


def _grid(tensor: Tensor, axis: int) -> Prequantized | None:
    """The grid with the fewest bits, and among those with the fewest steps."""
    width = tensor.shape[-1] if len(tensor.shape) == 2 and axis == 0 else 0
    blocks = [size for size in _BLOCKS if size < width and width % size == 0]
    for dtype in (DType.INT2, DType.INT4, DType.INT8):
        # No kernel reads blocks of int8.
        for block in (None, *(blocks if dtype.bits < 8 else ())):
            if grid := _fitted(tensor, axis, block, dtype):
                low, high = grid.bounds()
                # Values of one sign are rather a mask, a selection or an average.
                return (_shared(tensor, dtype) or grid) if low < 0 < high else None
    return None


def _fitted(tensor: Tensor, axis: int, block: int | None, dtype: DType) -> Prequantized | None:
    """The grid with a step for each block, or else for each channel, if there is one."""
    parts, low, high = [], 0, 0
    for groups in _groups(tensor, axis, block):
        if np.isnan(steps := _steps(groups, dtype)).any():
            return None
        least, greatest = _bounds(groups, steps)
        low, high = min(low, least), max(high, greatest)
        if block and dtype is DType.INT4 and greatest > dtype.limits[1]:
            steps = _refitted(groups, steps, dtype)
        parts.append(np.maximum(steps, _LEAST_BLOCK_STEP).astype(np.float16) if block else steps)
    run = block or prod(tensor.shape[axis + 1 :])
    return Prequantized(np.concatenate(parts), run, lambda: (low, high), in_blocks=bool(block))


def _shared(tensor: Tensor, dtype: DType) -> Prequantized | None:
    """The grid with one step for the whole tensor, if there is one."""
    distinct = np.zeros(1, np.float32)
    for piece in tensor.pieces(lambda values, _: values.ravel(), _PIECE_BYTES):
        if (distinct := np.union1d(distinct, piece.work())).size > 2**dtype.bits:
            return None
    if np.isnan(step := _steps(distinct[:, None], dtype)).any():
        return None
    bounds = _bounds(distinct[:, None], step)
    return Prequantized(step, 1, lambda: bounds)


def _groups(tensor: Tensor, axis: int, block: int | None) -> Iterator[Array]:
    """Yields the values in pieces, with a column for each block or channel."""

    def columns(values: Array, _: slice) -> Array:
        return np.ascontiguousarray(values.reshape(-1, block or values[0].size).T, np.float32)

    if axis:
        yield columns(np.moveaxis(tensor.stored(), axis, 0), slice(None))
    else:
        yield from (piece.work() for piece in tensor.pieces(columns, _PIECE_BYTES))


def _steps(groups: Array, dtype: DType) -> Array:
    """For each column, a step of which all its values are multiples in that type, or NaN."""
    peaks = np.maximum(np.abs(groups).max(0), _LEAST_STEP)
    steps, left = np.full_like(peaks, np.nan), np.arange(len(peaks))
    # A lesser count divides one of these. The likeliest come first, but `most + 1`, which only
    # negative values can have, waits for its divisor.
    most = dtype.limits[1]
    half = (most + 1) // 2
    for count in dict.fromkeys([most, half, most + 1, *range(most - 1, half, -1)]):
        fit = left
        for values in (groups[:_LEAST_GROUP], groups[_LEAST_GROUP:]):
            if fit.size:
                fit = fit[_are_whole(values.take(fit, 1) * (count / peaks[fit]))]
        steps[fit] = peaks[fit] / count
        if not (left := left[np.isnan(steps[left])]).size:
            break
    return np.asarray(steps)


def _refitted(groups: Array, steps: Array, dtype: DType) -> Array:
    """The steps with the least squared error, once the multiples are clipped to the type."""
    multiples = np.rint(groups / steps)
    clipped = multiples.clip(*dtype.limits)
    best = (groups * clipped).sum(0) / np.square(clipped).sum(0)
    return np.asarray(np.where((clipped < multiples).any(0), best, steps))


def _are_whole(multiples: Array) -> Array:
    """Whether each column holds only whole numbers."""
    allowed = (np.abs(multiples) * _RELATIVE_ERROR).clip(_LEAST_ERROR, _GREATEST_ERROR)
    return np.asarray((np.abs(multiples - np.rint(multiples)) <= allowed).all(0))


def _bounds(groups: Array, steps: Array) -> tuple[int, int]:
    return round((groups.min(0) / steps).min()), round((groups.max(0) / steps).max())
