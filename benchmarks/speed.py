"""Time and peak memory of whole processes, beside litert-quantizer, in one run.

python benchmarks/speed.py --rival PYTHON [--language-model M] [--classifier M --images D.npz]
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from processes import OUTPUT, PTQ, RIVAL_HELP, Cost, measured, ptq_apply, rival_apply

from ptq.graph import Model, Operator, Options, Signature, Subgraph, Tensor, read_model, save_model
from ptq.graph.buffers import Computed
from ptq.runtime import open_backend, run_real

DIGITS = Path(__file__).parents[1] / "examples" / "digits"


def _noise(seed: int, rows: int, width: int) -> np.ndarray:
    values = np.random.default_rng(seed).random((rows, width), np.float32) - np.float32(0.5)
    return (values * np.float32(np.sqrt(12 / width))).view(np.uint8).ravel()


def chain(path: Path, layers: int, width: int) -> Path:
    """Writes a model of square FULLY_CONNECTED layers with biases."""
    first = x = Tensor("x", (1, width))
    options, operators = Options("FullyConnectedOptions"), []
    for i in range(layers):
        weights, bias = (
            Tensor(
                name,
                shape,
                buffer=Computed.whole(4 * rows * width, partial(_noise, i, rows, width)),
            )
            for name, shape, rows in ((f"w{i}", (width, width), width), (f"b{i}", (width,), 1))
        )
        y = Tensor(f"y{i}", (1, width))
        operators.append(Operator("FULLY_CONNECTED", [x, weights, bias], [y], options))
        x = y
    graph = Subgraph("main", [first], [x], operators)
    save_model(Model([graph], [Signature("serving_default", graph, {"x": first}, {"y": x})]), path)
    return path


def row(work: str, ours: Cost, theirs: Cost) -> None:
    speed, memory = theirs.seconds / ours.seconds, theirs.megabytes / ours.megabytes
    print(f"| {work} | {ours} | {theirs} | {speed:.1f}x | 1/{memory:.1f} |", flush=True)


def against_the_rival(args: argparse.Namespace, folder: Path) -> None:
    output = folder / OUTPUT

    def compare(
        work: str, recipe: str, model: Path, data: Path | None = None, mode: str = ""
    ) -> Cost:
        ours = measured(ptq_apply(recipe, model, output, data), args.repeats)
        theirs = measured(rival_apply(args.rival, recipe, model, output, data, mode), args.repeats)
        row(f"`{recipe}`, {work}", ours, theirs)
        return ours

    print("| Work | ptq | litert-quantizer | Speed | Memory |\n| --- | --- | --- | --- | --- |")
    compare("60 layers of 2048x2048 (1 GB)", "int8-dynamic", chain(folder / "m.tflite", 60, 2048))
    if args.language_model:
        compare(args.language_model.stem, "int8-dynamic", args.language_model)
    short, long = (
        compare(
            f"a chain of {count:,} layers of 16x16",
            "int8-dynamic",
            chain(folder / "m.tflite", count, 16),
        )
        for count in (2_000, 20_000)
    )
    if args.classifier:
        for how, mode in (("", ""), (", their profiler", "CALIBRATION_PROFILER_BASED")):
            compare(args.classifier.stem + how, "int8-static", args.classifier, args.images, mode)
    print(f"\nTen times the layers take {long.seconds / short.seconds:.1f} times as long.")


def start_up() -> None:
    ours, numpy = (
        measured(c, 11) for c in ([*PTQ, "--help"], [sys.executable, "-c", "import numpy"])
    )
    print(
        f"`ptq --help` takes {ours.seconds / numpy.seconds:.1f} times as long as importing numpy."
    )


def past_two_gigabytes(folder: Path) -> None:
    model, output = chain(folder / "m.tflite", 48, 4096), folder / OUTPUT
    feed = {"x": np.ones((1, 4096), np.float32)}
    expected = run_real(open_backend("litert", read_model(model)), 0, feed)["y"]
    for recipe in ("int8-dynamic", "int4-dynamic", "fp16"):
        cost = measured(ptq_apply(recipe, model, output))
        found = run_real(open_backend("litert", read_model(output)), 0, feed)["y"]
        snr = 10 * np.log10(np.square(expected).sum() / np.square(expected - found).sum())
        print(
            f"`{recipe}` on {model.stat().st_size / 1e9:.1f} GB: {cost}; LiteRT gives {snr:.0f} dB."
        )


def more_samples(args: argparse.Namespace, folder: Path) -> None:
    model, data = DIGITS / "model.tflite", DIGITS / "calibration.npz"
    if args.classifier:
        model, data = args.classifier, args.images
    np.savez(
        many := folder / "many.npz",
        **{k: np.concatenate([x] * 10) for k, x in np.load(data).items()},
    )
    for recipe in ("int8-static", "int4-static"):
        usual, tenfold = (
            measured(ptq_apply(recipe, model, folder / OUTPUT, d)) for d in (data, many)
        )
        ratio = tenfold.megabytes / usual.megabytes
        print(
            f"`{recipe}` on {model.stem}: ten times the samples take {ratio:.2f} times the memory."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rival", help=RIVAL_HELP)
    parser.add_argument("--language-model", type=Path)
    parser.add_argument("--classifier", type=Path)
    parser.add_argument("--images", type=Path, help="Calibration samples for the classifier.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["rival", "large", "samples"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.rival and args.only in (None, "rival"):
            against_the_rival(args, Path(folder))
            start_up()
        if args.only in (None, "large"):
            past_two_gigabytes(Path(folder))
        if args.only in (None, "samples"):
            more_samples(args, Path(folder))


if __name__ == "__main__":
    main()
