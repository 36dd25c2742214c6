"""The algorithm manager: asks algorithms what to measure, settles scales, and gathers the plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from ptq.analysis.aliases import Aliases
from ptq.analysis.masks import HUGE
from ptq.analysis.prequantized import keeps_integers
from ptq.calibration import Measure, Request
from ptq.calibration.sequential import Streams
from ptq.data import Samples
from ptq.errors import DataError
from ptq.graph import FLOAT, Array, Buffer, DType, Form, Model, Operator, Tensor
from ptq.graph.buffers import PIECE_BYTES, Computed
from ptq.graph.calls import CALLS
from ptq.ops import Role, Weights, data_inputs, data_outputs, spec_of, weights_of
from ptq.ops.recurrent import SEQUENCE_LSTM
from ptq.planning.algorithm import (
    Context,
    Layer,
    Operand,
    Plan,
    TensorTransformationParams,
    Transformation,
    algorithm_name,
    algorithm_of,
)
from ptq.planning.choose import Choice
from ptq.planning.layers import RecurrentLayer, cell_requests, completed
from ptq.planning.prequantized import with_own_integers
from ptq.planning.ranges import Constants, Limits, Ranges, all_ranges
from ptq.planning.solve import IntegerTypes, Scales
from ptq.planning.subgraphs import SubgraphBoundary
from ptq.progress import tracked
from ptq.recipe.matching import Settings
from ptq.targets import Target

Params = list[TensorTransformationParams]

_MOST_PRODUCTS = 1 << 26
"""The most pairs of inputs of a sequential layer: 256 MB, of which several copies are made."""
_ROUNDING_SHARE = 6
"""Rounding takes one part in so many of a sequential layer's time."""
_LEAST_TABLE_SHARE = 0.05
"""Of all weights, for a table to be rounded before the sequential layers."""


class AlgorithmManager:
    """Calls the algorithm that each operator's rule names."""

    def __init__(
        self, aliases: Aliases, target: Target, inputs: IntegerTypes, outputs: IntegerTypes
    ) -> None:
        self._aliases, self._model, self._target = aliases, aliases.model, target
        self.inputs, self.outputs = inputs, outputs
        self._algorithm = cache(algorithm_of)
        self.samples: Samples | None = None
        """For `sequential`, which has no effect without them."""

    def requests(
        self, choices: Iterable[Choice], stated: Iterable[Tensor]
    ) -> Iterator[Request[Measure]]:
        """The measures that `plan` will need for these choices."""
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
            is_rounded = keeps_integers(layer.weights, layer.precision)
            rest = replace(layer, weights=[]) if is_rounded else layer
            for request in self._algorithm(layer.settings).calibrate(rest):
                if request.patches or request.tensor not in stated:
                    yield request

    def plan(
        self,
        choices: Collection[Choice],
        ranges: Ranges,
        masks: Collection[Tensor],
        context: Context,
        boundaries: Collection[SubgraphBoundary] = (),
    ) -> Plan:
        """Solves the forms of the activations, and has the algorithms materialize each layer."""
        layers = self._layers(choices)

        @cache
        def calibrated(tensor: Tensor, layer: Layer) -> Limits:
            return self._algorithm(layer.settings).activation_range(tensor, layer, context)

        static = {op: layer for op, layer in layers.items() if layer.precision.mode == "static"}
        outputs = {tensor for graph in self._model.subgraphs for tensor in graph.outputs}
        # An LSTM reads its own output again, whatever its readers would discard of it.
        outputs.update(op.outputs[0] for op in static if op.kind == SEQUENCE_LSTM)
        scales = Scales(static, self._target, self._aliases, ranges, masks, calibrated, outputs)
        for tensor, dtype in (self.inputs | self.outputs).items():
            _refuse_mask(tensor, dtype, scales)
        scales.solve(_signed(self.inputs), _signed(self.outputs), boundaries)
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
            _io_forms(self.inputs, scales),
            _io_forms(self.outputs, scales),
            {each.tensor for choice in choices if choice.stays_sparse for each in choice.weights},
            {op: cell.intermediates for op, cell in cells.items()},
            self._target.missing_conversions,
        )
        for boundary in boundaries:
            boundary.add_to(plan, scales.of_boundary(boundary))
        return plan

    def _materialized(self, layers: Collection[Layer], context: Context) -> dict[Layer, Params]:
        def materialize(layer: Layer, context: Context) -> Params:
            if keeps_integers(layer.weights, layer.precision):
                return list(with_own_integers(layer))
            return list(self._algorithm(layer.settings).materialize(layer, context))

        if self.samples and any(layer.is_sequential for layer in layers):
            return in_sequence(self._model, self.samples, layers, context, materialize)
        in_order = tracked("Quantizing", layers, _costs(layers))
        return {layer: materialize(layer, context) for layer in in_order}

    def _layers(self, choices: Iterable[Choice]) -> dict[Operator, Layer]:
        able = cache(partial(can_be_sequential, self._model))
        return {
            choice.op: Layer(
                choice.op,
                choice.settings if self.samples else _in_parallel(choice.settings),
                choice.got,
                choice.weights if choice.got.weights else [],
                self._target.bias_type(choice.got.activations),
                is_sequential=bool(choice.settings.weights.sequential and self.samples)
                and choice.op in able(self.samples),
            )
            for choice in choices
            if choice.got.mode != "float" and not choice.is_prequantized
            if not (choice.is_static and choice.op.kind in CALLS)
        }


