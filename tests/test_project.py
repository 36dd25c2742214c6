"""The docs and the package follow the code."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from ptq.recipe.schema import ActivationSettings, RecipeKeys, Select, WeightSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_operator_table_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "docs/make_operators.py"], text=True)
    assert (ROOT / "docs/operators.md").read_text() == made, "run `make docs`"


def test_every_recipe_key_is_in_the_reference():
    text = (ROOT / "docs/recipes.md").read_text()
    sections = RecipeKeys, Select, WeightSettings, ActivationSettings
    assert [key for s in sections for key in s.model_fields if f"| `{key}` |" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("ptq/**/*.py")}
    assert found <= set(listed)


def test_the_framework_imports_no_algorithm_and_only_the_graph_knows_flatbuffers():
    for path in ROOT.glob("ptq/**/*.py"):
        imports = " ".join(re.findall(r"^\s*(?:from|import) .*", path.read_text(), re.MULTILINE))
        assert "ptq_algorithms" not in imports, path
        assert path.parent.name == "graph" or not re.search("flatbuffers|schema_py", imports), path
