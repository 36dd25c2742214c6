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
@click.option(
    "--min-snr",
    type=float,
    metavar="DB",
    help="Repair or refuse a result below this. Under 15, it replaces all default limits.",
)
@click.option(
    "--max-kl",
    type=float,
    metavar="NATS",
    help="The same for the KL divergence.  [default: 0.5 for a language model]",
)
@options.labels
@options.trust_data
@click.option("--save-recipe", type=options.FILE, help="Write a recipe that gives the same bytes.")
@click.option("--no-check", is_flag=True, help="Test neither the samples nor the result.")
@options.jobs
@options.scheduler
@options.as_json
def apply(
    recipe: str,
    model: Path,
    output: Path | None,
    save_recipe: Path | None,
    no_check: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Quantize a .tflite model or a .litertlm bundle.

    RECIPE is a YAML file or a built-in name; `ptq recipes` lists those.

    The result is checked on the samples, or on made-up ones. If it fails it is repaired, and if
    that fails too, the status is 1 and nothing is written.
    """
    from ptq.isolation import start_ahead

    modules = ["ptq.runtime.litert", *["ptq.evaluation.evaluator"] * (not no_check)]
    if settings["data"] is not None:  # Calibration often needs two children.
        start_ahead(settings["jobs"] or 2, "ptq.calibration.observer", *modules)
    elif not no_check:
        start_ahead(1, *modules)
    from ptq.bundle import is_bundle
    from ptq.data import data_files
    from ptq.files import BUNDLE_FILE, MODEL_FILE, RECIPE_FILE, all_or_none, check_output
    from ptq.quantizer import Quantizer

    quantizer = Quantizer(model)
    suffix, kind = (".litertlm", BUNDLE_FILE) if is_bundle(model) else (".tflite", MODEL_FILE)
    output = output or model.with_name(f"{model.stem}.{Path(recipe).stem}{suffix}")
    if save_recipe and save_recipe.resolve() == output.resolve():
        raise click.UsageError("-o and --save-recipe each need a file of their own")
    inputs = [model, Path(recipe), *data_files(settings["data"]), settings["labels"]]
    check_output(output, kind, inputs)
    if save_recipe:
        check_output(save_recipe, RECIPE_FILE, inputs)
    result = quantizer.quantize(recipe, check=not no_check, **settings)
    with all_or_none():
        if save_recipe:
            result.save_recipe(save_recipe)
        result.save(output)
    result.report.path = str(output)
    show(result.report, as_json, result.report.warnings)
