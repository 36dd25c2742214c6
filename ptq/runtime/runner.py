"""Runs segments of a model on stored activations."""

from collections import ChainMap
from collections.abc import MutableMapping
from typing import cast

import numpy as np

from ptq.graph import Array
from ptq.runtime.backends import Backend
from ptq.runtime.cache import Call, Carried


class Runner:
    """An open model of segments, or its quantized twin. State carries over from call to call."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._entries = {int(e.key or 0): (i, e) for i, e in enumerate(backend.model.entries)}
        self._states: dict[str, Array] = {}
        self._carried: dict[int, list[Carried]] = {}

    def run(self, call: Call) -> Call:
        """The call with the outputs added, for later segments. They last until the next run."""
        position, entry = self._entries[call.subgraph]
        if call.is_first:
            self._backend.reset()
            self._states.clear()
        if (carried := self._carried.get(call.subgraph)) is None:
            ends = {*entry.inputs, *entry.outputs}
            carried = [state for state in call.carried if ends & {state.input, state.output}]
            self._carried[call.subgraph] = carried
        inputs = {}
        for name, read, _ in carried:
            if read and (tensor := entry.inputs.get(read)):
                if name not in self._states:
                    self._states[name] = tensor.form.encode(np.zeros(tensor.shape, np.float32))
                inputs[read] = self._states[name]
        inputs |= {name: call.values[name] for name in entry.inputs if name not in inputs}
        outputs = self._backend.run(position, inputs)
        for name, _, written in carried:
            if written and written in entry.outputs:
                self._states[name] = outputs[written].copy()
        # A chain leaves each output in the runtime until it is read. It is never written to.
        earlier = call.values.maps if isinstance(call.values, ChainMap) else [call.values]
        maps = cast(list[MutableMapping[str, Array]], [outputs, *earlier])
        return call._replace(values=ChainMap(*maps))
