"""A result's time against the float model's on this CPU, and the operators that take it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from math import ceil, inf
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple

from pydantic import Field

from ptq.data import Sample, Samples
from ptq.evaluation.evaluator import pair_entry
from ptq.formats import read_model
from ptq.graph import Array, Model, Operator
from ptq.graph.segments import Cuts, Segment, as_model
from ptq.isolation import OutOfMemory, RuntimeFailure, isolated
from ptq.ops import CONVERSIONS
from ptq.record import Record
from ptq.runtime.backends import refusals
from ptq.runtime.probes import exposed
from ptq.targets import Status, Target, load_target
from ptq.text import byte_size

_BURST_SECONDS = 2e-4
"""Calls are timed in runs of this length, or of `_TICKS` steps of the clock if that is more."""
_TICKS = 10
_LONGEST_TICK = 0.1
"""A clock is not waited for any longer than this, in seconds."""
_ROUNDS = (2, 12)
"""The least and the most rounds of timing; in between, as many as fit into `_SECONDS`."""
_SECONDS = 0.5
"""The time spent on timing the two models, and again on timing the operators."""
_SLOWER = 1.1
"""Below this ratio, the difference may be noise."""
NOTICEABLE_MS = 0.01
_NAMED_SHARE = 0.1
_NOT_A_PHONE = "a phone's differs: on x86 without VNNI, int8 looks far slower than it is there"
_NO_GAIN = "none of these is known to be slow on a phone"


class OperatorTime(Record):
    type: str
    count: int
    share: float
    """Of the result's time, from 0 to 1."""
    is_slow_kernel: bool
    """The target calls it slow. Otherwise this CPU gains nothing from its integers."""


class Alternative(Record):
    """Another recipe, which proved more exact and no slower."""

    recipe: str
    snr_db: float
    """Of its worst output, on the samples of the check."""
    time_ratio: float
    """Its time over the result's."""
    bytes: int

    def __str__(self) -> str:
        return (
            f"{self.recipe} would be more exact and no slower here: {self.snr_db:.1f} dB in "
            f"{self.time_ratio:.2f} times this result's time, at {byte_size(self.bytes)}"
        )


class Timing(Record):
    """The least time of one call on one thread, with LiteRT's default delegate."""

    ms: float
    float_ms: float
    time_ratio: float
    costliest: list[OperatorTime] = Field(default_factory=list)
    """Only of a result that is slower than float."""
    alternative: Alternative | None = None

    def lines(self) -> list[str]:
        times = " against ".join(map(_duration, (self.ms, self.float_ms)))
        lines = [
            f"{self.time_ratio:.2f} times the float model's on this CPU: {times}",
            _NOT_A_PHONE,
        ]
        if costs := [f"{each.share:.0%} in {each.count} {each.type}" for each in self.costliest]:
            lines.append(f"slower than float; it spends {', '.join(costs)}")
            if not any(each.is_slow_kernel for each in self.costliest):
                lines.append(_NO_GAIN)
        return [*lines, str(self.alternative)] if self.alternative else lines


class _Group(NamedTuple):
    type: str
    is_slow_kernel: bool


class _Clock(NamedTuple):
    now: Callable[[], float]
    tick: float
    """The least step that it takes, in seconds."""


@cache
def _clock() -> _Clock:
    """CPU time, which a busy machine does not disturb, unless the wall clock is needed for detail.

    Windows, and Linux under `ulimit -t`, count CPU time in steps of milliseconds, and claim less.
    """
    cpu = _Clock(process_time, _tick(process_time))
    if _TICKS * cpu.tick <= _BURST_SECONDS:
        return cpu
    return min(cpu, _Clock(perf_counter, _tick(perf_counter)), key=lambda clock: clock.tick)


def _tick(now: Callable[[], float]) -> float:
    """The least of a few steps that a clock takes while this process is busy."""
    least, last, steps = inf, now(), 0
    deadline = perf_counter() + _LONGEST_TICK
    while steps < 3 and perf_counter() < deadline:
        if (time := now()) > last:
            least, last, steps = min(least, time - last), time, steps + 1
    return min(least, _LONGEST_TICK)


def timed(
    original: Path, result: Path, samples: Samples, target: Target, *, by_operator: bool = True
) -> Timing | None:
    """Times both models. None if the target's speeds are not LiteRT's, or a call cannot repeat."""
    timing = None
    if target.has_cpu_speeds:
        with suppress(RuntimeFailure, OutOfMemory):
            for found in isolated(_measured, original, result, samples[:1], by_operator):
                timing = found
    return timing


