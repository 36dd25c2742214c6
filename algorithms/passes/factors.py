"""Chooses the factors of a channel group, for the least rounding noise after the next layers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ptq.plugin import Array, Weights

from ..tails import Span
from .channels import by_input_channel

_GAIN_FOR_OPERATORS = 2
"""The factor by which new operators must lower the noise."""
_LEAST_GAIN = 1.2
_WEIGHTS_NOISE = 0.3 / 25
"""GPTQ leaves about a third of the error, and a channel's peak is about five times its RMS."""
_STRENGTHS = (1, 0.75, 0.5)
_ROUNDS = 40
_LEAST_FACTOR = 1 / 400
_STEPS = 255


class Rounded(NamedTuple):
    """A tensor that is rounded to int8."""

    span: Span
    slopes: Array | float = 1
    """By how much an error in each channel changes the inputs of the next layers."""


@dataclass(eq=False)
class Part:
    """Tensors that share their factors in any case. A MUL can part them from those before."""

    tensors: list[Rounded]
    readers: list[Weights]
    weight_bits: int
    gate_noise: float
    """What rewriting its gates adds, as the square of a range."""
    parent: Part | None = None
    product: Rounded | None = None
    """The output of the MUL that it needs for other factors than its parent's."""
    children: list[Part] = field(default_factory=list)

    @property
    def ones(self) -> Array:
        return np.ones(len(self.tensors[0].span.peaks))

    @cached_property
    def energy(self) -> Array:
        """By how much the next layers amplify the square of each channel's error."""
        own = (
            np.square(by_input_channel(w), dtype=float).sum((1, 2)).ravel() for w in self.readers
        )
        total = sum([*own, *(child.energy for child in self.children)], 0 * self.ones)
        return np.asarray(np.maximum(total, 1e-3 * total.mean() + 1e-30))

    def errors(self, tensor: Rounded, factors: Array) -> Array:
        """The noise from each channel of a tensor, if its range has a width of 1."""
        return np.asarray(self.energy * np.square(tensor.slopes * factors))

    def noise(self, factors: Array, *, is_parted: bool = False) -> float:
        """The noise from rounding its tensors and its readers' weights, in an arbitrary unit."""
        tensors = [*self.tensors, self.product] if is_parted and self.product else self.tensors
        total = sum(
            t.span.times(1 / factors).width ** 2 * self.errors(t, factors).sum() for t in tensors
        )
        if np.ptp(factors):
            total += self.gate_noise * self.energy.sum()
        coarseness = 4 ** (8 - self.weight_bits)
        powers = _WEIGHTS_NOISE * coarseness * np.square(self.tensors[-1].span.peaks / factors)
        for magnitudes in map(by_input_channel, self.readers):
            groups, _, taps, _ = magnitudes.shape
            scaled = magnitudes.max(2) * factors.reshape(groups, 1, -1).astype(np.float32)
            widths = np.square(2 * scaled.max(2), dtype=float).sum(1)
            total += taps * widths @ powers.reshape(groups, -1).sum(1)
        return float(total)


def factors_of(parts: list[Part]) -> dict[Part, Array]:
    """Returns the divisors of each part. Parts that need no MUL between them share one array.

    A part has to come after its parent.
    """
    joint = _least_noisy(parts)
    held_back = {
        part
        for part in (parts if len(parts) > 1 else ())
        if part.noise(joint)
        > _GAIN_FOR_OPERATORS * part.noise(_least_noisy([part]), is_parted=True)
    }
    heads: dict[Part, Part] = {}
    for part in parts:
        follows = held_back.isdisjoint([part, part.parent])
        heads[part] = heads[part.parent] if part.parent and follows else part
    found: dict[Part, Array] = {}
    for head in dict.fromkeys(heads.values()):
        members = [part for part in parts if heads[part] is head]
        best = joint if members == parts else _least_noisy(members)
        given = found[head.parent] if head.parent else head.ones
        found |= dict.fromkeys(members, _worthwhile(members, best, given))
    return found


def _worthwhile(parts: list[Part], best: Array, given: Array) -> Array:
    """Returns factors near the `best` that can be stored; or the `given`, if those gain little."""
    head = parts[0]

    def noise(factors: Array) -> float:
        return sum(p.noise(factors, is_parted=p is head and factors is not given) for p in parts)

    best = min((best**strength for strength in _STRENGTHS), key=noise)
    if head.parent:
        options = [given / ratios for ratios in _int8_constants(given / best, np.floor)]
    elif head.gate_noise:
        options = list(_int8_constants(best, np.ceil))
    else:  # Rounded, so that the last bits of the statistics do not matter.
        options = [2 ** (np.rint(8 * np.log2(best)) / 8)]
    best = min(options, key=noise)
    gain = _GAIN_FOR_OPERATORS if head.parent or head.gate_noise else _LEAST_GAIN
    return best if gain * noise(best) < noise(given) and np.ptp(best) else given


def _int8_constants(values: Array, rounded: np.ufunc) -> Iterator[Array]:
    """Yields nearby values that int8 holds exactly. They differ in where the small ones land."""
    for top in np.linspace(2 / 3, 8 / 7, 13) * _STEPS:
        steps = rounded(values / values.max() * top).clip(1, _STEPS)
        steps[values.argmax()] = _STEPS
        yield steps / _STEPS


def _least_noisy(parts: Sequence[Part]) -> Array:
    """Returns the factors with the least noise from the activations.

    That noise is convex in their logarithms. At its minimum, each channel's share in the ranges
    equals its share in the errors.
    """
    tensors = [(part, tensor) for part in parts for tensor in part.tensors]
    stiffness = 2 + max(tail.exponent for _, tensor in tensors for tail in tensor.span.tails)
    factors = parts[0].ones
    for _ in range(_ROUNDS):
        in_ranges, in_errors = np.zeros((2, len(factors)))
        for part, tensor in tensors:
            shares, errors = tensor.span.times(1 / factors).shares, part.errors(tensor, factors)
            in_ranges += shares.sum() * errors.sum() * shares
            in_errors += shares.sum() ** 2 * errors
        factors = factors * (in_ranges / in_errors).clip(1e-11, 1e11) ** (1 / stiffness)
        factors = np.maximum(factors / factors.max(), _LEAST_FACTOR)
    return factors
