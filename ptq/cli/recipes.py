import click


@click.command()
@click.argument("name", required=False)
def recipes(name: str | None) -> None:
    """List the built-in recipes, or print one."""
    from ptq.recipe.catalogue import built_in_text, summaries

    click.echo(built_in_text(name) if name else summaries(), nl=False)
