"""Measures the harm of some quantized operators, alone in the float model."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, cycle, islice, pairwise
from math import isqrt
from pathlib import Path

from ptq.data import Samples
from ptq.errors import CheckError
from ptq.files import Scratch
from ptq.graph import Model, Operator, save_model
from ptq.graph.calls import callees_of
from ptq.graph.segments import Cuts, Segment, as_model, sharing_state
from ptq.isolation import RuntimeFailure, isolated
from ptq.pipeline import Pipeline
from ptq.planning.choices import Choice
from ptq.progress import listening, tracked
from ptq.runtime import ActivationCache
from ptq.threads import CORES
from ptq.transform import transform
from ptq.tuning import noise, probing
from ptq.tuning.noise import Meter, Part

_CHILDREN = min(CORES, 4)
"""Each holds the float model."""
_BATCH_BYTES = 1 << 30
"""What the twins that wait for their turn may take on disk."""

Probe = Sequence[Choice]


class Prober:
    def __init__(
        self, pipeline: Pipeline, samples: Samples, meter: Meter, signal: Mapping[Part, float]
    ) -> None:
        self._pipeline, self._meter, self._signal = pipeline, meter, signal
        self._scratch, self._names = Scratch(), count()
        model = noise.with_logits(pipeline.model)
        fed = {model.subgraphs.index(model.entries[n].subgraph): n for n in sorted(samples.entries)}
        shared = sharing_state(model)
        self._cuts = {number: Cuts(model, number) for number in {*fed, *shared}}
        self._outputs = {
            number: (entry, _activations(model, entry, self._cuts[number]))
            for number, entry in fed.items()
        }
        self._graphs = [[n] for n in fed if n not in shared] + [shared] * bool(fed.keys() & shared)
        self._bounds = [_bounds(self._cuts[graphs[0]]) for graphs in self._graphs]
        self._places: dict[Operator, list[tuple[int, int]]] = defaultdict(list)
        self._chains, activations = [], ActivationCache.of(model, samples)
        for chain, (graphs, bounds) in enumerate(zip(self._graphs, self._bounds, strict=True)):
            for number in graphs:
                for place, op in enumerate(model.subgraphs[number].operators):
                    segment = min(bisect_right(bounds, place), len(bounds) - 1) - 1
                    called = (
                        each
                        for i in callees_of(model, [op])
                        for each in model.subgraphs[i].operators
                    )
                    for each in (op, *called):
                        self._places[each].append((chain, segment))
            spans = pairwise(range(len(bounds)))
            files = [self._saved(as_model(*self._segments(chain, *span))) for span in spans]
            whole = as_model(*self._segments(chain, 0, len(bounds) - 1))
            self._chains.append(probing.Chain(files, activations.feeding(whole)))

    def harms(self, probes: Sequence[Probe]) -> list[float]:
        """For each, noise over signal in the output, or the columns, where that is greatest."""
        found = (each for batch in self._batches(probes) for each in self._noises(batch))
        steps = tracked("Measuring", probes)
        return [self._harm(each) for _, each in zip(steps, found, strict=True)]

    def _batches(self, probes: Sequence[Probe]) -> Iterator[list[list[probing.Stretch]]]:
        batch, nbytes = [], 0
        for done, probe in enumerate(probes, 1):
            batch.append(list(self._stretches(probe)))
            nbytes += sum(stretch.twin.stat().st_size for stretch in batch[-1])
            if nbytes > _BATCH_BYTES or done == len(probes):
                yield batch
                for stretch in (stretch for each in batch for stretch in each):
                    stretch.twin.unlink()
                batch, nbytes = [], 0

    def _harm(self, found: Mapping[Part, float]) -> float:
        ratios = (value / self._signal[part] for part, value in found.items() if self._signal[part])
        return min(max(ratios, default=0), 1)

    def _noises(self, batch: list[list[probing.Stretch]]) -> Iterator[dict[Part, float]]:
        shares = [batch[start::_CHILDREN] for start in range(min(_CHILDREN, len(batch)))]
        job = partial(probing.noises, self._chains, self._outputs, self._meter)
        try:
            with ExitStack() as children:
                streams = [
                    children.enter_context(closing(isolated(job, share))) for share in shares
                ]
                for stream in streams:
                    next(stream)
                for stream in islice(cycle(streams), len(batch)):
                    found = next(stream)
                    assert found is not None
                    yield found
                for stream in streams:
                    next(stream, None)
        except RuntimeFailure as reason:
            raise CheckError(f"a partly quantized model does not run on litert: {reason}") from None

    def _stretches(self, probe: Probe) -> Iterator[probing.Stretch]:
        touched: dict[int, list[int]] = defaultdict(list)
        for chain, segment in (place for each in probe for place in self._places[each.op]):
            touched[chain].append(segment)
        with listening(None):
            quantized = partial(transform, plan=self._pipeline.plan_of(probe))
        for chain, numbers in touched.items():
            segments = self._segments(chain, min(numbers), max(numbers) + 1)
            twin = self._saved(as_model(*segments, make=quantized))
            yield probing.Stretch(chain, max(numbers) + 1, twin)

    def _segments(self, chain: int, start: int, stop: int) -> list[Segment]:
        graphs, bounds = self._graphs[chain], self._bounds[chain]
        if len(graphs) > 1:
            return [self._cuts[n].segment(0, self._cuts[n].places[-1]) for n in graphs]
        return [self._cuts[graphs[0]].segment(bounds[start], bounds[stop])]

    def _saved(self, model: Model) -> Path:
        with listening(None):
            save_model(model, path := self._scratch.path / f"{next(self._names)}.tflite")
        return path


def _bounds(cuts: Cuts) -> list[int]:
    """Long segments take long to build for each probe, and short ones long to run through."""
    end = cuts.places[-1]
    inner = {cuts.after(place) for place in range(0, end, isqrt(end) + 1)}
    return [0, *sorted(inner - {0, end}), end]


def _activations(model: Model, entry: int, cuts: Cuts) -> dict[str, tuple[str, float | None]]:
    signature = model.entries[entry]
    return {
        name: (cuts.names[signature.outputs[key]], factor)
        for name, (key, factor) in noise.judged_outputs(signature, entry).items()
    }
