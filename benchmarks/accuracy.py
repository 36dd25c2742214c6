"""Accuracy, size and cost of recipes, beside the nearest recipe of litert-quantizer.

python benchmarks/accuracy.py FOLDER NAME:RECIPE[,RECIPE]... [--rival PYTHON]

FOLDER holds NAME.tflite, NAME.calib.npz, NAME.eval.npz and, if there are any, NAME.labels.npy.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from processes import OUTPUT, RIVAL_HELP, measured, ptq_apply, rival_apply
from scipy.special import log_softmax

from ptq.data import load_samples
from ptq.graph import read_model, save_model
from ptq.runtime import exposed, open_backend, run_real
from ptq.text import byte_size


def first_outputs(path: Path, data: Path) -> Iterator[np.ndarray]:
    model = read_model(path)
    backend = open_backend("litert", model, threads=1)
    for sample in load_samples(data, model):
        yield next(iter(run_real(backend, sample.entry, sample.inputs).values()))[0]


def quality(folder: Path, name: str, path: Path, expected: list[np.ndarray]) -> str:
    data, labels = folder / f"{name}.eval.npz", folder / f"{name}.labels.npy"
    pairs = zip(expected, first_outputs(path, data), strict=True)
    if expected[0].ndim == 2:  # A language model, whose labels are its own next tokens.
        divergence, surprise = [], []
        for tokens, pair in zip(next(iter(np.load(data).values())), pairs, strict=True):
            p, q = (log_softmax(logits, -1) for logits in pair)
            divergence.append((np.exp(p) * (p - q)).sum(-1).mean())
            surprise.append(-np.take_along_axis(q[:-1], tokens[1:, None], 1).mean())
        text = f"KL {np.mean(divergence):.3f}, perplexity {np.exp(np.mean(surprise)):,.1f}"
    else:
        want, got = map(np.stack, zip(*pairs, strict=True))
        text = f"{10 * np.log10(np.square(want).sum() / np.square(want - got).sum()):.1f} dB"
        if labels.exists():
            text += f", {100 * np.mean(got.argmax(1) == np.load(labels)):.1f}%"
    return f"{text}, {byte_size(path.stat().st_size)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", metavar="NAME:RECIPES")
    parser.add_argument("--rival", help=RIVAL_HELP)
    args = parser.parse_args()
    print("| Model | Recipe | ptq | Its cost | litert-quantizer |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / OUTPUT
        for name, recipes in (case.split(":") for case in args.cases):
            model, data = args.folder / f"{name}.tflite", args.folder / f"{name}.calib.npz"
            expected = list(first_outputs(model, args.folder / f"{name}.eval.npz"))
            # litert-quantizer calibrates only models that have a signature.
            save_model(exposed(read_model(model), {}), signed := Path(scratch) / "signed.tflite")
            for recipe in recipes.split(","):
                needs_data = any(word in recipe for word in ("static", "16x8", "accurate"))
                cost = measured(ptq_apply(recipe, model, output, data if needs_data else None))
                ours, theirs = quality(args.folder, name, output, expected), ""
                # It has one recipe for a plain and an accurate one of ours.
                if args.rival and recipe != "fp16" and not recipe.endswith("-accurate"):
                    try:
                        measured(rival_apply(args.rival, recipe, signed, output, data))
                        theirs = quality(args.folder, name, output, expected)
                    except (SystemExit, RuntimeError):
                        theirs = "fails"
                print(f"| {name} | `{recipe}` | {ours} | {cost} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
