"""Lets the layers that only `decode` has see the tokens that are prefilled.

Prefill stops once it has written the caches. In a copy of the model, it goes on with the rest of
`decode`, batched over its tokens. So no token needs a call of its own, which reads all weights.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from math import prod
from statistics import mode
from typing import NamedTuple

import numpy as np

from ptq.analysis.roles import LOGITS
from ptq.calibration.batching import ELEMENTWISE, REDUCTIONS, RESHAPES, Batch
from ptq.data import Samples
from ptq.graph import Buffer, Model, Operator, Options, Signature, Subgraph, Tensor
from ptq.graph.calls import with_callees
from ptq.graph.editing import Editor, OpBuilder
from ptq.graph.segments import State
from ptq.ops import weights_of
from ptq.runtime.activations import fed_states

_LARGEST_STATE = 1 << 16
"""A state that is no cache is held once for each token."""
_BY_TOKEN = (*ELEMENTWISE, *REDUCTIONS, "STABLEHLO_COMPOSITE", "EMBEDDING_LOOKUP", "GATHER")
"""Operators that keep the tokens apart and in order, if they give as many values for each."""


class StandIn(NamedTuple):
    """An operator of the extended model that does an old one's work."""

    subgraph: int
    op: Operator
    tensors: Mapping[Tensor, Tensor]
    """The new tensors that hold the values of old ones, in that subgraph."""


class Extended(NamedTuple):
    """A model whose prefills also do what only `decode` did. Old tensors keep their places."""

    model: Model
    stand_ins: dict[Operator, list[StandIn]]
    """For each old operator. One of `decode` that prefill has too has none."""
    decode: int | None = None
    """The number of that entry; None if the model is the old one."""


def extended(model: Model, samples: Samples) -> Extended:
    """The model stays as it is unless the samples hand state to a `decode` that can be batched."""
    if len(samples.entries) > 1 and samples.state_names(model):
        lengths = {n: _tokens(model.entries[n].subgraph) for n in sorted(samples.entries)}
        decode = min(lengths, key=lengths.__getitem__)
        if found := _extended(model, samples, decode):
            return found
    return Extended(model, _stand_ins(model, model))


def _stand_ins(model: Model, copy: Model) -> dict[Operator, list[StandIn]]:
    tensors = dict(zip(model.tensors, copy.tensors, strict=True))
    return {
        old: [StandIn(number, new, tensors)]
        for number, graph in enumerate(model.subgraphs)
        for old, new in zip(graph.operators, copy.subgraphs[number].operators, strict=True)
    }


def _extended(model: Model, samples: Samples, decode: int) -> Extended | None:
    copy, old = model.copy(), model.entries[decode].subgraph
    source, states = copy.entries[decode], fed_states(copy, samples)
    stand_ins = _stand_ins(model, copy)
    stand_ins |= {op: [] for op in old.operators}
    for prefill in (copy.entries[entry] for entry in sorted(samples.entries - {decode})):
        if (batch := _Continuation(copy, source, prefill, states).batch()) is None:
            return None
        number = copy.subgraphs.index(prefill.subgraph)
        pairs = zip(old.tensors, source.subgraph.tensors, strict=True)
        tensors = {tensor: batch.stacked[new] for tensor, new in pairs if new in batch.stacked}
        for op, new in zip(old.operators, source.subgraph.operators, strict=True):
            stand_ins[op] += [StandIn(number, each, tensors) for each in batch.copies.get(new, ())]
    return Extended(copy, stand_ins, decode)


