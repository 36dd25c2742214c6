"""Runs probes: float models with one stretch quantized. This is the work of child processes.

The float model is cut into segments, which stay open. A probe's twin of some of them starts from
the float activations before it, and only the segments after it run again.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ptq.evaluation.evaluator import Tallies
from ptq.evaluation.gate import Gate
from ptq.evaluation.logits import Sources, picked
from ptq.graph import Array, read_model
from ptq.graph.segments import has_state
from ptq.runtime import ActivationCache, Call, Runner, backend_for, open_backend

_Values = dict[str, Array]
Outputs = Mapping[int, tuple[int, Sources]]
"""By subgraph: its entry, and the activations that are judged."""


class Chain(NamedTuple):
    """The segments of one subgraph, or the one of several that share state."""

    segments: list[Path]
    samples: ActivationCache


class Stretch(NamedTuple):
    chain: int
    stop: int
    """The first segment after the twin."""
    twin: Path


def margins(
    chains: list[Chain], outputs: Outputs, others: Tallies, gate: Gate, probes: list[list[Stretch]]
) -> Iterator[float | None]:
    """The gate's margin for each probe. `others` holds the samples that the probes do not run."""
    yield None  # Lets the parent go on to start the next child.
    opened: dict[int, _OpenChain] = {}
    frozen = pickle.dumps(others)
    for probe in probes:
        tallies: Tallies = pickle.loads(frozen)
        for stretch in probe:
            if stretch.chain not in opened:
                opened[stretch.chain] = _OpenChain(chains[stretch.chain], outputs)
            for entry, number, want, got in opened[stretch.chain].compared(stretch):
                tallies[entry].add(number, want, got)
        errors = [each.error() for tally in tallies.values() for each in tally.outputs.values()]
        yield gate.findings(errors)[0].margin_db


class _OpenChain:
    def __init__(self, chain: Chain, outputs: Outputs) -> None:
        self._paths, self._outputs = chain.segments, outputs
        self._stateless: dict[Path, Runner] = {}
        runners = list(map(self._runner, self._paths))
        # No call is a sample's first, so that state carries over as in a stream.
        calls = (_through(runners, call._replace(continues=True)) for call in chain.samples)
        self._calls = [call._replace(values=dict(call.values)) for call in calls]

    def compared(self, stretch: Stretch) -> Iterator[tuple[int, int, _Values, _Values]]:
        """For each sample: its entry and number, the float outputs, and those with the twin."""
        twin = Runner(open_backend(backend_for(model := read_model(stretch.twin)), model, 1))
        runners = [twin, *map(self._runner, self._paths[stretch.stop :])]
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
