"""Writes powers, roots, divisions and GELU with the few operators that every integer target has."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ptq.plugin import (
    DType,
    Editor,
    Model,
    Operator,
    Options,
    Pass,
    PassContext,
    Precision,
    Rewrite,
    Status,
    Tensor,
    reduced_axes,
)

from ._gelu import ApproximateGelu, FuseGelu
from ._integers import IntegerLowering, needs_integers
from ._lowering import Replacement
from ._probing import REDUCTIONS, scalar
from ._tables import BalanceTables

_NEVER_NEGATIVE = ("ABS", "EXP", "LOGISTIC", "RELU", "RELU6", "RSQRT", "SOFTMAX", "SQRT", "SQUARE")
_KEEPS_SIGN = ("ADD", "DIV", "MEAN", "MUL", "REDUCE_MAX", "RESHAPE", "SUM", "TRANSPOSE")
_TINY = 2.0**-80
"""Keeps the root of 0 from becoming 0 times infinity."""


class LowerArithmetic(Pass):
    keeps_activations = True
    is_optional = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(step.matches(model, context) for step in _STEPS)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        notes = [step.run(model, context).note for step in _STEPS if step.matches(model, context)]
        return Rewrite(" ".join(["lower_arithmetic:", *notes]))


class _Arithmetic(IntegerLowering):
    kinds = ("DIV", "NEG", "POW", "SQRT", "SQUARE", "SQUARED_DIFFERENCE")
    note = "Simpler operators replace {}."

    def status(self, op: Operator, context: PassContext) -> Status:
        """A variance may turn out to need int16."""
        is_centred = op.kind == "SQUARED_DIFFERENCE" and len({t.size for t in op.operands}) > 1
        is_variance = is_centred and any(each.kind in REDUCTIONS for each in op.outputs[0].readers)
        wide = Precision("static", activations=DType.INT16)
        if is_variance and needs_integers(op, context) and not context.target.check(op, wide).runs:
            return Status.REFUSED
        return context.status(op)

    def ways(self, op: Operator, context: PassContext) -> Iterator[Replacement]:
        x, *rest = op.operands
        way = Replacement(op)
        match op.kind:
            case "NEG":
                way.binary("MUL", x, -1)
            case "SQUARE":
                way.binary("MUL", x, x)
            case "SQUARED_DIFFERENCE":
                difference = way.binary("SUB", x, rest[0], like=op.outputs[0])
                way.binary("MUL", difference, difference)
            case "SQRT" if not _only_divides(op.outputs[0]):
                _root(way, x)
            case "POW" if x.shape == op.outputs[0].shape and (exponent := scalar(rest[0])):
                if exponent == 0.5:
                    (root := Replacement(op)).add("SQRT", x)
                    yield root
                _power(way, x, exponent)
            case "DIV":
                _quotient(way, x, rest[0])
        if way.ops:
            yield way

    def run(self, model: Model, context: PassContext) -> Rewrite:
        rewrite = super().run(model, context)
        for editor in map(Editor, model.subgraphs):
            _subtract_once(editor, context)
        return rewrite


_STEPS = (FuseGelu(), ApproximateGelu(), _Arithmetic(), BalanceTables())


def _power(way: Replacement, x: Tensor, exponent: float) -> None:
    if exponent == 0.5:
        _root(way, x)
    elif exponent == -0.5:
        way.add("RSQRT", x)
    elif exponent == -1:
        _reciprocal(way, x)
    elif exponent == 1:
        way.binary("MUL", x, 1)
    elif exponent in (2, 3, 4):
        square = way.binary("MUL", x, x)
        if exponent > 2:
            way.binary("MUL", square, x if exponent == 3 else square)


def _root(way: Replacement, x: Tensor) -> None:
    """Through RSQRT, which is safe only for what stays away from 0, as a variance does."""
    source = x.producer
    while source and source.kind in ("ADD", "MAXIMUM", "MUL", "RESHAPE", "SUB"):
        source = next((t.producer for t in source.operands if not t.is_constant), None)
    if source and source.kind in REDUCTIONS:
        way.binary("MUL", x, way.add("RSQRT", way.binary("ADD", x, _TINY)))


def _reciprocal(way: Replacement, x: Tensor) -> Tensor | None:
    if x.is_constant:
        with np.errstate(all="ignore"):
            values = 1 / x.real()
        return way.constant(values) if np.isfinite(values).all() else None
    if square := _square_of(x):
        return way.add("RSQRT", square, like=x)
    if not _is_never_negative(x):
        return None
    root = way.add("RSQRT", x, like=x)
    return way.binary("MUL", root, root)


def _quotient(way: Replacement, dividend: Tensor, divisor: Tensor) -> None:
    result, fused = way.old.outputs[0], way.old.option("fused_activation_function", "NONE")
    if fused == "NONE" and _is_softmax(dividend, divisor) and dividend.producer:
        way.add("SOFTMAX", _logits(dividend.producer), options=Options("SoftmaxOptions", beta=1.0))
    elif reciprocal := _reciprocal(way, divisor):
        is_plain = scalar(dividend) == 1 and fused == "NONE" and divisor.shape == result.shape
        if not (is_plain and way.ops):
            way.binary("MUL", dividend, reciprocal, like=result, fused=fused)


def _is_softmax(powers: Tensor, total: Tensor) -> bool:
    is_exponential = powers.producer is not None and powers.producer.kind == "EXP"
    return is_exponential and _of_rows(total, "SUM") is powers


def _logits(exponential: Operator) -> Tensor:
    """SOFTMAX takes off the greatest by itself."""
    shifted = exponential.operands[0]
    if (op := shifted.producer) and op.kind == "SUB":
        logits, greatest = op.operands
        is_plain = op.option("fused_activation_function", "NONE") == "NONE"
        if is_plain and _of_rows(greatest, "REDUCE_MAX") is logits:
            return logits
    return shifted


def _of_rows(tensor: Tensor, kind: str) -> Tensor | None:
    """That of which it holds one value for each row, if the operator made those."""
    op = tensor.producer
    op = op.operands[0].producer if op and op.kind == "RESHAPE" else op
    if not (op and op.kind == kind):
        return None
    rows = op.operands[0]
    is_last = reduced_axes(op) == [len(rows.shape) - 1]
    return rows if is_last and tensor.shape == (*rows.shape[:-1], 1) else None


def _square_of(root: Tensor) -> Tensor | None:
    op = root.producer
    is_root = op and (op.kind == "SQRT" or (op.kind == "POW" and scalar(op.operands[1]) == 0.5))
    return op.operands[0] if op and is_root and op.operands[0].shape == root.shape else None


def _only_divides(root: Tensor) -> bool:
    """Then each division takes the root's place."""
    return bool(root.readers) and all(
        op.kind == "DIV" and op.operands[0] is not root for op in root.readers
    )


