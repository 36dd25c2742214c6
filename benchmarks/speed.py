"""Time and peak memory of whole processes, beside litert-quantizer, in one run.

python benchmarks/speed.py --rival PYTHON [--language-model M] [--bundle M.litertlm]
    [--classifier M --images D.npz] [--text T.txt]
"""

import argparse
import compileall
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from processes import OUTPUT, PTQ, RIVAL_HELP, Cost, compared, measured, ptq_apply, rival_apply

import ptq
import ptq_algorithms
from ptq.formats import read_model, save_model
from ptq.formats.litertlm import read_bundle
from ptq.graph import Model, Operator, Options, Signature, Subgraph, Tensor
from ptq.graph.buffers import Computed
from ptq.recipe.loading import built_in
from ptq.runtime.backends import open_backend, run_real

CALIBRATIONS = {"": "", ", their profiler": "CALIBRATION_PROFILER_BASED"}
METHODS = {
    f"`{name}`": f"extends: {name}"
    for name in built_in("recipe")
    if name.endswith(("static", "16x8", "accurate")) or name.startswith("int4")
} | {
    f"`range: {name}`": f"{{extends: int8-static, rules: [activations: {{range: {name}}}]}}"
    for name in ("percentile", "entropy")
}
"""Between them, they use every method that reads samples."""


def _noise(seed: int, rows: int, width: int) -> np.ndarray:
    values = np.random.default_rng(seed).random((rows, width), np.float32) - np.float32(0.5)
    return (values * np.float32(np.sqrt(12 / width))).view(np.uint8).ravel()


def chain(path: Path, layers: int, width: int, batch: int = 1) -> Path:
    """Writes a model of square FULLY_CONNECTED layers with biases."""
    first = x = Tensor("x", (batch, width))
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
        y = Tensor(f"y{i}", (batch, width))
        operators.append(Operator("FULLY_CONNECTED", [x, weights, bias], [y], options))
        x = y
    graph = Subgraph("main", [first], [x], operators)
    save_model(Model([graph], [Signature("serving_default", graph, {"x": first}, {"y": x})]), path)
    return path


def against_the_rival(args: argparse.Namespace, folder: Path) -> None:
    output = folder / OUTPUT

    def compare(work: str, model: Path, data: Path | None = None) -> Cost:
        recipe, modes = ("int8-static", CALIBRATIONS) if data else ("int8-dynamic", {"": ""})
        rivals = [rival_apply(args.rival, recipe, model, output, data, m) for m in modes.values()]
        ours, *others = compared([ptq_apply(recipe, model, output, data), *rivals], args.repeats)
        for how, theirs in zip(modes, others, strict=True):
            speed, memory = theirs.seconds / ours.seconds, ours.megabytes / theirs.megabytes
            figures = f"{ours} | {theirs} | {speed:.1f}x | {memory:.0%}"
            print(f"| `{recipe}`, {work}{how} | {figures} |", flush=True)
        return ours

    print("| Work | ptq | litert-quantizer | Speed | Memory |\n| --- | --- | --- | --- | --- |")
    if args.bundle:
        compare(f"{args.bundle.stem} as a bundle", args.bundle)
    if args.only == "bundle":
        return
    compare("60 layers of 2048x2048 (1 GB)", chain(folder / "m.tflite", 60, 2048))
    if args.language_model:
        compare(args.language_model.stem, args.language_model)
    short, long = (
        compare(f"a chain of {count:,} layers of 16x16", chain(folder / "m.tflite", count, 16))
        for count in (2_000, 20_000)
    )
    if args.classifier:
        compare(args.classifier.stem, args.classifier, args.images)
    print(f"\nTen times the layers take {long.seconds / short.seconds:.1f} times as long.")


def cost_of_the_check(args: argparse.Namespace, folder: Path) -> None:
    work = [("int8-dynamic", chain(folder / "1GB.tflite", 60, 2048), None)]
    work += [("int8-dynamic", args.bundle, None), ("int8-static", args.classifier, args.images)]
    print("| Work | With `--no-check` | Checked |\n| --- | --- | --- |")
    for recipe, model, data in (each for each in work if each[1]):
        output = folder / f"result{model.suffix}"
        commands = [ptq_apply(recipe, model, output, data, check=each) for each in (False, True)]
        unchecked, checked = compared(commands, args.repeats)
        print(f"| `{recipe}`, {model.stem} | {unchecked} | {checked} |", flush=True)