def _measured(
    original: Path, result: Path, samples: Samples, by_operator: bool
) -> Iterator[Timing]:
    """Yields the times, and then again with the costliest operators, whose timing may fail."""
    [sample], before, after = samples, read_model(original), read_model(result)
    calls = [stored_call(sample, before, model) for model in (before, after)]
    old, new = least_ms([repeater(*call) for call in calls], _ROUNDS)
    timing = Timing(ms=new, float_ms=old, time_ratio=round(new / old, 2))
    yield timing
    if by_operator and new > max(_SLOWER * old, old + NOTICEABLE_MS):
        yield timing.model_copy(update={"costliest": _costliest(*calls[1], new)})


def stored_call(
    sample: Sample, original: Model, model: Model
) -> tuple[Model, int, dict[str, Array]]:
    pairing = pair_entry(original, model, sample.entry)
    inputs = model.entries[pairing.entry].encoded(pairing.feed(model, sample.inputs))
    return model, pairing.entry, inputs


def repeater(model: Model, entry: int, inputs: Mapping[str, Array]) -> Callable[[], object]:
    from ptq.runtime.litert import default_kernels

    backend = default_kernels(model, 1)
    backend.run(entry, inputs)
    return backend.repeater(entry)


def least_ms(
    calls: Sequence[Callable[[], object]], rounds: tuple[int, int], seconds: float = _SECONDS
) -> list[float]:
    """The least time of each call. They take turns, so that a busy machine slows all alike."""
    now = _clock().now
    end, (fewest, most) = now() + seconds, rounds
    least = [_seconds(call, 1) for call in calls]
    for done in range(1, most):
        if done >= fewest and now() > end:
            break
        bursts = (ceil(_BURST_SECONDS / each) for each in least)
        least = list(map(min, least, map(_seconds, calls, bursts)))
    return [1000 * each for each in least]


def _seconds(call: Callable[[], object], count: int) -> float:
    """The time of one call, from `count` of them, or as many more as the clock needs."""
    now, tick = _clock()
    with refusals():
        if count > 1:
            call()  # The other model has emptied the caches.
        start, done = now(), 0
        while True:
            for _ in range(count):
                call()
            done += count
            if (elapsed := now() - start) >= _TICKS * tick:
                return elapsed / done
            count = ceil(done / 4)


def _costliest(
    model: Model, entry: int, inputs: Mapping[str, Array], total_ms: float
) -> list[OperatorTime]:
    """The operators that take the most time, each run alone on the values that it really reads."""
    from ptq.runtime.litert import default_kernels

    graph = model.entries[entry].subgraph
    cuts = Cuts(model, model.subgraphs.index(graph))
    alike: dict[object, list[Segment]] = {}
    for segment in map(cuts.segment, cuts.places, cuts.places[1:]):
        if segment.operators and segment.outputs:
            alike.setdefault(tuple(map(_likeness, segment.operators)), []).append(segment)
    read = {name: tensor for first, *_ in alike.values() for name, tensor in first.inputs.items()}
    values = default_kernels(exposed(model, read), 1).run(entry, inputs)
    spent, counts = defaultdict[_Group, float](float), Counter[_Group]()
    now = _clock().now
    end = now() + _SECONDS + 4 * total_ms / 1000
    for segments in sorted(alike.values(), key=_size, reverse=True):
        first = segments[0]
        counts[group := _group(first)] += len(segments)
        if now() < end:
            call = repeater(as_model(first), 0, {name: values[name] for name in first.inputs})
            spent[group] += len(segments) * least_ms([call], (2, 3))[0]
    whole = max(sum(spent.values()), total_ms)
    found = [
        OperatorTime(**group._asdict(), count=counts[group], share=round(spent[group] / whole, 2))
        for group in sorted(spent, key=spent.__getitem__, reverse=True)
    ]
    return found[:1] + [each for each in found[1:] if each.share >= _NAMED_SHARE]


def _likeness(op: Operator) -> object:
    tensors = [(tensor.shape, tensor.dtype) for tensor in op.operands + op.outputs]
    return op.kind, op.custom_code, repr(op.options), *tensors


def _size(segments: list[Segment]) -> int:
    first = segments[0]
    return len(segments) * sum(t.size for op in first.operators for t in op.operands + op.outputs)


def _group(segment: Segment) -> _Group:
    """The operator type that a segment's time counts for, leaving out its conversions."""
    ops = [op for op in segment.operators if op.kind not in CONVERSIONS] or segment.operators
    is_slow = any(load_target(None).check(op).status is Status.SLOW for op in segment.operators)
    return _Group(ops[-1].custom_code or ops[-1].kind, is_slow)


def _duration(ms: float) -> str:
    return f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.3g} ms"