def _is_never_negative(tensor: Tensor, depth: int = 12) -> bool:
    if tensor.is_constant:
        return bool((tensor.real() >= 0).all())
    if (op := tensor.producer) is None or not depth:
        return False
    inputs = [each for each in op.operands if each.is_float]
    is_even = op.kind == "POW" and (scalar(inputs[1]) or 1) % 2 in (0, 0.5, 1.5)
    is_square = op.kind == "SQUARED_DIFFERENCE" or (op.kind == "MUL" and len({*inputs}) == 1)
    is_clamped = op.option("fused_activation_function") in _NEVER_NEGATIVE
    if op.kind in _NEVER_NEGATIVE or is_even or is_square or is_clamped:
        return True
    signs = (_is_never_negative(each, depth - 1) for each in inputs)
    is_root = op.kind == "MUL" and _is_root(*inputs)
    return is_root or (
        any(signs) if op.kind == "MAXIMUM" else op.kind in _KEEPS_SIGN and all(signs)
    )


def _is_root(x: Tensor, factor: Tensor) -> bool:
    """Whether their product is one that `_root` made."""
    root = factor.producer
    shift = root.operands[0].producer if root and root.kind == "RSQRT" else None
    return bool(shift and shift.operands[0] is x and scalar(shift.operands[-1]) == _TINY)


def _subtract_once(editor: Editor, context: PassContext) -> None:
    """LayerNorm often has the difference already that SQUARED_DIFFERENCE made for itself."""
    own = {*context.pinned, *editor.graph.outputs}
    first: dict[object, Operator] = {}
    for op in [op for op in editor.graph.operators if op.kind == "SUB" and op.outputs[0].is_float]:
        key = *op.operands, op.option("fused_activation_function", "NONE"), context.asked(op)
        if (twin := first.setdefault(key, op)) is op:
            continue
        # The model's own tensor is the one to keep, since statistics and users know it.
        spare, kept = sorted(
            [twin.outputs[0], op.outputs[0]], key=lambda t: t in editor.graph.tensors
        )
        if spare not in own:
            editor.erase(op)
            editor.set_output(twin, 0, kept)
            for reader in list(spare.readers):
                for position in [at for at, each in enumerate(reader.inputs) if each is spare]:
                    editor.set_input(reader, position, kept)
