from pathlib import Path

import click

from ptq.cli import options
from ptq.text import byte_size, printable


@click.command()
@options.model
@click.option("-o", "--output", type=options.FILE, required=True, help="The .onnx file to write.")
def export(model: Path, output: Path) -> None:
    """Write a model as ONNX, keeping its scales and rounded weights."""
    from ptq.export import save_onnx
    from ptq.graph import read_model

    opset = save_onnx(read_model(model), output)
    click.echo(printable(f"Wrote {output}: {byte_size(output.stat().st_size)}, opset {opset}"))
