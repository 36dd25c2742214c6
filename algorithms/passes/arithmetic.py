"""Writes powers, roots, divisions and GELU with the few operators that every integer target has."""

from __future__ import annotations

from collections.abc import Iterator
from math import erf, sqrt

import numpy as np

from ptq.plugin import (
    DType,
    Editor,
    Model,
    OpBuilder,
    Operator,
    Options,
    Pass,
    PassContext,
    Precision,
    Rewrite,
    Status,
    Tensor,
    follows_mean,
    is_centred_square,
    is_only_scaled,
    probed,
    reduced_axes,
    scalar,
)

from .gates import GELU_CUBIC, GELU_LINEAR, QUICK_GELU_SLOPE, gelu_logit
from .lookups import BalanceTables

_REACH = 5
"""Beyond this |x|, GELU's gate is 0 or 1. Clipping there keeps the cube's range small."""
_X = np.concatenate([[-100, -20], np.linspace(-6, 6, 61), [20, 100]])
_EXACT = _X * np.array([1 + erf(x / sqrt(2)) for x in _X]) / 2
_BY_TANH = _X * (1 + np.tanh(GELU_LINEAR / 2 * (_X + GELU_CUBIC * _X**3))) / 2
_NEVER_NEGATIVE = ("ABS", "EXP", "LOGISTIC", "RELU", "RELU6", "RSQRT", "SOFTMAX", "SQRT", "SQUARE")
_KEEPS_SIGN = ("ADD", "DIV", "MEAN", "MUL", "REDUCE_MAX", "RESHAPE", "SUM", "TRANSPOSE")
_TINY = 2.0**-80
"""Keeps the root of 0 from becoming 0 times infinity."""


class FuseGelu(Pass):
    """Replaces a spelled-out GELU, whose powers span more than integers hold, by the operator."""

    prunes = True
    replaces = ("MUL",)
    note = "GELU replaces the formula that ends in {}."

    def replacement(self, op: Operator, context: PassContext) -> OpBuilder | None:
        """Returns a replacement if `op` is the last MUL of a formula for a multiple of GELU."""
        if not (result := op.outputs[0]).is_float or is_only_scaled(result):
            return None
        for x in _factors(op):
            may_be_input = len(x.readers) > 1 and x.shape == result.shape
            found = probed(result, x, _X) if may_be_input else None
            if found is None or found.shape != _X.shape or not (gain := found[-1] / _X[-1]):
                continue
            errors = [np.abs(found / gain - each).max() for each in (_EXACT, _BY_TANH)]
            if min(errors) < 2e-4 and context.needs_integers(op):
                new = OpBuilder(op)
                options = Options("GeluOptions", approximate=bool(errors[1] < errors[0]))
                gelu = new.add("GELU", x, options=options)
                if abs(gain - 1) > 1e-6:
                    new.binary("MUL", gelu, gain)
                return new
        return None


class ApproximateGelu(Pass):
    """Approximates GELU with LOGISTIC, where the target has no good integer kernel for it."""

    prunes = True
    replaces_if = (Status.REFUSED,)
    replaces = ("GELU",)
    note = "LOGISTIC approximates {}, to within 0.021 in int8 and 0.0005 otherwise."

    def status(self, op: Operator, context: PassContext) -> Status:
        """Refuses int16 GELU: its table has 512 points over a range that outliers set."""
        is_integer_gelu = op.kind == "GELU" and context.needs_integers(op)
        is_coarse = is_integer_gelu and context.asked(op).activations is DType.INT16
        return Status.REFUSED if is_coarse else context.status(op)

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        if not context.rules_out_float(op):
            return
        new, [x] = OpBuilder(op), op.operands
        if context.asked(op).activations is DType.INT8:
            logit = new.binary("MUL", x, QUICK_GELU_SLOPE)
        else:
            cut = new.binary("MUL", x, 1 / _REACH, fused="RELU_N1_TO_1")
            logit = gelu_logit(new, cut, _REACH)
        new.binary("MUL", x, new.add("LOGISTIC", logit))
        yield new


