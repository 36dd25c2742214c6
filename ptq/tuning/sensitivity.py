"""Sensitivity: the noise that one quantized operator, alone in the float model, adds to outputs.

It is noise over signal, so those of different operators add up. Where another of the gate's limits
is nearer than its SNR floor, it is the noise that would come as near to the floor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from math import isqrt
from typing import NamedTuple

import numpy as np

from ptq.evaluation.gate import Verdict
from ptq.evaluation.held_out import Fold, HeldOut
from ptq.graph import DType
from ptq.ops.weights import multiplications
from ptq.planning.choose import Choice
from ptq.tuning.probes import Probe, Prober
from ptq.tuning.space import Option, Space, Unit, activations, has_narrow_weights, origin

ORDINARY = 10**-3.5
"""The noise of an 8-bit operator that works well: 35 dB."""
_INT16_SHARE = 2.0**-14
"""int16's noise over int8's: its steps are 256 times finer, over twice the range."""
_FLOAT16_SHARE = 2.0**-10
_PROBED_WORK = 2e12
"""Multiplications for one kind of choice. In a heavier model, more units share a probe."""
_LEAST_PROBES = 48
_BRANCHES = 4
_INT8 = ("static", DType.INT8)

Measured = dict[tuple[Hashable, Unit], float]
"""By a kind of weights or of compute, and a unit."""


class Effort(NamedTuple):
    work: float
    """Multiplications for one probe, which settle how many samples it runs."""
    samples: tuple[int, int]
    """The least and the most."""
    negligible: float
    """A run of units with a lower sensitivity is not split any further."""


class Sensitivity:
    """The measured values, and estimates for the options that were not probed."""

    def __init__(self, measured: Measured) -> None:
        self._measured = measured

    def of_weights(self, unit: Unit, option: Probe) -> float:
        if (kind := weights_kind(option)) is None or (kind, unit) in self._measured:
            return self._measured.get((kind, unit), 0)
        narrower = (self._measured.get((weights_kind(each), unit)) for each in unit.options)
        return _FLOAT16_SHARE * min(filter(None, narrower), default=0)

    def of_compute(self, unit: Unit, option: Option) -> float:
        """Of rounding the activations, and of all else that integer kernels do."""
        if (kind := _compute_kind(option)) is None or (kind, unit) in self._measured:
            return self._measured.get((kind, unit), 0)
        return _INT16_SHARE * self._measured.get((_INT8, unit), 0)

    def of(self, unit: Unit, option: Option) -> float:
        return self.of_weights(unit, option) + self.of_compute(unit, option)

    def by_group(self) -> list[tuple[list[Unit], float]]:
        """The noise of int8 activations, in parts. A part remains while any of its units is int8.

        Every unit that uses a tensor shows the noise of rounding it, but it is rounded only once.
        """
        left = {unit: noise for (kind, unit), noise in self._measured.items() if kind == _INT8}
        groups: dict[object, dict[Unit, None]] = defaultdict(dict)
        for unit in left:
            for tensor in (tensor for op in unit.ops for tensor in activations(op)):
                groups[origin(tensor)][unit] = None

        def common(users: dict[Unit, None]) -> float:
            return sorted([0, *map(left.__getitem__, users)])[-2]

        shares = []
        for users in sorted(groups.values(), key=common, reverse=True):
            if noise := common(users):
                shares.append((bound := [unit for unit in users if left[unit] >= noise / 2], noise))
                left |= {unit: max(left[unit] - noise, 0) for unit in bound}
        return shares + [([unit], noise) for unit, noise in left.items() if noise]


def measure_sensitivity(
    space: Space, held_out: HeldOut, fold: Fold | None, start: Verdict, effort: Effort
) -> Sensitivity:
    """Probes the units' options. The space must be made from the cache of `fold`, if any."""
    evaluator = held_out.evaluator
    per_run = max(sum(map(multiplications, space.model.operators)), 1)
    count = int(np.clip(effort.work / per_run, *effort.samples))
    all_numbers = evaluator.samples.numbers
    shares = dict.fromkeys(all_numbers, 0.0) | start.comparison.shares
    numbers = (
        _worst_in_a_row(shares, all_numbers, count)
        if evaluator.is_stream
        else _worst(shares, fold, count, effort.samples[0])
    )
    # The verdict may cover only some of the samples, so its error is scaled up to all.
    total = sum(shares.values()) * len(all_numbers) / start.comparison.samples
    share = sum(shares[number] for number in numbers) / total if total else 1
    share = max(share, len(numbers) / len(all_numbers))
    most_probes = max(_LEAST_PROBES, int(_PROBED_WORK / (per_run * len(numbers))))

    kinds: dict[Hashable, dict[Unit, Probe]] = defaultdict(dict)
    for unit in space.units:
        for kind, probe in _probes(unit):
            kinds[kind].setdefault(unit, probe)
    for probes in kinds.values():
        space.pipeline.calibrate_for(c for probe in probes.values() for c in probe)
    prober = Prober(space.pipeline, held_out, numbers, share)
    measured = _coarse_to_fine(prober, kinds, most_probes, effort.negligible)
    sensitivity = Sensitivity(measured)
    for kind, probes in kinds.items():
        for unit, probe in probes.items():
            if kind == _compute_kind(probe):  # This probe had quantized weights too.
                both = measured[kind, unit]
                measured[kind, unit] = max(both - sensitivity.of_weights(unit, probe), both / 20)
    return sensitivity


