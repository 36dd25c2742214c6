"""Runs a float model and quantized ones on the same samples, and compares their outputs.

This serves `apply`, repair, `tune` and `validate`. Each model runs in a child process.
"""

from __future__ import annotations

import faulthandler
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np
from pydantic import Field

from ptq.data import Sample, Samples
from ptq.errors import CheckError, DataError, ModelError
from ptq.evaluation.kinds import LOGITS, OutputKinds, picked, sources_of, with_logits
from ptq.evaluation.labels import Accuracy, LabelTally, Metric, Pair, metric_drop
from ptq.evaluation.metrics import OutputError
from ptq.evaluation.tallies import EntryTally
from ptq.files import using_temporary_room
from ptq.formats import read_model
from ptq.formats.metadata import descriptions, folded_normalizations
from ptq.graph import Array, Model, Signature, Tensor
from ptq.isolation import RuntimeFailure, isolated
from ptq.ops.table import is_random
from ptq.progress import announce
from ptq.record import Record
from ptq.runtime.backends import Feedback, backend_for, open_backend, run_real
from ptq.text import counted
from ptq.threads import CORES

_FIX = "give a float model and a quantized version of that same model"

_HUGE_BYTES = 1 << 29
_FEW_SAMPLES = 16
"""With no more samples, a huge float model runs without XNNPACK, which copies its weights."""

Tallies = dict[int, EntryTally]
"""The tally of each signature, by its position."""


