"""Measures the sensitivity of some quantized operators, alone in the float model.

The float model is cut into segments, which stay open. A probe replaces some of them by a quantized
patch. That starts from the float activations before it, so only the later segments run again.
"""

from __future__ import annotations

import pickle
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, cycle, islice, pairwise
from math import isqrt
from pathlib import Path
from typing import NamedTuple

from ptq.errors import CheckError
from ptq.evaluation.evaluator import Tallies
from ptq.evaluation.gate import Gate
from ptq.evaluation.held_out import HeldOut
from ptq.evaluation.kinds import Sources, picked, sources_of, with_logits
from ptq.files import Scratch
from ptq.formats import read_model, save_model
from ptq.graph import Array, Model, Operator
from ptq.graph.calls import with_callees
from ptq.graph.segments import Cuts, Segment, as_model, has_state, sharing_state
from ptq.isolation import RuntimeFailure, isolated
from ptq.pipeline import Pipeline
from ptq.planning.choose import Choice
from ptq.progress import listening, tracked
from ptq.runtime.activations import ActivationCache, Call, Runner
from ptq.runtime.backends import backend_for, open_backend
from ptq.threads import CORES
from ptq.transform.transformer import transform

_CHILDREN = min(CORES, 4)
"""How many processes run probes. Each holds the float model."""
_BATCH_BYTES = 1 << 30
"""The disk space for patches that wait to be run."""
_EXACT_DB = 150
"""Beyond what float32 resolves."""

Probe = Sequence[Choice]
"""The operators that are quantized in one measurement."""
_Values = dict[str, Array]
Outputs = Mapping[int, tuple[int, Sources]]
"""By subgraph: its entry, and the activations that are compared."""


class Chain(NamedTuple):
    """The segments of one subgraph. Subgraphs that share state form a single segment."""

    segments: list[Path]
    samples: ActivationCache


class Patch(NamedTuple):
    """A partly quantized copy of some segments in a row."""

    chain: int
    stop: int
    """The first segment after it."""
    path: Path


class Prober:
    def __init__(
        self, pipeline: Pipeline, held_out: HeldOut, numbers: Collection[int], share: float
    ) -> None:
        """Probes run on the samples with these `numbers`, which hold that `share` of the error."""
        self._pipeline, self._gate, self._share = pipeline, held_out.gate, share
        evaluator = held_out.evaluator
        samples, self._tallies = evaluator.samples.numbered(numbers), evaluator.tallies()
        # The other samples add their signal, and no error.
        for other in evaluator.record().numbered({*evaluator.samples.numbers} - {*numbers}):
            self._tallies[other.entry].add(other.number, other.inputs, other.inputs)
        self._scratch, self._names = Scratch(), count()
        model = with_logits(pipeline.model)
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
                    for each in with_callees(op, model):
                        self._places[each].append((chain, segment))
            spans = pairwise(range(len(bounds)))
            files = [self._saved(as_model(*self._segments(chain, *span))) for span in spans]
            whole = as_model(*self._segments(chain, 0, len(bounds) - 1))
            self._chains.append(Chain(files, activations.feeding(whole)))

    def measure(self, probes: Sequence[Probe]) -> list[float]:
        """The sensitivity of each probe."""
        found = (each for batch in self._batches(probes) for each in self._margins(batch))
        steps = tracked("Measuring", probes)
        return [self._sensitivity(each) for _, each in zip(steps, found, strict=True)]

    def _batches(self, probes: Sequence[Probe]) -> Iterator[list[list[Patch]]]:
        batch, nbytes = [], 0
        for done, probe in enumerate(probes, 1):
            batch.append(list(self._patches(probe)))
            nbytes += sum(patch.path.stat().st_size for patch in batch[-1])
            if nbytes > _BATCH_BYTES or done == len(probes):
                yield batch
                for patch in (patch for each in batch for patch in each):
                    patch.path.unlink()
                batch, nbytes = [], 0

    def _sensitivity(self, margin_db: float) -> float:
        level_db = self._gate.floor_db + margin_db
        return 0 if level_db > _EXACT_DB else float(min(10 ** (-level_db / 10) / self._share, 1))

    def _margins(self, batch: list[list[Patch]]) -> Iterator[float]:
        shares = [batch[start::_CHILDREN] for start in range(min(_CHILDREN, len(batch)))]
        job = partial(_run_probes, self._chains, self._outputs, self._tallies, self._gate)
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

    def _patches(self, probe: Probe) -> Iterator[Patch]:
        touched: dict[int, list[int]] = defaultdict(list)
        for chain, segment in (place for each in probe for place in self._places[each.op]):
            touched[chain].append(segment)
        with listening(None):
            quantized = partial(transform, plan=self._pipeline.plan_of(probe))
        for chain, numbers in touched.items():
            segments = self._segments(chain, min(numbers), max(numbers) + 1)
            patched = self._saved(as_model(*segments, make=quantized))
            yield Patch(chain, max(numbers) + 1, patched)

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
    """Where to cut: long segments are slow to build for each probe, and short ones slow to run."""
    end = cuts.places[-1]
    inner = {cuts.after(place) for place in range(0, end, isqrt(end) + 1)}
    return [0, *sorted(inner - {0, end}), end]


