"""Splits the error among the operators, by running each alone on the float model's values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from math import inf
from types import EllipsisType

import numpy as np

from ptq.analysis import masks
from ptq.analysis.prequantized import PrequantizedActivations
from ptq.errors import ModelError
from ptq.graph import FLOAT, Array, Form, Model, Operator, Tensor
from ptq.ops import Scale, data_outputs, precision_of, spec_of
from ptq.ops.precision import is_stored, unconverted
from ptq.reference import RuntimeRounding, run_operator
from ptq.validation.matching import Match, activations, find_gains, readers, real_values

Values = Mapping[Tensor, Array]
Fetch = Callable[[Tensor], Array]


@dataclass
class RangeUsage:
    """How the float model's values fill a quantized tensor's range, or exceed it."""

    form: Form
    least: float = inf
    greatest: float = -inf
    count: int = 0
    clipped: int = 0
    clipping_noise: float = 0

    def add(self, values: Array) -> None:
        low, high = self.form.span
        self.least = min(self.least, float(values.min(initial=inf)))
        self.greatest = max(self.greatest, float(values.max(initial=-inf)))
        self.count += values.size
        if self.least < low or self.greatest > high:
            excess = np.abs(values - values.clip(low, high))
            excess = excess[excess > self.form.step]
            self.clipped += excess.size
            self.clipping_noise += _energy(excess)

    @property
    def share(self) -> float:
        """The share of the integer range between the least and the greatest value."""
        low, high = self.form.span
        return max(0, min(self.greatest, high) - max(self.least, low)) / ((high - low) or 1)

    @property
    def suffers_from_clipping(self) -> bool:
        return self.clipping_noise > self.count * self.form.step**2 / 12


@dataclass
class _Sums:
    """Sums of squares at one operator's outputs, in the float model's units."""

    signal: float = 0
    accumulated: float = 0
    weights: float | None = None
    output: float | None = None
    """From its kernel's arithmetic and the rounding of its result."""
    inputs: dict[Tensor, float] = field(default_factory=lambda: defaultdict(float))
    """From the rounding and clipping of each input."""
    is_measured: bool = True
    """False if the numpy reference cannot run it."""


@dataclass
class OperatorError:
    """The errors of one quantized operator, as noise over signal."""

    op: Operator
    original: Operator
    accumulated: float
    is_measured: bool
    constants: float | None
    activations: float | None
    tensor: Tensor
    """The activation whose rounding causes the most error."""
    usage: RangeUsage | None

    @property
    def own(self) -> float:
        return (self.constants or 0) + (self.activations or 0)

    @property
    def blames_constants(self) -> bool:
        return (self.constants or 0) > (self.activations or 0)


