"""MEAN, ARG_MAX and SOFTMAX over axes that the target does not take, or over too many values."""

from collections.abc import Callable, Iterator
from math import prod

from ptq.plugin import (
    DType,
    Operator,
    Options,
    PassContext,
    Precision,
    Status,
    Tensor,
    reduced_axes,
)

from ._shapes import Moves, ShapeLowering, divided

_KEEP_DIMS = Options("ReducerOptions", keep_dims=True)
_INT8 = Precision("static", activations=DType.INT8)


class LowerReductions(ShapeLowering):
    kinds = ("MEAN", "ARG_MAX", "SOFTMAX")
    note = "lower_reductions: rewrote {}, since the target limits axes and their lengths."

    def status(self, op: Operator, context: PassContext) -> Status:
        """ARG_MAX has no int16 kernel anywhere, so it ends in int8 if it is to be static."""
        if op.kind == "ARG_MAX" and context.asked(op).activations is DType.INT16:
            is_float = context.target.check(op, Precision("float")).runs
            return Status.FAST if is_float else context.target.check(op, _INT8).status
        return context.status(op)

    way_status = status

    def ways(self, op: Operator, context: PassContext) -> Iterator[Moves]:
        if op.kind == "SOFTMAX":
            yield from _softmax_in_parts(op)
        elif op.kind == "MEAN" and (axes := reduced_axes(op)):
            yield from _means(op, axes)
        elif op.kind == "ARG_MAX" and len(axes := reduced_axes(op)) == 1:
            yield from _arg_maxes(op, axes[0], lambda new: self.status(new, context) is Status.FAST)


def _means(op: Operator, axes: list[int]) -> Iterator[Moves]:
    x = op.operands[0]
    count = prod(x.shape[axis] for axis in axes)
    if prod(x.shape[axes[0] : axes[-1] + 1]) == count:
        rows = (new := Moves(op)).around(x, axes[0], axes[-1])
        shape = (rows.shape[0], 1, rows.shape[2])
        yield new.finish(new.on("MEAN", rows, new.ints([1]), shape=shape, options=_KEEP_DIMS))
    # A sum has a scale of its own, so dividing it loses nothing.
    total = (new := Moves(op)).add("SUM", *op.inputs, options=op.options)
    new.binary("MUL", total, new.constant([1 / count]))
    yield new


def _softmax_in_parts(op: Operator) -> Iterator[Moves]:
    x = op.operands[0]
    for spans in divided(prod(x.shape[:-1])) if x.shape else ():
        rows = (new := Moves(op)).shaped(x, (spans[-1].stop, x.shape[-1]))
        parts = [new.sliced(rows, {0: span}) for span in spans]
        parts = [new.on(op.kind, part, shape=part.shape, options=op.options) for part in parts]
        yield new.finish(new.joined(parts, 0))


def _arg_maxes(op: Operator, axis: int, runs: Callable[[Operator], bool]) -> Iterator[Moves]:
    """With the axis last. The result has its final shape at once, or else is a flat list."""
    x, y = op.operands[0], op.outputs[0]
    for leading in (y.shape, (y.size,)):
        new, rows = Moves(op), x
        if prod(x.shape[axis + 1 :]) > 1:
            rows = new.transposed(new.around(x, axis), (0, 2, 1))
        rows = new.shaped(rows, (*leading, x.shape[axis]))
        # Halving cannot help where even a pair of values is refused.
        pair, trial = Tensor(x.name, (*leading, 2)), Moves(op)
        if _arg_max(trial, pair) and runs(trial.ops[0]):
            yield new.finish(_by_halves(new, rows, runs))


def _arg_max(new: Moves, rows: Tensor) -> Tensor:
    axis, shape = new.ints(len(rows.shape) - 1), rows.shape[:-1]
    result = new.on("ARG_MAX", rows, axis, shape=shape, options=new.old.options)
    result.form = new.old.outputs[0].form
    return result


def _by_halves(new: Moves, rows: Tensor, runs: Callable[[Operator], bool]) -> Tensor:
    """The index in the half with the greater maximum. The first half wins a tie, as it must."""
    *leading, length = rows.shape
    if _arg_max(trial := Moves(new.old), rows) and (length <= 2 or runs(trial.ops[0])):
        return _arg_max(new, rows)

    def apply(kind: str, a: Tensor, b: Tensor) -> Tensor:
        return new.on(kind, a, b, shape=leading, options=Options(f"{kind.title()}Options"))

    last, middle = len(leading), length // 2
    halves = [new.sliced(rows, {last: span}) for span in (range(middle), range(middle, length))]
    first, second = (_by_halves(new, half, runs) for half in halves)
    peaks = [
        new.on("REDUCE_MAX", half, new.ints([last]), shape=(*leading, 1), options=_KEEP_DIMS)
        for half in halves
    ]
    is_second = _arg_max(new, new.joined(peaks, last))
    second = apply("ADD", second, new.constant([middle], first.dtype.value))
    return apply("ADD", first, apply("MUL", is_second, apply("SUB", second, first)))