def _coarse_to_fine(
    prober: Prober, kinds: dict[Hashable, dict[Unit, Probe]], most_probes: int, negligible: float
) -> Measured:
    """Probes long runs of units together, and then splits the sensitive ones, the worst first."""
    measured: Measured = {}
    left = dict.fromkeys(kinds, most_probes)
    waiting = []
    for kind, probes in kinds.items():
        is_affordable = not negligible and len(probes) <= most_probes
        parts = len(probes) if is_affordable else min(isqrt(len(probes)) + 1, _LEAST_PROBES // 3)
        waiting += [(kind, units) for units in _split(list(probes), parts)]
    while waiting:
        found = prober.measure([[c for u in units for c in kinds[k][u]] for k, units in waiting])
        ranked, waiting = sorted(zip(found, waiting, strict=True), key=lambda x: -x[0]), []
        for noise, (kind, units) in ranked:
            measured |= {(kind, unit): noise / len(units) for unit in units}
            left[kind] -= 1
        for kind in kinds:
            sensitive = [u for n, (k, u) in ranked if k == kind and len(u) > 1 and n > negligible]
            # Half of the remaining probes are saved for the next split.
            is_last = all(len(units) <= _BRANCHES for units in sensitive)
            affordable = max(left[kind], 0) // (_BRANCHES * (1 if is_last else 2))
            for units in sensitive[:affordable]:
                waiting += [(kind, part) for part in _split(units, _BRANCHES)]
    return measured


def _worst(shares: Mapping[int, float], fold: Fold | None, count: int, least: int) -> list[int]:
    """The samples with the most error, from the fold as far as it has enough.

    A few samples often hold all the error, so those are the ones to probe.
    """
    ranked = sorted(shares, key=lambda number: -shares[number])
    own = [number for number in ranked if fold is None or number in fold.numbers][:count]
    return list(dict.fromkeys([*own, *ranked]))[: max(len(own), least)]


def _worst_in_a_row(shares: Mapping[int, float], numbers: list[int], count: int) -> list[int]:
    """The samples in a row that have the most error."""
    sums = np.convolve([shares.get(number, 0) for number in numbers], np.ones(count), "valid")
    return numbers[int(sums.argmax()) :][:count] if count < len(numbers) else numbers


def _probes(unit: Unit) -> Iterator[tuple[Hashable, Probe]]:
    """Yields each probe with its kind. float16 and int16 are estimated from narrower types."""
    options = [each for each in unit.options if not any(choice.is_prequantized for choice in each)]
    for option in options:
        is_half = any(choice.got.weights is DType.FLOAT16 for choice in option)
        if (kind := weights_kind(option)) and not (is_half and option is not options[0]):
            yield kind, _weights_only(option)
    has_int8 = _INT8 in map(_compute_kind, options)
    for option in sorted(options, key=has_narrow_weights):
        if (compute := _compute_kind(option)) and not (has_int8 and compute[1] is DType.INT16):
            yield compute, option


def weights_kind(option: Probe) -> tuple[object, ...] | None:
    got = next((c.got for c in option if c.got.weights and not c.is_prequantized), None)
    return got and (got.weights, got.granularity)


def _compute_kind(option: Probe) -> tuple[str, DType | None] | None:
    """None for blocks: only a dynamic kernel reads them, so its noise counts as the weights'."""
    rounding = (c.got for c in option if c.got.mode in ("static", "dynamic"))
    found = sorted(rounding, key=lambda got: not got.weights)
    if not found or isinstance(found[0].granularity, int):
        return None
    return found[0].mode, found[0].activations


def _weights_only(option: Option) -> list[Choice]:
    """The same weights, beside float activations."""
    return [
        choice
        if isinstance(choice.got.granularity, int)
        else replace(choice, got=choice.got._replace(mode="weight_only", activations=None))
        for choice in option
        if choice.got.weights
    ]


def _split(units: list[Unit], parts: int) -> list[list[Unit]]:
    size = -(-len(units) // parts)
    return [units[start : start + size] for start in range(0, len(units), size)]
