"""Finds the float operator behind each quantized one, and the channels that a pass rescaled.

A gain is the factor by which a channel was rescaled. It is fitted to the constants of the operator
that writes the tensor. Damaged constants look the same, so it counts only if the readers undo it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from ptq.analysis.gates import OPEN, GatedActivation, gate_of
from ptq.analysis.probing import probed
from ptq.formats.reader import densified
from ptq.graph import Array, Operator, Subgraph, Tensor
from ptq.graph.calls import CALLS
from ptq.ops import CONVERSIONS, Role, Weights, bias_of, spec_of
from ptq.ops.precision import is_stored, unconverted

_LOOKAHEAD = 16
"""How many candidates are tried for an operator whose inputs have no counterparts."""
_SAMPLED_VALUES = 4096
"""About this many values of a constant tell it from others of its shape."""
_LEAST_GAIN = 0.01
_MARGIN = 0.8
"""An error must shrink to this share to count as smaller."""

Gains = dict[Tensor, Array]
"""For tensors of the quantized graph: its values over the float graph's, along the last axis."""


@dataclass
class Match:
    """For operators and tensors of the quantized graph, their counterparts in the float one."""

    original_graph: Subgraph
    graph: Subgraph
    operators: dict[Operator, Operator]
    tensors: dict[Tensor, Tensor]
    parts: set[Operator] = field(default_factory=set)
    """The steps of lowered operators, except the last step, which is the match."""

    def original(self, tensor: Tensor) -> Tensor | None:
        return self.tensors.get(unconverted(tensor))

    @cached_property
    def gates(self) -> dict[Operator, GatedActivation]:
        """The gated activation that each operator of the quantized graph belongs to."""
        found = (gate_of(tensor, self.graph.outputs) for tensor in self.graph.tensors)
        return {op: gate for gate in found if gate for op in gate.ops}


def match_graphs(original: Subgraph, quantized: Subgraph, inputs: Mapping[Tensor, Tensor]) -> Match:
    match, unmatched = Match(original, quantized, {}, dict(inputs)), _Unmatched(original)
    for op in quantized.operators:
        if op.kind in CONVERSIONS or inputs.keys() & op.outputs:
            continue
        if unmatched.has_part(op):
            match.parts.add(op)
        elif original_op := _counterpart(op, match, unmatched):
            unmatched.take(original_op)
            match.operators[op] = original_op
            if op.kind in CALLS:
                match.tensors |= same_io(original_op.outputs, op.outputs)
            else:
                match.tensors.update(zip(op.outputs, _after_fusion(op, original_op), strict=True))
            pairs = zip(op.inputs, original_op.inputs, strict=False)
            match.tensors.update((a, b) for a, b in pairs if a and b and a.is_variable)
        elif _is_rescaling(op) and (source := match.original(activations(op)[0])):
            match.tensors[op.outputs[0]] = source
    return match


def same_io(original: list[Tensor], quantized: list[Tensor]) -> dict[Tensor, Tensor]:
    """Each quantized tensor's float one: by position, or by name if some became constants."""
    if len(original) == len(quantized):
        return dict(zip(quantized, original, strict=True))
    rest = iter(original)
    found = (
        next((a for a in rest if b.name.startswith(a.name) and a.shape == b.shape), None)
        for b in quantized
    )
    return {b: a for b, a in zip(quantized, found, strict=True) if a}


def activations(op: Operator) -> list[Tensor]:
    return [tensor for tensor in op.operands if not is_stored(tensor)]


def readers(tensor: Tensor) -> Iterator[Operator]:
    """The operators that compute with a tensor, in whatever form."""
    for op in tensor.readers:
        yield from readers(op.outputs[0]) if op.kind in CONVERSIONS else [op]


def real_values(constant: Tensor) -> Array:
    source = unconverted(constant)
    return source.form.decode(densified(source) if source.sparsity else source.stored())


class _Unmatched:
    def __init__(self, graph: Subgraph) -> None:
        self._by_kind: dict[object, dict[Operator, None]] = defaultdict(dict)
        self._by_name: dict[str, list[Operator]] = defaultdict(list)
        for op in graph.operators:
            if op.kind not in CONVERSIONS:
                self._by_kind[_kind(op)][op] = None
                self._by_name[op.name].append(op)

    def __contains__(self, op: Operator) -> bool:
        return op in self._by_kind[_kind(op)]

    def take(self, op: Operator) -> None:
        del self._by_kind[_kind(op)][op]

    def next_like(self, op: Operator) -> list[Operator]:
        return list(islice(self._by_kind[_kind(op)], _LOOKAHEAD))

    def has_part(self, op: Operator) -> bool:
        """Whether the operator is named like a step of a lowered float operator."""
        whole = re.fullmatch(rf"(.*)_\d+_{op.kind.lower()}", op.name, re.DOTALL)
        return bool(whole and self._by_name.get(whole[1]) and not self._by_name.get(op.name))

    def namesake(self, op: Operator) -> Operator | None:
        named = self._by_name[op.name]
        fits = len(named) == 1 and named[0] in self and _sizes(named[0]) == _sizes(op)
        return named[0] if fits else None


