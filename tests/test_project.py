"""The docs and the package follow the code."""

import ast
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


LAYERS = """
    errors text threads progress record files extras registry isolation graph bundle ops data
    reference runtime language recipe targets calibration passes planning transform firmware
    inspection export evaluation report pipeline result tuning checking sections quantizer plugin
    cli
""".split()  # noqa: SIM905
"""Each imports only those before it."""


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_folders_import_one_way():
    for path in ROOT.glob("ptq/**/*.py"):
        if (own := path.relative_to(ROOT).parts[1].removesuffix(".py")).startswith("__"):
            continue
        used = {name.split(".")[1] for name in imports_of(path) if name.startswith("ptq.")}
        assert used <= set(LAYERS[: LAYERS.index(own) + 1]), path


def test_the_framework_imports_no_algorithm_and_only_the_graph_knows_flatbuffers():
    for path in ROOT.glob("ptq/**/*.py"):
        imports = " ".join(imports_of(path))
        assert "ptq_algorithms" not in imports, path
        assert path.parent.name == "graph" or not re.search(r"flatbuffers|\.schema_py", imports), (
            path
        )


def test_built_in_plug_ins_import_only_what_a_third_party_may():
    for path in ROOT.glob("algorithms/**/*.py"):
        ours = [name for name in imports_of(path) if name.split(".")[0] == "ptq"]
        assert all(name.startswith("ptq.plugin.") for name in ours), path
