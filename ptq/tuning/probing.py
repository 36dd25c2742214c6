"""Runs probes: float models with one stretch quantized. This is the work of child processes.

The float model is cut into segments, which stay open. A probe's twin of some of them starts from
the float activations before it, and only the segments after it run again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ptq.graph import Array, read_model
from ptq.graph.segments import has_state
from ptq.runtime import ActivationCache, Call, Runner, backend_for, open_backend
from ptq.tuning.noise import Meter, Part, picked

_Values = dict[str, Array]
Outputs = Mapping[int, tuple[int, Mapping[str, tuple[str, float | None]]]]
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


def noises(
    chains: list[Chain], outputs: Outputs, meter: Meter, probes: list[list[Stretch]]
) -> Iterator[dict[Part, float] | None]:
    yield None  # Lets the parent go on to start the next child.
    opened: dict[int, _OpenChain] = {}
    for probe in probes:
        total: dict[Part, float] = defaultdict(float)
        for stretch in probe:
            if stretch.chain not in opened:
                opened[stretch.chain] = _OpenChain(chains[stretch.chain], outputs)
            for entry, want, got in opened[stretch.chain].compared(stretch):
                for part, value in meter.noise(entry, want, got).items():
                    total[part] += value
        yield total


class _OpenChain:
    def __init__(self, chain: Chain, outputs: Outputs) -> None:
        self._paths, self._outputs = chain.segments, outputs
        self._stateless: dict[Path, Runner] = {}
        runners = list(map(self._runner, self._paths))
        # No call is a sample's first, so that state carries over as in a stream.
        calls = (_through(runners, call._replace(continues=True)) for call in chain.samples)
        self._calls = [call._replace(values=dict(call.values)) for call in calls]

    def compared(self, stretch: Stretch) -> Iterator[tuple[int, _Values, _Values]]:
        """For each sample: its entry, the float outputs, and those with the twin."""
        twin = Runner(open_backend(backend_for(model := read_model(stretch.twin)), model, 1))
        runners = [twin, *map(self._runner, self._paths[stretch.stop :])]
        for call in self._calls:
            entry, outputs = self._outputs[call.subgraph]
            found = _through(runners, call).values
            yield entry, picked(outputs, call.values), picked(outputs, found)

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