def _factors(product: Operator, depth: int = 3) -> Iterator[Tensor]:
    """Yields the operands of a MUL, and those of the MULs before it."""
    for tensor in product.operands:
        yield tensor
        if depth > 1 and tensor.producer and tensor.producer.kind == "MUL":
            yield from _factors(tensor.producer, depth - 1)


class LowerArithmetic(Pass):
    """Runs the passes of `_STEPS` in turn."""

    keeps_activations = True
    is_optional = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(step.matches(model, context) for step in _STEPS)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        results = [step.run(model, context) for step in _STEPS if step.matches(model, context)]
        notes = [result.note for result in results if isinstance(result, Rewrite)]
        return Rewrite(" ".join(["lower_arithmetic:", *notes]))


class _ReplaceArithmetic(Pass):
    """Replaces divisions, roots and powers by MUL, SUB, RSQRT and SOFTMAX."""

    prunes = True
    replaces_if = (Status.REFUSED,)
    replaces = ("DIV", "NEG", "POW", "SQRT", "SQUARE", "SQUARED_DIFFERENCE")
    note = "Simpler operators replace {}."

    def status(self, op: Operator, context: PassContext) -> Status:
        """Refuses the square in a variance if it has no int16 kernel, which it may come to need."""
        wide = Precision("static", activations=DType.INT16)
        is_needed = is_centred_square(op) and context.needs_integers(op)
        if is_needed and not context.target.check(op, wide).runs:
            return Status.REFUSED
        return context.status(op)

    def alternatives(self, op: Operator, context: PassContext) -> Iterator[OpBuilder]:
        if not context.rules_out_float(op):
            return
        x, *rest = op.operands
        new = OpBuilder(op)
        match op.kind:
            case "NEG":
                new.binary("MUL", x, -1)
            case "SQUARE":
                new.binary("MUL", x, x)
            case "SQUARED_DIFFERENCE":
                difference = new.binary("SUB", x, rest[0], like=op.outputs[0])
                new.binary("MUL", difference, difference)
            case "SQRT" if not _only_divides(op.outputs[0]):
                _root(new, x)
            case "POW" if x.shape == op.outputs[0].shape and (exponent := scalar(rest[0])):
                if exponent == 0.5:
                    root = OpBuilder(op)
                    root.add("SQRT", x)
                    yield root
                _power(new, x, exponent)
            case "DIV":
                _quotient(new, x, rest[0])
        if new.ops:
            yield new

    def run(self, model: Model, context: PassContext) -> Rewrite | str | None:
        rewrite = super().run(model, context)
        for editor in map(Editor, model.subgraphs):
            _subtract_once(editor, context)
        return rewrite


_STEPS = (FuseGelu(), ApproximateGelu(), _ReplaceArithmetic(), BalanceTables())


def _power(new: OpBuilder, x: Tensor, exponent: float) -> None:
    if exponent == 0.5:
        _root(new, x)
    elif exponent == -0.5:
        new.add("RSQRT", x)
    elif exponent == -1:
        _reciprocal(new, x)
    elif exponent == 1:
        new.binary("MUL", x, 1)
    elif exponent in (2, 3, 4):
        square = new.binary("MUL", x, x)
        if exponent > 2:
            new.binary("MUL", square, x if exponent == 3 else square)


def _root(new: OpBuilder, x: Tensor) -> None:
    """Appends x * RSQRT(x), but only for a variance: the formula is unsafe near 0."""
    if follows_mean(x):
        new.binary("MUL", x, new.add("RSQRT", new.binary("ADD", x, _TINY)))


def _reciprocal(new: OpBuilder, x: Tensor) -> Tensor | None:
    """Returns 1 / x as a constant or through RSQRT, or None if x may be negative."""
    if x.is_constant:
        with np.errstate(all="ignore"):
            values = 1 / x.real()
        return new.constant(values) if np.isfinite(values).all() else None
    if square := _square_of(x):
        return new.add("RSQRT", square, like=x)
    if not _is_never_negative(x):
        return None
    root = new.add("RSQRT", x, like=x)
    return new.binary("MUL", root, root)


