"""Real models with real data, scored by the zoo's own judge."""

import runpy

import pytest

from tests.judges import SHARED, needs_zoo
from tests.shortcuts import extended, quantized

pytestmark = needs_zoo

LEAST_SNR = {
    "fp16": {"kws": 65, "vww": 57.5},
    "int8-weight-only": {"kws": 36.5, "vww": 32.5},
    "int8-dynamic": {"kws": 32, "vww": 31},
    "int8-static": {"kws": 23.8, "vww": 28.7, "resnet8": 22.3},
    "int16x8": {"kws": 36.8, "vww": 32.4},
    "int8-static-accurate": {"kws": 25.1, "vww": 32.5, "resnet8": 28.5},
    "int16x8-accurate": {"kws": 43, "vww": 41},
    "int4-static": {"kws": 20, "resnet8": 18},
}


@pytest.fixture(scope="module")
def score(tmp_path_factory):
    zoo = runpy.run_path(str(SHARED / "zoo" / "zoo.py"))
    path = tmp_path_factory.mktemp("zoo") / "out.tflite"

    def of(name, recipe):
        quantized(zoo["model_path"](name), recipe, zoo["load"](name, "calib")[0]).save(path)
        return zoo["score"](name, path)

    return of


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "name"), [(r, n) for r, row in LEAST_SNR.items() for n in row])
def test_accuracy(score, recipe, name):
    assert score(name, recipe)["snr_db"] >= LEAST_SNR[recipe][name]


@pytest.mark.slow
def test_mixed_precision(score):
    recipe = extended(
        "int8-static",
        {"select": {"ops": "FULLY_CONNECTED"}, "mode": "float"},
        {"select": {"ops": "DEPTHWISE_CONV_2D"}, "activations": {"dtype": "int16"}},
    )
    assert score("kws", recipe)["snr_db"] >= 23
