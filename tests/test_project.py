"""The docs and the package follow the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ptq.recipe.schema import ActivationSettings, RecipeKeys, Select, WeightSettings

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("*.md"))
"""MkDocs checks the links of those under docs/."""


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
