"""Samples for checking a model where the user gives none: smooth noise in the inputs' ranges."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.analysis.masks import mask_inputs
from ptq.errors import DataError, ModelError
from ptq.evaluation.evaluator import Evaluator
from ptq.evaluation.kinds import LOGITS
from ptq.evaluation.metrics import decibels
from ptq.files import using_temporary_room
from ptq.formats.metadata import image_ranges
from ptq.graph import Array, DType, Model, Tensor
from ptq.ops import weights_of
from ptq.ops.weights import multiplications
from ptq.planning.ranges import Limits
from ptq.runtime.backends import load_stream

SAMPLES = 2, 16
"""The least and the most samples; in between, as many as `_WORK` pays for."""
_WORK = 1e10
"""The multiplications that all samples may take. Reading a byte of the model counts as four."""
_STANDARDIZED, _UNIT, _PIXELS = (-2.5, 2.5), (0.0, 1.0), (0.0, 255.0)
_AMPLITUDES = 0.5, 1, 0.25, 1 / 16
_DEAF_DB = -15
"""Outputs that vary by less of their size hardly notice the inputs."""
_LIVELIER_DB = 6
_FREE_SIZE = 64
_MOST_SECONDS = 10
"""The limit for one call of a model with a loop, which may never end on made-up values."""

InputRanges = Mapping[tuple[int, str], Limits]
"""The calibrated ranges of inputs, by the position of a signature and the input's name."""


class _Style(NamedTuple):
    limits: Limits = _STANDARDIZED
    """The range for inputs whose own is not known."""
    amplitude: float = 1
    """A factor on the calibrated ranges."""
    is_timid: bool = False
    """Ids are 1, flags are false and free sizes as stored, which more models can run."""


def evaluators(
    original: Path, model: Model, calibrated: InputRanges, state: Mapping[str, str]
) -> Iterator[Evaluator]:
    """Sets of samples that the float model runs on, if there are any. One passed check is enough.

    Noise that fills the calibrated range of an input can drive later tensors out of theirs, which
    real samples would not. So there is a set for each of several amplitudes.
    """

    def made(style: _Style) -> Evaluator | None:
        has_loop = any(op.kind == "WHILE" for op in model.operators)
        with suppress(DataError, ModelError), using_temporary_room():
            samples = load_stream(_samples(model, calibrated, style, state), model, state)
            evaluator = Evaluator(original, samples, most_seconds=_MOST_SECONDS * has_loop)
            evaluator.record()
            return evaluator
        return None

    for style in (_Style(), _Style(_UNIT), _Style(_UNIT, is_timid=True)):
        if (first := made(style._replace(amplitude=_AMPLITUDES[0]))) is None:
            continue
        if calibrated:
            others = (made(style._replace(amplitude=each)) for each in _AMPLITUDES[1:])
            yield from filter(None, chain([first], others))
            return
        # A model that is deaf to small values, and not to pixels, takes pixels.
        if (before := _variation_db(first)) < _DEAF_DB and _has_unknown_range(model):
            pixels = made(style._replace(limits=_PIXELS))
            first = pixels if pixels and _variation_db(pixels) > before + _LIVELIER_DB else first
        yield first
        return


def _samples(
    model: Model, calibrated: InputRanges, style: _Style, state: Mapping[str, str]
) -> Iterator[tuple[str | None, dict[str, Array]]]:
    random, masks, images = np.random.default_rng(0), mask_inputs(model), image_ranges(model)
    work = sum(map(multiplications, model.operators)) + 4 * (model.source or np.zeros(0)).nbytes
    for _ in range(int(np.clip(_WORK // max(work, 1), *SAMPLES))):
        for number, entry in enumerate(model.entries):
            inputs = {}
            for name, tensor in entry.inputs.items():
                limits = images.get(tensor, style.limits)
                if (number, name) in calibrated:
                    low, high = calibrated[number, name]
                    limits = style.amplitude * low, style.amplitude * high
                if name not in state:
                    is_mask = tensor in masks and len(entry.inputs) > 1
                    inputs[name] = _values(tensor, (0, 0) if is_mask else limits, style, random)
            yield entry.key, inputs


def _values(tensor: Tensor, limits: Limits, style: _Style, random: np.random.Generator) -> Array:
    sizes = enumerate(zip(tensor.shape, tensor.open_shape, strict=True))
    shape = [_FREE_SIZE if at and n < 0 and not style.is_timid else size for at, (size, n) in sizes]
    if tensor.dtype is DType.STRING:
        return np.full(shape, b"a few words")
    if tensor.dtype is DType.BOOL:
        return np.full(shape, not style.is_timid)
    if tensor.form.is_quantized:
        limits = tensor.form.span
    elif tensor.dtype.is_integer and tensor.dtype.bits > 16:
        rows = None if style.is_timid else _table_rows(tensor)
        return random.integers(rows, size=shape) if rows else np.ones(shape, int)
    elif tensor.dtype.is_integer:
        return np.rint(np.interp(_noise(shape, random), (-1, 1), tensor.dtype.limits))
    return np.asarray(np.interp(_noise(shape, random), (-1, 1), limits), np.float32)


def _noise(shape: list[int], random: np.random.Generator) -> Array:
    """Noise, mostly within -1 and 1, with blocks of every size, as photos and recordings have."""
    weights = random.uniform(0.3, 1, max([1, *shape]).bit_length())
    total = np.zeros(shape, np.float32)
    for octave, weight in enumerate(weights if total.size else ()):
        coarse = random.standard_normal([((n - 1) >> octave) + 1 for n in shape], np.float32)
        total += weight * coarse[np.ix_(*(np.arange(n) >> octave for n in shape))]
    return np.asarray(total / np.linalg.norm(weights) / 2.5)


def _table_rows(ids: Tensor) -> int | None:
    """The rows of the smallest table that is looked up by what is computed from an input."""
    reached, rows = dict.fromkeys([ids]), []
    waiting = [ids]
    while waiting:
        for op in waiting.pop().readers:
            rows += [table.channels for table in weights_of(op) if table.is_lookup]
            new = [t for t in op.outputs if t.dtype.is_integer and t not in reached]
            if op.kind != "SHAPE":
                reached |= dict.fromkeys(new)
                waiting += new
    return min(rows, default=None)


def _has_unknown_range(model: Model) -> bool:
    images = image_ranges(model)
    return any(t.is_float and t not in images for e in model.entries for t in e.inputs.values())


def _variation_db(evaluator: Evaluator) -> float:
    """How much the float model's liveliest output varies between samples, against its size."""
    columns: dict[tuple[int, str], list[Array]] = {}
    for sample in evaluator.record():
        for name, values in sample.inputs.items():
            if values.dtype.kind == "f" and name + LOGITS not in sample.inputs:
                first = np.nan_to_num(values.ravel()[:4096], posinf=0, neginf=0)
                columns.setdefault((sample.entry, name), []).append(first.astype(np.float64))
    tables = (np.array(rows) for rows in columns.values() if len({*map(len, rows)}) == 1)
    return max((decibels(t.var(0).sum(), np.square(t).mean(0).sum()) for t in tables), default=0)