def accurate_language_model(bundle: Path, text: Path, folder: Path) -> None:
    """Gives CPU time in matrix products too, so that figures from different machines compare."""
    recipe, before = "int4-dynamic-accurate", _teraflops()
    cost = measured(ptq_apply(recipe, bundle, folder / "result.litertlm", text))
    work = cost.cpu_seconds * (before + _teraflops()) / 2
    opened = read_bundle(bundle)
    tensors = (tensor for section in opened.models for tensor in opened.model(section).tensors)
    largest = max(tensor.buffer.nbytes for tensor in tensors if tensor.buffer) / 1e6
    print(
        f"`{recipe}` on {bundle.stem}: {cost.seconds:.0f} s, and {cost.cpu_seconds:.0f} s of CPU "
        f"time, as for {work:.1f} TFLOP of float32 matrix products. Anonymous memory peaks at "
        f"{cost.anonymous_megabytes:.0f} MB; the largest matrix has {largest:.0f} MB."
    )


def _teraflops(size: int = 4096) -> float:
    """What numpy's float32 matrix product does in a second of CPU time."""
    matrix = np.random.default_rng(0).random((size, size), np.float32)
    product = partial(np.matmul, matrix, matrix.copy())
    seconds = np.median(timeit.repeat(product, timer=time.process_time, number=1, repeat=3))
    return 2 * size**3 / 1e12 / seconds


def start_up() -> None:
    ours, numpy = compared([[*PTQ, "--help"], [sys.executable, "-c", "import numpy"]], 11)
    ratio = ours.seconds / numpy.seconds
    print(f"`ptq --help` takes {ratio:.1f} times as long as importing numpy.")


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


def more_samples(folder: Path) -> None:
    """The greater set takes 336 MB, so any method that kept samples or activations would show."""
    model, rng = chain(folder / "m.tflite", 4, 256, batch=256), np.random.default_rng(0)
    sets = {folder / f"{count}.npy": count for count in (128, 1280)}
    for path, count in sets.items():
        # A few loud channels give `smooth` something to do.
        gains = np.where(np.arange(256) % 64, 1, 30).astype(np.float32)
        np.save(path, rng.standard_normal((count, 256, 256), np.float32) * gains)
    print("| Recipe | 128 samples | 1,280 samples | Ratio |\n| --- | --- | --- | --- |")
    for name, keys in METHODS.items():
        (recipe := folder / "recipe.yaml").write_text(keys)
        usual, tenfold = (
            measured(ptq_apply(recipe, model, folder / OUTPUT, path)).megabytes for path in sets
        )
        print(f"| {name} | {usual:.0f} MB | {tenfold:.0f} MB | {tenfold / usual:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rival", help=RIVAL_HELP)
    parser.add_argument("--language-model", type=Path)
    parser.add_argument("--bundle", type=Path, help="A float .litertlm file.")
    parser.add_argument("--text", type=Path, help="Calibration text for the bundle.")
    parser.add_argument("--classifier", type=Path)
    parser.add_argument("--images", type=Path, help="Calibration samples for the classifier.")
    parser.add_argument("--repeats", type=int, default=5)
    parts = ["rival", "bundle", "accurate", "check", "large", "samples"]
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    # As pip does for an installed package; a checkout may be set up to keep no bytecode.
    for package in (ptq, ptq_algorithms):
        compileall.compile_dir(package.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        if args.rival and args.only in (None, "rival", "bundle"):
            against_the_rival(args, Path(folder))
        if args.rival and args.only in (None, "rival"):
            start_up()
        if args.bundle and args.text and args.only in (None, "accurate"):
            accurate_language_model(args.bundle, args.text, Path(folder))
        if args.only in (None, "check"):
            cost_of_the_check(args, Path(folder))
        if args.only in (None, "large"):
            past_two_gigabytes(Path(folder))
        if args.only in (None, "samples"):
            more_samples(Path(folder))


if __name__ == "__main__":
    main()
