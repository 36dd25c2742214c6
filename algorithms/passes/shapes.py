"""Passes that work around a target's limits on axes, ranks and lengths.

They are not optional: without them the operator is refused, and no message would name the fix.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from math import prod

import numpy as np

from ptq.plugin import (
    Array,
    DType,
    OpBuilder,
    Operator,
    Options,
    Pass,
    PassContext,
    Precision,
    Status,
    Tensor,
    reduced_axes,
    sliced_ranges,
)

_KEEP_DIMS = Options("ReducerOptions", keep_dims=True)
_INT8 = Precision("static", activations=DType.INT8)
_PART_COUNTS = (2, 4, 8, 16, 32, 64)


class LowerMoves(Pass):
    """Rewrites slices, reversals, gathers and transpositions that the target refuses."""

    keeps_activations = True
    replaces_if = (Status.REFUSED,)
    replaces = ("STRIDED_SLICE", "REVERSE_V2", "GATHER", "GATHER_ND", "TRANSPOSE")
    note = "lower_moves: rewrote {}, since the target limits how values can be moved."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        if not has_fixed_shapes(op):
            return
        x, *parameters = op.operands
        if not x.shape or x.is_constant or not all(each.is_constant for each in parameters):
            return
        if op.kind == "TRANSPOSE":
            yield from _transpositions(op, parameters[0].stored().tolist())
        elif op.kind == "GATHER_ND":
            yield from _flat_takes(op, parameters[0].stored())
        elif kept := _kept_indices(op):
            yield from (_as_slices(op, kept, reverses) for reverses in (True, False))


def _kept_indices(op: Operator) -> dict[int, Sequence[int]]:
    """Returns the indices of the input that make up the output, by axis."""
    shape = op.operands[0].shape
    if op.kind == "STRIDED_SLICE":
        return dict(enumerate(sliced_ranges(op)))
    if op.kind == "REVERSE_V2":
        return {axis: range(shape[axis])[::-1] for axis in reduced_axes(op)}
    axis, indices = op.option("axis", 0) % len(shape), op.operands[1].stored().ravel().tolist()
    is_plain = not op.option("batch_dims") and all(0 <= index < shape[axis] for index in indices)
    return {axis: indices} if is_plain else {}


def _as_slices(op: Operator, kept: dict[int, Sequence[int]], reverses: bool) -> OpBuilder:
    """Takes the indices with slices. Without `reverses`, a reversal takes a slice per index."""
    new, x = OpBuilder(op), op.operands[0]
    for axis, indices in kept.items():
        if reverses and isinstance(indices, range) and indices.step < 0 and len(indices) > 1:
            x = new.take(x, axis, indices[::-1])
            x = new.batched("REVERSE_V2", x, new.ints([axis]), shape=x.shape)
        else:
            x = new.take(x, axis, indices)
    return new.finish(x)


def _flat_takes(op: Operator, indices: Array) -> Iterator[OpBuilder]:
    """Yields GATHER_ND as slices along one axis, into which the indexed ones are merged."""
    new, x, depth = OpBuilder(op), op.operands[0], indices.shape[-1]
    places = indices.reshape(-1, depth)
    if ((places >= 0) & (places < x.shape[:depth])).all() and -1 not in x.open_shape:
        flat = np.ravel(np.ravel_multi_index(tuple(places.T), x.shape[:depth])).tolist()
        rows = new.view(x, (prod(x.shape[:depth]), prod(x.shape[depth:])))
        yield new.finish(new.take(rows, 0, flat))


def _transpositions(op: Operator, order: list[int]) -> Iterator[OpBuilder]:
    """Yields the transposition with neighbouring axes merged, and then that in parts."""
    x = op.operands[0]
    moved = [axis % len(order) for axis in order if x.shape[axis] > 1]
    places = [sorted(moved).index(axis) for axis in moved]
    lengths = [size for size in x.shape if size > 1]
    consecutive = groupby(enumerate(places), lambda pair: pair[1] - pair[0])
    runs = [[place for _, place in run] for _, run in consecutive]
    shape = [prod(lengths[place] for place in run) for run in sorted(runs)]
    order = [sorted(runs).index(run) for run in runs]
    if len(runs) < 2:
        yield OpBuilder(op).finish(x)
        return
    new = OpBuilder(op)
    yield new.finish(new.transpose(new.view(x, shape), order))
    longest = shape.index(max(shape))
    for spans in _partitions(shape[longest]):
        new = OpBuilder(op)
        merged = new.view(x, shape)
        parts = [new.transpose(new.slice(merged, {longest: span}), order) for span in spans]
        yield new.finish(new.concatenate(parts, order.index(longest)))


class LowerReductions(Pass):
    """Rewrites MEAN, ARG_MAX and SOFTMAX whose axes or lengths the target refuses."""

    keeps_activations = True
    replaces_if = (Status.REFUSED,)
    replaces = ("MEAN", "ARG_MAX", "SOFTMAX")
    note = "lower_reductions: rewrote {}, since the target limits axes and their lengths."

    def status(self, op: Operator, context: PassContext) -> Status:
        """Rates an int16 ARG_MAX as float or int8, since no target has an int16 kernel for it."""
        if op.kind == "ARG_MAX" and context.asked(op).activations is DType.INT16:
            is_float = context.target.check(op, Precision("float")).runs
            return Status.FAST if is_float else context.target.check(op, _INT8).status
        return context.status(op)

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        if not has_fixed_shapes(op):
            return
        if op.kind == "SOFTMAX":
            yield from _softmax_in_parts(op)
        elif op.kind == "MEAN" and (axes := reduced_axes(op)):
            yield from _means(op, axes)
        elif op.kind == "ARG_MAX" and len(axes := reduced_axes(op)) == 1:
            yield from _arg_maxes(op, axes[0], lambda new: self.status(new, context) is Status.FAST)


def _means(op: Operator, axes: list[int]) -> Iterator[OpBuilder]:
    x = op.operands[0]
    count = prod(x.shape[axis] for axis in axes)
    if prod(x.shape[axes[0] : axes[-1] + 1]) == count:
        new = OpBuilder(op)
        rows = new.three_axes(x, axes[0], axes[-1])
        shape = (rows.shape[0], 1, rows.shape[2])
        yield new.finish(new.batched("MEAN", rows, new.ints([1]), shape=shape, options=_KEEP_DIMS))
    # A sum has a scale of its own, so dividing it loses nothing.
    new = OpBuilder(op)
    total = new.add("SUM", *op.inputs, options=op.options)
    new.binary("MUL", total, new.constant([1 / count]))
    yield new


def _softmax_in_parts(op: Operator) -> Iterator[OpBuilder]:
    x = op.operands[0]
    for spans in _partitions(prod(x.shape[:-1])) if x.shape else ():
        new = OpBuilder(op)
        rows = new.view(x, (spans[-1].stop, x.shape[-1]))
        parts = [new.slice(rows, {0: span}) for span in spans]
        parts = [new.batched(op.kind, part, shape=part.shape, options=op.options) for part in parts]
        yield new.finish(new.concatenate(parts, 0))


def _arg_maxes(op: Operator, axis: int, runs: Callable[[Operator], bool]) -> Iterator[OpBuilder]:
    """Yields ARG_MAX over the last axis, first in the shape of the old output and then flat."""
    x, y = op.operands[0], op.outputs[0]
    for leading in (y.shape, (y.size,)):
        new, rows = OpBuilder(op), x
        if prod(x.shape[axis + 1 :]) > 1:
            rows = new.transpose(new.three_axes(x, axis), (0, 2, 1))
        rows = new.view(rows, (*leading, x.shape[axis]))
        # Halving cannot help where even a pair of values is refused.
        pair, trial = Tensor(x.name, (*leading, 2)), OpBuilder(op)
        if _arg_max(trial, pair) and runs(trial.ops[0]):
            yield new.finish(_by_halves(new, rows, runs))


def _arg_max(new: OpBuilder, rows: Tensor) -> Tensor:
    axis, shape = new.ints(len(rows.shape) - 1), rows.shape[:-1]
    result = new.batched("ARG_MAX", rows, axis, shape=shape, options=new.old.options)
    result.form = new.old.outputs[0].form
    return result


def _by_halves(new: OpBuilder, rows: Tensor, runs: Callable[[Operator], bool]) -> Tensor:
    """Finds the index by halving long rows. The first half wins if the maxima are equal."""
    *leading, length = rows.shape
    if _arg_max(trial := OpBuilder(new.old), rows) and (length <= 2 or runs(trial.ops[0])):
        return _arg_max(new, rows)

    def apply(kind: str, a: Tensor, b: Tensor) -> Tensor:
        return new.batched(kind, a, b, shape=leading, options=Options(f"{kind.title()}Options"))

    last, middle = len(leading), length // 2
    halves = [new.slice(rows, {last: span}) for span in (range(middle), range(middle, length))]
    first, second = (_by_halves(new, half, runs) for half in halves)
    peaks = [
        new.batched("REDUCE_MAX", half, new.ints([last]), shape=(*leading, 1), options=_KEEP_DIMS)
        for half in halves
    ]
    is_second = _arg_max(new, new.concatenate(peaks, last))
    second = apply("ADD", second, new.constant([middle], first.dtype.value))
    return apply("ADD", first, apply("MUL", is_second, apply("SUB", second, first)))


class SqueezeAsReshape(Pass):
    """Writes SQUEEZE and EXPAND_DIMS as RESHAPE, which more accelerators have."""

    keeps_activations = True
    replaces = ("EXPAND_DIMS", "SQUEEZE")
    note = "squeeze_as_reshape: RESHAPE replaces {}."

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        (x, *axis), [result] = op.operands, op.outputs
        is_known = all(each.is_constant for each in axis) and result.open_shape.count(-1) < 2
        if is_known and 0 < x.size == result.size:
            new = OpBuilder(op)
            new.reshape(x, result.open_shape)
            yield new


def has_fixed_shapes(op: Operator) -> bool:
    """Whether the operands are dense, and every size but the batch is known and not zero."""
    tensors = [tensor for tensor in op.operands + op.outputs if not tensor.is_constant]
    is_fixed = all(min(tensor.open_shape[1:], default=1) > 0 < tensor.size for tensor in tensors)
    return is_fixed and not any(tensor.sparsity for tensor in op.operands)


def _partitions(length: int) -> Iterator[list[range]]:
    """Yields ways to cut an axis into 2, 4, 8 and more parts of about equal length."""
    for count in (n for n in _PART_COUNTS if n <= length):
        yield [range(length * i // count, length * (i + 1) // count) for i in range(count)]
