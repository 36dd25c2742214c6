"""Constants that a file has rounded already, and the forms that hold them without a second loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import floor, inf, prod
from typing import NamedTuple

import numpy as np

from ptq.graph import Array, DType, Form, Operator, Tensor
from ptq.graph.buffers import Computed, Piece
from ptq.ops.precision import Granularity, Precision
from ptq.ops.weights import Weights


class Levels(NamedTuple):
    """The multiples of a step to which an operator rounds."""

    step: float
    least: int
    greatest: int

    @classmethod
    def of_form(cls, form: Form) -> Levels:
        return cls(form.step, *(limit - form.zero for limit in form.dtype.limits))

    @classmethod
    def of_fake_quant(cls, op: Operator) -> Levels | None:
        """The runtime shifts the range, in float32, until 0 is a level. None if it is no range."""
        if op.kind != "FAKE_QUANT" or [t.is_float for t in op.operands + op.outputs] != [True] * 2:
            return None
        bits, first = op.option("num_bits", 0), int(op.option("narrow_range", False))
        if len(op.outputs) != 1 or not 2 <= bits <= 16:
            return None
        low, high, last = np.float32(op.option("min")), np.float32(op.option("max")), 2**bits - 1
        with np.errstate(all="ignore"):
            if not 0 < (step := (high - low) / (last - first)) < inf:
                return None
            zero = floor(float(np.clip(first - low / step, first, last)) + 0.5)
        return cls(float(step), first - zero, last - zero)

    def multiples(self, real: Array) -> Array:
        return np.asarray(np.floor(real / self.step + 0.5).clip(self.least, self.greatest))

    def form(self) -> Form:
        """It saturates at the least level if it can. int16 takes the finest steps that reach."""
        if self.greatest - self.least < 256:
            is_centred = (self.least, self.greatest) == (-127, 127)
            return Form.per_tensor(DType.INT8, self.step, 0 if is_centred else -128 - self.least)
        reach = max(-self.least / 32768, self.greatest / 32767)
        return Form.per_tensor(DType.INT16, self.step * reach)


@dataclass(frozen=True, eq=False)
class Grid:
    """Each value of a constant is a whole multiple of one of these steps."""

    steps: Array
    run: int
    """The steps take turns, each for so many consecutive values."""
    bounds: Callable[[], tuple[int, int]]
    """The least and the greatest multiple."""
    dtype: DType | None = None
    """Set if a hybrid kernel computed with these integers. They then keep their type."""
    in_blocks: bool = False

    @classmethod
    def of_integers(cls, tensor: Tensor) -> Grid | None:
        form = tensor.form
        if not form.is_quantized or tensor.sparsity or not tensor.size or not form.scale.min() > 0:
            return None

        def multiples() -> Array:
            values = form.blocked(tensor.stored())
            return np.asarray([values.min((0, 2)), values.max((0, 2))] - form.zero_point)

        run = form.block_size or prod(tensor.shape[(form.axis or 0) + 1 :])
        return cls(form.scale, run, _extremes(multiples), in_blocks=bool(form.block_size))

    @classmethod
    def of_levels(cls, levels: Levels, real: Callable[[], Array]) -> Grid:
        return cls(
            np.array([levels.step], np.float32), 1, _extremes(lambda: levels.multiples(real()))
        )

    def axis_in(self, shape: Sequence[int]) -> int | None:
        """The axis that has a step for each index."""
        layout = self.steps.size, self.run
        return next((a for a, n in enumerate(shape) if (n, prod(shape[a + 1 :])) == layout), None)

    def transposed(self, shape: Sequence[int], axes: Sequence[int]) -> Grid | None:
        if self.steps.size == 1:
            return self
        if (axis := self.axis_in(shape)) is None:
            return None
        return replace(self, run=prod(shape[later] for later in axes[axes.index(axis) + 1 :]))

    @property
    def granularity(self) -> Granularity:
        if self.in_blocks:
            return self.run
        return "tensor" if self.steps.size == 1 else "channel"

    def data_form(self) -> Form | None:
        """For a kernel that reads the constant as data, which may have a zero point."""
        if self.steps.size > 1:
            return None
        least, greatest = self.bounds()
        if least >= -128 and greatest < 128:
            return Form.per_tensor(DType.INT8, self.steps.item())
        levels = Levels(self.steps.item(), min(least, 0), max(greatest, 0))
        return levels.form() if levels.greatest - levels.least < 256 else None


class OnGrid(Computed):
    """The floats of a folded constant. A pass that changes them makes a buffer without a grid."""

    __slots__ = ("grid",)

    def __init__(self, size: int, real: Callable[[], Array], grid: Grid) -> None:
        pieces = [Piece(0, lambda: DType.FLOAT32.pack(real()))]
        super().__init__(DType.FLOAT32.nbytes(size), pieces.copy)
        self.grid = grid


def grid_of(tensor: Tensor) -> Grid | None:
    return tensor.buffer.grid if isinstance(tensor.buffer, OnGrid) else None


def kept_form(weights: Weights, precision: Precision) -> Form | None:
    """The form of that precision in which the weights keep their integers, if there is one."""
    grid, (_, dtype, granularity, _) = grid_of(weights.tensor), precision
    if grid is None or dtype is None or granularity is None:
        return None
    own, is_int8 = grid.granularity, dtype is DType.INT8
    if isinstance(granularity, int) or isinstance(own, int):
        form = Form(dtype, grid.steps, block_size=grid.run) if own == granularity else None
    elif own == "tensor" and (granularity == "tensor" or weights.channels == 1):
        form = Form(dtype, grid.steps)
    elif granularity == "channel" and (
        own == "tensor" or grid.axis_in(weights.tensor.shape) == weights.axis
    ):
        form = Form(dtype, np.resize(grid.steps, weights.channels), axis=weights.axis)
    else:
        form = None
    # Training leaves a few weights at 128 steps, which int8 kernels cannot take. They lose one.
    least, greatest = dtype.limits
    if form is None or not least <= grid.bounds()[0] <= grid.bounds()[1] <= greatest + is_int8:
        return None
    return replace(form, narrow_range=is_int8)


def keeps_integers(weights: Sequence[Weights], precision: Precision) -> bool:
    return bool(weights) and all(kept_form(each, precision) for each in weights)


def as_rounded(asked: Precision, weights: Sequence[Weights]) -> Precision:
    """What a rule means for weights that are rounded already: their own scales, where they fit."""
    grid = grid_of(weights[0].tensor) if weights and asked.granularity else None
    # Only dynamic kernels read blocks. For any other, the rule's type rounds them best.
    if grid is None or grid.in_blocks:
        return asked
    own = asked._replace(granularity=grid.granularity)
    if grid.dtype:
        return own._replace(weights=grid.dtype)
    # Dynamic kernels are better with a scale for each channel, even if those are all the same.
    is_free = asked.granularity != "tensor" and not (
        asked.mode == "dynamic" and keeps_integers(weights, asked)
    )
    return own if is_free and keeps_integers(weights, own) else asked


def _extremes(multiples: Callable[[], Array]) -> Callable[[], tuple[int, int]]:
    @cache
    def found() -> tuple[int, int]:
        values = np.nan_to_num(multiples())
        return int(values.min()), int(values.max())

    return found
