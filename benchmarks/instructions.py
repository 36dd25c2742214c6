"""The instructions of results against their float models', on three emulated Arm CPUs.

PTQ_ARM=build/arm python -m benchmarks.instructions FOLDER NAME:RECIPE[,RECIPE]...

FOLDER holds NAME.tflite and NAME.calib.npz. `make test-arm` installs the emulator.
"""

import argparse
from pathlib import Path

from ptq import Quantizer
from ptq.data import load_samples
from ptq.formats import read_model
from tests.arm.emulator import CPUS, FOLDER, run_on


def row(folder: Path, name: str, recipes: list[str]) -> list[str]:
    """For each recipe, its ratio on each CPU."""
    path, data = folder / f"{name}.tflite", folder / f"{name}.calib.npz"
    quantizer, [sample] = Quantizer(path), load_samples(data, read_model(path))[:1]
    results = [quantizer.quantize(recipe, data, check=False).to_bytes() for recipe in recipes]
    calls = [(model, sample.inputs) for model in (path.read_bytes(), *results)]
    originals, *others = zip(*(run_on(cpu, calls) for cpu in CPUS), strict=True)
    pairs = (zip(runs, originals, strict=True) for runs in others)
    return [" / ".join(f"{a.instructions / b.instructions:.2f}" for a, b in each) for each in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", metavar="NAME:RECIPES")
    args = parser.parse_args()
    if not FOLDER:
        parser.error("set PTQ_ARM to the emulator's folder, which `make test-arm` installs")
    print(f"| Model | Recipe | {' / '.join(CPUS)} |\n| --- | --- | --- |")
    for name, listed in (case.split(":") for case in args.cases):
        recipes = listed.split(",")
        for recipe, ratios in zip(recipes, row(args.folder, name, recipes), strict=True):
            print(f"| {name} | `{recipe}` | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
