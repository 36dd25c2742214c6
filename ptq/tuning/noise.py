"""Runs a model and measures the noise in its outputs. This is the work of child processes.

Almost all the error of a softmax comes from the few samples whose best two classes are close, so
its plain sum over a hundred samples is off by up to 3 dB. Here each sample's error is taken before
the softmax, and passed through it at several leads of the best class, around the one that it has.
That is a kernel estimate, in which every sample counts that could have been close.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ptq.data import Sample, Samples
from ptq.graph import Array, Model, Operator, Tensor, read_model
from ptq.ops.precision import unconverted
from ptq.runtime import exposed, open_backend, run_real

LOGITS = "\nlogits"
"""Added to an output's name, it names the input of the softmax that makes that output."""

Output = tuple[int, str]
"""An entry of the model, and the name of one of its outputs."""

_QUANTILES = np.array([NormalDist().inv_cdf((step + 0.5) / 9) for step in range(9)])


class Observation(NamedTuple):
    noise: dict[Output, float]
    outputs: Sample | None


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


def runs(path: Path, samples: Samples) -> Iterator[Sample]:
    """For a model `with_logits`: each sample, with its numeric outputs in place of its inputs."""
    backend = open_backend("litert", model := read_model(path), 1)
    entries = model.entries
    for sample in samples:
        found, outputs = run_real(backend, sample.entry, sample.inputs), {}
        for name, tensor in entries[sample.entry].outputs.items():
            if LOGITS not in name and found[name].dtype.kind in "fbiu":
                outputs[name] = found[name]
                if op := _softmax_of(tensor):
                    logits = found[f"{name}{LOGITS}{sample.entry}"]
                    outputs[name + LOGITS] = logits * op.option("beta", 1)
        yield sample._replace(inputs=outputs)


def observations(
    path: Path, samples: Samples, wanted: Samples, widths: Mapping[Output, float], keep: bool
) -> Iterator[Observation | None]:
    """`wanted` holds the float model's `runs`. With `keep`, the outputs come along."""
    yield None  # Lets the parent go on to start the next child.
    for want, got in zip(wanted, runs(path, samples), strict=True):
        noise = {
            (want.entry, name): _noise(
                name, want.inputs, got.inputs, widths.get((want.entry, name))
            )
            for name in want.inputs
            if LOGITS not in name
        }
        yield Observation(noise, got if keep else None)


def energy(values: Array) -> float:
    return float(np.square(values[np.isfinite(values)], dtype=np.float64).sum())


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


@np.errstate(all="ignore")
def _noise(
    name: str, want: Mapping[str, Array], got: Mapping[str, Array], width: float | None
) -> float:
    if want[name].shape != got[name].shape:
        return energy(want[name])
    if not np.isfinite(got[name][np.isfinite(want[name])]).all():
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
