"""Measures one shard of the samples. This is what runs beside the runtime, in a child process."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ptq.calibration.measures import MEASURES, Measure, Range
from ptq.calibration.store import Key
from ptq.data.samples import Sample
from ptq.errors import DataError
from ptq.graph import read_model

WARM_RUNS = 4
"""A model with state tensors runs each sample this often, so that a warm state is seen too."""


def probe_name(key: Key) -> str:
    """The output under which the probed model gives a tensor."""
    return f"\t{key.subgraph}:{key.tensor}"


def observe(
    probe: Path | bytes, keys: Sequence[Key], samples: Iterable[Sample], threads: int
) -> Iterator[tuple[Key, Measure] | None]:
    """Yields None after each sample, and at the end the measures of the tensors that were seen."""
    from ptq.runtime.litert import default_kernels

    model = read_model(probe)
    backend, entries = default_kernels(model, threads, lends=True), model.entries
    has_state = any(tensor.is_variable for entry in entries for tensor in entry.subgraph.tensors)
    wanted: dict[str, list[Key]] = {}
    for key in keys:
        wanted.setdefault(probe_name(key), []).append(key)
    measures: dict[Key, Measure] = {}
    for sample in samples:
        backend.reset()
        signature = entries[sample.entry]
        feed = signature.encoded(sample.inputs)
        for _ in range(WARM_RUNS if has_state else 1):
            outputs = backend.run(sample.entry, feed)
            for name in filter(wanted.__contains__, outputs):
                values = outputs[name]
                rows = {key.patches: values for key in wanted[name]}
                rows |= {patches: patches.of(values) for patches in rows if patches}
                for key in wanted[name]:
                    if key not in measures:
                        measures[key] = MEASURES[key.kind]()
                    with np.errstate(all="ignore"):
                        (measure := measures[key]).add(rows[key.patches])
                    if isinstance(measure, Range) and math.isnan(measure.low):
                        raise DataError(
                            f"the float model itself gives NaN on sample {sample.number}, first in "
                            f"{signature.outputs[name]}; check the scaling of the data"
                        )
        yield None
    while measures:
        key, measure = measures.popitem()
        with np.errstate(all="ignore"):
            measure.finish()
        yield key, measure
