"""The commands. Each imports its work only when it runs, so that the command line starts fast."""

from pathlib import Path
from typing import Any

import click

import ptq
from ptq.cli import options
from ptq.cli.terminal import print_result, show
from ptq.errors import CheckError
from ptq.text import counted, printable


@click.command()
@options.recipe
@options.model
@options.output("[default: MODEL.RECIPE.SUFFIX, beside the model]")
@options.data(required=False)
@options.tokenizer
@click.option(
    "--statistics",
    type=options.FILE,
    multiple=True,
    help="From `ptq calibrate`, instead of calibrating. Several are merged.",
)
@options.target
@options.io
@options.shape
@options.strict
@options.min_snr("Repair or refuse a result below this. Under 15, it replaces all default limits.")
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
    """Quantize a .tflite model, a .litertlm bundle or a MediaPipe .task.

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
    from ptq.data import data_files
    from ptq.files import RECIPE_FILE, all_or_none, check_output

    quantizer = ptq.Quantizer(model, tokenizer=settings.pop("tokenizer"))
    file = quantizer.file
    output = output or model.with_name(f"{model.stem}.{Path(recipe).stem}{file.suffix}")
    if save_recipe and save_recipe.resolve() == output.resolve():
        raise click.UsageError("-o and --save-recipe each need a file of their own")
    inputs = [*quantizer.paths, Path(recipe), *data_files(settings["data"]), settings["labels"]]
    check_output(output, file.kind, inputs)
    if save_recipe:
        check_output(save_recipe, RECIPE_FILE, inputs)
    result = quantizer.quantize(recipe, check=not no_check, **settings)
    with all_or_none():
        if save_recipe:
            result.save_recipe(save_recipe)
        result.save(output)
    result.report.path = str(output)
    show(result.report, as_json, result.report.warnings)


@click.command()
@options.recipe
@options.model
@options.tokenizer
@options.target
@options.io
@options.shape
@options.strict
@options.as_json
def plan(recipe: str, model: Path, as_json: bool, **settings: Any) -> None:
    """Show what each operator would get, and why not.

    It needs no data, so it cannot foresee fallbacks that follow from the values of activations.
    """
    report = ptq.Quantizer(model, tokenizer=settings.pop("tokenizer")).plan(recipe, **settings)
    show(report, as_json, report.warnings)


@click.command()
@options.recipe
@options.model
@options.data(required=False)
@options.tokenizer
@options.output("The statistics file.", required=True)
@options.target
@options.io
@options.shape
@options.strict
@options.trust_data
@options.jobs
@options.scheduler
def calibrate(recipe: str, model: Path, data: Any, output: Path, **settings: Any) -> None:
    """Save the statistics that a recipe needs.

    `ptq apply --statistics` takes them instead of data, and merges several.
    """
    from ptq.files import STATISTICS_FILE, check_output

    quantizer = ptq.Quantizer(model, tokenizer=settings.pop("tokenizer"))
    check_output(output, STATISTICS_FILE, quantizer.paths)
    statistics = quantizer.calibrate(recipe, data, **settings)
    statistics.save(output)
    print_result(
        printable(f"Wrote {output}: statistics of {counted(statistics.samples, 'sample')}")
    )


@click.command()
@click.argument("original", metavar="FLOAT", type=options.FILE)
@click.argument("quantized", type=options.FILE)
@options.data(required=True)
@options.tokenizer
@options.labels
@options.trust_data
@click.option("--layers", is_flag=True, help="Rank the operators or matrices by error.")
@click.option(
    "--context",
    type=int,
    metavar="TOKENS",
    help="The length of a language model's passages, up to that of its caches.  [default: 128]",
)
@click.option("--target", metavar="NAME|FILE", help="The target that the rules of --layers suit.")
@options.min_snr("Exit with 1 if an output, or its small columns, are below this.")
@options.backend
@options.state
@click.option(
    "--report",
    type=options.FILE,
    help="Write an HTML page, or a .json for Model Explorer; implies --layers.",
)
@options.as_json
def validate(original: Path, quantized: Path, as_json: bool, **settings: Any) -> None:
    """Compare a quantized model with its float one.

    The float model always runs on litert, and the quantized one on --backend.
    """
    result = ptq.validate(original, quantized, **settings)
    show(result, as_json, result.warnings)
    result.check()


@click.command()
@options.model
@options.data(required=True)
@options.tokenizer
@options.output("The .npz file to write.", required=True)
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
    result = ptq.run(model, data, output, **settings)
    show(result, as_json=False, warnings=result.warnings)


@click.command()
@options.model
@options.target
@options.as_json
def inspect(model: Path, target: str | None, as_json: bool) -> None:
    """List a model's signatures, tensors and operators, its flash and its RAM.

    With --target, also list what will not run there, and exit with 1 if anything will not.
    """
    result = ptq.inspect(model, target=target)
    show(result, as_json)
    if result.problems:
        problems = counted(len(result.problems), "problem")
        raise CheckError(f"{model} will not run on {result.target}: {problems}")


@click.command()
@options.model
@options.data(required=True)
@options.tokenizer
@click.option("--max-size", metavar="BYTES", help="The most exact model of this size, as 48KiB.")
@options.min_snr("The smallest model with this SNR.")
@click.option(
    "--max-drop",
    type=float,
    metavar="POINTS",
    help="The smallest model that loses no more top-1 accuracy. Needs labels.",
)
@click.option(
    "--max-kl",
    type=float,
    metavar="NATS",
    help="The smallest language model with this KL divergence on unseen text.",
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
    help="Where to start. What its rules select stays fixed.  "
    "[default: int8-static-accurate; for a language model, int4-dynamic-accurate]",
)
@options.target
@options.io
@options.shape
@options.output("[default: MODEL.tuned.SUFFIX, beside the model]")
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

    Give one of --max-size, --min-snr and --max-drop, or --max-ram, or both. A language model
    takes --max-size or --max-kl. Each operator gets the precision that serves the goal best. If the
    goal cannot be met, the status is 1 and nothing is written.
    """
    from ptq.files import RECIPE_FILE, REPORT_FILE, all_or_none, check_output
    from ptq.quantizer import input_files
    from ptq.tuning.start import Start

    quantizer = ptq.Quantizer(model, tokenizer=settings.pop("tokenizer"))
    file = quantizer.file
    output = output or model.with_name(f"{model.stem}.tuned{file.suffix}")
    outputs = [path for path in (output, save_recipe, report) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise click.UsageError("-o, --save-recipe and --report each need a file of their own")
    start = Start.of(settings["start"], settings["target"], settings["io"])
    inputs = input_files(quantizer.paths, start.recipe, settings["data"], settings["labels"])
    for path, kind in ((output, file.kind), (save_recipe, RECIPE_FILE), (report, REPORT_FILE)):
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


@click.command()
@options.model
@options.output("An .onnx, .cc or .tflite file.", required=True)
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


@click.command()
@click.argument("name", required=False)
@click.option(
    "--convert", type=options.FILE, metavar="FILE", help="Print a litert-quantizer recipe as YAML."
)
@click.option(
    "--schema", type=click.Choice(["recipe", "target"]), help="Print a JSON Schema, for editors."
)
def recipes(name: str | None, convert: Path | None, schema: str | None) -> None:
    """List the built-in recipes, or print one."""
    from ptq.recipe.loading import built_in_text, converted_text, json_schema, summaries
    from ptq.recipe.schema import RecipeKeys
    from ptq.targets.keys import TargetKeys

    if sum(map(bool, (name, convert, schema))) > 1:
        raise click.UsageError("give only one of NAME, --convert and --schema")
    if convert:
        text = converted_text(convert)
    elif schema:
        text = json_schema(schema, TargetKeys if schema == "target" else RecipeKeys)
    else:
        text = built_in_text(name) if name else summaries()
    print_result(text, end="")


COMMANDS = [apply, plan, calibrate, validate, run, inspect, tune, export, recipes]
