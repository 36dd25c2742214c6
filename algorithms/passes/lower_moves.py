"""Slices, reversals, gathers and transpositions that the target does not take as they are."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import prod

from ptq.plugin import Operator, PassContext, reduced_axes, sliced_ranges

from ._shapes import Moves, ShapeLowering, divided


class LowerMoves(ShapeLowering):
    kinds = ("STRIDED_SLICE", "REVERSE_V2", "GATHER", "TRANSPOSE")
    note = "lower_moves: rewrote {}, since the target limits how values can be moved."

    def ways(self, op: Operator, context: PassContext) -> Iterator[Moves]:
        x, *parameters = op.operands
        if not x.shape or x.is_constant or not all(each.is_constant for each in parameters):
            return
        if op.kind == "TRANSPOSE":
            yield from _transpositions(op, parameters[0].stored().tolist())
        elif kept := _kept(op):
            yield from (_as_slices(op, kept, reverses) for reverses in (True, False))


def _kept(op: Operator) -> dict[int, Sequence[int]]:
    """By axis, the indices that the result is made of."""
    shape = op.operands[0].shape
    if op.kind == "STRIDED_SLICE":
        return dict(enumerate(sliced_ranges(op)))
    if op.kind == "REVERSE_V2":
        return {axis: range(shape[axis])[::-1] for axis in reduced_axes(op)}
    axis, indices = op.option("axis", 0) % len(shape), op.operands[1].stored().ravel().tolist()
    is_plain = not op.option("batch_dims") and all(0 <= index < shape[axis] for index in indices)
    return {axis: indices} if is_plain else {}


def _as_slices(op: Operator, kept: dict[int, Sequence[int]], reverses: bool) -> Moves:
    """Without `reverses`, going backwards takes a slice for each index."""
    new, x = Moves(op), op.operands[0]
    for axis, indices in kept.items():
        if reverses and isinstance(indices, range) and indices.step < 0 and len(indices) > 1:
            x = new.taken(x, axis, indices[::-1])
            x = new.on("REVERSE_V2", x, new.ints([axis]), shape=x.shape)
        else:
            x = new.taken(x, axis, indices)
    return new.finish(x)


def _transpositions(op: Operator, order: list[int]) -> Iterator[Moves]:
    """Axes that stay neighbours become one. If that is not enough, it moves a part at a time."""
    x = op.operands[0]
    moved = [axis % len(order) for axis in order if x.shape[axis] > 1]
    places = [sorted(moved).index(axis) for axis in moved]
    lengths = [size for size in x.shape if size > 1]
    runs = [[p for _, p in run] for _, run in groupby(enumerate(places), lambda e: e[1] - e[0])]
    shape = [prod(lengths[place] for place in run) for run in sorted(runs)]
    order = [sorted(runs).index(run) for run in runs]
    if len(runs) < 2:
        yield Moves(op).finish(x)
        return
    yield (new := Moves(op)).finish(new.transposed(new.shaped(x, shape), order))
    longest = shape.index(max(shape))
    for spans in divided(shape[longest]):
        merged = (new := Moves(op)).shaped(x, shape)
        parts = [new.transposed(new.sliced(merged, {longest: span}), order) for span in spans]
        yield new.finish(new.joined(parts, order.index(longest)))
