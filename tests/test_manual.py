"""The site builds, and the first page and the guides work as they are written."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
TOOLCHAINS = {"--backend tflite-micro": "tflite_micro", "vela ": "ethosu", ".onnx": "onnxruntime"}
"""The module that a sample needs, by a text that the sample holds."""


def test_site_builds_with_every_link_and_anchor(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


@pytest.mark.slow
def test_first_page(tmp_path):
    shutil.copytree(ROOT / "examples/digits", tmp_path / "examples/digits")
    follow(ROOT / "docs/index.md", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_guide(page, tmp_path):
    if page.stem == "language-model":
        from tests.language.tiny import TEXT, Tiny

        Tiny().save(tmp_path / "parts").rename(tmp_path / "model.litertlm")
        (tmp_path / "calibration.txt").write_text("\n".join(TEXT[:4]))
        (tmp_path / "test.txt").write_text("\n".join(TEXT[4:]))
    else:
        shutil.copytree(ROOT / "examples/digits", tmp_path, dirs_exist_ok=True)
    follow(page, tmp_path)


def follow(page, folder):
    """Runs a page's samples in one shell, and looks for its `text` blocks in what they print."""
    script, shown, absent = [], [], []
    is_skipped = False
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "text":
            shown += [] if is_skipped else code.splitlines()
        elif "pip install" in code:
            assert not re.search(r"^ptq ", code, re.M), "give the install a block of its own"
        elif language != "cpp":  # No package has TFLite Micro's headers.
            lacking = [
                name for sign, name in TOOLCHAINS.items() if sign in code and not find_spec(name)
            ]
            absent += lacking
            is_skipped = bool(lacking)
            script += [] if is_skipped else [as_shell(language, code)]
    assert any(re.search(r"^ptq ", step, re.M) for step in script)

    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    ran = subprocess.run(
        ["bash", "-exc", "\n".join(script)],
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    printed = set(map(wording, ran.stdout.splitlines()))
    assert [line for line in shown if line != "..." and wording(line) not in printed] == [], (
        ran.stdout
    )
    if absent:
        pytest.skip(f"the other steps passed, but not those that need {sorted(set(absent))}")


def as_shell(language, code):
    if language == "python":
        return f"python -c {shlex.quote(code)}"
    if language == "yaml":
        name = code.splitlines()[0].removeprefix("# ")
        return f"printf %s {shlex.quote(code)} > {shlex.quote(name)}"
    assert language == "sh"
    return code


def wording(line):
    """The line without its figures and spacing, which differ between processors."""
    return " ".join(re.sub(r"<?\d[\d.,]*", "0", line).split())
