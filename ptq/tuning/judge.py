"""Judges models on samples that their calibration has not seen, by cross-validation."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.calibration import Calibrator
from ptq.data import Sample, Samples
from ptq.errors import CheckError, DataError, ModelError
from ptq.files import Scratch
from ptq.graph import Array, Model, save_model
from ptq.isolation import RuntimeFailure, isolated
from ptq.planning.cache import Cache
from ptq.progress import announce, listening, tracked
from ptq.tuning import noise
from ptq.tuning.costs import work
from ptq.tuning.noise import LOGITS, Observation, Output
from ptq.tuning.scores import Drop
from ptq.validation.metrics import decibels

FOLDS = 4
HEAVY_WORK = 5e10
"""Multiplications over all samples. Beyond this, only one fold is judged."""
PROBED_SAMPLES = (8, 64)
"""Of each part, for measuring a single choice. In between, fewer for a heavier model."""
_PROBED_WORK = 1e10

Build = Callable[[Cache], Model]


@dataclass(frozen=True)
class _Part:
    """Samples for one child process."""

    bench: Cache
    """Calibrated without them."""
    samples: Samples
    wanted: Samples
    """What the float model gives."""

    def numbered(self, numbers: Sequence[int]) -> _Part:
        return _Part(self.bench, self.samples.numbered(numbers), self.wanted.numbered(numbers))


class Verdict(NamedTuple):
    snr_db: float
    """Of the worst output."""
    drop: float | None


class Judge:
    def __init__(self, model: Model, samples: Samples, drop: Drop | None) -> None:
        self._drop, self._scratch = drop, Scratch()
        order = _dealing_order(samples)
        work_per_run = max(sum(map(work, model.operators)), 1)
        is_heavy = len(order) * work_per_run > HEAVY_WORK
        folds = [order[start::FOLDS] for start in range(1 if is_heavy else min(FOLDS, len(order)))]
        self.benches = [
            Cache(model, Calibrator(samples.numbered({*order} - {*fold}))) for fold in folds
        ]
        shares = list(zip(self.benches, folds, strict=True))
        if is_heavy:
            shares = [(self.benches[0], half) for half in (folds[0][::2], folds[0][1::2]) if half]
        self.samples = samples.numbered(chain(*folds))
        """Those that are held back, each from one of the benches."""
        reference = self._saved(model, 0)
        self._parts = [
            _Part(bench, held := samples.numbered(share), _float_runs(reference, held))
            for bench, share in shares
        ]
        probed = int(np.clip(_PROBED_WORK / work_per_run, *PROBED_SAMPLES))
        self._probed = [
            part.numbered(share[:probed])
            for part, (_, share) in zip(self._parts, shares, strict=True)
        ]
        self._signal: dict[Output, float] = defaultdict(float)
        leads: dict[Output, list[Array]] = defaultdict(list)
        for run in self._wanted():
            for name in (name for name in run.inputs if LOGITS not in name):
                self._signal[run.entry, name] += noise.energy(run.inputs[name])
                if name + LOGITS in run.inputs:
                    leads[run.entry, name].append(noise.leads(run.inputs[name + LOGITS]))
        if not self._signal:
            raise ModelError("the model has no numeric outputs to judge; export it with some")
        self._widths = {key: noise.kernel_width(np.concatenate(v)) for key, v in leads.items()}
        if drop:  # Wrong labels, or a faulty metric, should show before the long work.
            drop(wanted := _in_order(self._wanted()), wanted)

    def verdict(self, build: Build, stage: str) -> Verdict:
        total: dict[Output, float] = defaultdict(float)
        found = []
        for done, seen in enumerate(self._observed(build, self._parts, keep=bool(self._drop)), 1):
            announce(stage, done, len(self.samples))
            found += [seen.outputs] if seen.outputs else []
            for key, value in seen.noise.items():
                total[key] += value
        snr_db = min(decibels(signal, total[key]) for key, signal in self._signal.items())
        drop = self._drop(_in_order(self._wanted()), _in_order(iter(found))) if self._drop else None
        return Verdict(snr_db, drop)

    def effect(self, build: Build) -> float:
        """Noise over signal, summed over the outputs, from a part of the samples."""
        share = sum(len(part.samples) for part in self._probed) / len(self.samples)
        return sum(
            min(value / (share * self._signal[key]), 1)
            for seen in self._observed(build, self._probed, keep=False)
            for key, value in seen.noise.items()
            if self._signal[key]
        )

    def _observed(self, build: Build, parts: list[_Part], *, keep: bool) -> Iterator[Observation]:
        paths: dict[Cache, Path] = {}
        streams = []
        try:
            with ExitStack() as children:
                for part in parts:
                    if part.bench not in paths:
                        with listening(None):
                            paths[part.bench] = self._saved(build(part.bench), len(paths))
                    job = paths[part.bench], part.samples, part.wanted, self._widths, keep
                    stream = children.enter_context(closing(isolated(noise.observations, *job)))
                    next(stream)
                    streams.append(stream)
                yield from filter(None, chain.from_iterable(zip_longest(*streams)))
        except RuntimeFailure as reason:
            raise CheckError(f"a quantized model does not run on litert: {reason}") from None

    def _saved(self, model: Model, slot: int) -> Path:
        path = self._scratch.path / f"{slot}.tflite"
        with listening(None):
            save_model(noise.with_logits(model), path)
        return path

    def _wanted(self) -> Iterator[Sample]:
        return chain.from_iterable(part.wanted for part in self._parts)


def _dealing_order(samples: Samples) -> list[int]:
    """Sample numbers by signature and content, so that every fold gets its share of each."""
    entries = {sample.number: sample.entry for sample in samples.in_canonical_order()}
    if min(Counter(entries.values()).values()) < 2:
        raise DataError(
            "one sample is too few, as tuning holds some back from calibration; "
            "give a hundred or more, for each signature"
        )
    return sorted(entries, key=entries.__getitem__)


def _float_runs(path: Path, samples: Samples) -> Samples:
    def checked(run: Sample) -> Sample:
        if any(np.isnan(values).any() for values in run.inputs.values()):
            raise DataError(
                f"the float model gives NaN for sample {run.number}; "
                "remove the sample or correct its preprocessing"
            )
        return run

    steps = tracked("Running the float model", range(len(samples)))
    try:
        runs = zip(steps, isolated(noise.runs, path, samples), strict=True)
        return Samples.spool(checked(run) for _, run in runs)
    except RuntimeFailure as reason:
        raise ModelError(f"the float model does not run on litert: {reason}") from None


def _in_order(runs: Iterator[Sample]) -> list[Sample]:
    return sorted(runs, key=lambda run: (run.number, run.entry))