class Attribution:
    """Collects the errors of the operators of one quantized subgraph, run by run."""

    def __init__(
        self,
        model: Model,
        match: Match,
        rounding: RuntimeRounding,
        prequantized: PrequantizedActivations,
    ) -> None:
        self._model, self._rounding, self._prequantized = model, rounding, prequantized
        self.match, self.gains = match, find_gains(match)
        self.sums = {
            op: _Sums() for op in match.operators if data_outputs(op) and op.kind != "READ_VARIABLE"
        }
        self.runs = 0
        self.usages = {
            tensor: RangeUsage(tensor.form)
            for op in self.sums
            for tensor in activations(op) + op.outputs
            if tensor.form.scale.size == 1
        }
        self._masked = masks.before_softmax(match.graph.operators)
        self._results = {unconverted(tensor) for tensor in match.graph.outputs}
        inner = (t for op in self.sums for t in op.outputs if t not in self._results)
        self._domains: dict[Tensor, tuple[Array | float, float]] = {
            tensor: domain for tensor in inner if (domain := _domain(tensor))
        }
        for gate in match.gates.values():
            if len((source := unconverted(gate.input)).readers) == 1 or source is gate.input:
                self._domains[source] = gate.shut_below.astype(np.float32), inf

    def add(self, exact: Fetch, computed: Fetch) -> None:
        """Adds one run, from the real values of the float model and of the quantized one."""

        def ideal(tensor: Tensor) -> Array:
            if is_stored(tensor):
                return real_values(tensor)
            if original := self.match.original(tensor):
                return self.rescaled(tensor, exact(original))
            if (op := unconverted(tensor).producer) and op in self.match.parts:
                with suppress(ModelError):
                    return of_part(op)[unconverted(tensor)]
            return computed(tensor)

        @cache
        def of_part(op: Operator) -> Values:
            """Runs one step of a lowered operator, whose error counts as that operator's."""
            read = (tensor for tensor in op.operands if not tensor.is_constant)
            return self._as_quantized(
                op, {tensor: tensor.form.encode(ideal(tensor)) for tensor in read}
            )

        self.runs += 1
        with np.errstate(all="ignore"):
            for tensor, usage in self.usages.items():
                usage.add(self.meaningful(tensor, ideal(tensor)))
            for op, sums in self.sums.items():
                self._add(op, sums, ideal, computed)

    def rescaled(self, tensor: Tensor, exact: Array) -> Array:
        """The float model's values, in the shape and the units of the quantized model."""
        if exact.size == tensor.size:
            exact = exact.reshape(tensor.shape) if exact.ndim != len(tensor.shape) else exact
        gain, exact = self.gains.get(unconverted(tensor)), self._as_prequantized(tensor, exact)
        return exact if gain is None else exact * gain

    def meaningful(self, tensor: Tensor, values: Array) -> Array:
        """The values that can affect the outputs."""
        return np.asarray(self._as_read(tensor, values)[self._counts(tensor, values)])

    def _as_read(self, tensor: Tensor, values: Array) -> Array:
        """The values, clipped where every reader clips them, as a RELU does."""
        domain = self._domains.get(unconverted(tensor))
        values = self._as_prequantized(tensor, values)
        return values if domain is None else values.clip(*domain)

    def _as_prequantized(self, tensor: Tensor, values: Array) -> Array:
        """The values, rounded if the original model rounds them too: that is no error."""
        original = self.match.original(tensor)
        form = original and self._prequantized.rounding_of(original)
        return form.decode(form.encode(values)) if form else values

    def _counts(self, tensor: Tensor, values: Array) -> Array | EllipsisType:
        """An index that leaves out masks and infinities."""
        floor = masks.DEEP if unconverted(tensor) in self._masked else -inf
        counts = np.asarray((values > floor) & (values < inf))
        return ... if counts.all() else counts

    def _add(self, op: Operator, sums: _Sums, ideal: Fetch, computed: Fetch) -> None:
        want = {tensor: ideal(tensor) for tensor in data_outputs(op)}
        counts = {tensor: self._counts(tensor, values) for tensor, values in want.items()}

        def noise(a: Values, b: Values) -> float:
            if any(not a[t].shape == b[t].shape == want[t].shape for t in want):
                return 0
            errors = {t: self._as_read(t, a[t]) - self._as_read(t, b[t]) for t in want}
            return sum(_energy((errors[t] / self.gains.get(t, 1))[counts[t]]) for t in want)

        sums.signal += noise(want, {t: np.zeros_like(values) for t, values in want.items()})
        sums.accumulated += noise(want, {tensor: computed(tensor) for tensor in want})
        if sums.is_measured:
            sums.is_measured = False
            with suppress(ModelError):
                self._add_own(op, sums, {t: ideal(t) for t in op.operands}, want, noise)
                sums.is_measured = True

    def _add_own(
        self,
        op: Operator,
        sums: _Sums,
        inputs: Values,
        want: Values,
        noise: Callable[[Values, Values], float],
    ) -> None:
        """Goes from the float operator to the quantized one in steps, and measures each step."""
        base = want
        if _has_narrow_constants(op):
            base = self._in_float(op, inputs)
            sums.weights = (sums.weights or 0) + noise(want, base)
        if not any(tensor.form.is_quantized for tensor in op.operands + op.outputs):
            return
        stored = {t: t.form.encode(inputs[t]) for t in op.operands if not t.is_constant}
        rounded = {t: t.form.decode(values) for t, values in stored.items() if t.form.is_quantized}
        fed = base
        for tensor, values in rounded.items():
            fed = self._in_float(op, {**inputs, tensor: values})
            sums.inputs[tensor] += noise(base, fed)
        if len(rounded) > 1:
            fed = self._in_float(op, {**inputs, **rounded})
        found = self._as_quantized(op, stored)
        # Clipping may be harmless, so its effect on the readers is what counts.
        fed = {t: y.clip(*t.form.span) if self._is_passed_on(t) else y for t, y in fed.items()}
        sums.output = (sums.output or 0) + noise(fed, found)

    def _is_passed_on(self, tensor: Tensor) -> bool:
        return (
            tensor in self.usages
            and tensor not in self._results
            and all(op in self.sums for op in tensor.readers)
        )

    def _as_quantized(self, op: Operator, stored: Values) -> Values:
        results = run_operator(self._model, op, stored, self._rounding)
        return {t: t.form.decode(y) for t, y in zip(op.outputs, results, strict=True)}

    def _in_float(self, op: Operator, inputs: Values) -> Values:
        plain = {
            t: t.like(t.name, FLOAT) if t.form.is_quantized else t for t in [*inputs, *op.outputs]
        }
        float_op = replace(
            op, inputs=[t and plain[t] for t in op.inputs], outputs=[plain[t] for t in op.outputs]
        )
        results = run_operator(self._model, float_op, {plain[t]: v for t, v in inputs.items()})
        return dict(zip(op.outputs, results, strict=True))


