"""Writes results as HTML pages that need nothing but themselves.

A page extends `base.html`, and draws with the macros of `charts.html`.
"""

from collections.abc import Iterable

from jinja2 import Environment, PackageLoader, StrictUndefined

from ptq.files import REPORT_FILE, PathLike, atomic_output
from ptq.text import byte_size, counted, printable
from ptq.validation.layers.records import decibel_text, percent_text
from ptq.validation.report.axes import Axis


def write_page(
    template: str, path: PathLike, inputs: Iterable[PathLike | None], **context: object
) -> None:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["Axis"] = Axis
    environment.filters.update(
        bytes=byte_size, counted=counted, db=decibel_text, percent=percent_text, text=printable
    )
    with atomic_output(path, REPORT_FILE, inputs) as file:
        file.write(environment.get_template(template).render(context).encode())