def _counterpart(op: Operator, match: Match, unmatched: _Unmatched) -> Operator | None:
    sources = [match.original(tensor) for tensor in activations(op)]

    def shared_inputs(other: Operator) -> int:
        return sum(a is unconverted(b) for a, b in zip(sources, activations(other), strict=False))

    def fit(other: Operator) -> tuple[object, ...]:
        likeness = round(_likeness(op, other), 1)
        return likeness, other.name == op.name, other.options == op.options, -other.number

    namesake = unmatched.namesake(op)
    is_lowered = any(unconverted(tensor).producer in match.parts for tensor in op.operands)
    if namesake and (
        is_lowered or namesake.kind not in (op.kind, op.option("fused_activation_function"))
    ):
        return namesake
    near = {r: None for source in sources if source for r in readers(source)}
    alike = (other for other in near if _kind(other) == _kind(op) and other in unmatched)
    if found := [other for other in alike if _is_rescaling(other) == _is_rescaling(op)]:
        most = max(map(shared_inputs, found))
        found = [other for other in found if shared_inputs(other) == most]
    # Here the converter has added, removed or replaced an operator.
    elif namesake:
        return namesake
    elif not _is_rescaling(op) or None in sources:
        found = [other for other in unmatched.next_like(op) if _likeness(op, other) > 0.5]
    return max(found, key=fit) if len(found) > 1 else next(iter(found), None)


def _likeness(op: Operator, other: Operator) -> float:
    """Compares the largest constants: 1 if they are alike or absent, about 0 if unrelated."""
    ours, theirs = (
        sorted(filter(is_stored, o.operands), key=lambda t: -t.size) for o in (op, other)
    )
    if not ours or not theirs or ours[0].size != theirs[0].size:
        return float(not ours and not theirs)
    a, b = _first_values(ours[0]), _first_values(theirs[0])
    if a.dtype.kind != "f" or a.size != b.size:
        return float(np.array_equal(a, b))
    # Signs survive both rounding and the rescaling of channels.
    votes = np.sign(np.nan_to_num(a)) * np.sign(np.nan_to_num(b))
    return float(votes.sum() / np.abs(votes).sum()) if votes.any() else 1


