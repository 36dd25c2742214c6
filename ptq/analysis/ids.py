"""Finds the floats that hold ids, indices or counts, which rounding would change."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ptq.analysis.aliases import Aliases
from ptq.analysis.bounds import (
    EVERYTHING,
    ROUNDERS,
    Domain,
    activations_of,
    bounds,
    is_plain_integer,
    only_moves,
    value_inputs,
)
from ptq.graph import DType, Operator, Tensor
from ptq.ops import Scale, spec_of

DETECTION = "TFLite_Detection_PostProcess"
"""A custom operator that gives boxes, classes, scores and their count, all as floats."""
GIVE_WHOLE_NUMBERS = (*ROUNDERS, "FLOOR_DIV", "FLOOR_MOD")
_SUMS = ("ADD", "SUB", "ADD_N", "SUM", "CUMSUM")
_KEEP_WHOLE = (*_SUMS, "MUL", "CAST", "FLOOR_MOD", "NEG", "ABS", "RELU")
_INDEX_TYPES = {DType.INT32, DType.INT64}


class Ids:
    """Where a model keeps ids in floats."""

    def __init__(self, aliases: Aliases) -> None:
        self._aliases, self._model = aliases, aliases.model

    @cached_property
    def whole(self) -> set[Tensor]:
        """The computed floats that can only hold whole numbers."""
        return whole_numbers(self._model.operators)

    @cached_property
    def inputs(self) -> list[Tensor]:
        """The float inputs whose values are only moved or rounded before they become integers."""
        cast = [
            op.operands[0]
            for op in self._model.operators
            if op.kind == "CAST" and op.outputs[0].dtype in _INDEX_TYPES
        ]
        rounded = [
            tensor.producer.operands[0]
            for tensor in self._aliases.sources(cast)
            if tensor.producer and tensor.producer.kind == "ROUND"
        ]
        inputs = {tensor for entry in self._model.entries for tensor in entry.inputs.values()}
        return [t for t in self._aliases.sources(cast + rounded) if t in inputs and t.is_float]

    @property
    def states(self) -> list[list[Tensor]]:
        """The groups of `Aliases.states` that hold ids."""
        groups = self._aliases.states if self.whole or self.inputs else []
        return [group for group in groups if any(map(self.are_in, group))]

    def are_in(self, tensor: Tensor) -> bool:
        """Whether it holds ids, alone or beside other values. Beside others, flags do not count."""
        if tensor in self.whole:
            return True
        if not (self.whole or self.inputs):
            return False
        return any(
            source in self.inputs or (source in self.whole and self._bounds[source] != (0, 1))
            for source in self._aliases.sources([tensor])
        )

    def bounds_of(self, tensor: Tensor) -> Domain:
        """The least and the greatest id, if the tensor holds nothing else."""
        return self._bounds.get(tensor, EVERYTHING) if tensor in self.whole else EVERYTHING

    def before_outputs(self) -> list[Operator]:
        """The operators that move ids to an output, or compute with them on the way."""
        outputs = (tensor for entry in self._model.entries for tensor in entry.outputs.values())
        return self._aliases.producers(
            filter(self.are_in, outputs),
            lambda op: filter(self.whole.__contains__, value_inputs(op)),
            self.are_in,
        )

    @cached_property
    def _bounds(self) -> dict[Tensor, Domain]:
        return bounds(self._model.operators)


def whole_numbers(operators: Iterable[Operator]) -> set[Tensor]:
    """The computed floats that can only hold whole numbers."""
    found: set[Tensor] = set()

    def is_whole(tensor: Tensor) -> bool:
        if tensor.is_constant:
            return tensor.sparsity is None and bool((np.rint(v := tensor.real()) == v).all())
        return tensor in found or is_plain_integer(tensor)

    for op in operators:
        if op.custom_code == DETECTION:
            found.update(op.outputs[1::2])
        elif op.kind in (*ROUNDERS, "FLOOR_DIV"):
            found.update(op.outputs)
        elif found or op.kind == "CAST":
            values = sorted(value_inputs(op), key=lambda tensor: tensor.is_constant)
            keeps = op.kind in _KEEP_WHOLE or only_moves(op)
            if keeps and values and not values[0].is_constant and all(map(is_whole, values)):
                found.update(op.outputs)
    return {tensor for tensor in found if tensor.is_float and not tensor.is_constant}


def index_arithmetic(operators: Iterable[Operator]) -> list[Operator]:
    """The operators that move or compute with rounded floats alone, with any constants."""
    indices: set[Tensor] = set()
    found = []
    for op in operators:
        inputs, types = activations_of(op), {tensor.dtype for tensor in op.operands}
        is_plain = op.kind in ("ADD", "SUB", "MUL", "DIV") or spec_of(op).scale is Scale.SAME
        if op.kind in GIVE_WHOLE_NUMBERS or (op.kind == "CAST" and types <= _INDEX_TYPES):
            indices.update(op.outputs)
        elif is_plain and inputs and indices.issuperset(inputs):
            indices.update(op.outputs)
            found.append(op)
    return found
