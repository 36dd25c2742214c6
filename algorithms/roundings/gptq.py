"""GPTQ (Frantar et al., 2022): later weights compensate for the rounding errors of earlier ones.

It minimizes the error of the layer's output, (w - q) H (w - q)T, where H is the mean of x xT over
its inputs. With H = U D UT and U unit upper triangular, the best value for column j, given the
columns before it, is w_j + (w - q)[:j] U[:j, j]. So one Cholesky factor is enough, with no inverse.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ptq.plugin import (
    Array,
    Form,
    Layer,
    Measure,
    Moments,
    Patches,
    Products,
    Request,
    Rounding,
    SharedWeights,
    Variation,
    Weights,
)

from ..corrections import bias_absorbs_mean
from .hessian import Hessian, hessian_of, in_blocks

_MOST_PRODUCTS = 1 << 26
"""The most products of a layer's inputs to hold: 256 MB, which factoring copies several times."""
_WIDEST_BLOCK = 2048
_SWEEPS = 2
_BATCH = 16
"""Up to this many columns pass their errors on one by one. Longer runs do so in one product."""
_PANEL = 512
_TILE = 32
"""How many rows are transposed at a time, which keeps them in the CPU's cache."""
_PART_WEIGHTS = 1 << 22
"""How many weights are worked on at a time."""
_RATIOS = (0.85, 1.3)
_GAINS = (0.95, 1.05)
_TRIES = (5, 256)
_TRIED_WEIGHTS = 1 << 23
_TRIED_COLUMNS = 1 << 15


@dataclass
class BlockProducts(Products):
    """Only the blocks along the diagonal of the products, for layers too wide for all of them.

    Saved statistics refer to this class by its module and name, so it cannot move.
    """

    def add(self, values: Array) -> None:
        super().add(in_blocks(values, _block_size(len(values), values.shape[2])))

    @classmethod
    def nbytes(cls, patches: Patches | None) -> int:
        assert patches is not None
        return 6 * patches.groups * patches.width * _block_size(patches.groups, patches.width)


