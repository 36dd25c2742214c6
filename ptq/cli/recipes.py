from pathlib import Path

import click

from ptq.cli import options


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
    from ptq.recipe.catalogue import built_in_text, converted_text, json_schema, summaries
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
    click.echo(text, nl=False)
