from pathlib import Path

import numpy as np

from ptq.data import load_labels, load_samples
from ptq.formats import read_model
from tests.judges import outputs

DIGITS = Path(__file__).parents[2] / "examples" / "digits"


def test_the_example_model_classifies_its_test_data():
    model = read_model(DIGITS / "model.tflite")
    samples = load_samples(DIGITS / "test.npz", model)
    data = {"image": [sample.inputs["image"] for sample in samples]}
    found = outputs((DIGITS / "model.tflite").read_bytes(), data)["probabilities"]
    accuracy = np.mean(
        found.argmax(-1).ravel() == load_labels(DIGITS / "labels.npy", samples, model).values
    )
    assert 0.95 < accuracy < 1
    assert len(load_samples(DIGITS / "calibration.npz", model)) == 200
