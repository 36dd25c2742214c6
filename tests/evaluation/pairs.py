"""Float models with their quantized versions, as files."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from click.testing import CliRunner

from ptq import Quantizer
from ptq.cli import ptq
from ptq.data import load_samples
from ptq.evaluation.evaluator import Candidate, Evaluator
from ptq.formats import read_model
from ptq.validation.layers import analyze_layers


class Pair(NamedTuple):
    original: Path
    quantized: Path
    data: Path

    def samples(self):
        return load_samples(self.data, read_model(self.original))

    def compare(self, labels=None, **settings):
        evaluator = Evaluator(self.original, self.samples(), labels=labels)
        return evaluator.compare(Candidate(self.quantized), **settings)

    def layers(self, target=None):
        return analyze_layers(self.original, self.quantized, self.samples(), "litert", target)


def written(folder, original, quantized, data):
    pair = Pair(folder / "float.tflite", folder / "quantized.tflite", folder / "data.npz")
    pair.original.write_bytes(original)
    pair.quantized.write_bytes(quantized)
    np.savez(pair.data, **data)
    return pair


def quantize(model, data, *rules, **keys):
    recipe = {"extends": "int8-static", "rules": list(rules)} | keys
    return Quantizer(model).quantize(recipe, data, check=False).to_bytes()


def command(*arguments):
    return CliRunner().invoke(ptq, list(map(str, arguments)), catch_exceptions=False)


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)
