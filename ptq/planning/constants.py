"""Stores large constants that are no weights, such as a table of positions, in a narrow type.

A DEQUANTIZE widens them for the float operators that read them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property, partial
from itertools import chain, starmap

import numpy as np

from ptq.analysis.aliases import Aliases
from ptq.analysis.bounds import activations_of
from ptq.analysis.folding import stored_bytes
from ptq.analysis.front_ends import front_ends
from ptq.analysis.ids import GIVE_WHOLE_NUMBERS
from ptq.analysis.masks import before_softmax
from ptq.analysis.pairs import conversion
from ptq.graph import Array, Buffer, DType, Form, Operator, Tensor
from ptq.graph.forms import blocked
from ptq.ops import Precision, Role, Scale, spec_of, weights_of
from ptq.ops.precision import LEAST_STEP, granularity_of
from ptq.planning.algorithm import (
    Context,
    Operand,
    Plan,
    TensorTransformationParams,
    Transformation,
)
from ptq.planning.choose import Choice
from ptq.planning.ranges import form_for
from ptq.targets import Status, Target
from ptq.text import byte_size, listed

_LARGE_BYTES = 4096, 65536
"""Between these sizes, a constant is large if it has `_LARGE_SHARE` of all constants' bytes."""
_LARGE_SHARE = 0.005
_CHANNEL_BYTES = 12
"""A scale and a zero point."""
_NOISE = 0.02
"""The most error, relative to how far the typical value lies from the median."""
_SLICE_NOISE = 0.03
"""The most error in any row or column, relative to its size."""
_RELATIVE_ERROR = 1e-3
_LINEAR = ("ADD", "ADD_N", "SUB", "MUL")
_SUMS = ("ADD", "ADD_N", "SUB", "SQUARED_DIFFERENCE")
_NEED_EXACT_VALUES = (
    *GIVE_WHOLE_NUMBERS,
    *("CAST", "EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
    *("WHERE", "UNIQUE", "SIGN", "SIN", "COS"),
)

Uses = list[tuple[Operator, Operand]]


class _Need(Enum):
    """What the readers of a constant need of it."""

    SIGNAL = auto()
    """An error that is small beside the values as a whole."""
    DIGITS = auto()
    """Three digits of each value."""
    DIFFERENCES = auto()
    """Those, and three digits of what is left if an offset cancels."""
    EXACT = auto()


@dataclass
class LargeConstants:
    """Finds the smallest form of each large constant that the target reads and that is harmless."""

    choices: Mapping[Operator, Choice]
    aliases: Aliases
    target: Target
    context: Context

    def add_to(self, plan: Plan) -> None:
        if self.target.microcontroller:  # The widened copy would move from flash to the arena.
            return
        shrunk: dict[DType, list[Tensor]] = {}
        stored = _narrow_constants(plan)
        for uses in self._uses(plan):
            # Beside a layer with the same values, the layer's own copy may serve.
            own = [p for p in stored.get(_tensor(uses).buffer, ()) if self._serves(p, uses)]
            form, content = (own[0].form, own[0].stored) if own else (self._form(uses), None)
            if form:
                for op, operand in uses:
                    place = operand.position, False
                    params = plan.operators.get(op, [])
                    plan.operators[op] = [
                        *(p for p in params if (p.operand.position, p.operand.is_output) != place),
                        TensorTransformationParams(
                            operand, Transformation.ADD_DEQUANTIZE, form, content
                        ),
                    ]
                shrunk.setdefault(form.dtype, []).append(_tensor(uses))
        for dtype, tensors in shrunk.items():
            names = listed(f"{each} ({byte_size(4 * each.size)})" for each in tensors)
            self.context.notes.append(f"Constants that are stored as {dtype}: {names}.")

    def _uses(self, plan: Plan) -> Iterator[Uses]:
        """For each large constant, the operators that read it as float, if they all may change."""
        buffers = {t.buffer for op in self.aliases.model.operators for t in op.operands if t.buffer}
        least = np.clip(_LARGE_SHARE * sum(each.nbytes for each in buffers), *_LARGE_BYTES)
        found: dict[tuple[Buffer, tuple[int, ...]], Uses] = {}
        for op in self.choices:
            narrow = {p.operand.position for p in plan.operators.get(op, ()) if _is_narrow_input(p)}
            for position, role, tensor in spec_of(op).with_roles(op):
                is_large = tensor.is_float and tensor.buffer and tensor.buffer.nbytes >= least
                if tensor.buffer and is_large and position not in narrow:
                    uses = found.setdefault((tensor.buffer, tensor.shape), [])
                    uses.append((op, Operand(position, tensor, role)))
        kept = {t.buffer for graph in self.aliases.model.subgraphs for t in graph.outputs}
        kept |= {b for (b, _), uses in found.items() if not all(starmap(self._may_change, uses))}
        return (uses for (buffer, _), uses in found.items() if buffer not in kept)

    def _may_change(self, op: Operator, operand: Operand) -> bool:
        assert operand.tensor is not None
        choice = self.choices[op]
        is_weights = any(each.position == operand.position for each in choice.weights)
        is_data = operand.role in (Role.DATA, Role.OPERAND) or not spec_of(op).takes_weights
        is_plain = not (op.custom_code or operand.tensor.sparsity or operand.tensor.is_variable)
        is_asked = choice.settings.mode != "float"
        return is_data and is_plain and is_asked and not (is_weights or choice.is_static)

    def _form(self, uses: Uses) -> Form | None:
        tensor, ops = _tensor(uses), [op for op, _ in uses]
        need = self._need(uses)
        key = LargeConstants, tensor.buffer, tensor.shape, need
        if key not in self.context.memo:
            self.context.memo[key] = _smaller_forms(tensor), cache(partial(_suits, tensor, need))
        forms: list[Form]
        forms, suits = self.context.memo[key]
        runnable = (form for form in forms if all(self._runs(op, tensor, form) for op in ops))
        return next(filter(suits, runnable), None)

    def _serves(self, params: TensorTransformationParams, uses: Uses) -> bool:
        """Whether another operator's narrow copy of the constant is good enough for these uses."""
        tensor, form, other = _tensor(uses), params.form, params.operand.tensor
        assert other is not None
        if other.shape != tensor.shape or form.block_size:
            return False
        rounded = tensor.like("", form, params.stored or tensor.encoded(form)).real()
        is_harmless = _is_harmless(tensor.stored(), rounded, self._need(uses))
        return is_harmless and all(self._runs(op, tensor, form) for op, _ in uses)

    def _need(self, uses: Uses) -> _Need:
        ops = [op for op, _ in uses]
        if not self._exact.isdisjoint(ops):
            return _Need.EXACT
        has_masks = self.context.constants.range(_tensor(uses)).has_outliers
        if not (has_masks or any(map(self._needs_digits, ops))):
            return _Need.SIGNAL
        return _Need.DIFFERENCES if any(op.kind in _SUMS for op in ops) else _Need.DIGITS

    def _needs_digits(self, op: Operator) -> bool:
        """Whether each value must keep three digits, as a divisor, a score or beside 16 bits."""
        choice, spec = self.choices[op], spec_of(op)
        is_linear = op.kind in _LINEAR or spec.scale is Scale.SAME or spec.takes_weights
        is_wide = (
            choice.settings.weights.dtype == "float16" or choice.asked.activations is DType.INT16
        )
        return is_wide or not is_linear or not self._scores.isdisjoint(op.outputs)

    def _runs(self, op: Operator, tensor: Tensor, form: Form) -> bool:
        """Whether the target widens the form for the operator, which is no slower for that."""
        target, precision = self.target, Precision("weight_only", form.dtype, granularity_of(form))
        widening = conversion("DEQUANTIZE", tensor.like("", form, tensor.buffer), tensor)
        return (
            target.check(widening).status is Status.FAST
            and target.check(op, precision).status <= target.check(op, self.choices[op].got).status
            and not (target.caveat(widening) or target.caveat(op, precision))
        )

    @cached_property
    def _scores(self) -> set[Tensor]:
        return before_softmax(self.aliases.model.operators)

    @cached_property
    def _exact(self) -> set[Operator]:
        """The operators whose results become indices, conditions or angles, and front ends."""
        last = [op for op in self.aliases.model.operators if op.kind in _NEED_EXACT_VALUES]
        before = self.aliases.producers(
            (tensor for op in last for tensor in activations_of(op)),
            lambda op: () if weights_of(op) else activations_of(op),
        )
        transforms = (each for each in front_ends(self.aliases.model) if not each.is_network)
        ahead = (op for each in transforms for op in each.ops)
        return {*last, *before, *ahead}


def _is_narrow_input(params: TensorTransformationParams) -> bool:
    is_changed = params.transformation is not Transformation.NO_QUANTIZE
    return is_changed and not params.operand.is_output


def _narrow_constants(plan: Plan) -> dict[Buffer | None, list[TensorTransformationParams]]:
    """By the buffer of each constant that the plan stores narrow, how it does."""
    found: dict[Buffer | None, list[TensorTransformationParams]] = {}
    for params in filter(_is_narrow_input, chain(*plan.operators.values())):
        if (tensor := params.operand.tensor) and tensor.buffer and params.form.dtype.bits <= 16:
            found.setdefault(tensor.buffer, []).append(params)
    return found


def _tensor(uses: Uses) -> Tensor:
    tensor = uses[0][1].tensor
    assert tensor is not None
    return tensor


def _smaller_forms(tensor: Tensor) -> list[Form]:
    """The forms that save room, the smallest first."""
    values = tensor.stored()
    axes = sorted(
        (axis for axis, n in enumerate(values.shape) if n > 1), key=values.shape.__getitem__
    )
    forms = [Form(DType.FLOAT16)]
    if np.isfinite(values).all():
        forms += [_int8_form(values, axis) for axis in (None, *axes)]
        limits = float(values.min()), float(values.max())
        # For values of one sign, for those beyond float16 or far from 0, and for whole numbers.
        forms += [form_for(limits, dtype) for dtype in (DType.INT8, DType.INT16)]
        forms += [Form.per_tensor(dtype, 1) for dtype in (DType.INT8, DType.INT16)]
    sizes = {f: f.dtype.nbytes(values.size) + _CHANNEL_BYTES * f.scale.size for f in forms}
    most = 0.75 * stored_bytes(tensor)
    return sorted((form for form in sizes if sizes[form] < most), key=sizes.__getitem__)


def _suits(tensor: Tensor, need: _Need, form: Form) -> bool:
    values = tensor.stored()
    with np.errstate(all="ignore"):
        return _is_harmless(values, form.decode(form.encode(values)), need)


def _int8_form(values: Array, axis: int | None) -> Form:
    scale = np.maximum(np.abs(blocked(values, axis)).max((0, 2)) / 127, np.float32(LEAST_STEP))
    return Form(DType.INT8, scale, axis=axis, narrow_range=True)


def _is_harmless(values: Array, rounded: Array, need: _Need) -> bool:
    """Whether the error is small beside the values' variation, and in each row and column."""
    if need is _Need.EXACT or not np.isfinite(rounded).all():
        return np.array_equal(rounded, values)
    values = values.astype(float)
    errors, sizes = np.abs(rounded - values), np.abs(values)
    spread = float(np.median(np.abs(values - np.median(values))) or values.std())
    noise = np.sqrt(np.mean(errors**2))
    if not noise <= _NOISE * (spread or sizes.max()):
        return False
    if need is _Need.DIFFERENCES and noise > _RELATIVE_ERROR * (values.std() or sizes.max()):
        return False
    if need is not _Need.SIGNAL:
        return bool((errors <= _RELATIVE_ERROR * np.maximum(sizes, min(spread, 0.001))).all())
    squares, signal = errors**2, sizes**2
    axes = [axis for axis, length in enumerate(values.shape) if 1 < length < values.size]
    return all(
        (
            blocked(squares, axis).sum((0, 2))
            <= _SLICE_NOISE**2 * blocked(signal, axis).sum((0, 2))
        ).all()
        for axis in axes
    )
