"""Stores large constants that are no weights, such as a table of positions, in a narrow type.

A DEQUANTIZE widens them for the float operators that read them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ptq.analysis.aliases import Aliases
from ptq.analysis.bounds import activations_of
from ptq.analysis.folding import stored_bytes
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
_NEED_EXACT_VALUES = (
    *GIVE_WHOLE_NUMBERS,
    *("CAST", "EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
    *("WHERE", "UNIQUE", "SIGN", "SIN", "COS"),
)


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
        for uses in self._uses():
            if form := self._form(uses):
                for op, operand in uses:
                    place = operand.position, False
                    params = plan.operators.get(op, [])
                    plan.operators[op] = [
                        *(p for p in params if (p.operand.position, p.operand.is_output) != place),
                        TensorTransformationParams(operand, Transformation.ADD_DEQUANTIZE, form),
                    ]
                shrunk.setdefault(form.dtype, []).append(_tensor(uses))
        for dtype, tensors in shrunk.items():
            names = listed(f"{each} ({byte_size(4 * each.size)})" for each in tensors)
            self.context.notes.append(f"Constants that are stored as {dtype}: {names}.")

    def _uses(self) -> Iterator[list[tuple[Operator, Operand]]]:
        """For each large constant, the operators that read it as float, if they all may change."""
        model = self.aliases.model
        total = sum(each.nbytes for each in {t.buffer for t in model.tensors if t.buffer})
        least = np.clip(_LARGE_SHARE * total, *_LARGE_BYTES)
        found: dict[Buffer, list[tuple[Operator, Operand]]] = {}
        for op, choice in self.choices.items():
            for position, role, tensor in () if choice.is_static else spec_of(op).with_roles(op):
                if tensor.buffer and tensor.is_float and tensor.buffer.nbytes >= least:
                    found.setdefault(tensor.buffer, []).append(
                        (op, Operand(position, tensor, role))
                    )
        outputs = {tensor.buffer for graph in model.subgraphs for tensor in graph.outputs}
        for buffer, uses in found.items():
            if buffer not in outputs and all(self._may_change(*use) for use in uses):
                yield uses

    def _may_change(self, op: Operator, operand: Operand) -> bool:
        assert operand.tensor is not None
        is_data = operand.role is Role.DATA or not spec_of(op).takes_weights
        is_plain = not (op.custom_code or operand.tensor.sparsity or operand.tensor.is_variable)
        is_asked = self.choices[op].settings.mode != "float"
        return is_data and is_plain and is_asked and op not in self._exact

    def _form(self, uses: list[tuple[Operator, Operand]]) -> Form | None:
        tensor, ops = _tensor(uses), [op for op, _ in uses]
        if any(each.tensor and each.tensor.shape != tensor.shape for _, each in uses):
            return None
        has_masks = self.context.constants.range(tensor).has_outliers
        is_delicate = has_masks or any(map(self._needs_digits, ops))
        key = LargeConstants, tensor.buffer, tensor.shape, is_delicate
        if key not in self.context.memo:
            self.context.memo[key] = list(_harmless_forms(tensor, is_delicate))
        forms: list[Form] = self.context.memo[key]
        return next(
            (form for form in forms if all(self._runs(op, tensor, form) for op in ops)), None
        )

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
        """The operators whose results become indices, conditions or angles before any layer."""
        last = [op for op in self.aliases.model.operators if op.kind in _NEED_EXACT_VALUES]
        before = self.aliases.producers(
            (tensor for op in last for tensor in activations_of(op)),
            lambda op: () if weights_of(op) else activations_of(op),
        )
        return {*last, *before}


def _tensor(uses: list[tuple[Operator, Operand]]) -> Tensor:
    tensor = uses[0][1].tensor
    assert tensor is not None
    return tensor


def _harmless_forms(tensor: Tensor, is_delicate: bool) -> Iterator[Form]:
    """Yields the forms that save room at a negligible error, the smallest first."""
    values = tensor.stored()
    axes = sorted(
        (axis for axis, n in enumerate(values.shape) if n > 1), key=values.shape.__getitem__
    )
    forms = [Form(DType.FLOAT16)]
    if np.isfinite(values).all():
        forms += [_int8_form(values, axis) for axis in (None, *axes)]
    sizes = {f: f.dtype.nbytes(values.size) + _CHANNEL_BYTES * f.scale.size for f in forms}
    for form in sorted(forms, key=sizes.__getitem__):
        if sizes[form] < 0.75 * stored_bytes(tensor) and _is_harmless(values, form, is_delicate):
            yield form


def _int8_form(values: Array, axis: int | None) -> Form:
    scale = np.maximum(np.abs(blocked(values, axis)).max((0, 2)) / 127, np.float32(LEAST_STEP))
    return Form(DType.INT8, scale, axis=axis, narrow_range=True)


def _is_harmless(values: Array, form: Form, is_delicate: bool) -> bool:
    """Whether the error is small beside the values' variation, and in each row and column."""
    with np.errstate(all="ignore"):
        rounded = form.decode(form.encode(values))
    if not np.isfinite(rounded).all():
        return np.array_equal(rounded, values)
    values = values.astype(float)
    errors, sizes = np.abs(rounded - values), np.abs(values)
    spread = float(np.median(np.abs(values - np.median(values))) or values.std())
    if not np.sqrt(np.mean(errors**2)) <= _NOISE * (spread or sizes.max()):
        return False
    if is_delicate:
        return bool((errors <= _RELATIVE_ERROR * np.maximum(sizes, min(spread, 0.001))).all())
    noise, signal = errors**2, sizes**2
    axes = [axis for axis, length in enumerate(values.shape) if 1 < length < values.size]
    return all(
        (
            blocked(noise, axis).sum((0, 2)) <= _SLICE_NOISE**2 * blocked(signal, axis).sum((0, 2))
        ).all()
        for axis in axes
    )
