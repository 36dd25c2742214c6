"""The pass `equalize_activations`, which gives the channels of each activation a similar range."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ptq.plugin import (
    Array,
    Measure,
    Model,
    OpBuilder,
    Operator,
    Pass,
    PassContext,
    Reaches,
    Request,
    Rewrite,
    Scale,
    Tensor,
    gate_of,
    spec_of,
)

from ..tails import Span, span_of
from .channels import ChannelGroup, ChannelGroups, carried, is_linear, layer_weights
from .factors import Part, Rounded, factors_of
from .gates import KnownGate

_LEAST_SLOPE = 0.15
_Gates = Mapping[Operator, KnownGate]
"""The gate that each operator belongs to."""


@dataclass(frozen=True)
class EqualizeActivations(Pass):
    """Evens out channels through gates, squeeze-and-excitation and residual sums.

    All channels of an int8 activation share one scale, so the narrow ones get few levels. The
    layers that write a channel divide it by a factor, and those that read it take that back.
    """

    weight_bits: int = 8
    """The fewer bits the weights get, the less unevenness they can take over."""

    is_optional = True

    def __post_init__(self) -> None:
        if self.weight_bits not in range(2, 9):
            raise ValueError(f"weight_bits should be from 2 to 8, not {self.weight_bits!r}")

    def matches(self, model: Model, context: PassContext) -> bool:
        graph = _Graph(model, context.pinned)
        # Without gates the activations gain little, and narrow weights would lose more.
        return bool(graph.groups) and (graph.has_gates or self.weight_bits == 8)

    def requests(self, model: Model, context: PassContext) -> Iterator[Request[Measure]]:
        for group in _Graph(model, context.pinned).groups:
            yield from (Request(Reaches, tensor, is_optional=True) for tensor in _measured(group))

    def run(self, model: Model, context: PassContext) -> Rewrite | None:
        graph, count = _Graph(model, context.pinned), len(model.operators)
        changes: list[_Change] = []
        for group in graph.groups:
            seen = {t: context.measurements.get(Request(Reaches, t)) for t in _measured(group)}
            spans = {t: found for t, each in seen.items() if (found := graph.span(t, each))}
            if len(spans) == len(seen):
                changes += _changes(graph.pieces(group), spans, self.weight_bits)
        # Only now, so that every choice is made on the weights and activations that were measured.
        for change in changes:
            change.apply()
        if not changes:
            return None
        rescaled = sum(len(change.piece.group.tensors) for change in changes)
        counts = f"tensors rescaled: {rescaled}, operators added: {len(model.operators) - count}"
        return Rewrite(f"equalize_activations: evened out channels ({counts}).")


class _Link(NamedTuple):
    """Where a MUL can change the factors: a skip connection, or squeeze-and-excitation."""

    op: Operator
    source: Tensor
    multiplied: Tensor
    """The operand that gets the MUL: the source, or the few values that excite it."""


class _Piece(NamedTuple):
    """The tensors of a group between two links."""

    group: ChannelGroup
    gates: list[KnownGate]
    link: _Link | None = None
    """The link that leads into it."""


class _Change(NamedTuple):
    piece: _Piece
    factors: Array
    ratios: Array | None
    """The constant of the MUL at its link, if it needs one."""

    def apply(self) -> None:
        group, gates, link = self.piece
        group.divide(self.factors)
        for gate in gates:
            gate.rewrite(self.factors, group.editor)
        if link and self.ratios is not None:
            new = OpBuilder(link.op)
            new.binary("MUL", link.multiplied, new.constant(self.ratios))
            group.editor.insert_before([link.op], *new.ops)


def _changes(pieces: list[_Piece], spans: Mapping[Tensor, Span], bits: int) -> Iterator[_Change]:
    parts: list[Part] = []
    owners: dict[Tensor, Part] = {}
    for group, gates, link in pieces:
        slopes = {each.gate.input: _slopes(each, spans) for each in gates}
        tensors = [Rounded(spans[t].guarded(), slopes.get(t, 1)) for t in _rounded(group)]
        gate_noise = sum(each.formula.added_width**2 for each in gates)
        parts.append(part := Part(tensors, group.reading_weights, bits, gate_noise))
        owners |= dict.fromkeys(group.tensors, part)
        if link:
            excitation = 1 if link.multiplied is link.source else spans[link.multiplied].peaks
            part.product = Rounded(spans[link.source].guarded().times(np.asarray(excitation)))
            part.parent = owners[link.source]
            part.parent.children.append(part)
    factors = factors_of(parts)
    for piece, part in zip(pieces, parts, strict=True):
        own, given = factors[part], factors[part.parent or part]
        if np.ptp(own):
            yield _Change(piece, own, None if own is given else given / own)


def _slopes(known: KnownGate, spans: Mapping[Tensor, Span]) -> Array:
    """About how steep the gate is where each channel lies. It is flat for those far below 0."""
    slopes = spans[known.gate.output].peaks / spans[known.gate.input].peaks.clip(1e-30)
    return np.asarray(slopes.clip(_LEAST_SLOPE * known.gain))


def _rounded(group: ChannelGroup) -> list[Tensor]:
    """The tensors that have a scale of their own."""
    return [t for t in group.tensors if t.producer and spec_of(t.producer).scale is not Scale.SAME]


def _measured(group: ChannelGroup) -> list[Tensor]:
    links = (_link_of(tensor.producer) for tensor in group.tensors if tensor.producer)
    return [*group.tensors, *(link.multiplied for link in links if link)]


def _link_of(op: Operator) -> _Link | None:
    if op.kind not in ("ADD", "SUB", "MUL") or any(t.is_constant for t in op.operands):
        return None
    small, large = sorted(op.operands, key=lambda tensor: tensor.size)
    if op.kind == "MUL":
        is_excitation = small.size < large.size and small.shape[-1:] == large.shape[-1:]
        return _Link(op, large, small) if is_excitation else None
    skips = [tensor for tensor in op.operands if len(tensor.readers) > 1]
    return _Link(op, skips[0], skips[0]) if len(skips) == 1 else None


class _Graph:
    """The channel groups of a model that reach through gates, and their pieces."""

    def __init__(self, model: Model, pinned: Collection[Tensor]) -> None:
        self._model = model
        exposed = {*pinned, *(tensor for graph in model.subgraphs for tensor in graph.outputs)}
        found = (gate_of(t, exposed) for t in model.tensors if t.is_float and t.producer)
        known = filter(None, map(KnownGate.of, filter(None, found)))
        self._gates: _Gates = {op: each for each in known for op in each.gate.ops}
        self.has_gates = bool(self._gates)
        self._whole = _GatedGroups(model, pinned, self._gates)
        self._cut = _CutGroups(model, pinned, self._gates)

    @cached_property
    def groups(self) -> list[ChannelGroup]:
        inputs = (t for graph in self._model.subgraphs for t in self._whole.layer_inputs(graph))
        found = dict.fromkeys(self._whole.of(tensor) for tensor in inputs if tensor.shape[-1] > 1)
        return [group for group in found if group and _rounded(group)]

    def span(self, tensor: Tensor, seen: Reaches | None) -> Span | None:
        gate = next((self._gates[op].gate for op in tensor.readers if op in self._gates), None)
        return span_of(seen, gate)

    def pieces(self, group: ChannelGroup) -> list[_Piece]:
        """Cuts a group at its links, if that gives a tree with gates only at its root."""
        producers = [t.producer for t in group.tensors if t.producer]
        gates = list(dict.fromkeys(self._gates[op] for op in producers if op in self._gates))
        links = [link for op in producers if op not in self._gates and (link := _link_of(op))]
        entered = {self._cut.of(link.op.outputs[0]): link for link in links}
        roots = {self._cut.of(tensor) for tensor in group.tensors}.difference(entered)
        root = roots.pop() if len(roots) == 1 and len(entered) == len(links) else None
        if root is None or any(each.gate.input not in root.tensors for each in gates):
            return [_Piece(group, gates)]
        pieces = [_Piece(root, gates)]
        for piece in pieces:
            below = ((g, link) for g, link in entered.items() if link.source in piece.group.tensors)
            pieces += [_Piece(each, [], link) for each, link in below if each]
        return pieces if len(pieces) > len(links) else [_Piece(group, gates)]


class _GatedGroups(ChannelGroups):
    """Channel groups that reach through gates and excitations, and end only at layers."""

    def __init__(self, model: Model, pinned: Collection[Tensor], gates: _Gates) -> None:
        super().__init__(model, pinned)
        self._gates = gates
        # Only the constants of layers change, so others, such as paddings, may be shared.
        self._keep -= {t for t in self._keep if t.is_constant and (t.size == 1 or not t.is_float)}

    def _absorbs(self, op: Operator) -> bool:
        return bool(layer_weights(op))

    def _carried(self, op: Operator, member: Tensor) -> list[Tensor]:
        if known := self._gates.get(op):
            return [known.gate.input, known.gate.output]
        if op.kind == "MUL" and is_linear(op):
            small, large = sorted(op.operands, key=lambda tensor: tensor.size)
            if small.size < large.size:
                # With a constant for each channel, `smooth` has done this work already.
                return [] if small.is_constant and small.size > 1 else [large, *op.outputs]
        return carried(op)


class _CutGroups(_GatedGroups):
    """The same, which also end at links."""

    def _carried(self, op: Operator, member: Tensor) -> list[Tensor]:
        joined = super()._carried(op, member)
        if op in self._gates or not (link := _link_of(op)):
            return joined
        return [member] if member is link.source else [t for t in joined if t is not link.source]
