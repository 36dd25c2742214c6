"""GPTQ (Frantar et al., 2022): each weight's rounding error is made up for by those to come."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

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

from ..bias_correction import takes_the_mean
from ._hessian import centered
from ._solver import Solver, in_blocks

MOST_PRODUCTS = 1 << 26
"""Of pairs of a layer's inputs: 256 MB, of which factoring makes several copies."""
_WIDEST_BLOCK = 2048
_SWEEPS = 2


@dataclass
class BlockProducts(Products):
    """Only blocks along the diagonal, so that errors are made up for within each block."""

    def add(self, values: Array) -> None:
        super().add(in_blocks(values, _block_size(len(values), values.shape[2])))

    @classmethod
    def nbytes(cls, patches: Patches | None) -> int:
        assert patches is not None
        return 6 * patches.groups * patches.width * _block_size(patches.groups, patches.width)


def _block_size(groups: int, width: int) -> int:
    return int(np.clip(MOST_PRODUCTS // (groups * width), 1, min(width, _WIDEST_BLOCK)))


class Gptq(Rounding):
    def requests(self, weights: Weights, layer: Layer) -> Iterator[Request[Measure]]:
        if (data := weights.input) and (patches := weights.patches):
            yield Request(Moments, data, patches)
            if patches.groups * patches.width**2 <= MOST_PRODUCTS:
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
    """With few levels, the best scale for nearest rounding is not the best for GPTQ."""
    return layer.settings.weights.range == "mse" and form.axis is not None and form.dtype.bits < 8


def _solver(shared: SharedWeights) -> Solver | None:
    if Solver not in shared.scratch:
        shared.scratch[Solver] = _new_solver(shared)
    solver: Solver | None = shared.scratch[Solver]
    return solver


def _new_solver(shared: SharedWeights) -> Solver | None:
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
    if takes_the_mean(shared):
        means = in_blocks(moments.mean[:, None], size)[:, 0]
        centered(hessian, means, means)
    return Solver(shared.weights, hessian, moments.count)
