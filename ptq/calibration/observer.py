"""Measures one shard of the samples. This is what runs beside the runtime, in a child process."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.analysis.folding import fold_constants
from ptq.calibration.measures import BUILT_IN, Measure, Range, blaming, import_kind
from ptq.calibration.store import Key
from ptq.errors import DataError
from ptq.formats import read_model
from ptq.graph import Array, Model, Tensor
from ptq.graph.segments import activation_name
from ptq.ops.recurrent import CELL, SEQUENCE_LSTM
from ptq.ops.weights import Patches
from ptq.runtime.activations import Call, Runner


def sequence_of(tensor: Tensor) -> Tensor | None:
    """For the cell state of an LSTM, the input that has to be watched along with it."""
    ops = tensor.readers if tensor.is_variable else ()
    found = (op for op in ops if op.kind == SEQUENCE_LSTM and op.input(CELL) is tensor)
    return next((op.input(0) for op in found), None)


class Cells:
    """Finds an LSTM's cell states, by running it again one step at a time."""

    def __init__(self, model: Model, cell: Tensor) -> None:
        from ptq.reference.interpreter import Interpreter

        fold_constants(copy := model.copy())
        self._sequence = sequence_of(cell)
        self._op = copy.operators[model.operators.index(cell.readers[0])]
        self.interpreter = Interpreter(copy)

    def of(self, values: Mapping[Tensor, Array]) -> Array:
        """From the values of one call, the states that it passes through."""
        assert self._sequence is not None
        op, x, found = self._op, values[self._sequence], []
        time = 0 if op.option("time_major") else 1
        for step in range(x.shape[time]):
            self.interpreter.apply(op, {op.operands[0]: x.take([step], time)})
            found.append(self.interpreter.memory[op.inputs[CELL]])
        return np.array(found, np.float32)


class Watch(NamedTuple):
    """What to take from a run of some segments."""

    keys: Sequence[Key]
    stored: Sequence[str]
    """The outputs that later runs read."""
    guarded: Collection[Key] = ()
    """The keys whose tensors may hold NaN, since the model can still discard it."""


def observe(
    segments: Path | bytes, watch: Watch, calls: Iterable[Call], threads: int
) -> Iterator[Call | tuple[Key, Measure]]:
    """Yields each call with its `stored` tensors, and then the measures of all that was seen."""
    from ptq.runtime.litert import default_kernels

    model, (keys, stored, guarded) = read_model(segments), watch
    outputs = {int(entry.key or 0): entry.outputs for entry in model.entries}
    callees = {graph.name: graph for graph in model.subgraphs[len(outputs) :]}
    observers: dict[Tensor, _Observer] = {}
    for key in keys:
        if key.subgraph in outputs:
            tensor = outputs[key.subgraph][activation_name(key.subgraph, key.tensor)]
        else:
            tensor = callees[str(key.subgraph)].tensors[key.tensor]
        observers.setdefault(tensor, _Observer(is_guarded=key in guarded)).watch(key)

    cells = {tensor: Cells(model, tensor) for tensor in observers if sequence_of(tensor)}

    def see(values: Mapping[Tensor, Array]) -> None:
        for tensor in filter(observers.__contains__, values):
            observers[tensor].add(cells[tensor].of(values) if tensor in cells else values[tensor])
            if observers[tensor].saw_nan and not observers[tensor].is_guarded:
                raise DataError(
                    f"the float model itself gives NaN on sample {call.number}, first in "
                    f"{tensor}; check the scaling of the data"
                )

    if all(key.subgraph in outputs for key in keys):
        runner = Runner(default_kernels(model, threads, lends=True))
    else:
        from ptq.runtime.probes import Tracer

        watched = {*observers, *filter(None, map(sequence_of, cells))}
        opened = partial(default_kernels, threads=1)
        runner = Runner(Tracer(model, watched, opened, lambda _, values: see(values)))
    for call in calls:
        for each in cells.values() if call.is_first else ():
            each.interpreter.reset()
        done, given = runner.run(call), outputs[call.subgraph]
        see({tensor: done.values[name] for name, tensor in given.items()})
        yield done.only(filter(given.__contains__, stored))
    while observers:
        yield from observers.popitem()[1].finished()


class _Observer:
    """The measures of one tensor. Its patches are cut once for all measures that need them."""

    def __init__(self, *, is_guarded: bool) -> None:
        self.is_guarded = is_guarded
        self._keys: dict[Patches | None, list[Key]] = {}
        self._measures: dict[Key, Measure] = {}

    def watch(self, key: Key) -> None:
        self._keys.setdefault(key.patches, []).append(key)

    def add(self, values: Array) -> None:
        # A range notes NaN. To all other measures it is 0, which changes no sum and no peak.
        has_nan = self.is_guarded and np.isnan(values.min(initial=0))
        numbers = np.where(np.isnan(values), np.float32(0), values) if has_nan else values
        for patches, keys in self._keys.items():
            for piece in patches.pieces(numbers) if patches else [numbers]:
                for key in keys:
                    with blaming(key.kind), np.errstate(all="ignore"):
                        if key not in self._measures:
                            self._measures[key] = import_kind(key.kind)()
                        given = values if (key.kind, patches) == ("Range", None) else piece
                        # The memory is the runtime's, and a plug-in might keep or change it.
                        self._measures[key].add(given if key.kind in BUILT_IN else given.copy())

    @property
    def saw_nan(self) -> bool:
        return any(isinstance(m, Range) and m.has_nan for m in self._measures.values())

    def finished(self) -> Iterator[tuple[Key, Measure]]:
        while self._measures:
            key, measure = self._measures.popitem()
            with blaming(key.kind), np.errstate(all="ignore"):
                measure.finish()
            yield key, measure
