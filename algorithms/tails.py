"""Estimates how far a tensor's channels reach on samples that calibration has not seen.

A channel's greatest value is exceeded by a factor r on about r^-p times as many samples as that
value itself. The exponent p follows from how far each channel's greatest sample lies beyond all its
others (Hill, 1975), and so from samples that the channel's range was not fitted to.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ptq.plugin import Array, GatedActivation, Reaches

_EXCEEDING = 8
"""How many channels may exceed a limit, on as many samples again. Plain extremes allow as many."""
_EXPONENTS = 2.5, 24
_SIDE_SHARE = 0.25
"""A channel tells of one side of 0 if it reaches this share of its greatest magnitude there."""
_WIDEST_GAP = 3
_UNSURE_GAP = 2


class Tail(NamedTuple):
    """How far each channel reaches on one side of 0."""

    reaches: Array
    exponent: float

    @property
    def crowd(self) -> Array:
        """How often each channel exceeds the greatest reach, relative to the one that has it."""
        return np.asarray((self.reaches / (self.reaches.max() or 1)) ** self.exponent)

    def limit(self, exceeding: int = _EXCEEDING) -> float:
        """The greatest reach, or more, so that only so many channels are likely to exceed it."""
        room = max(self.crowd.sum() / exceeding, 1) ** (1 / self.exponent)
        return float(self.reaches.max() * room)


class Span(NamedTuple):
    """The range of a tensor, channel by channel."""

    tails: tuple[Tail, Tail]
    """Below 0, and above."""
    is_unsure: Array
    """Whether each channel's greatest magnitude rests on a single sample."""

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(*(tail.reaches for tail in self.tails)))

    @property
    def width(self) -> float:
        """The width of a range that holds all channels."""
        return sum(tail.limit() for tail in self.tails)

    @property
    def shares(self) -> Array:
        """Splits the width among the channels, by how much each adds to it."""
        parts = (tail.limit() * tail.crowd / max(tail.crowd.sum(), 1) for tail in self.tails)
        return np.asarray(sum(parts))

    def times(self, factors: Array) -> Span:
        below, above = (Tail(tail.reaches * factors, tail.exponent) for tail in self.tails)
        return Span((below, above), self.is_unsure)

    def guarded(self) -> Span:
        """The same, with a typical range for the channels that the samples hardly stirred."""
        (below, above), peaks = self.tails, self.peaks
        reaches = np.maximum(above.reaches, self.is_unsure * np.median(peaks[peaks > 0]))
        return Span((below, Tail(reaches, above.exponent)), self.is_unsure)


def span_of(seen: Reaches | None, gate: GatedActivation | None = None) -> Span | None:
    """A tensor's range, down to where the `gate` that reads it is shut; None if 0 or not finite."""
    if seen is None or not 0 < seen.distances.max(initial=0) < np.inf:
        return None
    distances = seen.distances.astype(float)
    first, second = distances.max(1)
    if gate:
        distances[:, 0] = np.minimum(distances[:, 0], -gate.shut_below)
    below, above = (_tail(side, distances[0].max(0)) for side in distances.swapaxes(0, 1))
    return Span((below, above), first >= _UNSURE_GAP * second)


def _tail(distances: Array, peaks: Array) -> Tail:
    first, second = distances
    tells = (first > _SIDE_SHARE * peaks) & (second > 0)
    gaps = np.log(np.minimum(first[tells] / second[tells], _WIDEST_GAP))
    return Tail(first, float(np.clip(1 / gaps.mean() if gaps.any() else np.inf, *_EXPONENTS)))
