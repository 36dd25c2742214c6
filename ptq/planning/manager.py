"""The algorithm manager: asks algorithms what to measure, settles scales, and gathers the plan."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from ptq.calibration import Measure, Request
from ptq.data import Samples
from ptq.errors import DataError
from ptq.graph import FLOAT, DType, Form, Operator, Tensor
from ptq.graph.calls import CALLS
from ptq.ops import Role, Weights, data_inputs, data_outputs, spec_of
from ptq.ops.masks import HUGE
from ptq.ops.recurrent import SEQUENCE_LSTM
from ptq.planning.algorithm import Context, Layer, Operand, algorithm_name, algorithm_of
from ptq.planning.bias import completed
from ptq.planning.calls import Crossing
from ptq.planning.choices import Choice
from ptq.planning.kept import KeepingIntegers
from ptq.planning.plan import Plan
from ptq.planning.ranges import Limits, Ranges, all_ranges
from ptq.planning.recurrent import RecurrentLayer, cell_requests
from ptq.planning.scales import Boundary, Scales
from ptq.planning.sequence import Params, can_be_sequential, in_sequence
from ptq.planning.ties import Ties
from ptq.progress import tracked
from ptq.recipe import Settings
from ptq.targets import Target


class AlgorithmManager:
    def __init__(self, ties: Ties, target: Target, inputs: Boundary, outputs: Boundary) -> None:
        self.ties, self._model, self._target = ties, ties.model, target
        self.inputs, self.outputs = inputs, outputs
        self._algorithm = cache(lambda settings: KeepingIntegers(algorithm_of(settings)))
        self._samples: Samples | None = None

    def round_in_sequence(self, samples: Samples | None) -> None:
        """Without samples for it, `sequential` has no effect."""
        self._samples = samples

    def requests(
        self, choices: Iterable[Choice], stated: Iterable[Tensor]
    ) -> Iterator[Request[Measure]]:
        layers = self._layers(choices).values()
        unknown = {*self.inputs, *self.outputs}
        for layer in layers:
            if layer.precision.mode == "static":
                unknown.update(data_inputs(layer.op).values(), data_outputs(layer.op))
        stated = set(stated)
        needed = {tensor for tensor in unknown - stated if not tensor.is_constant}
        if needed:
            # All of them, so that saved statistics serve any recipe that needs only ranges.
            yield from all_ranges(self._model, needed)
        for layer in layers:
            if layer.precision.mode == "static" and spec_of(layer.op).recurrent:
                yield from cell_requests(layer.op)
            for request in self._algorithm(layer.settings).calibrate(layer):
                if request.patches or request.tensor not in stated:
                    yield request

    def plan(
        self,
        choices: Collection[Choice],
        ranges: Ranges,
        masks: Collection[Tensor],
        context: Context,
        crossings: Collection[Crossing] = (),
    ) -> Plan:
        layers = self._layers(choices)

        @cache
        def calibrated(tensor: Tensor, layer: Layer) -> Limits:
            return self._algorithm(layer.settings).activation_range(tensor, layer, context)

        static = {op: layer for op, layer in layers.items() if layer.precision.mode == "static"}
        outputs = {tensor for graph in self._model.subgraphs for tensor in graph.outputs}
        # An LSTM reads its own output again, whatever its readers would discard of it.
        outputs.update(op.outputs[0] for op in static if op.kind == SEQUENCE_LSTM)
        scales = Scales(static, self._target, self.ties, ranges, masks, calibrated, outputs)
        for tensor, dtype in (self.inputs | self.outputs).items():
            _refuse_mask(tensor, dtype, scales)
        scales.solve(_signed(self.inputs), _signed(self.outputs), crossings)
        groups: dict[object, list[tuple[Layer, Weights]]] = {}
        for op, layer in layers.items():
            reads, written = (scales.reads(op), scales.written(op)) if op in static else ({}, FLOAT)
            layer.operands = list(_operands(layer, reads, written))
            for weights in layer.weights:
                if weights.position not in reads:
                    group = groups.setdefault(_sharing_key(layer, weights), [])
                    group.append((layer, weights))
                    context.sharers[weights] = group
        given = self._materialized(layers.values(), context)
        context.notes[:] = dict.fromkeys(context.notes)  # A layer may have many matrices.
        params = {op: completed(layer, given[layer]) for op, layer in layers.items()}
        cells = {
            op: RecurrentLayer(op, params[op], context) for op in static if spec_of(op).recurrent
        }
        plan = Plan(
            params | {op: cell.params for op, cell in cells.items()},
            _boundary_forms(self.inputs, scales),
            _boundary_forms(self.outputs, scales),
            {each.tensor for choice in choices if choice.stays_sparse for each in choice.weights},
            {op: cell.intermediates for op, cell in cells.items()},
            self._target.missing_conversions,
        )
        for crossing in crossings:
            crossing.add_to(plan, scales.of_crossing(crossing))
        return plan

    def _materialized(self, layers: Collection[Layer], context: Context) -> dict[Layer, Params]:
        def materialize(layer: Layer, context: Context) -> Params:
            return list(self._algorithm(layer.settings).materialize(layer, context))

        if self._samples and any(layer.is_sequential for layer in layers):
            return in_sequence(self._model, self._samples, layers, context, materialize)
        return {layer: materialize(layer, context) for layer in tracked("Quantizing", layers)}

    def _layers(self, choices: Iterable[Choice]) -> dict[Operator, Layer]:
        able = cache(partial(can_be_sequential, self._model))
        return {
            choice.op: Layer(
                choice.op,
                choice.settings if self._samples else _in_parallel(choice.settings),
                choice.got,
                choice.weights if choice.got.weights else [],
                self._target.bias_type(choice.got.activations),
                is_sequential=bool(choice.settings.weights.sequential and self._samples)
                and choice.op in able(self._samples),
            )
            for choice in choices
            if choice.got.mode != "float" and not choice.is_kept
            if not (choice.is_static and choice.op.kind in CALLS)
        }


def _in_parallel(settings: Settings) -> Settings:
    if not settings.weights.sequential:
        return settings
    return replace(settings, weights=settings.weights.model_copy(update={"sequential": False}))


def _signed(side: Boundary) -> Boundary:
    return {t: DType.INT8 if dtype is DType.UINT8 else dtype for t, dtype in side.items()}


def _boundary_forms(side: Boundary, scales: Scales) -> dict[Tensor, Form]:
    forms = {tensor: scales.of_end(tensor, dtype) for tensor, dtype in _signed(side).items()}
    return {
        t: form if side[t] is form.dtype else Form.per_tensor(side[t], form.step, form.zero + 128)
        for t, form in forms.items()
    }


def _refuse_mask(tensor: Tensor, dtype: DType, scales: Scales) -> None:
    if tensor in scales.masks and (seen := scales.ranges.of(tensor)) and seen.peak >= HUGE:
        raise DataError(
            f"{tensor} holds a mask, so it cannot be an {dtype} input or output; "
            "use float32 there, or state its range under `ranges`"
        )


def _sharing_key(layer: Layer, weights: Weights) -> object:
    stored = weights.tensor.buffer, weights.tensor.shape, weights.axis
    wanted = layer.precision.weights, layer.precision.granularity, layer.settings.weights
    return stored, wanted, algorithm_name(layer.settings)


def _operands(layer: Layer, reads: dict[int, Form], written: Form) -> Iterator[Operand]:
    op, spec = layer.op, spec_of(layer.op)
    weights = {each.position: each for each in layer.weights}
    for position in range(max(len(op.inputs), (spec.bias or 0) + 1)):
        tensor, role = op.input(position), spec.role(position)
        if position in reads:
            yield Operand(position, tensor, Role.DATA, reads[position])
        elif position in weights:
            yield Operand(position, tensor, Role.WEIGHTS, weights=weights[position])
        elif tensor is not None or role is Role.BIAS:
            yield Operand(position, tensor, role if role in (Role.BIAS, Role.DATA) else Role.OTHER)
    for position, tensor in enumerate(op.outputs):
        form = written if tensor.is_float else FLOAT
        yield Operand(position, tensor, Role.DATA, form, is_output=True)