def _activations(model: Model, entry: int, cuts: Cuts) -> Sources:
    signature = model.entries[entry]
    return {
        name: (cuts.names[signature.outputs[key]], factor)
        for name, (key, factor) in sources_of(signature, entry).items()
    }


def _run_probes(
    chains: list[Chain], outputs: Outputs, others: Tallies, gate: Gate, probes: list[list[Patch]]
) -> Iterator[float | None]:
    """Yields the gate's margin for each probe. `others` tallies the samples that are not run."""
    yield None  # Lets the parent go on to start the next child.
    opened: dict[int, _OpenChain] = {}
    frozen = pickle.dumps(others)
    for probe in probes:
        tallies: Tallies = pickle.loads(frozen)
        for patch in probe:
            if patch.chain not in opened:
                opened[patch.chain] = _OpenChain(chains[patch.chain], outputs)
            for entry, number, want, got in opened[patch.chain].compared(patch):
                tallies[entry].add(number, want, got)
        errors = [each.error() for tally in tallies.values() for each in tally.outputs.values()]
        yield gate.findings(errors)[0].margin_db


class _OpenChain:
    def __init__(self, chain: Chain, outputs: Outputs) -> None:
        self._paths, self._outputs = chain.segments, outputs
        self._stateless: dict[Path, Runner] = {}
        runners = list(map(self._runner, self._paths))
        # No call is a sample's first, so that state carries over as in a stream.
        calls = (_through(runners, call._replace(is_first=False)) for call in chain.samples)
        self._calls = [call._replace(values=dict(call.values)) for call in calls]

    def compared(self, patch: Patch) -> Iterator[tuple[int, int, _Values, _Values]]:
        """For each sample: its entry and number, the float outputs, and the patched ones."""
        patched = Runner(open_backend(backend_for(model := read_model(patch.path)), model, 1))
        runners = [patched, *map(self._runner, self._paths[patch.stop :])]
        for call in self._calls:
            entry, outputs = self._outputs[call.subgraph]
            found = _through(runners, call).values
            yield entry, call.number, picked(outputs, call.values), picked(outputs, found)

    def _runner(self, path: Path) -> Runner:
        """Only opening a segment anew clears its resource variables."""
        if path in self._stateless:
            return self._stateless[path]
        runner = Runner(open_backend("litert", model := read_model(path), 1))
        return runner if has_state(model) else self._stateless.setdefault(path, runner)


def _through(runners: list[Runner], call: Call) -> Call:
    for runner in runners:
        call = runner.run(call)
    return call
