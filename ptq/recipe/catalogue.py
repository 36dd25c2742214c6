"""The built-in recipes, as text."""

from ptq.errors import RecipeError, suggestion
from ptq.recipe.loading import built_in


def built_in_text(name: str) -> str:
    paths = built_in("recipe")
    if name not in paths:
        raise RecipeError(f"there is no built-in recipe {name!r}; {suggestion(name, paths)}")
    return paths[name].read_text(encoding="utf-8")


def summaries() -> str:
    """Each name, with the first line of its file."""
    names = list(built_in("recipe"))
    width = max(map(len, names))
    lines = (built_in_text(name).splitlines()[0].removeprefix("# ") for name in names)
    return "".join(f"{name:<{width}}  {line}\n" for name, line in zip(names, lines, strict=True))
