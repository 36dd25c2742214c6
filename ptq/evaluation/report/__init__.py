"""Writes results as HTML pages that need nothing but themselves.

A page extends `base.html`, and draws with the macros of `charts.html`.
"""

from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ptq.evaluation.layers.records import decibel_text, percent_text
from ptq.evaluation.report.axes import Axis
from ptq.files import REPORT_FILE, PathLike, atomic_output, relative_path
from ptq.text import byte_size, counted, printable


def write_page(
    template: str, path: PathLike, inputs: Iterable[PathLike | None], **context: object
) -> None:
    """Where a message on the page has the absolute path of an input, it gets the relative one."""
    environment = Environment(
        loader=PackageLoader(__name__, "."),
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