class _Continuation:
    """Appends to one prefill what `decode` does beyond it."""

    def __init__(
        self, model: Model, decode: Signature, prefill: Signature, states: Collection[State]
    ) -> None:
        self._model, self._decode, self._prefill = model, decode, prefill
        own, theirs = (
            {s.name: s for s in states if model.subgraphs[s.subgraph] is entry.subgraph}
            for entry in (decode, prefill)
        )
        self._states = [(own[name], theirs[name]) for name in own if name in theirs]
        self._done: set[Operator] = set()

    def batch(self) -> Batch | None:
        """Returns what was appended, or None if a layer's input cannot be had that way."""
        own, theirs = _read_once(self._decode.subgraph), _read_once(self._prefill.subgraph)
        self._count = _tokens(self._prefill.subgraph)
        # Some prefills have the head too, but for their last token only.
        twins = {b: op for b, op in theirs.items() if b in own and _rows(op) == self._count > 1}
        pairs = [(own[b], twin) for b, twin in twins.items() if _is_dense(own[b])]
        layers = [op for buffer, op in own.items() if buffer not in twins]
        if not (pairs and all(map(_is_dense, layers))):
            return None
        self._batch = batch = Batch(self._model, self._count)
        self._find_twins(pairs)
        wanted = [tensor for op in layers for tensor in (*op.outputs, *_sums(op))]
        self._find_caches(wanted)
        self._compute(wanted)
        if not all(tensor in batch.stacked for tensor in wanted):
            return None
        # Probes of sensitivity also want what follows the head, such as a cap on the logits.
        self._compute(t for name, t in self._decode.outputs.items() if name == LOGITS)
        self._prefill.subgraph.operators += batch.operators
        self._prefill.subgraph.link()
        return batch

    def _find_twins(self, pairs: Iterable[tuple[Operator, Operator]]) -> None:
        """Finds the tensors that prefill has already, with the values of each token in turn."""
        twins, count = self._batch.stacked, self._count
        for name, tensor in self._decode.inputs.items():
            rows = self._prefill.inputs.get(name)
            is_stacked = rows and rows.size == count * tensor.size
            if rows and is_stacked and next((n for n in rows.shape if n != 1), 1) == count:
                twins[tensor] = rows
        for op, twin in pairs:
            twins[op.outputs[0]] = twin.outputs[0]
            twins[op.operands[0]] = twin.operands[0]
        for op in self._decode.subgraph.operators:
            known = [twins[tensor] for tensor in op.operands if tensor in twins]
            if len(op.outputs) != 1 or op.outputs[0] in twins or not known:
                continue
            if op.kind in RESHAPES:
                twins[op.outputs[0]] = known[0]
            elif op.kind in _BY_TOKEN:
                for twin in _readers(_unshaped(known[0])):
                    if self._does_the_same(op, twin):
                        twins[op.outputs[0]] = twin.outputs[0]

    def _find_caches(self, wanted: Collection[Tensor]) -> None:
        """The mask hides later tokens, so each can read a cache that holds the whole chunk."""
        makers: dict[Tensor, Callable[[], Tensor]] = {}
        for state, twin in self._states:
            if state.output and twin.output and self._is_cache(state.output):
                makers[state.output] = partial(self._detached, twin.output)
            elif state.input and twin.split and twin.split.shape[twin.split.axis] > self._count:
                makers[state.input] = partial(self._with_chunk, twin)
        self._batch.common |= {tensor: tensor for tensor in makers}  # This ends the search.
        read = {tensor for op in self._behind(wanted) for tensor in op.operands}
        self._batch.common |= {tensor: make() for tensor, make in makers.items() if tensor in read}
        if any(state.split for state, _ in self._states):
            for name in sorted(self._decode.inputs.keys() & self._prefill.inputs.keys()):
                self._split_mask(self._decode.inputs[name], self._prefill.inputs[name])

    def _with_chunk(self, state: State) -> Tensor:
        """A split cache, with the chunk in its last places. No passage has reached those yet."""
        assert state.input and state.output and state.output.producer and state.split
        new, (shape, axis) = OpBuilder(state.output.producer), state.split
        earlier = new.slice(state.input, {axis: range(shape[axis] - self._count)})
        cache = new.concatenate([earlier, state.output], axis)
        Editor(self._prefill.subgraph).insert_after(new.old, *new.ops)
        return cache

    def _split_mask(self, mask: Tensor, rows: Tensor) -> None:
        """Masks have columns for the cache and then for the call's own tokens. This moves those.

        It leaves an input alone if it has no such shape.
        """
        count, length = self._count, mask.size - 1
        if rows.size != count * (length + count) or length <= count:
            return
        places = np.arange(rows.size).reshape(count, -1)
        chunk, hidden = places[:, length:], places[0, -1]
        before = np.where(np.tri(count, k=-1), chunk, hidden)
        picked = np.hstack([places[:, : length - count], before, chunk.diagonal()[:, None]])
        new = OpBuilder(self._prefill.subgraph.operators[-1])
        operands, options = (new.reshape(rows, [-1]), new.ints(picked)), Options("GatherOptions")
        result = new.add("GATHER", *operands, options=options, shape=picked.shape, like=rows)
        self._batch.operators += new.ops
        self._batch.stacked[mask] = result

    def _does_the_same(self, op: Operator, twin: Operator) -> bool:
        def is_same(old: Tensor, new: Tensor) -> bool:
            if old.is_constant and new.is_constant:  # Axes may differ.
                is_shared = old.buffer is new.buffer or not old.is_float
                return is_shared or np.array_equal(old.stored().ravel(), new.stored().ravel())
            return old in twins and _unshaped(twins[old]) is _unshaped(new)

        twins = self._batch.stacked
        keys = "name", "composite_attributes", "fused_activation_function"
        return (
            (op.kind, len(op.operands)) == (twin.kind, len(twin.operands))
            and all(op.option(key) == twin.option(key) for key in keys)
            and [t.size for t in twin.outputs] == [self._count * op.outputs[0].size]
            and all(map(is_same, op.operands, twin.operands))
        )

    def _is_cache(self, state: Tensor) -> bool:
        ops = with_callees(state.producer, self._model) if state.producer else []
        return any(op.kind == "DYNAMIC_UPDATE_SLICE" for op in ops)

    def _detached(self, state: Tensor) -> Tensor:
        """A copy, made right away. Otherwise no cut could lie between the state and its readers."""
        place = state.producer or state.readers[0]
        copy = (new := OpBuilder(place)).reshape(state, state.shape)
        Editor(self._prefill.subgraph).insert_after(place, *new.ops)
        return copy

    def _behind(self, tensors: Iterable[Tensor]) -> list[Operator]:
        """The operators of `decode` that these tensors still need, in order."""
        needed, found = set(tensors), []
        for op in reversed(self._decode.subgraph.operators):
            if any(t in needed and not self._batch.has(t) for t in op.outputs):
                needed.update(op.operands)
                found.append(op)
        return found[::-1]

    def _compute(self, tensors: Iterable[Tensor]) -> None:
        for op in self._behind(tensors):
            for pair in [pair for pair in self._states if pair[0].input in op.operands]:
                self._states.remove(pair)
                self._carry(*pair)
            if op not in self._done:
                self._done.add(op)
                self._batch.add(op)

    def _carry(self, state: State, twin: State) -> None:
        """Follows a small state, such as a convolution's window, from token to token."""
        if not (state.input and state.output and twin.input and twin.input.readers):
            return
        if state.split or state.input.size > _LARGEST_STATE or self._is_cache(state.output):
            return
        changing, updates = {state.input}, []
        for op in self._behind([state.output]):
            if changing.intersection(op.operands):
                changing.update(op.outputs)
                updates.append(op)
        if state.output in changing:
            self._compute({t for op in updates for t in op.operands} - changing)
            self._batch.carry(state.input, self._detached(twin.input), updates, state.output)


