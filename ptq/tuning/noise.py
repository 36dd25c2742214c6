"""Runs a model and measures the noise in its outputs. This is the work of child processes.

Almost all the error of a softmax comes from the few samples whose best two classes are close, so
its plain sum over a hundred samples is off by up to 3 dB. Here each sample's error is taken before
the softmax, and passed through it at several leads of the best class, around the one that it has.
That is a kernel estimate, in which every sample counts that could have been close.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ptq.data import Sample, Samples
from ptq.evaluation.columns import Band
from ptq.evaluation.detections import Detections, in_step
from ptq.graph import Array, Model, Operator, Signature, Tensor, read_model
from ptq.ops.precision import unconverted
from ptq.runtime import Feedback, backend_for, exposed, open_backend, run_real

LOGITS = "\nlogits"
"""Added to an output's name, it names the input of the softmax that makes that output."""

Part = tuple[int, str, int]
"""An entry of the model, the name of one of its outputs, and 0 for all of it or a band from 1."""

_QUANTILES = np.array([NormalDist().inv_cdf((step + 0.5) / 9) for step in range(9)])


class Observation(NamedTuple):
    number: int
    noise: dict[Part, float]
    outputs: Sample | None


@dataclass(frozen=True)
class Meter:
    """How the noise in each output is measured, by its entry and its name."""

    widths: Mapping[tuple[int, str], float]
    """Of the kernel estimate, for the outputs that get one."""
    bands: Mapping[tuple[int, str], list[Band]]
    lists: Mapping[int, list[Detections]]

    @np.errstate(all="ignore")
    def noise(
        self, entry: int, want: Mapping[str, Array], got: Mapping[str, Array]
    ) -> dict[Part, float]:
        found = {}
        want, got = in_step(self.lists[entry], want, got)
        for name in (name for name in want if LOGITS not in name):
            found[entry, name, 0] = whole = _noise(name, want, got, self.widths.get((entry, name)))
            is_comparable = want[name].shape == got[name].shape and whole < np.inf
            for number, band in enumerate(self.bands.get((entry, name), ()), 1):
                found[entry, name, number] = (
                    energy(band.of(got[name]).astype(np.float64) - band.of(want[name]))
                    if is_comparable
                    else whole
                )
        return found


def with_logits(model: Model) -> Model:
    logits = {
        f"{name}{LOGITS}{number}": op.operands[0]
        for number, entry in enumerate(model.entries)
        for name, tensor in entry.outputs.items()
        if (op := _softmax_of(tensor))
    }
    return exposed(model, logits)


def _softmax_of(tensor: Tensor) -> Operator | None:
    tensor = unconverted(tensor)
    op = tensor.producer
    return op if op and op.kind == "SOFTMAX" and min(tensor.shape[-1:], default=0) > 1 else None


def judged_outputs(entry: Signature, number: int) -> dict[str, tuple[str, float | None]]:
    """Of an entry `with_logits`: by the name that it is judged under, an output and its factor."""
    found: dict[str, tuple[str, float | None]] = {}
    for name, tensor in entry.outputs.items():
        if LOGITS not in name and tensor.dtype.numpy.kind in "fbiuc":
            found[name] = name, None
            if op := _softmax_of(tensor):
                found[name + LOGITS] = f"{name}{LOGITS}{number}", op.option("beta", 1)
    return found


def picked(
    outputs: Mapping[str, tuple[str, float | None]], values: Mapping[str, Array]
) -> dict[str, Array]:
    found = {
        name: values[key] if factor is None else values[key] * factor
        for name, (key, factor) in outputs.items()
        if key in values
    }
    return {k: np.stack([v.real, v.imag]) if v.dtype.kind == "c" else v for k, v in found.items()}


def runs(path: Path, samples: Samples) -> Iterator[Sample]:
    """For a model `with_logits`: each sample, with its numeric outputs in place of its inputs."""
    backend = open_backend(backend_for(model := read_model(path)), model, 1)
    outputs = [judged_outputs(entry, number) for number, entry in enumerate(model.entries)]
    loop = Feedback(samples)
    for sample in samples:
        loop.keep(found := run_real(backend, sample.entry, loop.inputs(sample)))
        yield sample._replace(inputs=picked(outputs[sample.entry], found))


def observations(
    path: Path, samples: Samples, wanted: Samples, meter: Meter, keep: bool
) -> Iterator[Observation | None]:
    """`wanted` holds the float model's `runs`. With `keep`, the outputs come along."""
    yield None  # Lets the parent go on to start the next child.
    for want, got in zip(wanted, runs(path, samples), strict=True):
        noise = meter.noise(want.entry, want.inputs, got.inputs)
        yield Observation(want.number, noise, got if keep else None)


def energy(values: Array) -> float:
    """Of the finite values."""
    flat = np.ravel(values).astype(np.float64, copy=False)
    total = float(np.einsum("i,i", flat, flat))
    return total if total < np.inf else float(np.square(flat[np.isfinite(flat)]).sum())


def leads(logits: Array) -> Array:
    """For each row, by how much its greatest value exceeds the next."""
    ordered = np.partition(logits, -2, -1)
    return np.ravel(ordered[..., -1] - ordered[..., -2])


def kernel_width(values: Array) -> float:
    """Silverman's rule, made wider since variance does more harm here than bias."""
    values = values[np.isfinite(values)]
    if not values.size:
        return 0
    low, high = np.percentile(values, [25, 75])
    return float(1.5 * min(values.std(), (high - low) / 1.34) * values.size**-0.2)


def _noise(
    name: str, want: Mapping[str, Array], got: Mapping[str, Array], width: float | None
) -> float:
    if want[name].shape != got[name].shape:
        return energy(want[name])
    if (np.isfinite(want[name]) & ~np.isfinite(got[name])).any():
        return np.inf
    if width is None:
        return energy(got[name].astype(np.float64) - want[name])
    exact, rounded = (side[name + LOGITS].astype(np.float64) for side in (want, got))
    is_best = np.arange(exact.shape[-1]) == exact.argmax(-1, keepdims=True)
    shifts = np.multiply.outer(width * _QUANTILES, is_best)
    before = energy(_softmax(rounded + shifts) - _softmax(exact + shifts)) / len(shifts)
    return before + energy(got[name] - _softmax(rounded))


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
