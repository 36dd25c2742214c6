"""Writes results as HTML pages that need nothing but themselves.

A page extends `base.html`, and draws with the macros of `charts.html`.
"""

from collections.abc import Iterable
from math import ceil, floor, log10
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from ptq.files import REPORT_FILE, PathLike, atomic_output, relative_path
from ptq.reports.validation import decibel_text, percent_text
from ptq.text import byte_size, counted, printable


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


def write_page(
    template: str, path: PathLike, inputs: Iterable[PathLike | None], **context: object
) -> None:
    """Renders a template into a file. Absolute paths of the inputs become relative on the page."""
    environment = Environment(
        loader=PackageLoader("ptq.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    escape = environment.filters["escape"]
    environment.globals["Axis"] = Axis
    environment.filters.update(
        bytes=byte_size, counted=counted, db=decibel_text, percent=percent_text, text=printable
    )
    page = environment.get_template(template).render(context)
    sources = [Path(source) for source in inputs if source]
    for source in filter(Path.is_absolute, sources):
        if (shown := escape(printable(str(source)))) in page:
            page = page.replace(shown, escape(printable(relative_path(source, Path(path).parent))))
    with atomic_output(path, REPORT_FILE, sources) as file:
        file.write(page.encode())
