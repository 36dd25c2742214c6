from pathlib import Path
from typing import Any

import click

from ptq.cli import options
from ptq.cli.terminal import show


@click.command()
@options.model
@click.option(
    "-o", "--output", type=options.FILE, required=True, help="An .onnx, .cc or .tflite file."
)
@click.option(
    "--name", metavar="SYMBOL", help="Of the array in a .cc file.  [default: from the file's name]"
)
@click.option("--strip", is_flag=True, help="Drop what the target does not read.")
@options.target
def export(model: Path, output: Path, **settings: Any) -> None:
    """Write a model as ONNX, as C++ for a firmware, or stripped.

    An .onnx file keeps the scales and rounded weights. A .cc file holds the model as an array, and
    the .h file beside it the arena's size, the inputs and outputs, and the operators. A .tflite
    file needs --strip. If the target cannot run either, the status is 1 and nothing is written.
    """
    from ptq.export.formats import export_model

    result = export_model(model, output, **settings)
    show(result, False, result.warnings)
