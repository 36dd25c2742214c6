"""What can be measured of a tensor. Measures of separate samples merge into that of them all."""

from __future__ import annotations

import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any, Self, TypeVar

import numpy as np

from ptq.errors import DataError, Error
from ptq.graph import Array
from ptq.ops.weights import Patches

Kind = TypeVar("Kind", bound="Measure")
Fields = dict[str, Any]

_nothing = partial(np.zeros, 0)


@dataclass
class Measure(ABC):
    """A statistic of a tensor. Its fields are numbers and arrays, with defaults for no samples.

    The built-in `add` methods never call `self.merge`, which in a subclass expects more fields.
    """

    IS_EXACT = True
    """Merging involves no rounding, so every split of the samples gives the same bits."""

    @abstractmethod
    def add(self, values: Array) -> None: ...

    @abstractmethod
    def merge(self, other: Self) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Called after the last `add`."""

    @classmethod
    def nbytes(cls, patches: Patches | None) -> int:
        """About how much memory one takes, if that is worth counting."""
        return 0


@dataclass
class Range(Measure):
    """The true extremes of the values that are numbers."""

    low: float = math.inf
    high: float = -math.inf
    octaves: int = 0
    """Bit n is set if some magnitude lies between 2**n and twice that; bit 0 takes all below."""

    LARGE = 9
    """The octave from which a value may be a mask. Below it, gaps are not looked for."""
    GAP = 4
    NAN = 1 << 128
    """The bit of `octaves` that says that a value was NaN: in float32, it has that exponent."""

    def add(self, values: Array) -> None:
        if not values.size:
            return
        low, high = float(values.min()), float(values.max())
        if math.isnan(low):
            self.octaves |= self.NAN
            Range.add(self, values[~np.isnan(values)])
            return
        peak = max(-low, high)
        if peak < 1 << self.LARGE:
            octaves = (1 << max(math.frexp(peak)[1], 1)) - 1 if peak else 0
        else:
            octaves = _octaves(values)
        Range.merge(self, Range(low, high, octaves))

    def merge(self, other: Range) -> None:
        # Adding zero makes -0.0 into 0.0, which would otherwise depend on the order.
        self.low, self.high = min(self.low, other.low) + 0.0, max(self.high, other.high) + 0.0
        self.octaves |= other.octaves

    @property
    def limits(self) -> tuple[float, float]:
        return (0.0, 0.0) if self.low > self.high else (self.low, self.high)

    @property
    def peak(self) -> float:
        return max(map(abs, self.limits))

    @property
    def has_nan(self) -> bool:
        return bool(self.octaves & self.NAN)

    @property
    def has_outliers(self) -> bool:
        """Whether some values are infinite, or large and far from all smaller ones."""
        used = [n for n in range((self.octaves % self.NAN).bit_length()) if self.octaves >> n & 1]
        gaps = (high >= self.LARGE and high - low > self.GAP for low, high in pairwise(used))
        return not math.isfinite(self.peak) or any(gaps)


def _octaves(values: Array) -> int:
    """The bits of `Range.octaves`, from the exponents: several times faster than `frexp`."""
    fields = np.ravel(values).astype(np.float32, copy=False).view(np.uint32) >> 23
    used = np.flatnonzero(np.bincount(fields.astype(np.uint8))).tolist()
    # The field is 0 for zero, and 255 for infinity, which is in no octave of its own.
    return sum({1 << max(field % 255 - 127, 0) for field in used if field})


@dataclass
class Histogram(Measure):
    """Counts in equal bins around 0. Their width is a power of two, so merging is exact."""

    exponent: int = -100
    counts: Array = field(default_factory=lambda: np.zeros(Histogram.BINS, np.int64))
    zeros: int = 0
    """Values that are exactly 0, which `counts` leaves out: they never have an error."""

    BINS = 4096

    def add(self, values: Array) -> None:
        peak = float(np.abs(values).max(initial=0))
        if not math.isfinite(peak):
            return self.add(values[np.isfinite(values)])
        if peak:
            self._widen(math.frexp(peak)[1] - int(math.log2(self.BINS // 2)))
        bins = np.floor(values.ravel() * np.float32(2.0**-self.exponent)).astype(np.intp)
        bins += self.BINS // 2
        zeros = int(np.count_nonzero(values == 0))
        self.counts += np.bincount(bins, minlength=self.BINS)
        self.counts[self.BINS // 2] -= zeros
        self.zeros += zeros
        return None

    def merge(self, other: Histogram) -> None:
        other = Histogram(other.exponent, other.counts, other.zeros)
        self._widen(other.exponent)
        other._widen(self.exponent)
        self.counts, self.zeros = self.counts + other.counts, self.zeros + other.zeros

    def _widen(self, exponent: int) -> None:
        if exponent > self.exponent:
            half = self.BINS // 2
            bins = (np.arange(-half, half) >> min(exponent - self.exponent, 32)) + half
            counts = np.zeros_like(self.counts)
            np.add.at(counts, bins, self.counts)
            self.exponent, self.counts = exponent, counts

    @property
    def edges(self) -> Array:
        return np.arange(-self.BINS // 2, self.BINS // 2 + 1) * 2.0**self.exponent


@dataclass
class Peaks(Measure):
    """The greatest magnitude of each channel, along the last axis."""

    peaks: Array = field(default_factory=_nothing)

    def add(self, values: Array) -> None:
        Peaks.merge(self, Peaks(np.abs(values).reshape(-1, values.shape[-1]).max(0, initial=0)))

    def merge(self, other: Peaks) -> None:
        self.peaks = np.maximum(self.peaks, other.peaks) if self.peaks.size else other.peaks


@dataclass
class Reaches(Measure):
    """How far each channel gets from 0, in the sample where it gets farthest and in the next."""

    distances: Array = field(default_factory=_nothing)
    """As [farthest and next, below and above 0, channels]."""
    rows: int = 0
    """How many values each channel had."""

    def add(self, values: Array) -> None:
        if not values.size:
            return
        width = values.shape[-1] if values.ndim else 1
        count = values.size // width
        # numpy is slow on short rows, so several are joined.
        rows = values.reshape(-1, math.gcd(count, 64) if width < 256 else 1, width)
        own = np.stack(
            [-rows.min(0).min(0, initial=0), rows.max(0).max(0, initial=0)]
        ) + np.float32(0)
        Reaches.merge(self, Reaches(np.stack([own, np.zeros_like(own)]), count))

    def merge(self, other: Reaches) -> None:
        known = [each for each in (self.distances, other.distances) if each.size]
        if len({each.shape for each in known}) > 1:  # The last axis is free, and holds no channels.
            self.distances = np.full((2, 2, 1), np.inf, np.float32)
        elif known:
            self.distances = np.sort(np.concatenate(known), axis=0)[:-3:-1].copy()
        self.rows += other.rows


@dataclass
class Moments(Measure):
    """Sums over the rows that a layer multiplies by its weights, as [groups, inputs]."""

    count: int = 0
    sums: Array = field(default_factory=_nothing)
    squares: Array = field(default_factory=_nothing)

    IS_EXACT = False

    def add(self, values: Array) -> None:
        sums = np.ones(values.shape[1], values.dtype) @ values
        squares = np.einsum("gnk,gnk->gk", values, values)
        more = Moments(values.shape[1], sums.astype(np.float64), squares.astype(np.float64))
        Moments.merge(self, more)

    def merge(self, other: Moments) -> None:
        self.sums = self.sums + other.sums if self.sums.size else other.sums
        self.squares = self.squares + other.squares if self.squares.size else other.squares
        self.count += other.count

    @property
    def mean(self) -> Array:
        return self.sums / max(self.count, 1)

    @property
    def power(self) -> Array:
        """The mean square."""
        return self.squares / max(self.count, 1)


@dataclass
class Products(Measure):
    """The sum of x xT over the rows x that a layer multiplies, as [groups, inputs, inputs]."""

    total: Array = field(default_factory=_nothing)

    IS_EXACT = False
    ROWS = 1024
    """Rows are gathered until there are this many, or moving `total` would be most of the work."""

    def __post_init__(self) -> None:
        self._waiting: list[Array] = []

    def add(self, values: Array) -> None:
        self._waiting.append(values.copy())  # The runtime will overwrite its own.
        if sum(rows.shape[1] for rows in self._waiting) >= min(self.ROWS, values.shape[2] // 2):
            self.finish()

    def finish(self) -> None:
        if self._waiting:
            rows = self._waiting[0] if len(self._waiting) == 1 else np.hstack(self._waiting)
            self._waiting = []
            Products.merge(self, Products(rows.swapaxes(1, 2) @ rows))

    def merge(self, other: Products) -> None:
        if self.total.size:
            self.total += other.total
        else:
            self.total = other.total

    @classmethod
    def nbytes(cls, patches: Patches | None) -> int:
        assert patches is not None
        return 4 * patches.groups * patches.width * (patches.width + min(cls.ROWS, patches.width))


BUILT_IN: dict[str, type[Measure]] = {
    kind.__name__: kind for kind in (Range, Histogram, Peaks, Reaches, Moments, Products)
}


def kind_name(kind: type[Measure]) -> str:
    """A measure's name in keys and files. A plug-in's says where to import it from."""
    is_built_in = BUILT_IN.get(kind.__name__) is kind
    return kind.__name__ if is_built_in else f"{kind.__module__}:{kind.__qualname__}"


def import_kind(name: str) -> type[Measure]:
    """The class with this name. Never call it with a name that a file gives."""
    try:
        return BUILT_IN.get(name) or resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        raise _not_importable(name) from None


def require_importable(kind: type[Measure]) -> None:
    if kind.__module__ == "__main__" or import_kind(kind_name(kind)) is not kind:
        raise _not_importable(kind_name(kind))


def _not_importable(name: str) -> Error:
    return Error(
        f"the processes that calibrate cannot import the measure {name}; define it at the top "
        "level of a module other than the script, and install that on every worker"
    )


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Names the measure in a fault of its code, which can raise anything."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise Error(f"the measure {name} failed: {error!r}; correct its code") from error


def fields_of(measure: Measure) -> Fields:
    return {field.name: getattr(measure, field.name) for field in dataclasses.fields(measure)}


@dataclasses.dataclass
class Unbuilt(Measure):
    """A plug-in's measure from a file. It stays plain data until a request brings its class."""

    parts: list[Fields]
    """Only the class knows how to merge them."""

    @classmethod
    def of(cls, measure: Measure) -> Unbuilt:
        return measure if isinstance(measure, Unbuilt) else cls([fields_of(measure)])

    def add(self, values: Array) -> None:
        raise NotImplementedError

    def merge(self, other: Unbuilt) -> None:
        self.parts = other.parts + self.parts

    def build(self, kind: type[Kind]) -> Kind:
        merged, *others = (_built(kind, copy.deepcopy(part)) for part in self.parts)
        for measure in others:
            with blaming(kind_name(kind)):
                measure.merge(merged)
            merged = measure
        return merged


def _built(kind: type[Kind], values: Fields) -> Kind:
    is_argument = {field.name: field.init for field in dataclasses.fields(kind)}
    if values.keys() != is_argument.keys():
        raise DataError(
            f"the statistics hold other fields of the measure {kind_name(kind)} than it has now; "
            "run `ptq calibrate` again"
        )
    measure = kind(**{name: value for name, value in values.items() if is_argument[name]})
    for name, value in values.items():
        setattr(measure, name, value)
    return measure
