"""Matches the rows of two lists, such as detections, since the least change reorders a list."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ptq.graph import Array

LEAST_OVERLAP = 0.5
"""Intersection over union, as PASCAL VOC asks."""
_NEARLY = 0.8
"""A box with this share of the overlap that suppresses it can go either way."""
_LEAST_ROOM = 0.1
"""The least span from a cut-off to a perfect score, or one step of int8 would weigh too much."""
_LEAST_SPREAD = 0.2
"""The least spread that a column is given, as a share of its size. One row has none."""
_MOST_ROWS = 4096
"""Longer lists are compared in their order, since matching takes the square of their length."""

Outputs = Mapping[str, Array]


class Aligned(NamedTuple):
    want: dict[str, Array]
    got: dict[str, Array]
    """Each row belongs to the same row of `want`. Padding is 0 in both."""
    matched: Array
    """A flag for each detection of either list."""


class _Table(NamedTuple):
    """A row for each detection."""

    values: Array
    is_full: bool


@dataclass(frozen=True)
class Detections:
    """The outputs, by name, that hold one list."""

    axes: Mapping[str, int]
    """For each, the axis that runs over the detections."""
    ids: set[str]
    boxes: tuple[str, int] | None
    """An output, and the first of its four columns."""
    count: str | None = None
    least_score: float | None = None
    most_overlap: float = 1
    matches_values: bool = False
    """The rows hold no boxes and have no order, so partners are those with the nearest values."""

    def aligned(self, want: Outputs, got: Outputs) -> Aligned | None:
        """Puts each detection beside its partner: one of the same class that overlaps it.

        One without a partner is compared with a fainter copy of itself. It loses as much as its
        score lies above the other list's cut-off, so those that come and go there cost little.
        """
        if (sides := self._rows(want, got)) is None:
            return None
        owners = np.repeat(list(sides[0]), [rows.shape[1] for rows in sides[0].values()])
        in_box = self._box_columns(owners)
        a, b = (self._table(rows, given) for rows, given in zip(sides, (want, got), strict=True))
        is_id = _is_whole(a.values) & (_is_whole(b.values) | np.isin(owners, [*self.ids])) & ~in_box
        if self.matches_values:
            overlaps = _likeness(a.values[:, ~is_id], b.values[:, ~is_id])
        else:
            overlaps = _overlaps(a.values[:, in_box], b.values[:, in_box])
        # Apps truncate a class that comes as a float.
        is_same = (a.values[:, None, is_id] == np.trunc(b.values[:, is_id])).all(-1)
        ours, theirs = _pairs(overlaps * is_same)
        missed = np.setdiff1d(np.arange(len(a.values)), ours)
        added = np.setdiff1d(np.arange(len(b.values)), theirs)

        score = None if self.matches_values else _score_column(a.values, ~is_id & ~in_box)

        def shares(rows: Array, other: _Table, near: Array, alike: Array) -> tuple[Array, Array]:
            """For each value, and for the count. Another class is an error of the class alone."""
            real, whole = (
                self._weights(rows, other, score, each, len(ours))[:, None]
                for each in (near, near * alike)
            )
            return np.where(is_id, whole.round(), real), real.round().sum()

        lost, fewer = shares(a.values[missed], b, overlaps[missed], is_same[missed])
        found, more = shares(b.values[added], a, overlaps.T[added], is_same.T[added])
        size = max(len(rows) for side in sides for rows in side.values())
        exact, rounded = np.zeros((2, size, len(owners)))
        exact[: len(a.values)] = rounded[: len(a.values)] = a.values
        rounded[ours] = b.values[theirs]
        # An added one takes the row of a missed one, or of padding; the greater error counts.
        errors, free = np.zeros_like(exact), np.setdiff1d(np.arange(size), ours)[: len(added)]
        errors[missed], extra = -lost * a.values[missed], found * b.values[added]
        errors[free] = np.where(abs(extra) > abs(errors[free]), extra, errors[free])

        result = Aligned(
            {**want, **self._outputs(exact, owners, want)},
            {**got, **self._outputs(rounded + errors, owners, want)},
            np.arange(len(a.values) + len(b.values)) < 2 * len(ours),
        )
        if self.count:
            result.got[self.count] = want[self.count] + (more - fewer)
        return result

    def _rows(self, want: Outputs, got: Outputs) -> list[dict[str, Array]] | None:
        """Both sides as [detections, columns], unless they are not the lists that were expected."""
        sides: list[dict[str, Array]] = [{}, {}]
        for given, rows in zip((want, got), sides, strict=True):
            if self.count and not _is_count(given.get(self.count)):
                return None
            for name, axis in self.axes.items():
                if name not in given or given[name].ndim <= axis:
                    return None
                if given[name].shape[axis] > _MOST_ROWS:
                    return None
                moved = np.moveaxis(given[name], axis, 0).astype(np.float64)
                rows[name] = moved.reshape(len(moved), np.prod(moved.shape[1:], dtype=int))
        fits = all(sides[0][name].shape[1] == sides[1][name].shape[1] for name in self.axes)
        if not (fits and all(len({*map(len, side.values())}) == 1 for side in sides)):
            return None
        tables = map(self._table, sides, (want, got))
        return sides if all(np.isfinite(table.values).all() for table in tables) else None

    def _table(self, rows: dict[str, Array], given: Outputs) -> _Table:
        values = np.hstack(list(rows.values()))
        size = len(values)
        if self.count:
            values = values[: round(given[self.count].item())]
        elif not self.matches_values:
            # Padding is zeros, or the first candidate over and over.
            is_padding = ~values.any(1) | (size > 1 and (values[-1] == values[-2]).all())
            is_padding &= (values == values[-1:]).all(1)
            values = values[~is_padding]
        return _Table(values, len(values) == size)

    def _box_columns(self, owners: Array) -> Array:
        found = np.zeros(len(owners), bool)
        if self.boxes:
            name, start = self.boxes
            found[np.flatnonzero(owners == name)[start : start + 4]] = True
        return found

    def _weights(
        self, rows: Array, other: _Table, score: int | None, overlaps: Array, pairs: int
    ) -> Array:
        """From 0 to 1: how much it matters that the `other` list lacks each of these."""
        weights = np.zeros(len(rows))
        if score is not None and len(rows):
            last = other.values[-1:, score].tolist()
            is_cut = last and (other.is_full or self.least_score is None)
            cut_off = last[0] if is_cut else self.least_score or 0
            room = max(max(1, *rows[:, score]) - cut_off, _LEAST_ROOM)
            weights = np.clip((rows[:, score] - cut_off) / room, 0, 1)
        weights[overlaps.max(1, initial=0) >= _NEARLY * self.most_overlap] = 0
        # Where most have no partner, chance does not explain it.
        weights[: max(0, len(rows) - pairs - (not other.is_full))] = 1
        return weights

    def _outputs(self, table: Array, owners: Array, like: Outputs) -> dict[str, Array]:
        found = {}
        for name, axis in self.axes.items():
            shape = np.delete(like[name].shape, axis)
            found[name] = np.moveaxis(table[:, owners == name].reshape(len(table), *shape), 0, axis)
        return found


def _is_count(values: Array | None) -> bool:
    return values is not None and values.size == 1 and bool(0 <= values.item() < np.inf)


def _is_whole(values: Array) -> Array:
    return np.asarray((values == np.rint(values)).all(0))


def _score_column(values: Array, candidates: Array) -> int | None:
    """The column by which a list is sorted, which holds its scores."""
    found = np.flatnonzero(candidates & (np.diff(values, axis=0) <= 0).all(0))
    return int(found[0]) if found.size else None


def _overlaps(a: Array, b: Array) -> Array:
    """Intersection over union for each pair. Without boxes, only the order tells them apart."""
    if a.shape[1] != 4:
        return 1 - 1e-6 * np.abs(np.subtract.outer(range(len(a)), range(len(b))))
    if 10 * np.sum(a[:, 2:] < a[:, :2]) > a[:, :2].size:  # No corners, but centres and sizes.
        a, b = (np.hstack([v[:, :2] - v[:, 2:] / 2, v[:, :2] + v[:, 2:] / 2]) for v in (a, b))
    (low, high), (least, most) = (np.sort([v[:, :2], v[:, 2:]], 0) for v in (a, b))
    shared = (np.minimum(high[:, None], most) - np.maximum(low[:, None], least)).clip(0).prod(-1)
    joint = (high - low).prod(-1)[:, None] + (most - least).prod(-1) - shared
    # A box without area still matches itself.
    is_equal = (a[:, None] == b).all(-1)
    return np.asarray(np.where(is_equal, 1, shared / np.maximum(joint, 1e-30)))


def _likeness(a: Array, b: Array) -> Array:
    """For each pair of rows, 1 less their distance in units of the spread of the first list."""
    from scipy.spatial.distance import cdist

    if not (a.size and b.size):
        return np.ones((len(a), len(b)))
    unit = np.maximum(a.std(0), _LEAST_SPREAD * np.abs(a).mean(0) + 1e-30)
    return np.asarray(1 - cdist(a / unit, b / unit) / np.sqrt(a.shape[1]))


def _pairs(overlaps: Array) -> tuple[Array, Array]:
    from scipy.optimize import linear_sum_assignment

    enough = np.where(overlaps >= LEAST_OVERLAP, overlaps, 0)
    ours, theirs = linear_sum_assignment(enough, maximize=True)
    is_match = enough[ours, theirs] > 0
    return ours[is_match], theirs[is_match]
