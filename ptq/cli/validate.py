from pathlib import Path
from typing import Any

import click

from ptq.cli import options
from ptq.cli.terminal import show


@click.command()
@click.argument("original", metavar="FLOAT", type=options.FILE)
@click.argument("quantized", type=options.FILE)
@options.data(required=True)
@options.labels
@click.option("--layers", is_flag=True, help="Rank the operators by error, and suggest a rule.")
@click.option(
    "--min-snr",
    type=float,
    metavar="DB",
    help="Exit with 1 if an output, or its small columns, are below this.",
)
@options.backend
@options.state
@click.option("--report", type=options.FILE, help="Write an HTML page; implies --layers.")
@options.as_json
def validate(original: Path, quantized: Path, as_json: bool, **settings: Any) -> None:
    """Compare a quantized model with its float one.

    The float model always runs on litert, and the quantized one on --backend.
    """
    from ptq.evaluation import validation

    result = validation.validate(original, quantized, **settings)
    show(result, as_json, result.warnings)
    result.check()
