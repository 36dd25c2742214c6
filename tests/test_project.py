"""The docs and the package follow the code."""

import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from ptq.recipe.schema import ActivationSettings, RecipeKeys, Select, WeightSettings

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("*.md"))
"""MkDocs checks the links of those under docs/."""


@pytest.mark.slow
def test_operator_table_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "docs/make_operators.py"], text=True)
    assert (ROOT / "docs/operators.md").read_text() == made, "run `make docs`"


def test_every_recipe_key_is_in_the_reference():
    text = (ROOT / "docs/reference/recipes.md").read_text()
    sections = RecipeKeys, Select, WeightSettings, ActivationSettings
    assert [key for s in sections for key in s.model_fields if f"| `{key}` |" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_changelog_starts_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_no_two_classes_share_a_name():
    paths = [*ROOT.glob("ptq/**/*.py"), *ROOT.glob("algorithms/**/*.py")]
    source = "\n".join(path.read_text() for path in paths)
    counts = Counter(re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert counts["Quantizer"] == 1
    assert [name for name, count in counts.items() if count > 1] == []
