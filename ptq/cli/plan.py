from pathlib import Path
from typing import Any

import click

from ptq.cli import options
from ptq.cli.terminal import show


@click.command()
@options.recipe
@options.model
@options.target
@options.io
@options.strict
@options.as_json
def plan(recipe: str, model: Path, as_json: bool, **settings: Any) -> None:
    """Show what each operator would get, and why not.

    It needs no data, so it cannot foresee fallbacks that follow from the values of activations.
    """
    from ptq.quantizer import Quantizer

    report = Quantizer(model).plan(recipe, **settings)
    show(report, as_json, report.warnings)