def _block_size(groups: int, width: int) -> int:
    return int(np.clip(_MOST_PRODUCTS // (groups * width), 1, min(width, _WIDEST_BLOCK)))


class Gptq(Rounding):
    def requests(self, weights: Weights, layer: Layer) -> Iterator[Request[Measure]]:
        if (data := weights.input) and (patches := weights.patches):
            yield Request(Moments, data, patches)
            if not layer.is_sequential:  # Older statistics lack it.
                yield Request(Variation, data, patches, is_optional=True)
            if patches.groups * patches.width**2 <= _MOST_PRODUCTS:
                yield Request(Products, data, patches)
            else:  # Saved statistics may hold all products instead.
                yield Request(BlockProducts, data, patches, is_optional=True)

    def rescaled(self, shared: SharedWeights, form: Form) -> Form:
        solver = _solver(shared) if _has_fitted_scales(shared.layer, form) else None
        return solver.rescaled(form) if solver else form

    def round(self, shared: SharedWeights, form: Form) -> tuple[Form, Array | None]:
        if (solver := _solver(shared)) is None:
            return form, None
        integers = solver.round(form, _SWEEPS * shared.layer.settings.weights.sequential)
        if _has_fitted_scales(shared.layer, form):
            form = solver.unbiased(form, integers)
        return form, integers


def _has_fitted_scales(layer: Layer, form: Form) -> bool:
    """Whether GPTQ refits the scales: with few levels, its best ones differ from nearest's."""
    return layer.settings.weights.range == "mse" and form.axis is not None and form.dtype.bits < 8


def _solver(shared: SharedWeights) -> GptqSolver | None:
    if GptqSolver not in shared.scratch:
        shared.scratch[GptqSolver] = _new_solver(shared)
    solver: GptqSolver | None = shared.scratch[GptqSolver]
    return solver


def _new_solver(shared: SharedWeights) -> GptqSolver | None:
    moments, notes = shared.measured(Moments), shared.context.notes
    products = shared.measured(BlockProducts) or shared.measured(Products)
    if moments is None or products is None or not moments.count:
        if not shared.weights.is_lookup:
            why = "the inputs of its weights were not measured"
            notes.append(f"{shared.layer.op} is rounded to the nearest: {why}.")
        return None
    if (size := products.total.shape[-1]) < (width := moments.mean.shape[-1]):
        why = f"all pairs of its {width:,} inputs would take too much memory"
        notes.append(f"{shared.layer.op} gets GPTQ in blocks of {size:,} inputs: {why}.")
    hessian = hessian_of(shared, products, is_centered=bias_absorbs_mean(shared))
    return GptqSolver(shared.weights, hessian)


class GptqSolver:
    """Rounds one tensor of weights, a few outputs at a time.

    It works on columns: arrays of [groups, inputs, outputs], with the Hessian's groups and order.
    """

    def __init__(self, weights: Weights, hessian: Hessian) -> None:
        self._weights, self._hessian = weights, hessian
        self._real = weights.matrix(weights.tensor.stored())

    def round(self, form: Form, sweeps: int = 0) -> Array:
        """Returns integers in the shape of the weights.

        `sweeps` of coordinate descent then give each column its best values, given all the others.
        """
        (groups, _, width), hessian = self._real.shape, self._hessian
        scales, places = self._scales(form), np.argsort(hessian.order)
        integers = np.empty(self._real.shape, np.int8)
        for part in self._parts(1):
            steps = self._columns(scales[:, part].repeat(width // scales.shape[2], 2), fill=1)
            sweep = _Sweep(self._columns(self._real[:, part]), steps, form.limits)
            sweep.greedily(hessian.feedback)
            for _ in range(sweeps):
                sweep.again(hessian.damped)
            rounded = sweep.integers.astype(np.int8)[:, places]
            integers[:, part] = _transposed(
                rounded.reshape(groups, -1, rounded.shape[2])[:, :width]
            )
        return self._weights.from_matrix(integers)

    def rescaled(self, form: Form) -> Form:
        """Returns the form with the scales, near the given ones, that leave the least error.

        Every scale rounds differently, and the fewer inputs there are, the more that matters. So
        narrow layers, which are also the cheap ones, try the most scales.
        """
        (groups, outputs, width), hessian = self._real.shape, self._hessian
        most = min(_TRIED_WEIGHTS // self._real.size, _TRIED_COLUMNS // width)
        tries = int(np.clip(most, *_TRIES))
        ratios = np.geomspace(*_RATIOS, tries, dtype=np.float32)
        scales = form.scale.reshape(groups, outputs).copy()
        for part in self._parts(tries):
            tried = scales[:, part, None] * ratios
            columns = np.repeat(self._columns(self._real[:, part]), tries, axis=2)
            steps = tried.reshape(groups, 1, -1).repeat(len(columns) // groups, 0)
            sweep = _Sweep(columns, np.broadcast_to(steps, columns.shape), form.limits)
            sweep.greedily(hessian.feedback)
            losses = hessian.costs[:, None] @ np.square(sweep.shifts + sweep.errors)
            scales[:, part] *= ratios[self._over_blocks(losses).reshape(tried.shape).argmin(2)]
        return replace(form, scale=scales.ravel())

    def unbiased(self, form: Form, integers: Array) -> Form:
        """Returns the form with scales that give each output the magnitude of the float one.

        Clipping shrinks every layer a little, and unlike noise that adds up from layer to layer.
        """
        integers, hessian = self._weights.matrix(integers), self._hessian
        scales = form.scale.reshape(integers.shape[:2]).copy()
        for part in self._parts(1):
            real, rounded = self._columns(self._real[:, part]), self._columns(integers[:, part])
            directions = hessian.damped @ real - hessian.damping[:, None, None] * real
            wanted, found = (
                self._over_blocks(np.einsum("gio,gio->go", directions, each))
                for each in (real, rounded)
            )
            found *= scales[:, part]
            gains = np.divide(wanted, found, out=np.ones_like(wanted), where=found > 0)
            scales[:, part] *= gains.clip(*_GAINS)
        return replace(form, scale=scales.ravel())

    def _scales(self, form: Form) -> Array:
        """The scales as [groups, outputs, runs], where a run of inputs shares one."""
        weights, shape = self._weights, self._weights.tensor.shape
        if form.block_size is None:
            return np.broadcast_to(form.scale, weights.channels).reshape(*self._real.shape[:2], 1)
        scales = form.scale.reshape(*shape[:-1], -1)
        is_across_outputs = weights.axis == len(shape) - 1
        return weights.matrix(scales.repeat(form.block_size, -1) if is_across_outputs else scales)

    def _over_blocks(self, values: Array) -> Array:
        return np.asarray(values.reshape(len(self._real), -1, values.shape[-1]).sum(1))

    def _parts(self, tries: int) -> Iterator[slice]:
        count = max(1, _PART_WEIGHTS // (self._hessian.costs.size * tries))
        return (slice(start, start + count) for start in range(0, self._real.shape[1], count))

    def _columns(self, matrix: Array, fill: float = 0) -> Array:
        order = self._hessian.order
        columns = _transposed(in_blocks(matrix, len(order), fill)).take(order, 1)
        return columns.astype(np.float32, copy=False)


class _Sweep:
    """Rounds columns in order. Each is first shifted by a weighted sum of the others' errors."""

    def __init__(self, real: Array, scales: Array, limits: tuple[int, int]) -> None:
        self._real, self._scales, self._limits = real, scales, np.array(limits, np.float32)
        self.shifts, self.errors = np.zeros_like(real), np.empty_like(real)
        self.integers = np.empty_like(real)

    def greedily(self, feedback: Array) -> None:
        """Counts the errors of earlier columns only."""
        self._run(feedback, 0, self._real.shape[1])

    def again(self, hessian: Array) -> None:
        """Also counts those that the last sweep left in later columns."""
        for start in range(0, width := self._real.shape[1], _PANEL):
            part, rest = slice(start, start + _PANEL), slice(start + _PANEL, None)
            self.shifts[:, part] = np.triu(hessian[:, part, part], 1) @ self.errors[:, part]
            self.shifts[:, part] += hessian[:, part, rest] @ self.errors[:, rest]
        self._run(hessian, 0, width)

    def _run(self, weights: Array, start: int, stop: int) -> None:
        """Column j is shifted by its row of `weights` times the errors, over its diagonal."""
        shifts, errors, (least, greatest) = self.shifts, self.errors, self._limits
        if stop - start > _BATCH:
            middle = start + -(-(stop - start) // (2 * _BATCH)) * _BATCH
            self._run(weights, start, middle)
            shifts[:, middle:stop] += (
                weights[:, middle:stop, start:middle] @ errors[:, start:middle]
            )
            self._run(weights, middle, stop)
            return
        for j in range(start, stop):
            real, scale, shift = self._real[:, j], self._scales[:, j], shifts[:, j]
            shift += (weights[:, j, None, start:j] @ errors[:, start:j])[:, 0]
            steps = shift / weights[:, j, j, None]
            steps += real
            steps /= scale
            np.minimum(np.maximum(steps, least, out=steps), greatest, out=steps)
            np.subtract(real, np.rint(steps, out=self.integers[:, j]) * scale, out=errors[:, j])


def _transposed(matrices: Array) -> Array:
    groups, count, width = matrices.shape
    result = np.empty((groups, width, count), matrices.dtype)
    for start in range(0, count, _TILE):
        result[:, :, start : start + _TILE] = matrices[:, start : start + _TILE].swapaxes(1, 2)
    return result