@dataclass(frozen=True)
class Pairing:
    """The quantized model's entry, and its name for each of the float entry's tensors."""

    entry: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    pixels: dict[str, tuple[Array, Array]]
    """By the float entry's name: the gain and the offset that give an image as an app feeds it."""

    def feed(self, model: Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """A sample of the float model, in the names and shapes of the quantized `model`."""
        tensors = model.entries[self.entry].inputs
        inputs = dict(inputs)
        for name, (gain, offset) in self.pixels.items():
            inputs[name] = inputs[name] * gain + offset
        return {new: _fitted(inputs[old], tensors[new]) for old, new in self.inputs.items()}


def pair_entry(float_model: Model, quantized: Model, entry: int) -> Pairing:
    ours, keys = float_model.entries[entry], [other.key for other in quantized.entries]
    if ours.key not in keys and len(keys) != len(float_model.entries):
        raise ModelError(f"the quantized model lacks the signature {ours.key!r}; {_FIX}")
    position = keys.index(ours.key) if ours.key in keys else entry
    theirs = quantized.entries[position]
    inputs, outputs = (_paired(side, ours, theirs) for side in ("input", "output"))
    floats = {old: theirs.inputs[new] for old, new in inputs.items() if ours.inputs[old].is_float}
    return Pairing(position, inputs, outputs, dict(_as_pixels(float_model, quantized, floats)))


def _as_pixels(
    float_model: Model, quantized: Model, inputs: Mapping[str, Tensor]
) -> Iterator[tuple[str, tuple[Array, Array]]]:
    """Undoes a normalization that was folded in, or stores exact pixels despite a mean of 127.5."""
    described, folded = descriptions(quantized), folded_normalizations(float_model, quantized)
    for name, tensor in inputs.items():
        said, form = described[tensor].normalization if tensor in described else None, tensor.form
        if tensor in folded:
            mean, std = (values.astype(np.float32) for values in folded[tensor])
            yield name, (std, mean)
        elif said and said.stores_pixels(form):
            offset = (said.mean.mean() - form.zero) * form.step
            yield name, (np.ones((), np.float32), offset.astype(np.float32))


def _paired(side: str, ours: Signature, theirs: Signature) -> dict[str, str]:
    """Pairs two signatures' tensors by key, then by the tensors' names, and then by position."""
    old, new = _in_graph_order(ours, side), _in_graph_order(theirs, side)
    if len(old) != len(new):
        raise ModelError(
            f"the float model has {counted(len(old), side)} and the quantized one "
            f"{len(new)}; {_FIX}"
        )
    found = {name: name for name in old if name in new}
    for by_tensor_name in (True, False):
        for name, tensor in old.items():
            free = (other for other in new if other not in found.values())
            fits = (other for other in free if not by_tensor_name or new[other].name == tensor.name)
            if name not in found and (other := next(fits, None)) is not None:
                found[name] = other
    for name, other in found.items():
        a, b = old[name], new[other]
        if a.size != b.size and _is_fixed(a) and _is_fixed(b):
            raise ModelError(
                f"the {side} {name!r} has the shape {list(a.shape)} in the float model and "
                f"{list(b.shape)} in the quantized one; {_FIX}"
            )
    return found


def _in_graph_order(entry: Signature, side: str) -> dict[str, Tensor]:
    graph = entry.subgraph
    named, order = (
        (entry.inputs, graph.inputs) if side == "input" else (entry.outputs, graph.outputs)
    )
    places = {tensor: place for place, tensor in enumerate(order)}
    return dict(sorted(named.items(), key=lambda item: places.get(item[1], len(places))))


def _is_fixed(tensor: Tensor) -> bool:
    return bool(tensor.shape) and -1 not in tensor.open_shape


def _fitted(values: Array, tensor: Tensor) -> Array:
    is_same_size = _is_fixed(tensor) and values.size == tensor.size
    return values.reshape(tensor.shape) if is_same_size else values


class Comparison(Record):
    samples: int
    outputs: list[OutputError]
    accuracy: Accuracy | None
    latency_ms: Pair
    """The median time for one sample."""
    warnings: list[str]
    drop: float | None = Field(None, exclude=True)
    """By how much the accuracy on the labels falls, in points, or else the user's metric."""
    shares: dict[int, float] = Field(default_factory=dict, exclude=True)
    """By the number of each sample, what it adds to the outputs' noise over their signal."""

    @property
    def snr_db(self) -> float:
        """The SNR of the worst output."""
        return min(output.snr_db for output in self.outputs)

    @property
    def least_snr_db(self) -> float:
        """The SNR of the worst output, or of its small columns."""
        return min(output.least_snr_db for output in self.outputs)


class Run(NamedTuple):
    """One call of a model."""

    sample: Sample
    """It holds the outputs in place of the inputs, by the float model's names."""
    seconds: float = 0


class Candidate(NamedTuple):
    """A quantized model, and the numbers of the samples to compare it on; by default, all."""

    path: Path
    numbers: Collection[int] | None = None


class Evaluator:
    def __init__(
        self,
        original: Path,
        samples: Samples,
        *,
        labels: Array | None = None,
        metric: Metric | None = None,
        most_seconds: float | None = None,
    ) -> None:
        """`labels` go by sample number. A call that takes over `most_seconds` counts as failed."""
        self.original, self.samples, self.labels, self._metric = original, samples, labels, metric
        self._most_seconds = most_seconds
        self._recorded: Samples | None = None

    @cached_property
    def model(self) -> Model:
        """The float model."""
        return read_model(self.original)

    @cached_property
    def is_stream(self) -> bool:
        return self.samples.are_a_stream(self.model)

    @cached_property
    def kinds(self) -> dict[int, OutputKinds]:
        entries = self.model.entries
        return {n: OutputKinds.of(self.model, entries[n]) for n in sorted(self.samples.entries)}

    def record(self) -> Samples:
        """The float model's outputs. It keeps them on disk, so that the float model runs once."""
        if self._recorded is None:
            runs = _announced("Running the float model", self._wanted(self.samples), self.samples)
            with using_temporary_room():
                self._recorded = Samples.spool(run.sample for run in runs)
        return self._recorded

    def tallies(self) -> Tallies:
        """An empty tally for each signature that the samples feed."""
        fed_back = self.samples.feedback.values()
        tallies = {
            number: EntryTally(self._signature(number), kinds, self.is_stream, fed_back)
            for number, kinds in self.kinds.items()
        }
        if not any(tally.outputs for tally in tallies.values()):
            raise ModelError("the model has no outputs to compare; export it with its outputs")
        return tallies

    def compare(
        self, *candidates: Candidate, backend: str | None = None, stage: str = "Comparing"
    ) -> Comparison:
        """Compares candidates with the float model, as if they were one. A stream runs whole."""
        tallies, numbers = self.tallies(), set[int]()
        labels = None if self.labels is None else LabelTally(self.labels)
        seconds, kept = [], []
        for want, got in self._side_by_side(candidates, backend, stage):
            sample = want.sample
            numbers.add(sample.number)
            seconds.append((want.seconds, got.seconds))
            tallies[sample.entry].add(sample.number, sample.inputs, got.sample.inputs)
            if labels:
                labels.add(sample, got.sample.inputs)
            if self._metric:
                kept.append((sample, got.sample))
        accuracy = labels.accuracy() if labels else None
        outputs = [each for tally in tallies.values() for each in tally.outputs.values()]
        for each in outputs:
            if accuracy and (each.name, each.kind) == (accuracy.output, "values"):
                each.kind = "scores"  # The labels say so.
        before, after = (1000 * median(column) for column in zip(*seconds, strict=True))
        drop = accuracy.expected_drop if accuracy else None
        errors = [each.error() for each in outputs]
        return Comparison(
            samples=len(numbers),
            outputs=errors,
            accuracy=accuracy,
            latency_ms=Pair(original=before, quantized=after),
            warnings=[text for each in outputs for text in each.warnings()],
            drop=metric_drop(self._metric, *zip(*kept, strict=True)) if self._metric else drop,
            shares=_shares([each.noises for each in outputs], errors),
        )

    def _side_by_side(
        self, candidates: Iterable[Candidate], backend: str | None, stage: str
    ) -> Iterator[tuple[Run, Run]]:
        for path, numbers in candidates:
            # Random operators draw equal values only in equal sequences of calls.
            is_whole = (
                numbers is None or self.is_stream or any(map(is_random, self.model.operators))
            )
            samples = self.samples if is_whole else self.samples.numbered(numbers or ())
            found = self._runs(path, samples, backend, is_float=False)
            with closing(wanted := self._wanted(samples)), closing(found):
                for want, got in zip(wanted, _announced(stage, found, samples), strict=True):
                    if numbers is None or want.sample.number in numbers:
                        yield want, got

    def _wanted(self, samples: Samples) -> Generator[Run, None, None]:
        if self._recorded is not None:
            yield from map(Run, self._recorded.numbered(samples.numbers))
            return
        with closing(self._runs(self.original, samples, None, is_float=True)) as runs:
            for run in runs:
                _refuse_nan(run.sample)
                yield run

    def _runs(
        self, path: Path, samples: Samples, backend: str | None, *, is_float: bool
    ) -> Generator[Run, None, None]:
        """Runs a model in a child process."""
        backend, work = self._work(path, samples, backend, is_float=is_float)
        try:
            yield from isolated(work)
        except RuntimeFailure as reason:
            which, failure = ("float", ModelError) if is_float else ("quantized", CheckError)
            raise failure(f"the {which} model does not run on {backend}: {reason}") from None

    def _work(
        self, path: Path, samples: Samples, backend: str | None, *, is_float: bool
    ) -> tuple[str, Callable[[], Iterator[Run]]]:
        """The name of the backend, and what a child process does to run the model."""
        model = self.model if is_float else read_model(path)
        pairings = {entry: pair_entry(self.model, model, entry) for entry in self.kinds}
        backend = "litert" if is_float else backend or backend_for(model)
        is_mapped = is_float and len(samples) <= _FEW_SAMPLES and path.stat().st_size > _HUGE_BYTES
        settings = self._threads, samples, pairings, self._most_seconds
        return backend, partial(_model_runs, path, None if is_mapped else backend, *settings)

    @property
    def _threads(self) -> int:
        """Two models that run at once share the cores, so that neither slows the other down."""
        return CORES if self._recorded is not None else max(1, CORES // 2)

    def _signature(self, entry: int) -> str | None:
        return self.model.entries[entry].key


def _model_runs(
    path: Path,
    backend: str | None,
    threads: int,
    samples: Samples,
    pairings: Mapping[int, Pairing],
    most_seconds: float | None,
) -> Iterator[Run]:
    model = with_logits(read_model(path))
    runner, loop = open_backend(backend, model, threads), Feedback(samples)
    sources = [sources_of(entry, number) for number, entry in enumerate(model.entries)]
    for sample in samples:
        pairing = pairings[sample.entry]
        feed = pairing.feed(model, loop.inputs(sample))
        if most_seconds:  # Only ending the process stops a loop in the runtime.
            faulthandler.dump_traceback_later(most_seconds, exit=True)
        start = perf_counter()
        values = run_real(runner, pairing.entry, feed)
        seconds = perf_counter() - start
        faulthandler.cancel_dump_traceback_later()
        found = picked(sources[pairing.entry], values)
        outputs = {
            old + end: found[new + end]
            for old, new in pairing.outputs.items()
            for end in ("", LOGITS)
            if new + end in found
        }
        loop.keep(outputs)
        yield Run(sample._replace(inputs=outputs), seconds)


def _announced(stage: str, runs: Iterable[Run], samples: Samples) -> Iterator[Run]:
    for done, run in enumerate(runs, 1):
        announce(stage, done, len(samples))
        yield run


def _refuse_nan(sample: Sample) -> None:
    for name, values in sample.inputs.items():
        if LOGITS not in name and values.dtype.kind in "fc" and np.isnan(values).any():
            raise DataError(
                f"the float model gives NaN in the output {name!r} for sample {sample.number}; "
                "remove the sample or correct its preprocessing"
            )


def _shares(noises: Iterable[Mapping[int, float]], errors: list[OutputError]) -> dict[int, float]:
    shares: dict[int, float] = defaultdict(float)
    for by_sample, error in zip(noises, errors, strict=True):
        total = sum(noise for noise in by_sample.values() if noise < np.inf)
        weight = min(10 ** (-error.least_snr_db / 10), 1) / (total or 1)
        for number, noise in by_sample.items():
            shares[number] += weight * noise if noise < np.inf else 1
    return shares