def findings(attribution: Attribution) -> list[OperatorError]:
    """The error of each operator.

    A tensor's rounding counts against its writer, with its effect on the worst-hit reader.
    Otherwise one bad range would show as a fault of every operator that reads the tensor.
    """
    sums = attribution.sums
    errors = {op: {op.outputs[0]: _share(t.output, t.signal)} for op, t in sums.items()}
    for op, own in sums.items():
        for tensor, noise in own.inputs.items():
            writer, source = _writer(tensor, attribution)
            known = errors[writer or op]
            known[source] = max(known.get(source, 0), _share(noise, own.signal))
    found = []
    for op, own in sums.items():
        tensor = max(errors[op], key=errors[op].__getitem__)
        found.append(
            OperatorError(
                op,
                attribution.match.operators[op],
                _share(own.accumulated, own.signal),
                own.is_measured,
                None if own.weights is None else _share(own.weights, own.signal),
                None if own.output is None else sum(errors[op].values()),
                tensor,
                attribution.usages.get(tensor),
            )
        )
    return found


def _writer(tensor: Tensor, attribution: Attribution) -> tuple[Operator | None, Tensor]:
    """The operator that chose a tensor's stored values; None for inputs and conversions."""
    while (op := tensor.producer) and op in attribution.sums:
        source = next((t for t in op.operands if t.form == tensor.form), None)
        if not passes_values_on(op) or source is None:
            return op, op.outputs[0]
        tensor = source
    return None, tensor


def _share(noise: float | None, signal: float) -> float:
    return 0 if not noise else noise / signal if 0 < signal < inf else inf


def passes_values_on(op: Operator) -> bool:
    """Whether the operator only moves the stored values of one input, and keeps their scale."""
    data = [tensor for tensor in op.operands if tensor.form.is_quantized]
    return spec_of(op).scale is Scale.SAME and len(data) == 1 and not is_stored(data[0])


def final_readers(op: Operator) -> list[Operator]:
    """The operators that see the values of this one's result, directly or moved."""
    found, waiting = dict[Operator, None](), [op]
    while waiting:
        for reader in [r for t in waiting.pop().outputs for r in readers(t) if r not in found]:
            found[reader] = None
            if spec_of(reader).scale is Scale.SAME:
                waiting.append(reader)
    return list(found)


def _has_narrow_constants(op: Operator) -> bool:
    calls = op.options and op.options.callees
    is_narrow = any(unconverted(t).form.is_quantized for t in op.operands if is_stored(t))
    return bool(calls) or is_narrow or precision_of(op).weights is not None


def _domain(tensor: Tensor) -> tuple[float, float] | None:
    limits = [
        limit
        for op in readers(tensor)
        for limit in spec_of(op).domain_in(precision_of(op).activations)
    ]
    domain = min(limits, default=-inf), max(limits, default=inf)
    return None if domain == (-inf, inf) else domain


def _energy(values: Array) -> float:
    energy = float(np.square(values, dtype=np.float64).sum())
    return energy if np.isfinite(energy) else inf
