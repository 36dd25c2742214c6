from pathlib import Path
from typing import Any

import click

from ptq.cli import options
from ptq.cli.terminal import show


@click.command()
@options.recipe
@options.model
@click.option(
    "-o", "--output", type=options.FILE, help="[default: MODEL.RECIPE.SUFFIX, beside the model]"
)
@options.data(required=False)
@click.option(
    "--statistics",
    type=options.FILE,
    multiple=True,
    help="From `ptq calibrate`, instead of calibrating. Several are merged.",
)
@options.target
@options.io
@options.strict
@click.option("--no-check", is_flag=True, help="Do not run the result on the data.")
@options.jobs
@options.scheduler
@options.as_json
def apply(
    recipe: str, model: Path, output: Path | None, no_check: bool, as_json: bool, **settings: Any
) -> None:
    """Quantize a .tflite model or a .litertlm bundle.

    RECIPE is a YAML file or a built-in name; `ptq recipes` lists those.
    """
    if settings["data"] is not None:
        from ptq.isolation import start_ahead

        # The check needs two children, and calibration often does.
        start_ahead(settings["jobs"] or 2, "ptq.calibration.observer", "ptq.runtime.litert")
    from ptq.bundle import is_bundle
    from ptq.files import check_output
    from ptq.quantizer import Quantizer

    quantizer = Quantizer(model)
    suffix = ".litertlm" if is_bundle(model) else ".tflite"
    output = output or model.with_name(f"{model.stem}.{Path(recipe).stem}{suffix}")
    check_output(output, [model])
    result = quantizer.quantize(recipe, check=not no_check, **settings)
    result.save(output)
    result.report.path = str(output)
    show(result.report, as_json, result.report.warnings)
