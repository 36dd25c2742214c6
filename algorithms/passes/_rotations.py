"""Orthogonal matrices, and the edits that multiply rows by them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from math import prod

import numpy as np

from ptq.plugin import Array, Editor, Model, Operator, Options, Tensor, Weights, spec_of

from ._equivariant import value_of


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


class Edits:
    """The same change to a shared constant gives a constant that is shared again."""

    def __init__(self, model: Model) -> None:
        editors = list(map(Editor, model.subgraphs))
        self._editors = {op: editor for editor in editors for op in editor.graph.operators}
        self._made: dict[Hashable, Tensor] = {}
        self.rotation = cache(rotation)
        self.products: list[Operator] = []
        """The matrix products that were added."""

    def set(self, op: Operator, position: int, values: Array) -> None:
        """For small constants, which are told apart by their values."""
        old = op.input(position)
        name = old.name if old else f"{op.name}_bias"
        op.inputs += [None] * (position + 1 - len(op.inputs))
        tensor = self._constant(name, (values.shape, values.tobytes()), lambda: values)
        self._editors[op].set_input(op, position, tensor)

    def change(self, weights: Weights, key: Hashable, how: Callable[[Array], Array]) -> None:
        """`how` takes and gives [outputs, inputs], and `key` stands for it."""
        op, old = weights.op, weights.op.operands[weights.position]

        def changed() -> Array:
            return weights.from_matrix(how(weights.matrix(old.stored())[0])[None])

        tensor = self._constant(old.name, (old.buffer, old.shape, weights.axis, key), changed)
        self._editors[op].set_input(op, weights.position, tensor)

    def change_bias(self, op: Operator, how: Callable[[Array], Array]) -> None:
        position = spec_of(op).bias
        assert position is not None
        old = op.input(position)
        values = old.stored() if old else np.zeros(op.outputs[0].shape[-1], np.float32)
        self.set(op, position, how(values))

    def rotate_constant(self, op: Operator, position: int) -> None:
        values = value_of(op.operands[position])
        assert values is not None
        self.set(op, position, values @ self.rotation(values.shape[-1]))

    def multiply_after(self, op: Operator, matrix: Array) -> None:
        """At run time, its output becomes that times the matrix."""
        result, editor = op.outputs[0], self._editors[op]
        editor.set_output(op, 0, source := result.like(f"{result.name}_rotated", result.form))
        editor.insert_after(op, *self._product(source, result, matrix))

    def multiply_before(self, ops: list[Operator], source: Tensor, matrix: Array) -> None:
        """At run time, they read a tensor times the matrix. A small one acts on blocks."""
        result, editor = source.like(f"{source.name}_rotated", source.form), self._editors[ops[0]]
        first = min(ops, key=editor.graph.operators.index)
        editor.insert_before(first, *self._product(source, result, matrix))
        for op in ops:
            while source in op.inputs:
                editor.set_input(op, op.inputs.index(source), result)

    def _product(self, source: Tensor, result: Tensor, matrix: Array) -> list[Operator]:
        weights = self._constant(f"{result.name}_matrix", matrix.tobytes(), lambda: matrix.T)
        before, after = [], []
        if len(matrix) < source.shape[-1]:
            shape = prod(source.shape) // len(matrix), len(matrix)
            free = (-1, len(matrix)) if -1 in source.open_shape else None
            rows, mixed = (Tensor(f"{result.name}_{n}", shape, shape_signature=free) for n in "01")
            before, after = [_reshape(source, rows)], [_reshape(mixed, result)]
            source, result = rows, mixed
        keeps = len(source.shape) != 2
        options = Options("FullyConnectedOptions", keep_num_dims=keeps)
        # Version 6 is the first that does without a bias.
        self.products.append(
            Operator("FULLY_CONNECTED", [source, weights, None], [result], options, 6)
        )
        return [*before, self.products[-1], *after]

    def _constant(self, name: str, key: Hashable, make: Callable[[], Array]) -> Tensor:
        if key not in self._made:
            self._made[key] = Tensor.constant(name, np.ascontiguousarray(make(), np.float32))
        return self._made[key].like(name, self._made[key].form, self._made[key].buffer)


def _reshape(source: Tensor, result: Tensor) -> Operator:
    shape = Tensor.constant(f"{result.name}_shape", np.array(result.open_shape, np.int32))
    return Operator("RESHAPE", [source, shape], [result])
