"""Settles the form of every activation, so that neighbours agree and kernels stay in their limits.

A backward pass lets joins tell the producers of their inputs which form would save a conversion.
A forward pass then fixes what each operator reads and writes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ptq.graph import DType, Form, Operator, Tensor
from ptq.ops import Scale, bias_of, data_inputs, data_outputs, spec_of
from ptq.planning.algorithm import Layer
from ptq.planning.ranges import Limits, Ranges, form_for, union
from ptq.planning.variables import variable_groups

_MULTIPLIER_LIMIT = 64
"""XNNPACK refuses a layer whose input scale times weight scale is 256 times its output scale."""
_LEAST_FIXED_INPUT_STEP = 2.0**-20
"""Kernels with a fixed output scale abort on input scales that are much smaller."""
_SHARING_LOSS = 2
"""How much coarser a form may be for a tensor's other readers, to save a conversion."""


@dataclass
class Scales:
    layers: dict[Operator, Layer]
    """The static ones, in the order in which they run."""
    ranges: Ranges
    fillers: Collection[Tensor]
    same_scale: Collection[str]
    calibrated: Callable[[Tensor, Layer], Limits]
    """An activation's range by the method of the layer's algorithm."""
    outputs: Collection[Tensor]
    reads: dict[Operator, dict[int, Form]] = field(default_factory=dict)
    written: dict[Tensor, Form] = field(default_factory=dict)
    _wished: dict[tuple[Tensor, DType], Form] = field(default_factory=dict)
    _variables: dict[Operator, Form] = field(default_factory=dict)

    def settle(self) -> None:
        for group in variable_groups(self.layers).values():
            tensors = {t: op for op in group for t in [*data_inputs(op).values(), *op.outputs]}
            limits = union(*(self._limits(t, self.layers[op]) for t, op in tensors.items()))
            self._variables |= dict.fromkeys(group, form_for(limits, self._dtype(group[0])))
        for op in reversed(self.layers):
            if self._shares_scale(op):
                self._wish(op)
        for op in self.layers:
            reads, written = self._shared(op) if self._shares_scale(op) else self._separate(op)
            self.reads[op] = reads
            self.written.update(dict.fromkeys(data_outputs(op), written))

    def form(self, tensor: Tensor, dtype: DType, layer: Layer | None = None) -> Form:
        """The one form that a tensor has in a type, wherever nothing demands another."""
        if (written := self.written.get(tensor)) and written.dtype is dtype:
            return written
        if (tensor, dtype) not in self._wished:
            layer = layer or next(
                (self.layers[r] for r in tensor.readers if r in self.layers), None
            )
            if layer and layer.precision.activations is not dtype:
                layer = None  # Its method of choosing ranges was meant for another width.
            self._wished[tensor, dtype] = form_for(self._limits(tensor, layer), dtype)
        return self._wished[tensor, dtype]

    def _dtype(self, op: Operator) -> DType:
        dtype = self.layers[op].precision.activations
        assert dtype is not None
        return dtype

    def _shares_scale(self, op: Operator) -> bool:
        return spec_of(op).scale is Scale.SAME or op.kind in self.same_scale

    def _limits(self, tensor: Tensor, layer: Layer | None) -> Limits:
        if layer is None or tensor.is_constant or tensor in self.ranges.stated:
            seen = self.ranges.of(tensor)
            assert seen is not None
            return seen.limits
        low, high = self.calibrated(tensor, layer)
        if tensor.producer and tensor.readers and tensor not in self.outputs:
            # No levels are spent on what a RELU or the like is about to discard.
            least, greatest = union(*(spec_of(reader).domain for reader in tensor.readers))
            return min(max(low, least), greatest), max(min(high, greatest), least)
        return low, high

    def _real_inputs(self, op: Operator) -> list[Tensor]:
        """The inputs that a shared form must hold. Fillers, and bounds of a clamp, saturate."""
        inputs = dict.fromkeys(data_inputs(op).values())
        is_clamp = spec_of(op).keeps
        return [t for t in inputs if t not in self.fillers and not (is_clamp and t.is_constant)]

    def _demanded(self, op: Operator) -> Form | None:
        """The shared form, where it does not follow from the inputs."""
        dtype = self._dtype(op)
        stated = [self.ranges.stated[t] for t in op.outputs if t in self.ranges.stated]
        symmetric = spec_of(op).symmetric
        if stated or symmetric:
            limits = union(*stated) if stated else self._needed(op)
            return form_for(limits, dtype, symmetric=symmetric)
        return self._variables.get(op)

    def _needed(self, op: Operator) -> Limits:
        spec, inputs = spec_of(op), self._real_inputs(op)
        changes_range = spec.symmetric or not inputs or len(inputs) < len(data_inputs(op))
        outputs = [t for t in data_outputs(op) if changes_range and t not in self.fillers]
        return union(*(self._limits(tensor, self.layers[op]) for tensor in inputs + outputs))

    def _wish(self, op: Operator) -> None:
        dtype, layer = self._dtype(op), self.layers[op]
        demanded = form = self._demanded(op)
        if form is None:
            needed = self._needed(op)
            wishes = (self._wished.get((tensor, dtype)) for tensor in data_outputs(op))
            form = next((wish for wish in wishes if wish and _holds(wish, needed)), None)
            if form is None and len(data_inputs(op)) > 1:
                form = form_for(needed, dtype)
        if form is None:
            return
        for tensor in self._real_inputs(op):
            if tensor.is_constant or tensor in self.ranges.stated:
                continue
            limits = self._limits(tensor, layer)
            is_sole_reader = tensor.readers == [op] and tensor not in self.outputs
            is_near = form.step <= _SHARING_LOSS * form_for(limits, dtype).step
            if is_sole_reader or (is_near and (not demanded or _holds(form, limits))):
                self._wished.setdefault((tensor, dtype), form)

    def _shared(self, op: Operator) -> tuple[dict[int, Form], Form]:
        dtype, layer, inputs = self._dtype(op), self.layers[op], data_inputs(op)
        if layer.weights and layer.weights[0].is_lookup:
            table = layer.weights[0]
            low, high = self.ranges.constants.extremes(table.tensor, table.axis)
            form = form_for((float(low.min()), float(high.max())), dtype, symmetric=True)
            return {table.position: form}, form
        activations = [t for t in self._real_inputs(op) if not t.is_constant]
        given = {self.form(tensor, dtype, layer) for tensor in activations}
        # A saturated filler comes in the form of the real values around it.
        given = given or {self.written[t] for t in inputs.values() if t in self.written}
        given = {form for form in given if form.dtype is dtype}
        shared = self._demanded(op)
        if shared is None and len(given) == 1:
            [only] = given
            if len(inputs) == 1 or _holds(only, self._needed(op)):
                shared = only
        if shared is None:
            needed = self._needed(op)
            wishes = [self._wished.get((tensor, dtype)) for tensor in data_outputs(op)]
            shared = next((w for w in wishes if w and _holds(w, needed)), form_for(needed, dtype))
        return dict.fromkeys(inputs, shared), shared

    def _separate(self, op: Operator) -> tuple[dict[int, Form], Form]:
        dtype, layer, spec = self._dtype(op), self.layers[op], spec_of(op)
        reads = {}
        for position, tensor in data_inputs(op).items():
            form = self.form(tensor, DType.INT8 if position == spec.always_int8 else dtype, layer)
            least = _LEAST_FIXED_INPUT_STEP / abs(op.option("beta") or 1) if spec.fixed else 0
            reads[position] = form if form.step >= least else form_for(form.span, dtype, least)
        if spec.scale is Scale.FIXED:
            return reads, spec.fixed[dtype]
        steps = [form.step for form in reads.values()]
        if layer.precision.weights:
            least = self._least_layer_step(layer, steps[0])
        else:
            least = spec.least_output_step(steps) if spec.least_output_step else 0
        form = self.form(op.outputs[0], dtype, layer)
        return reads, form if form.step >= least else form_for(form.span, dtype, least)

    def _least_layer_step(self, layer: Layer, input_step: float) -> float:
        assert layer.precision.weights is not None
        [weights] = layer.weights
        peak = self.ranges.constants.peak(weights.tensor, weights.axis)
        product = input_step * peak / layer.precision.weights.limits[1]
        if bias := bias_of(layer.op):
            product = max(product, self.ranges.constants.range(bias).peak / 2**30)
        return product / _MULTIPLIER_LIMIT


def _holds(form: Form, limits: Limits) -> bool:
    low, high = form.span
    return low - form.step <= limits[0] and limits[1] <= high + form.step
