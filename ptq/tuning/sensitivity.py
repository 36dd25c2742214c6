"""The harm that each choice does to the outputs. Those of different choices add up."""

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
from ptq.tuning.space import Option, Space, Unit, activations, origin

_INT16_SHARE = 2.0**-14
"""Of int8's noise: steps that are 256 times finer, over twice the range."""
_FLOAT16_SHARE = 2.0**-10
_PROBED_WORK = 2e12
"""Multiplications for one kind of choice. A heavier model is measured in coarser stretches."""
_LEAST_PROBES = 48
_BRANCHES = 4
_INT8 = ("static", DType.INT8)


class Effort(NamedTuple):
    work: float
    """Multiplications for one probe, which settle how many samples it runs."""
    samples: tuple[int, int]
    """The least and the most."""
    negligible: float
    """A stretch that does less harm is not looked into."""


class Sensitivity:
    """A harm is noise over signal, with the choice alone in the float model.

    Where another of the gate's limits is nearer than its floor, it is the noise that would come
    as near to the floor.
    """

    def __init__(
        self, space: Space, held_out: HeldOut, fold: Fold | None, start: Verdict, effort: Effort
    ) -> None:
        """The space has to be made from the cache of the `fold`, if there is one."""
        self.negligible, evaluator = effort.negligible, held_out.evaluator
        per_run = max(sum(map(multiplications, space.model.operators)), 1)
        count = int(np.clip(effort.work / per_run, *effort.samples))
        everyone = evaluator.samples.numbers
        shares = dict.fromkeys(everyone, 0.0) | start.comparison.shares
        numbers = (
            _worst_stretch(shares, everyone, count)
            if evaluator.is_stream
            else _worst(shares, fold, count, effort.samples[0])
        )
        # Of the error on all samples, of which the verdict may cover only some.
        total = sum(shares.values()) * len(everyone) / start.comparison.samples
        share = sum(shares[number] for number in numbers) / total if total else 1
        share = max(share, len(numbers) / len(everyone))
        self._most_probes = max(_LEAST_PROBES, int(_PROBED_WORK / (per_run * len(numbers))))

        kinds: dict[Hashable, dict[Unit, Probe]] = defaultdict(dict)
        for unit in space.units:
            for kind, probe in _probes(unit):
                kinds[kind].setdefault(unit, probe)
        for probes in kinds.values():
            space.pipeline.calibrate_for(c for probe in probes.values() for c in probe)
        prober = Prober(space.pipeline, held_out, numbers, share)
        self._harms = self._measured(prober, kinds)
        for kind, probes in kinds.items():
            for unit, probe in probes.items():
                if kind == _compute_kind(probe):  # Its probe had the narrow weights too.
                    both = self._harms[kind, unit]
                    self._harms[kind, unit] = max(both - self.of_weights(unit, probe), both / 20)

    def of_weights(self, unit: Unit, option: Probe) -> float:
        if (kind := _weights_kind(option)) is None or (kind, unit) in self._harms:
            return self._harms.get((kind, unit), 0)
        narrower = (self._harms.get((_weights_kind(each), unit)) for each in unit.options)
        return _FLOAT16_SHARE * min(filter(None, narrower), default=0)

    def of_compute(self, unit: Unit, option: Option) -> float:
        """Of rounding the activations, and of all else that integer kernels do."""
        if (kind := _compute_kind(option)) is None or (kind, unit) in self._harms:
            return self._harms.get((kind, unit), 0)
        return _INT16_SHARE * self._harms.get((_INT8, unit), 0)

    def of(self, unit: Unit, option: Option) -> float:
        return self.of_weights(unit, option) + self.of_compute(unit, option)

    def by_group(self) -> list[tuple[list[Unit], float]]:
        """The harm of int8 activations, as shares that each last while any of some units has them.

        Each user of a tied group shows the harm of rounding it, but that is done only once.
        """
        left = {unit: harm for (kind, unit), harm in self._harms.items() if kind == _INT8}
        groups: dict[object, dict[Unit, None]] = defaultdict(dict)
        for unit in left:
            for tensor in (tensor for op in unit.ops for tensor in activations(op)):
                groups[origin(tensor)][unit] = None

        def common(users: dict[Unit, None]) -> float:
            return sorted([0, *map(left.__getitem__, users)])[-2]

        shares = []
        for users in sorted(groups.values(), key=common, reverse=True):
            if harm := common(users):
                shares.append((bound := [unit for unit in users if left[unit] >= harm / 2], harm))
                left |= {unit: max(left[unit] - harm, 0) for unit in bound}
        return shares + [([unit], harm) for unit, harm in left.items() if harm]

    def _measured(
        self, prober: Prober, kinds: dict[Hashable, dict[Unit, Probe]]
    ) -> dict[tuple[Hashable, Unit], float]:
        """Measures long stretches, and then the parts of those that do harm, the worst first."""
        harms: dict[tuple[Hashable, Unit], float] = {}
        left = dict.fromkeys(kinds, self._most_probes)
        waiting = []
        for kind, probes in kinds.items():
            is_affordable = not self.negligible and len(probes) <= self._most_probes
            parts = (
                len(probes) if is_affordable else min(isqrt(len(probes)) + 1, _LEAST_PROBES // 3)
            )
            waiting += [(kind, units) for units in _split(list(probes), parts)]
        while waiting:
            found = prober.harms([[c for u in units for c in kinds[k][u]] for k, units in waiting])
            ranked, waiting = sorted(zip(found, waiting, strict=True), key=lambda x: -x[0]), []
            for harm, (kind, units) in ranked:
                harms |= {(kind, unit): harm / len(units) for unit in units}
                left[kind] -= 1
            for kind in kinds:
                harmful = [u for h, (k, u) in ranked if k == kind and u[1:] and h > self.negligible]
                # Half of what is left stays for the parts of these parts.
                is_last = all(len(units) <= _BRANCHES for units in harmful)
                affordable = max(left[kind], 0) // (_BRANCHES * (1 if is_last else 2))
                waiting += [
                    (kind, part) for u in harmful[:affordable] for part in _split(u, _BRANCHES)
                ]
        return harms


def _worst(shares: Mapping[int, float], fold: Fold | None, count: int, least: int) -> list[int]:
    """The samples with the most error, from the fold as far as it has enough.

    A few samples often hold all the error, and it is theirs that has to be explained.
    """
    ranked = sorted(shares, key=lambda number: -shares[number])
    own = [number for number in ranked if fold is None or number in fold.numbers][:count]
    return list(dict.fromkeys([*own, *ranked]))[: max(len(own), least)]


def _worst_stretch(shares: Mapping[int, float], numbers: list[int], count: int) -> list[int]:
    """The samples in a row that have the most error."""
    sums = np.convolve([shares.get(number, 0) for number in numbers], np.ones(count), "valid")
    return numbers[int(sums.argmax()) :][:count] if count < len(numbers) else numbers


def _probes(unit: Unit) -> Iterator[tuple[Hashable, Probe]]:
    """Weights that are float16 beside narrower ones, and int16 beside int8, need none."""
    options = [each for each in unit.options if not any(choice.is_prequantized for choice in each)]
    for option in options:
        is_half = any(choice.got.weights is DType.FLOAT16 for choice in option)
        if (kind := _weights_kind(option)) and not (is_half and option is not options[0]):
            yield kind, _stored(option)
    has_int8 = _INT8 in map(_compute_kind, options)
    for option in sorted(
        options, key=lambda each: any(c.got.weights and c.got.weights.bits < 8 for c in each)
    ):
        if (compute := _compute_kind(option)) and not (has_int8 and compute[1] is DType.INT16):
            yield compute, option


def _weights_kind(option: Probe) -> tuple[object, ...] | None:
    got = next((c.got for c in option if c.got.weights and not c.is_prequantized), None)
    return got and (got.weights, got.granularity)


def _compute_kind(option: Probe) -> tuple[str, DType | None] | None:
    """Blocks can only be read by a dynamic kernel, so its harm counts as theirs."""
    rounding = (c.got for c in option if c.got.mode in ("static", "dynamic"))
    found = sorted(rounding, key=lambda got: not got.weights)
    if not found or isinstance(found[0].granularity, int):
        return None
    return found[0].mode, found[0].activations


def _stored(option: Option) -> list[Choice]:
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