def _quotient(new: OpBuilder, dividend: Tensor, divisor: Tensor) -> None:
    result, fused = new.old.outputs[0], new.old.fused
    if fused == "NONE" and _is_softmax(dividend, divisor) and dividend.producer:
        new.add("SOFTMAX", _logits(dividend.producer), options=Options("SoftmaxOptions", beta=1.0))
    elif reciprocal := _reciprocal(new, divisor):
        is_plain = scalar(dividend) == 1 and fused == "NONE" and divisor.shape == result.shape
        if not (is_plain and new.ops):
            new.binary("MUL", dividend, reciprocal, like=result, fused=fused)


def _is_softmax(powers: Tensor, total: Tensor) -> bool:
    is_exponential = powers.producer is not None and powers.producer.kind == "EXP"
    return is_exponential and _reduced_from(total, "SUM") is powers


def _logits(exponential: Operator) -> Tensor:
    """Returns the input of EXP, from before the maximum is subtracted, as SOFTMAX does that."""
    shifted = exponential.operands[0]
    if (op := shifted.producer) and op.kind == "SUB":
        logits, greatest = op.operands
        if op.fused == "NONE" and _reduced_from(greatest, "REDUCE_MAX") is logits:
            return logits
    return shifted


def _reduced_from(tensor: Tensor, kind: str) -> Tensor | None:
    """Returns the tensor whose last axis a reduction of this kind turned into `tensor`."""
    op = tensor.producer
    op = op.operands[0].producer if op and op.kind == "RESHAPE" else op
    if not (op and op.kind == kind):
        return None
    rows = op.operands[0]
    is_last = reduced_axes(op) == [len(rows.shape) - 1]
    return rows if is_last and tensor.shape == (*rows.shape[:-1], 1) else None


def _square_of(root: Tensor) -> Tensor | None:
    """Returns the tensor of which `root` is the square root, if it is one."""
    op = root.producer
    is_root = op and (op.kind == "SQRT" or (op.kind == "POW" and scalar(op.operands[1]) == 0.5))
    return op.operands[0] if op and is_root and op.operands[0].shape == root.shape else None


def _only_divides(root: Tensor) -> bool:
    """Whether the root is used only as a divisor. Rewriting those divisions removes it."""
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
    is_clamped = op.fused in _NEVER_NEGATIVE
    if op.kind in _NEVER_NEGATIVE or is_even or is_square or is_clamped:
        return True
    signs = (_is_never_negative(each, depth - 1) for each in inputs)
    is_root = op.kind == "MUL" and _is_root(*inputs)
    return is_root or (
        any(signs) if op.kind == "MAXIMUM" else op.kind in _KEEPS_SIGN and all(signs)
    )


def _is_root(x: Tensor, factor: Tensor) -> bool:
    """Whether x * factor is a square root as `_root` builds it."""
    root = factor.producer
    shift = root.operands[0].producer if root and root.kind == "RSQRT" else None
    return bool(shift and shift.operands[0] is x and scalar(shift.operands[-1]) == _TINY)


def _subtract_once(editor: Editor, context: PassContext) -> None:
    """Merges equal SUBs. LayerNorm often has the one that a lowered SQUARED_DIFFERENCE adds."""
    fixed = {*context.pinned, *editor.graph.outputs}
    first: dict[object, Operator] = {}
    for op in [op for op in editor.graph.operators if op.kind == "SUB" and op.outputs[0].is_float]:
        key = *op.operands, op.fused, context.asked(op)
        if (twin := first.setdefault(key, op)) is op:
            continue
        # The model's own tensor is the one to keep, since statistics and users know it.
        spare, kept = sorted(
            [twin.outputs[0], op.outputs[0]], key=lambda t: t in editor.graph.tensors
        )
        if spare not in fixed:
            editor.erase(op)
            editor.set_output(twin, 0, kept)
            for reader in list(spare.readers):
                for position in [at for at, each in enumerate(reader.inputs) if each is spare]:
                    editor.set_input(reader, position, kept)
