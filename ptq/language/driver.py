"""Runs a bundle on tokens as LiteRT-LM does, and lets it write text. Use it under `isolated`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ptq.analysis.roles import AUXILIARY, EMBEDDERS
from ptq.errors import DataError, ModelError
from ptq.files import using_temporary_room
from ptq.formats import ModelFile
from ptq.formats.container import MODEL
from ptq.formats.litertlm import Bundle
from ptq.graph import Array
from ptq.language.calls import Calls, Step
from ptq.language.text import Tokenizer
from ptq.runtime.backends import Backend, open_backend, run_real
from ptq.runtime.custom import with_stand_ins
from ptq.threads import CORES

SEED = 0


class Prediction(NamedTuple):
    logits: Array
    seconds: float


class Driver:
    def __init__(
        self, bundle: Bundle, folder: Path, backend: str | None = None, threads: int = CORES
    ) -> None:
        """Copies the models that it needs to `folder`, since a runtime maps only whole files.

        Without a `backend`, it takes the kernels that need the least memory.
        """
        self._bundle, self._folder, self._backend, self._threads = bundle, folder, backend, threads
        self.calls = Calls(bundle, bundle.model(bundle.main))
        self._backends: dict[str, Backend] = {}
        self._states: dict[str, Array] = {}
        self._position = 0

    def inputs(self, step: Step, tokens: Sequence[int], start: int) -> dict[str, Array]:
        """All inputs of a call but the caches."""
        inputs, tensors = self.calls.inputs(step, tokens, start), step.signature.inputs
        for name in tensors.keys() & EMBEDDERS:
            rows = np.zeros((step.length, tensors[name].size // step.length), np.float32)
            rows[: len(tokens)] = self._embedded(name, tokens, rows.shape[1])
            inputs[name] = rows.reshape(tensors[name].shape)
        for helper in step.helpers:
            fed = self.calls.inputs(helper, tokens, start)
            found = run_real(self._model(AUXILIARY), helper.entry, fed)
            inputs |= {name: found[name] for name in found.keys() & tensors}
        return inputs

    def predictions(
        self, prompt: Sequence[int], following: Sequence[int], turn: int = 0
    ) -> Iterator[Prediction]:
        """What the model predicts for each of `following`. Prefill signatures take turns."""
        calls = self.calls
        self.restart()
        if calls.is_cached:
            steps = calls.prefills or [calls.decode]
            self.prefill(steps[turn % len(steps)], prompt[:-1])
            for token in (prompt[-1], *following[:-1]):
                start = perf_counter()
                yield Prediction(self.decode(token), perf_counter() - start)
        else:
            start, tokens = perf_counter(), [*prompt, *following[:-1]]
            rows = self._logits(tokens)[len(prompt) - 1 : len(tokens)]
            seconds = (perf_counter() - start) / calls.decode.length
            yield from (Prediction(row, seconds) for row in rows)

    def restart(self) -> None:
        self._states, self._position = {}, 0

    def prefill(self, step: Step, tokens: Sequence[int]) -> None:
        """Feeds a prompt through `step` while whole chunks fit, and then token by token."""
        while tokens:
            taker = (
                step if self._position + step.length <= self.calls.context else self.calls.decode
            )
            self._run(taker, tokens[: taker.length])
            tokens = tokens[taker.length :]

    def decode(self, token: int) -> Array:
        """The logits of the next token."""
        return np.asarray(self._logits([token])[0])

    def _logits(self, tokens: Sequence[int]) -> Array:
        step, name = self.calls.decode, self.calls.logits
        logits = step.signature.outputs[name].form.decode(self._run(step, tokens)[name])
        return logits.reshape(-1, self.calls.vocabulary)

    def _run(self, step: Step, tokens: Sequence[int]) -> Mapping[str, Array]:
        inputs = self.inputs(step, tokens, self._position)
        inputs = {name: step.signature.inputs[name].form.encode(v) for name, v in inputs.items()}
        for state, (name, _) in step.states.items():
            tensor, held = step.signature.inputs[name], self._states.get(state)
            inputs[name] = np.zeros(tensor.shape, tensor.dtype.numpy) if held is None else held
        outputs = written = self._model(self._bundle.main.name).run(step.entry, inputs)
        if step.update:
            fed = self.calls.inputs(step.update, tokens, self._position)
            written = self._model(AUXILIARY).run(step.update.entry, {**inputs, **outputs, **fed})
        self._states |= {state: written[name] for state, (_, name) in step.states.items()}
        self._position += len(tokens)
        return outputs

    def _embedded(self, name: str, tokens: Sequence[int], width: int) -> Array:
        embedder = self._model(EMBEDDERS[name])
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

    def _model(self, name: str) -> Backend:
        if name not in self._backends:
            section = self._bundle.find(MODEL, name)
            assert section is not None
            given = self._bundle.model(section)
            if (model := with_stand_ins(given)).path is None:
                model.path = self._folder / f"{section.begin}.tflite"
                with using_temporary_room(), model.path.open("wb") as file:
                    if model is given:
                        self._bundle.copy(section, file)
                    else:
                        ModelFile(model).write(file)
            self._backends[name] = open_backend(self._backend, model, self._threads)
        return self._backends[name]


def write_passages(bundle: Bundle, folder: Path, lengths: Sequence[int]) -> Iterator[list[int]]:
    """Passages of these lengths, sampled from the model's own predictions with a fixed seed."""
    driver, tokenizer = Driver(bundle, folder, "litert"), Tokenizer(bundle)
    if not driver.calls.is_cached:
        raise DataError(
            "the recipe needs text, and a model without a KV cache is too slow to write its own; "
            "give some with --data (in Python, data=...)"
        )
    size = min(tokenizer.size, driver.calls.vocabulary)
    stops = [token for token in tokenizer.stops if token < size]
    random = np.random.default_rng(SEED)
    for length in lengths:
        # After the start token alone, a chat model would write its system prompt every time.
        tokens = [*tokenizer.start, int(random.integers(size))]
        driver.restart()
        driver.prefill(driver.calls.decode, tokens[:-1])
        while len(tokens) < length:
            logits = driver.decode(tokens[-1])[:size].astype(np.float64)
            if not np.isfinite(logits.max()):
                raise ModelError(f"the logits of {bundle.label} are not finite; export it again")
            logits[stops] = -np.inf
            sums = np.exp(logits - logits.max()).cumsum()
            tokens.append(int(sums.searchsorted(random.random() * sums[-1], "right")))
        yield tokens[:length]
