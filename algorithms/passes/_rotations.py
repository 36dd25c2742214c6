"""Orthogonal matrices, and the edits that multiply rows by them."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from ptq.plugin import Array, Model, Operator, Options, Tensor, Weights, spec_of

from ._edits import Edits
from ._equivariant import value_of

_WITHOUT_BIAS = 6
"""The first version of FULLY_CONNECTED that needs none."""


def rotation(width: int) -> Array:
    """Spreads each channel over all others, at any width, and maps the row of ones to itself."""
    angles = 2 * np.pi / width * (np.outer(np.arange(width), np.arange(width)) % width)
    hartley = _signs(width) * (np.cos(angles) + np.sin(angles)) / np.sqrt(width)
    mirror = hartley.sum(0) - 1
    reflected = hartley - np.outer(hartley @ mirror, mirror * (2 / (mirror @ mirror)))
    return np.asarray(reflected, np.float32)


def hadamard(size: int) -> Array:
    from scipy.linalg import hadamard as sylvester

    return np.asarray(_signs(size) * sylvester(size) / np.sqrt(size), np.float32)


def _signs(count: int) -> Array:
    return np.where(np.random.default_rng(0).random((count, 1)) < 0.5, -1, 1)


class Rotations(Edits):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.products: list[Operator] = []
        """The matrix products that were added."""

    def change_matrix(self, weights: Weights, key: Hashable, how: Callable[[Array], Array]) -> None:
        """`how` takes and gives [outputs, inputs]."""

        def changed(values: Array) -> Array:
            return weights.from_matrix(how(weights.matrix(values)[0])[None])

        self.change(weights.op, weights.position, (weights.axis, key), changed)

    def rotate_constant(self, op: Operator, position: int | None, matrix: Array) -> None:
        if position is not None and (tensor := op.input(position)):
            values = value_of(tensor)
            assert values is not None
            self.set(op, position, values @ matrix)

    def add_to_bias(self, op: Operator, values: Array) -> None:
        position = spec_of(op).bias
        assert position is not None
        self.set(op, position, values + (old.stored() if (old := op.input(position)) else 0))

    def multiply_after(self, op: Operator, matrix: Array) -> None:
        """At run time, its output becomes that times the matrix."""
        result = op.outputs[0]
        source = result.like(f"{result.name}_rotated", result.form)
        self.insert_after(op, self._product(source, result, matrix))

    def multiply_before(self, readers: list[Operator], source: Tensor, matrix: Array) -> None:
        """At run time, they read a tensor times the matrix. A small one acts on blocks."""
        result, size = source.like(f"{source.name}_rotated", source.form), len(matrix)
        if size == source.shape[-1]:
            self.insert_before(readers, self._product(source, result, matrix))
            return
        shape, free = (source.size // size, size), (-1, size) if -1 in source.open_shape else None
        rows = Tensor(f"{source.name}_blocks", shape, shape_signature=free)
        mixed = rows.like(f"{result.name}_blocks", rows.form)
        product = self._product(rows, mixed, matrix)
        self.insert_before(readers, _reshape(source, rows), product, _reshape(mixed, result))

    def _product(self, source: Tensor, result: Tensor, matrix: Array) -> Operator:
        weights = self.constant(f"{result.name}_matrix", matrix.tobytes(), lambda: matrix.T)
        options = Options("FullyConnectedOptions", keep_num_dims=len(source.shape) != 2)
        op = Operator("FULLY_CONNECTED", [source, weights, None], [result], options, _WITHOUT_BIAS)
        self.products.append(op)
        return op


def _reshape(source: Tensor, result: Tensor) -> Operator:
    shape = Tensor.constant(f"{result.name}_shape", np.array(result.open_shape, np.int32))
    return Operator("RESHAPE", [source, shape], [result])