def _read_once(graph: Subgraph) -> dict[Buffer | None, Operator]:
    """The layers of a subgraph, by their weights, if no other layer there has the same."""
    found = [w for op in graph.operators for w in weights_of(op) if w.patches]
    counts = Counter(weights.tensor.buffer for weights in found)
    return {w.tensor.buffer: w.op for w in found if counts[w.tensor.buffer] == 1}


def _sums(layer: Operator) -> list[Tensor]:
    """The residual stream after a layer, which `sequential` looks at."""
    return [op.outputs[0] for op in layer.outputs[0].readers if op.kind == "ADD"]


def _tokens(graph: Subgraph) -> int:
    """How many tokens a call takes: the rows that most layers get."""
    return mode([*map(_rows, _read_once(graph).values())] or [1])


def _is_dense(layer: Operator) -> bool:
    """Whether it multiplies one row by a matrix."""
    return layer.kind == "FULLY_CONNECTED" and _rows(layer) == 1


def _rows(layer: Operator) -> int:
    return prod(layer.outputs[0].shape[:-1])


def _unshaped(tensor: Tensor) -> Tensor:
    while tensor.producer and tensor.producer.kind in RESHAPES:
        tensor = tensor.producer.operands[0]
    return tensor


def _readers(tensor: Tensor) -> list[Operator]:
    """The operators that read a tensor, in any shape."""
    found = list(tensor.readers)
    for op in found:
        found += op.outputs[0].readers if op.kind in RESHAPES else ()
    return found
