"""Accuracy, size and cost of recipes, beside litert-quantizer at its best settings.

python benchmarks/accuracy.py FOLDER NAME:RECIPE[,RECIPE]... [--rival PYTHON [--only-rival]]

FOLDER holds NAME.tflite, NAME.calib.npz, NAME.eval.npz and, if there are any, NAME.labels.npy.
"""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from processes import OUTPUT, RIVAL_HELP, measured, ptq_apply
from rival_search import best_settings
from scipy.special import log_softmax

from ptq.data import load_samples
from ptq.formats import read_model, save_model
from ptq.runtime.backends import open_backend, run_real
from ptq.runtime.probes import exposed
from ptq.text import byte_size

SMALL_BYTES = 10e6


def first_outputs(path: Path, data: Path) -> Iterator[np.ndarray]:
    model = read_model(path)
    backend = open_backend("litert", model, threads=1)
    for sample in load_samples(data, model):
        yield next(iter(run_real(backend, sample.entry, sample.inputs).values()))[0]


def snr(want: np.ndarray, got: np.ndarray) -> float:
    return 10 * np.log10(np.square(want).sum() / np.square(want - got).sum())


def divergence(want: np.ndarray, got: np.ndarray) -> float:
    p, q = log_softmax(want, -1), log_softmax(got, -1)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def _holds_only_tokens(data: Path) -> bool:
    return all(values.dtype.kind == "i" for values in np.load(data).values())


class Judge:
    """Compares files with one float model."""

    def __init__(self, folder: Path, name: str) -> None:
        self._data, self._labels = folder / f"{name}.eval.npz", folder / f"{name}.labels.npy"
        self._expected = list(first_outputs(folder / f"{name}.tflite", self._data))
        self._is_language_model = self._expected[0].ndim == 2 and _holds_only_tokens(self._data)
        self._is_small = (folder / f"{name}.tflite").stat().st_size < SMALL_BYTES
        self._seen: dict[bytes, list[np.ndarray]] = {}

    def _pairs(self, path: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        found = first_outputs(path, self._data)
        if self._is_small:
            if (content := path.read_bytes()) not in self._seen:
                self._seen[content] = list(found)
            found = iter(self._seen[content])
        return zip(self._expected, found, strict=True)

    def merit(self, path: Path) -> float:
        """In dB, on all samples, or on the first eighth for a large model."""
        pairs = islice(self._pairs(path), None if self._is_small else len(self._expected) // 8 or 1)
        if self._is_language_model:
            return -10 * np.log10(np.mean([divergence(*pair) for pair in pairs]))
        return snr(*map(np.stack, zip(*pairs, strict=True)))

    def quality(self, path: Path) -> str:
        if self._is_language_model:  # Its labels are its own next tokens.
            windows, divergences, surprise = next(iter(np.load(self._data).values())), [], []
            for tokens, (want, got) in zip(windows, self._pairs(path), strict=True):
                divergences.append(divergence(want, got))
                chances = log_softmax(got[:-1], -1)
                surprise.append(-np.take_along_axis(chances, tokens[1:, None], 1).mean())
            text = f"KL {np.mean(divergences):.3f}, perplexity {np.exp(np.mean(surprise)):,.1f}"
        else:
            want, got = map(np.stack, zip(*self._pairs(path), strict=True))
            text = f"{snr(want, got):.1f} dB"
            if self._labels.exists():
                labels = np.load(self._labels)  # Negative where a token is padding.
                text += f", {100 * np.mean((got.argmax(-1) == labels)[labels >= 0]):.1f}%"
        return f"{text}, {byte_size(path.stat().st_size)}"


def rows(args: argparse.Namespace, name: str, recipes: list[str], scratch: Path) -> Iterator[str]:
    model, data = args.folder / f"{name}.tflite", args.folder / f"{name}.calib.npz"
    judge, output, signed = Judge(args.folder, name), scratch / OUTPUT, scratch / "signed.tflite"
    if args.rival:  # It calibrates only models that have a signature.
        save_model(exposed(read_model(model), {}), signed)
    for recipe in recipes:
        ours = cost = theirs = ""
        if not args.only_rival:
            needs_data = any(word in recipe for word in ("static", "16x8", "accurate"))
            cost = str(measured(ptq_apply(recipe, model, output, data if needs_data else None)))
            ours = judge.quality(output)
        # One search serves a plain and an accurate recipe of ours.
        if args.rival and recipe != "fp16" and not recipe.endswith("-accurate"):
            best = best_settings(args.rival, recipe, signed, data, output, judge.merit)
            theirs = f"{judge.quality(output)} ({best})" if best else "fails"
        yield f"| {name} | `{recipe}` | {ours} | {cost} | {theirs} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", metavar="NAME:RECIPES")
    parser.add_argument("--rival", help=f"{RIVAL_HELP} Without it, only ptq runs.")
    parser.add_argument("--only-rival", action="store_true", help="Leave ptq's columns empty.")
    args = parser.parse_args()
    if args.only_rival and not args.rival:
        parser.error("--only-rival needs --rival")
    print("| Model | Recipe | ptq | Its cost | litert-quantizer |\n| --- | --- | --- | --- | --- |")
    for name, recipes in (case.split(":") for case in args.cases):
        with tempfile.TemporaryDirectory() as scratch:
            for row in rows(args, name, recipes.split(","), Path(scratch)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