def _in_parallel(settings: Settings) -> Settings:
    if not settings.weights.sequential:
        return settings
    return replace(settings, weights=settings.weights.model_copy(update={"sequential": False}))


def _signed(side: IntegerTypes) -> IntegerTypes:
    return {t: DType.INT8 if dtype is DType.UINT8 else dtype for t, dtype in side.items()}


def _io_forms(side: IntegerTypes, scales: Scales) -> dict[Tensor, Form]:
    forms = {tensor: scales.of_io(tensor, dtype) for tensor, dtype in _signed(side).items()}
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


def can_be_sequential(model: Model, samples: Samples) -> set[Operator]:
    """Layers that the samples reach, and whose inputs do not depend on their own weights.

    A table that is also the head is rounded first, so that the layers make up for its error. The
    head's inputs then take a run of their own, which a very small table is not worth.
    """
    fed = {model.entries[entry].subgraph for entry in samples.entries}
    found = [(g, w) for g in model.subgraphs for op in g.operators for w in weights_of(op)]
    counts = Counter((graph, w.tensor.buffer) for graph, w in found if not w.is_lookup)
    reused = {buffer for (_, buffer), count in counts.items() if count > 1}
    sizes = {weights.tensor.buffer: weights.tensor.size for _, weights in found}
    least = _LEAST_TABLE_SHARE * sum(sizes.values())
    reused |= {w.tensor.buffer for _, w in found if w.is_lookup and w.tensor.size >= least}
    return {
        weights.op
        for graph, weights in found
        if graph in fed and weights.tensor.buffer not in reused
        if weights.input and not weights.input.is_constant and (patches := weights.patches)
        if patches.groups * patches.width**2 <= _MOST_PRODUCTS
    }


def in_sequence(
    model: Model,
    samples: Samples,
    layers: Collection[Layer],
    context: Context,
    materialize: Callable[[Layer, Context], Params],
) -> dict[Layer, Params]:
    """Materializes the layers in order, so that each makes up for the errors of those before."""
    # A table that a sequential layer shares is rounded with it. Until then its rows count as exact.
    followers = {
        reader
        for group in context.sharers.values()
        for reader, weights in group
        if weights.is_lookup and _sequential(group)
    }
    layers = [layer for layer in layers if layer not in followers]
    streams = Streams(model, samples, [layer.op for layer in layers if layer.weights])
    found: dict[Layer, Params] = {}
    memo = context.memo
    # The samples pass through all sequential layers but the last.
    passed = {*[layer for layer in layers if layer.is_sequential][:-1]}
    costs = [
        cost if layer in passed else cost // _ROUNDING_SHARE
        for layer, cost in zip(layers, _costs(layers), strict=True)
    ]
    for layer in tracked("Quantizing", layers, costs):
        if layer in found:
            continue
        group, own = [each for w in layer.weights for each in context.sharers.get(w, ())], context
        if readers := _sequential(group):
            own = replace(context, constants=Constants(), memo=memo, drift=streams.drift(readers))
        decoded = cache(_decoded)
        for reader in dict.fromkeys([layer, *(reader for reader, _ in group)]):
            found[reader] = found.get(reader) or materialize(reader, own)
            if reader.weights and reader not in followers:
                keys = {p.operand.position: _values_key(p) for p in found[reader] if _is_weights(p)}
                streams.settle(reader.op, {at: decoded(*key) for at, key in keys.items()})
                # A result holds only after the same weights, so each history has its own memo.
                memo = memo.setdefault((reader.op, *keys.values()), {})
    return found


def _costs(layers: Iterable[Layer]) -> list[int]:
    """For each layer, how many weights it has that no earlier one shares."""
    seen: set[Buffer | None] = set()
    costs = []
    for layer in layers:
        costs.append(sum(w.tensor.size for w in layer.weights if w.tensor.buffer not in seen))
        seen.update(w.tensor.buffer for w in layer.weights)
    return costs


def _sequential(group: list[tuple[Layer, Weights]]) -> list[Weights]:
    """The weights of the layers in the group, if all of those are sequential."""
    layers = [(reader, weights) for reader, weights in group if not weights.is_lookup]
    return [w for _, w in layers] if all(reader.is_sequential for reader, _ in layers) else []


def _is_weights(params: TensorTransformationParams) -> bool:
    tensor = params.operand.tensor
    return params.operand.role in (Role.WEIGHTS, Role.BIAS) and bool(tensor and tensor.is_constant)


def _values_key(
    params: TensorTransformationParams,
) -> tuple[Buffer | None, tuple[int, ...], Form, Buffer | None]:
    tensor = params.operand.tensor
    assert tensor is not None
    form = FLOAT if params.transformation is Transformation.NO_QUANTIZE else params.form
    return tensor.buffer, tensor.shape, form, params.stored


def _decoded(
    values: Buffer | None, shape: tuple[int, ...], form: Form, stored: Buffer | None
) -> Tensor:
    """A float constant with the values that are left in a form. They are made when read."""
    source = Tensor("decoded", shape, FLOAT, values)
    rounded = source.like("", form, stored or source.encoded(form))

    def decode(integers: Array, rows: slice) -> Array:
        return FLOAT.dtype.pack(form.rows(rows, shape).decode(integers))

    pieces = partial(rounded.pieces, decode, PIECE_BYTES // 4)
    return source.like(source.name, FLOAT, Computed(4 * source.size, pieces))
