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
    Weights,
)

from ..corrections import bias_absorbs_mean
from .hessian import center, factored

_MOST_PRODUCTS = 1 << 26
"""The most products of a layer's inputs to hold: 256 MB, which factoring copies several times."""
_WIDEST_BLOCK = 2048
_SWEEPS = 2
_BATCH = 64
"""Columns whose errors are passed on together, in one matrix product."""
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
        super().add(_in_blocks(values, _block_size(len(values), values.shape[2])))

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
    hessian = products.total / np.float32(moments.count)
    if (size := hessian.shape[-1]) < (width := moments.mean.shape[-1]):
        why = f"all pairs of its {width:,} inputs would take too much memory"
        notes.append(f"{shared.layer.op} gets GPTQ in blocks of {size:,} inputs: {why}.")
    if bias_absorbs_mean(shared):
        means = _in_blocks(moments.mean[:, None], size)[:, 0]
        center(hessian, means, means)
    return GptqSolver(shared.weights, hessian, moments.count)


class GptqSolver:
    """Rounds one tensor of weights, given the products of its inputs."""

    def __init__(self, weights: Weights, hessian: Array, rows: int) -> None:
        """`hessian` is [groups, inputs, inputs], the mean over `rows` input vectors.

        It may instead hold only blocks along the diagonal, each as a group of its own.
        """
        self._weights, self._hessian = weights, hessian
        self._shape = weights.matrix(weights.tensor.stored()).shape
        # The inputs with the most energy go first, while many are left to compensate.
        self._order = np.argsort(-np.einsum("gii->i", hessian), kind="stable")
        factors = [_factored(group, self._order, rows) for group in hessian]
        self._feedback, self._costs, self._damping = map(np.stack, zip(*factors, strict=True))

    def round(self, form: Form, sweeps: int = 0) -> Array:
        """Returns integers in the shape of the weights, refined by `sweeps` of `_descend`."""
        real = self._weights.tensor.stored()
        scales = np.broadcast_to(form.scale[:, None], form.blocked(real).shape).reshape(real.shape)
        real, scales = self._matrix(real), self._matrix(scales, fill=1)
        integers = np.empty(real.shape, np.int8)
        for part in self._parts(real.shape[1], 1):
            columns, steps = self._columns(real[:, part]), self._columns(scales[:, part])
            rounded, _ = self._by_columns(columns, steps, form.limits)
            for _ in range(sweeps if np.isfinite(self._hessian).all() else 0):
                self._descend(columns, steps, rounded, form.limits)
            integers[:, part, self._order] = rounded.swapaxes(1, 2)
        groups, outputs, width = self._shape
        joined = integers.reshape(groups, -1, *integers.shape[1:]).swapaxes(1, 2)
        return self._weights.from_matrix(joined.reshape(groups, outputs, -1)[..., :width])

    def rescaled(self, form: Form) -> Form:
        """Returns the form with the scales, near the given ones, that leave the least error.

        Every scale rounds differently, and the fewer inputs there are, the more that matters. So
        narrow layers, which are also the cheap ones, try the most scales.
        """
        real, (groups, outputs, width) = self._matrix(self._weights.tensor.stored()), self._shape
        tries = int(np.clip(min(_TRIED_WEIGHTS // real.size, _TRIED_COLUMNS // width), *_TRIES))
        ratios = np.geomspace(*_RATIOS, tries, dtype=np.float32)
        scales = form.scale.reshape(groups, outputs).copy()
        for part in self._parts(outputs, tries):
            tried = scales[:, part, None] * ratios
            columns = np.repeat(self._columns(real[:, part]), tries, axis=2)
            by_block = tried.reshape(groups, 1, -1).repeat(len(real) // groups, 0)
            _, losses = self._by_columns(
                columns, np.broadcast_to(by_block, columns.shape), form.limits
            )
            scales[:, part] *= ratios[self._over_blocks(losses).reshape(tried.shape).argmin(2)]
        return replace(form, scale=scales.ravel())

    def unbiased(self, form: Form, integers: Array) -> Form:
        """Returns the form with scales that give each output the magnitude of the float one.

        Clipping shrinks every layer a little, and unlike noise that adds up from layer to layer.
        """
        real, rounded = map(self._matrix, (self._weights.tensor.stored(), form.decode(integers)))
        directions = real @ self._hessian
        wanted, found = (
            self._over_blocks(np.einsum("goi,goi->go", directions, each)).ravel()
            for each in (real, rounded)
        )
        gains = np.divide(wanted, found, out=np.ones_like(wanted), where=found > 0)
        return replace(form, scale=form.scale * gains.clip(*_GAINS))

    def _matrix(self, values: Array, fill: float = 0) -> Array:
        return _in_blocks(self._weights.matrix(values), self._hessian.shape[-1], fill)

    def _over_blocks(self, values: Array) -> Array:
        return np.asarray(values.reshape(self._shape[0], -1, values.shape[-1]).sum(1))

    def _parts(self, outputs: int, tries: int) -> Iterator[slice]:
        count = max(1, _PART_WEIGHTS // (self._costs.size * tries))
        return (slice(start, start + count) for start in range(0, outputs, count))

    def _columns(self, matrix: Array) -> Array:
        return np.ascontiguousarray(matrix.swapaxes(1, 2)[:, self._order], np.float32)

    def _by_columns(
        self, real: Array, scales: Array, limits: tuple[int, int]
    ) -> tuple[Array, Array]:
        """Returns the integers and each output's loss. Arrays are [groups, inputs, outputs]."""
        feedback, width = self._feedback, real.shape[1]
        errors, targets, integers = np.zeros_like(real), real.copy(), np.empty_like(real)
        for start in range(0, width, _BATCH):
            batch = slice(start, start + _BATCH)
            targets[:, batch] += feedback[:, batch, :start] @ errors[:, :start]
            for j in range(start, min(start + _BATCH, width)):
                targets[:, j] += (feedback[:, j, None, start:j] @ errors[:, start:j])[:, 0]
                integers[:, j] = np.rint(targets[:, j] / scales[:, j]).clip(*limits)
                errors[:, j] = real[:, j] - integers[:, j] * scales[:, j]
        return integers, (self._costs[:, None] @ np.square(targets - integers * scales))[:, 0]

    def _descend(
        self, real: Array, scales: Array, integers: Array, limits: tuple[int, int]
    ) -> None:
        """Coordinate descent: each column in turn gets its best values, given all the others."""
        errors, width = real - integers * scales, real.shape[1]
        for start in range(0, width, _BATCH):
            rows = self._hessian[:, self._order[start : start + _BATCH]][:, :, self._order]
            own = np.arange(rows.shape[1])
            rows[:, own, start + own] += self._damping[:, None]
            rows /= rows[:, own, start + own, None]
            wanted, changes = rows @ errors, np.zeros_like(errors[:, start : start + _BATCH])
            for i, j in enumerate(start + own):
                move = wanted[:, i] - (rows[:, i, None, start:j] @ changes[:, :i])[:, 0]
                best = np.rint(integers[:, j] + move / scales[:, j]).clip(*limits)
                changes[:, i], integers[:, j] = (best - integers[:, j]) * scales[:, j], best
            errors[:, start : start + _BATCH] -= changes


def _in_blocks(rows: Array, size: int, fill: float = 0) -> Array:
    """Splits [groups, rows, width] into [groups * blocks, rows, size], padded with `fill`."""
    groups, count, width = rows.shape
    if width == size:
        return rows
    padded = np.pad(rows, [(0, 0), (0, 0), (0, -width % size)], constant_values=fill)
    return padded.reshape(groups, count, -1, size).swapaxes(1, 2).reshape(-1, count, size)


def _factored(hessian: Array, order: Array, rows: int) -> tuple[Array, Array, float]:
    """Returns UT, the diagonal of D and the damping. Row j of UT weighs the earlier errors."""
    # Factoring the matrix backwards turns the usual lower factor into an upper one.
    if factor := factored(hessian, order[::-1], rows):
        upper = factor.lower[::-1, ::-1]
        feedback = np.ascontiguousarray((upper / upper.diagonal()).T)
        return feedback, upper.diagonal() ** 2, factor.damping * factor.size
    # Dead inputs say nothing about rounding, so each weight goes to its nearest.
    return np.zeros_like(hessian), np.ones_like(hessian[0]), 1.0
