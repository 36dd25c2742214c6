"""The example plug-in, installed as a user would install it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ptq.formats import read_model
from tests.builder import small_cnn
from tests.judges import worst_snr

EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin"


@pytest.mark.slow
def test_apply_finds_it_through_its_entry_point(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    install = ["pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", *install, "--target", site, source], check=True)
    model, data = small_cnn()
    (path := tmp_path / "model.tflite").write_bytes(model)
    apply = [sys.executable, "-m", "ptq", "apply", EXAMPLE / "recipe.yaml", path]
    subprocess.run(apply, check=True, env=os.environ | {"PYTHONPATH": str(site)})

    result = (tmp_path / "model.recipe.tflite").read_bytes()
    scales = np.concatenate([t.form.scale for t in read_model(result).subgraphs[0].tensors])
    assert scales.size and not (np.log2(scales) % 1).any()
    assert worst_snr(model, result, data) > 37
