"""Places values along an edge of a chart."""

from math import ceil, floor, log10
from typing import NamedTuple


class Axis(NamedTuple):
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        """Values beyond either end stay at that end."""
        share = (value - self.low) / ((self.high - self.low) or 1)
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 2)

    def ticks(self, most: int = 6, least_step: float = 1e-30) -> list[float]:
        """Round values: multiples of 1, 2 or 5 times a power of ten."""
        rough = max((self.high - self.low) / most, least_step)
        power = 10.0 ** floor(log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        return [step * i for i in range(ceil(self.low / step), floor(self.high / step) + 1)]
