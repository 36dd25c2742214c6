from pathlib import Path

import click

from ptq.cli import options
from ptq.cli.terminal import show
from ptq.errors import CheckError
from ptq.text import counted


@click.command()
@options.model
@options.target
@options.as_json
def inspect(model: Path, target: str | None, as_json: bool) -> None:
    """List a model's signatures, tensors and operators, its flash and its RAM.

    With --target, also list what will not run there, and exit with 1 if anything will not.
    """
    from ptq.bundle import is_bundle
    from ptq.inspection.bundles import inspect_bundle
    from ptq.inspection.description import inspect_model

    show(result := (inspect_bundle if is_bundle(model) else inspect_model)(model, target), as_json)
    if result.problems:
        problems = counted(len(result.problems), "problem")
        raise CheckError(f"{model} will not run on {result.target}: {problems}")
