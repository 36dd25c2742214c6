from pathlib import Path
from typing import Any

import click

from ptq.cli import options
from ptq.cli.terminal import show


@click.command()
@options.model
@options.data(required=True)
@click.option("--max-size", metavar="BYTES", help="The most exact model of this size, as 48KiB.")
@click.option("--min-snr", type=float, metavar="DB", help="The smallest model with this SNR.")
@click.option(
    "--max-drop",
    type=float,
    metavar="POINTS",
    help="The smallest model that loses no more top-1 accuracy. Needs --labels.",
)
@click.option(
    "--max-ram", metavar="BYTES", help="Bound TFLite Micro's arena, alone or beside another goal."
)
@options.labels
@options.trust_data
@click.option(
    "--from",
    "start",
    metavar="RECIPE",
    help="Where to start. What its rules select stays fixed.  [default: int8-static-accurate]",
)
@options.target
@options.io
@click.option(
    "-o", "--output", type=options.FILE, help="[default: MODEL.tuned.tflite, beside the model]"
)
@click.option("--save-recipe", type=options.FILE, help="Write the recipe, for `ptq apply`.")
@click.option("--report", type=options.FILE, help="Write an HTML page of the models tried.")
@options.as_json
def tune(
    model: Path,
    output: Path | None,
    save_recipe: Path | None,
    report: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Quantize to a goal for size, accuracy or RAM.

    Give one of --max-size, --min-snr and --max-drop, or --max-ram, or both. Each operator gets the
    precision that serves the goal best. If the goal cannot be met, the status is 1 and nothing is
    written.
    """
    from ptq.files import MODEL_FILE, RECIPE_FILE, REPORT_FILE, all_or_none, check_output
    from ptq.quantizer import Quantizer
    from ptq.tuning.start import Start
    from ptq.tuning.tuner import input_files

    quantizer = Quantizer(model)
    output = output or model.with_name(f"{model.stem}.tuned.tflite")
    outputs = [path for path in (output, save_recipe, report) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise click.UsageError("-o, --save-recipe and --report each need a file of their own")
    start = Start.of(settings["start"], settings["target"], settings["io"])
    inputs = [model, *input_files(start, settings["data"], settings["labels"])]
    for path, kind in ((output, MODEL_FILE), (save_recipe, RECIPE_FILE), (report, REPORT_FILE)):
        if path:
            check_output(path, kind, inputs)
    result = quantizer.tune(**settings)
    result.report.path = str(output)
    with all_or_none():
        result.save(output)
        if save_recipe:
            result.save_recipe(save_recipe)
        if report:
            result.save_report(report)
    show(result.tuning, as_json, result.report.warnings)
