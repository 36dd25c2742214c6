"""Runs a bundle on tokens as LiteRT-LM does. A runtime can abort, so use this under `isolated`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ptq.bundle import MAIN, Bundle
from ptq.bundle.reader import MODEL
from ptq.errors import ModelError
from ptq.graph import Array
from ptq.graph.buffers import Stored, results
from ptq.language.calls import EMBEDDERS, LOGITS, Calls, Step, main_model
from ptq.runtime import Backend, open_backend, run_real


class Driver:
    def __init__(self, bundle: Bundle, folder: Path, backend: str = "litert") -> None:
        """The runtime maps only whole files, so the models that it needs are put in `folder`."""
        self._bundle, self._folder, self._backend = bundle, folder, backend
        self.calls = Calls(bundle, main_model(bundle))
        names = self.calls.decode.signature.inputs.keys() & EMBEDDERS
        self._embedders = {name: self._open(EMBEDDERS[name]) for name in names}
        self._states: dict[str, Array] = {}
        self._position = 0

    def inputs(self, step: Step, tokens: Sequence[int], start: int) -> dict[str, Array]:
        """All but the caches."""
        inputs = self.calls.inputs(step, tokens, start)
        for name in step.signature.inputs.keys() & self._embedders:
            tensor = step.signature.inputs[name]
            rows = np.zeros((step.length, tensor.size // step.length), np.float32)
            rows[: len(tokens)] = self._embedded(name, tokens, rows.shape[1])
            inputs[name] = rows.reshape(tensor.shape)
        return inputs

    def restart(self) -> None:
        self._states, self._position = {}, 0

    def prefill(self, step: Step, tokens: Sequence[int]) -> None:
        """Through `step` while a whole chunk fits in the caches, and then token by token."""
        while tokens:
            taker = (
                step if self._position + step.length <= self.calls.context else self.calls.decode
            )
            self._run(taker, tokens[: taker.length])
            tokens = tokens[taker.length :]

    def decode(self, token: int) -> Array:
        """The logits of the next token."""
        step = self.calls.decode
        return step.signature.outputs[LOGITS].form.decode(self._run(step, [token])[LOGITS]).ravel()

    def _run(self, step: Step, tokens: Sequence[int]) -> Mapping[str, Array]:
        inputs = self.inputs(step, tokens, self._position)
        for state, (name, _) in step.states.items():
            tensor, held = step.signature.inputs[name], self._states.get(state)
            inputs[name] = np.zeros(tensor.shape, tensor.dtype.numpy) if held is None else held
        outputs = self._main.run(step.entry, inputs)
        self._states |= {state: outputs[name] for state, (_, name) in step.states.items()}
        self._position += len(tokens)
        return outputs

    def _embedded(self, name: str, tokens: Sequence[int], width: int) -> Array:
        embedder = self._embedders[name]
        sizes = [sum(t.size for t in each.inputs.values()) for each in embedder.model.entries]
        signature = embedder.model.entries[entry := int(np.argmin(sizes))]
        outputs = [tensor.size for tensor in signature.outputs.values()]
        if len(signature.inputs) != 1 or outputs != [sizes[entry] * width]:
            raise ModelError(
                f"the section {EMBEDDERS[name]} of {self._bundle.label} does not turn tokens into "
                f"the {width} values of {name!r}; export the model again"
            )
        [(key, tensor)] = signature.inputs.items()
        ids = np.pad(tokens, (0, -len(tokens) % tensor.size)).astype(tensor.dtype.numpy)
        found = [run_real(embedder, entry, {key: part}) for part in ids.reshape(-1, *tensor.shape)]
        rows = np.concatenate([values.reshape(-1, width) for f in found for values in f.values()])
        return rows[: len(tokens)]

    @cached_property
    def _main(self) -> Backend:
        return self._open(MAIN)

    def _open(self, name: str) -> Backend:
        section = self._bundle.find(MODEL, name)
        assert section is not None
        with (path := self._folder / f"{name}.tflite").open("wb") as file:
            for piece in results(Stored(self._bundle.content(section)).pieces()):
                file.write(piece.data)
        return open_backend(self._backend, replace(self._bundle.model(section), path=path))
