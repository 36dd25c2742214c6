"""Runs a float and a quantized model side by side, each in a child process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ptq.data import Sample, Samples
from ptq.errors import CheckError, DataError, Error, ModelError
from ptq.evaluation.metrics import OutputError
from ptq.evaluation.outputs import EntryTally
from ptq.evaluation.pairing import Pairing, pair_entry
from ptq.graph import Array, read_model
from ptq.isolation import RuntimeFailure, isolated
from ptq.progress import tracked
from ptq.record import Record
from ptq.runtime import Feedback, backend_for, open_backend, run_real
from ptq.threads import CORES

THREADS = max(1, CORES // 2)
"""For each of the two models, so that neither slows the other down."""


class Pair(Record):
    """One figure for both models."""

    original: float
    quantized: float


class Accuracy(Pair):
    """Percent of the samples whose label the model chooses."""

    output: str


class Comparison(Record):
    samples: int
    outputs: list[OutputError]
    accuracy: Accuracy | None
    latency_ms: Pair
    """The median for one sample."""
    warnings: list[str]

    @property
    def snr_db(self) -> float:
        """Of the worst output."""
        return min(output.snr_db for output in self.outputs)


class _Run(NamedTuple):
    outputs: dict[str, Array]
    seconds: float


def compare(
    float_path: Path,
    quantized_path: Path,
    samples: Samples,
    backend: str | None = None,
    labels: Array | None = None,
) -> Comparison:
    """`samples` are the float model's, which runs on `litert`; `labels` go by sample number."""
    original, quantized = read_model(float_path), read_model(quantized_path)
    pairings = {entry: pair_entry(original, quantized, entry) for entry in sorted(samples.entries)}
    unchanged = {entry: pair_entry(original, original, entry) for entry in pairings}
    tallies = {entry: EntryTally(original, original.entries[entry]) for entry in pairings}
    if not (outputs := [each for tally in tallies.values() for each in tally.outputs.values()]):
        raise ModelError(f"{float_path} has no outputs to compare; export it with its outputs")
    scores = None if labels is None else Scores(labels)
    seconds = []
    wanted = _runs("float", ModelError, float_path, "litert", samples, unchanged)
    backend = backend or backend_for(quantized)
    found = _runs("quantized", CheckError, quantized_path, backend, samples, pairings)
    with closing(wanted), closing(found):
        steps = tracked("Comparing", range(len(samples)))
        for _, sample, want, got in zip(steps, samples, wanted, found, strict=True):
            _refuse_nan(want, sample)
            seconds.append((want.seconds, got.seconds))
            tallies[sample.entry].add(want.outputs, got.outputs)
            for name, values in want.outputs.items():
                if scores:
                    scores.add(sample, name, values, got.outputs[name])
    before, after = (1000 * median(column) for column in zip(*seconds, strict=True))
    accuracy = scores.accuracy() if scores else None
    for each in outputs:
        if accuracy and (each.name, each.kind) == (accuracy.output, "values"):
            each.kind = "scores"  # The labels say so.
    return Comparison(
        samples=len(samples.numbers),
        outputs=[tally.error() for tally in outputs],
        accuracy=accuracy,
        latency_ms=Pair(original=before, quantized=after),
        warnings=[text for tally in tallies.values() for text in tally.warnings()],
    )


def _runs(
    which: str,
    failure: type[Error],
    path: Path,
    backend: str,
    samples: Samples,
    pairings: Mapping[int, Pairing],
) -> Generator[_Run, None, None]:
    try:
        yield from isolated(_timed_runs, path, backend, samples, pairings)
    except RuntimeFailure as reason:
        raise failure(f"the {which} model does not run on {backend}: {reason}") from None


def _timed_runs(
    path: Path, backend: str, samples: Samples, pairings: Mapping[int, Pairing]
) -> Iterator[_Run]:
    runner = open_backend(backend, model := read_model(path), THREADS)
    loop = Feedback(samples)
    for sample in samples:
        pairing = pairings[sample.entry]
        feed = pairing.feed(model, loop.inputs(sample))
        start = perf_counter()
        outputs = run_real(runner, pairing.entry, feed)
        seconds = perf_counter() - start
        loop.keep(outputs := {old: outputs[new] for old, new in pairing.outputs.items()})
        yield _Run(outputs, seconds)


def _refuse_nan(run: _Run, sample: Sample) -> None:
    for name, values in run.outputs.items():
        if values.dtype.kind in "fc" and np.isnan(values).any():
            raise DataError(
                f"the float model gives NaN in the output {name!r} for sample {sample.number}; "
                "remove the sample or correct its preprocessing"
            )


class Scores:
    """Counts right answers for every output that can name the labels' classes."""

    def __init__(self, labels: Array) -> None:
        self._labels, self._classes = labels, int(labels.max()) + 1
        self._tries: Counter[tuple[int, str]] = Counter()
        self._original, self._quantized = self._tries.copy(), self._tries.copy()

    def add(self, sample: Sample, name: str, want: Array, got: Array) -> None:
        if (answer := self._answer(want)) is not None:
            key, label = (sample.entry, name), int(self._labels[sample.number])
            self._tries[key] += 1
            self._original[key] += answer == label
            self._quantized[key] += self._answer(got) == label

    def accuracy(self) -> Accuracy:
        """The labels belong to the output with which the float model does best."""
        if not self._tries:
            raise DataError(
                f"the labels go up to {self._classes - 1}, but no output is one row of "
                f"{self._classes} or more scores, or one class number; number the classes from 0, "
                "or leave the labels out"
            )
        key = max(self._tries, key=lambda key: self._original[key] / self._tries[key])
        before, after = (100 * n[key] / self._tries[key] for n in (self._original, self._quantized))
        return Accuracy(output=key[1], original=before, quantized=after)

    def _answer(self, values: Array) -> int | None:
        if values.size == 1 and values.dtype.kind in "biu":
            return int(values.item())
        if values.size == 1 and values.dtype.kind == "f" and self._classes <= 2:
            return int(values.item() > 0.5)
        is_row = values.dtype.kind == "f" and values.size in values.shape
        return int(values.argmax()) if is_row and values.size >= self._classes else None
