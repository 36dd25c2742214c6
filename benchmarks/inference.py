"""The time of results against their float models, on this CPU with LiteRT's default delegate.

python benchmarks/inference.py FOLDER NAME:RECIPE[,RECIPE]...

FOLDER holds NAME.tflite and NAME.calib.npz.
"""

import argparse
import tempfile
from pathlib import Path

from ptq import Quantizer
from ptq.data import load_samples
from ptq.evaluation.timing import least_ms, repeater, stored_call
from ptq.formats import read_model

ROUNDS = (15, 10_000)
SECONDS = 2


def row(folder: Path, name: str, recipe: str, heedless: Path) -> str:
    """`heedless` is a target that knows of no slow kernels."""
    path, data = folder / f"{name}.tflite", folder / f"{name}.calib.npz"
    quantizer, original = Quantizer(path), read_model(path)
    result = quantizer.quantize(recipe, data)
    plain = quantizer.quantize(recipe, data, target=heedless, check=False)
    [sample] = load_samples(data, original)[:1]
    models = [original, read_model(result.to_bytes()), read_model(plain.to_bytes())]
    calls = [repeater(*stored_call(sample, original, model)) for model in models]
    float_ms, *times = least_ms(calls, ROUNDS, SECONDS)
    ratios = " | ".join(f"{ms / float_ms:.2f}" for ms in times)
    return f"| {name} | `{recipe}` | {float_ms:.3g} ms | {ratios} | {len(result.report.repairs)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", metavar="NAME:RECIPES")
    args = parser.parse_args()
    print("| Model | Recipe | Float | Ratio | With `slow: []` | Repaired |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        (heedless := Path(scratch) / "heedless.yaml").write_text("extends: litert\nslow: []\n")
        for name, recipes in (case.split(":") for case in args.cases):
            for recipe in recipes.split(","):
                print(row(args.folder, name, recipe, heedless), flush=True)


if __name__ == "__main__":
    main()