def _first_values(constant: Tensor) -> Array:
    source = unconverted(constant)
    if source.sparsity or source.size <= _SAMPLED_VALUES:
        return real_values(source).ravel()[:_SAMPLED_VALUES]
    rows = slice(0, -(-_SAMPLED_VALUES * source.shape[0] // source.size))
    values = source.form.rows(rows, source.shape).decode(source.stored()[rows])
    return values.ravel()[:_SAMPLED_VALUES]


def _after_fusion(op: Operator, original_op: Operator) -> list[Tensor]:
    """Where the converter fused an activation in, that activation's result is the output."""
    fused = op.option("fused_activation_function")
    if fused != original_op.option("fused_activation_function"):
        for reader in readers(original_op.outputs[0]):
            if reader.kind == fused:
                return reader.outputs
    return original_op.outputs


def _is_rescaling(op: Operator) -> bool:
    data = activations(op)
    return op.kind == "MUL" and len(data) == 1 and data[0].shape == op.outputs[0].shape


def _kind(op: Operator) -> object:
    return op.kind, op.custom_code, () if op.kind in CALLS else _sizes(op)


def _sizes(op: Operator) -> tuple[int, ...]:
    return tuple(tensor.size for tensor in op.outputs)


class _Fit(NamedTuple):
    gain: Array
    error: float
    """The difference of the two operators' constants, as a share of their energy."""
    residue: float
    """What is left of the error once the gain is taken out."""
    is_channelwise: bool
    """Each output reads one channel, so its gain can make up for any gain of the input."""


def find_gains(match: Match) -> Gains:
    """The gains of the tensors that a pass rescaled, and that all their readers expect."""
    suspects = _followed(match, set(match.graph.tensors))
    outputs = {unconverted(tensor) for tensor in match.graph.outputs}
    confirmed: set[Tensor] = set()
    for tensor, gain in reversed(suspects.items()):
        verdicts = (_expects(op, match, gain, confirmed) for op in readers(tensor))
        if tensor not in outputs and all(verdicts):
            confirmed.add(tensor)
    return _followed(match, confirmed)


def _followed(match: Match, allowed: Container[Tensor]) -> Gains:
    gains: Gains = {}
    for op in match.graph.operators:
        if op.kind in CONVERSIONS or not op.outputs or op.outputs[0] not in allowed:
            continue
        output, sources = op.outputs[0], map(unconverted, activations(op))
        given = [gains[tensor] for tensor in sources if tensor in gains]
        gain = next(iter(given), None)
        if gate := match.gates.get(op):
            if output is gate.output and (gain := gains.get(unconverted(gate.input))) is not None:
                gains[output] = gain * _slope_ratio(gate, match)
        elif fit := _fit(op, match, gain):
            if fit.residue < fit.error / 2 and np.abs(fit.gain - 1).max() > _LEAST_GAIN:
                gains[output] = fit.gain
        elif op.kind == "MUL" and len(given) == 2 and given[0].size == given[1].size:
            gains[output] = given[0] * given[1]
        elif gain is not None and output.shape and output.shape[-1] % gain.size == 0:
            gains[output] = np.resize(gain, output.shape[-1])
    return gains


def _slope_ratio(gate: GatedActivation, match: Match) -> float:
    """How much steeper the open gate is than in the float model."""
    x, y, values = match.original(gate.input), match.original(gate.output), np.array([OPEN])
    ours, theirs = gate.outputs_for(values), probed(y, x, values) if x and y else None
    return 1 if ours is None or theirs is None else float(np.median(ours / theirs))


def _expects(op: Operator, match: Match, gain: Array, confirmed: Container[Tensor]) -> bool:
    """Whether a reader is made for an input with this gain."""
    if gate := match.gates.get(op):
        return gate.output in confirmed
    passes_it_on = bool(op.outputs) and op.outputs[0] in confirmed
    if not (given := _fit(op, match, gain)) or not (plain := _fit(op, match, None)):
        return passes_it_on or op.kind == "SHAPE"
    if passes_it_on:
        return given.is_channelwise or _MARGIN * given.residue <= plain.residue + 1e-9
    return given.error < _MARGIN * plain.error


def _fit(op: Operator, match: Match, input_gain: Array | None) -> _Fit | None:
    if (matrices := _matrices(op, match)) is None:
        return None
    want, got = matrices
    is_channelwise = got.shape[-1] == 1
    if input_gain is not None:
        if input_gain.size != len(got) * got.shape[-1]:
            return None
        # In the units of the quantized weights, where all have the same rounding error.
        want = want / input_gain.reshape(len(got), 1, 1, -1)
    want, got = (m.reshape(m.shape[0] * m.shape[1], -1) for m in (want, got))

    def errors(gain: Array) -> Array:
        return np.asarray(np.square(got / gain[..., None] - want).sum(-1))

    with np.errstate(all="ignore"):
        gain = np.vecdot(got, got) / np.vecdot(want, got)
        # Biases are hardly rounded, so they show a gain better, unless they were corrected.
        of_bias = np.resize(_bias(op) / _bias(match.operators.get(op, op)), gain.size)
        contradicts = errors(of_bias) > 1.5 * errors(gain)
        gain = np.where(_is_gain(of_bias) & ~contradicts, of_bias, gain)
        gain[~_is_gain(gain)] = 1
        energy = np.square(want).sum()
        error, residue = (errors(each).sum() / energy for each in (np.ones(1, np.float32), gain))
        return _Fit(gain, error, residue, is_channelwise)


def _is_gain(values: Array) -> Array:
    return np.asarray(np.isfinite(values) & (values > 0))


def _bias(op: Operator) -> Array:
    bias = bias_of(op)
    return real_values(bias).ravel() if bias and is_stored(bias) else np.zeros(1, np.float32)


def _matrices(op: Operator, match: Match) -> tuple[Array, Array] | None:
    """A linear operator's factors in both models, as [groups, outputs, taps, input channels]."""
    original_op = match.operators.get(op)
    if (got := _factors(op)) is None:
        return None
    want = _factors(original_op) if original_op else np.ones_like(got) if op.kind == "MUL" else None
    return (want, got) if want is not None and want.shape == got.shape else None


def _factors(op: Operator) -> Array | None:
    spec, data = spec_of(op), activations(op)
    if not data or not data[0].shape:
        return None
    for position, tensor in enumerate(op.inputs):
        if tensor is None or not is_stored(tensor) or not tensor.size:
            continue
        channels = data[0].shape[-1:]
        if op.kind == "MUL" and tensor.shape[-1:] == channels == (tensor.size,):
            return real_values(tensor).astype(np.float32).reshape(-1, 1, 1, 1)
        if spec.role(position) in (Role.WEIGHTS, Role.TABLE) and tensor.shape:
            weights = Weights.at(op, position)
            if (patches := weights.patches) and not patches.channels_first:
                matrix = weights.matrix(real_values(tensor))
                return matrix.reshape(*matrix.shape[:2], -1, patches.depth)
    return None
