from pathlib import Path
from typing import Any

import click

from ptq.cli import options
from ptq.text import counted, printable


@click.command()
@options.recipe
@options.model
@options.data(required=False)
@click.option("-o", "--output", type=options.FILE, required=True, help="The statistics file.")
@options.target
@options.io
@options.strict
@options.trust_data
@options.jobs
@options.scheduler
def calibrate(recipe: str, model: Path, data: Any, output: Path, **settings: Any) -> None:
    """Save the statistics that a recipe needs.

    `ptq apply --statistics` takes them instead of data, and merges several.
    """
    from ptq.files import STATISTICS_FILE, check_output
    from ptq.quantizer import Quantizer

    check_output(output, STATISTICS_FILE, [model])
    statistics = Quantizer(model).calibrate(recipe, data, **settings)
    statistics.save(output)
    click.echo(printable(f"Wrote {output}: statistics of {counted(statistics.samples, 'sample')}"))
