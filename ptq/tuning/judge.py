"""Runs whole models on the samples, and says how far they are from the float one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.calibration import Calibrator
from ptq.data import Sample, Samples
from ptq.errors import CheckError, DataError, ModelError
from ptq.evaluation.columns import Columns
from ptq.evaluation.detections import in_step
from ptq.evaluation.kinds import OutputKinds
from ptq.evaluation.metrics import decibels
from ptq.files import Scratch
from ptq.graph import Array, Model, save_model
from ptq.isolation import RuntimeFailure, isolated
from ptq.planning.cache import Cache
from ptq.progress import announce, listening, tracked
from ptq.tuning import noise
from ptq.tuning.costs import work
from ptq.tuning.noise import LOGITS, Meter, Observation, Part
from ptq.tuning.scores import Drop

FOLDS = 4
HEAVY_WORK = 5e10
"""Multiplications over all samples. Beyond this, only one fold is judged."""

Build = Callable[[Cache], Model]


@dataclass(frozen=True)
class _Share:
    """Samples for one child process."""

    cache: Cache
    samples: Samples
    wanted: Samples
    """What the float model gives."""


class Verdict(NamedTuple):
    snr_db: float
    """Of the worst output, or of its small columns."""
    drop: float | None
    by_sample: dict[int, float]
    """By its number, what each sample adds to the noise over the signal."""


class Judge:
    def __init__(
        self,
        folds: list[tuple[Cache, Samples]],
        drop: Drop | None = None,
        *,
        estimates: bool = False,
    ) -> None:
        """Each fold's samples judge models that are made from its cache.

        One that `estimates` tells how a softmax will do on other samples; else on just these.
        """
        self.folds, self._drop, self._scratch = folds, drop, Scratch()
        model = folds[0][0].model
        self.count = sum(len(samples.numbers) for _, samples in folds)
        if len(folds) == 1 and not folds[0][1].are_a_stream(model):
            [(cache, samples)] = folds
            halves = (samples.numbers[::2], samples.numbers[1::2])
            folds = [(cache, samples.numbered(half)) for half in halves if half]
        reference = self._saved(model, 0)
        self._shares = [_Share(*fold, _float_runs(reference, fold[1])) for fold in folds]
        self.signal: dict[Part, float] = defaultdict(float)
        self.meter = self._meter(estimates)
        if not self.signal:
            raise ModelError("the model has no numeric outputs to judge; export it with some")
        if drop:  # Wrong labels, or a faulty metric, should show before the long work.
            drop(wanted := _in_order(self._wanted()), wanted)

    @classmethod
    def cross_validating(cls, model: Model, samples: Samples, drop: Drop | None) -> Judge:
        """Each sample judges models whose calibration has not seen it."""
        order = _dealing_order(samples)
        is_heavy = len(order) * sum(map(work, model.operators)) > HEAVY_WORK
        folds = [order[start::FOLDS] for start in range(1 if is_heavy else min(FOLDS, len(order)))]
        rests = (Calibrator(samples.numbered({*order} - {*fold})) for fold in folds)
        pairs = zip(rests, map(samples.numbered, folds), strict=True)
        return cls([(Cache(model, rest), held) for rest, held in pairs], drop, estimates=True)

    def verdict(self, build: Build, stage: str) -> Verdict:
        total: dict[Part, float] = defaultdict(float)
        by_sample: dict[int, float] = defaultdict(float)
        found, steps = [], sum(len(share.samples) for share in self._shares)
        for done, seen in enumerate(self._observed(build), 1):
            announce(stage, done, steps)
            found += [seen.outputs] if seen.outputs else []
            for key, value in seen.noise.items():
                total[key] += value
                by_sample[seen.number] += (
                    min(value / (self.signal[key] or np.inf), 1) if value < np.inf else 1
                )
        snr_db = min(decibels(signal, total[key]) for key, signal in self.signal.items())
        drop = self._drop(_in_order(self._wanted()), _in_order(iter(found))) if self._drop else None
        return Verdict(snr_db, drop, by_sample)

    def _meter(self, estimates: bool) -> Meter:
        """Also adds up the signal."""
        leads: dict[tuple[int, str], list[Array]] = defaultdict(list)
        columns: dict[tuple[int, str], Columns] = defaultdict(Columns)
        model = self.folds[0][0].model
        lists = {n: OutputKinds.of(model, entry).lists for n, entry in enumerate(model.entries)}
        for run in self._wanted():
            outputs, _ = in_step(lists[run.entry], run.inputs, run.inputs)
            for name in (name for name in outputs if LOGITS not in name):
                values = np.nan_to_num(outputs[name].astype(np.float64), posinf=0, neginf=0)
                self.signal[run.entry, name, 0] += noise.energy(values)
                columns[run.entry, name].add(values, values)
                if estimates and name + LOGITS in outputs and not lists[run.entry]:
                    leads[run.entry, name].append(noise.leads(run.inputs[name + LOGITS]))
        bands = {key: each.bands() for key, each in columns.items()}
        for key, found in bands.items():
            self.signal |= {(*key, n): signal for n, (_, signal, _) in enumerate(found, 1)}
        return Meter(
            {key: noise.kernel_width(np.concatenate(each)) for key, each in leads.items()},
            {key: [band for band, _, _ in found] for key, found in bands.items()},
            lists,
        )

    def _observed(self, build: Build) -> Iterator[Observation]:
        paths: dict[Cache, Path] = {}
        streams = []
        try:
            with ExitStack() as children:
                for share in self._shares:
                    if share.cache not in paths:
                        with listening(None):
                            paths[share.cache] = self._saved(build(share.cache), len(paths))
                    job = (
                        paths[share.cache],
                        share.samples,
                        share.wanted,
                        self.meter,
                        bool(self._drop),
                    )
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
        return chain.from_iterable(share.wanted for share in self._shares)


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
