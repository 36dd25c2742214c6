from pathlib import Path
from typing import Any

import click

from ptq.cli import options
from ptq.cli.terminal import show


@click.command()
@options.model
@options.data(required=True)
@click.option("-o", "--output", type=options.FILE, required=True, help="The .npz file to write.")
@options.backend
@options.state
@click.option(
    "--intermediates",
    is_flag=True,
    help="Also save every integer tensor as it is stored, as golden vectors for kernels.",
)
@click.option("--reset", is_flag=True, help="Clear recurrent layers before each sample.")
def run(model: Path, data: Any, output: Path, **settings: Any) -> None:
    """Run a model and save its outputs.

    The file has one key per output name, with real values and the samples on axis 0. State carries
    over from each sample to the next, unless you ask for --reset.
    """
    from ptq.evaluation.recording import record

    result = record(model, data, output, **settings)
    show(result, as_json=False, warnings=result.warnings)
