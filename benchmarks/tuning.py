"""How near `ptq tune` comes to its goals on unseen samples, and how long it takes.

python benchmarks/tuning.py MODEL CALIBRATION EVALUATION [--goals size less more] [--labels L.npy]

The goals are a size halfway between int4-static and int8-static-accurate, and 3 dB less and more
than the latter gives. With labels, and an .npz for EVALUATION, it also tunes for a drop of 1 point
on its even samples, and scores the odd ones.

python benchmarks/tuning.py MODEL.litertlm CALIBRATION.txt EVALUATION.txt --sizes 92MB --kl 0.03

For a language model, this gives the curve of KL over size: int4-dynamic-accurate, and a row for
each goal.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from processes import PTQ, measured, ptq_apply

from ptq.validation.validate import validate

GOALS = ["size", "less", "more"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "calibration", "evaluation"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--goals", nargs="*", choices=GOALS, default=GOALS)
    parser.add_argument("--labels", type=Path, help="Those of the evaluation samples.")
    parser.add_argument("--sizes", nargs="*", default=[], help="A language model's --max-size.")
    parser.add_argument("--kl", nargs="*", default=[], help="A language model's --max-kl.")
    args = parser.parse_args()
    (on_text if args.model.suffix == ".litertlm" else on_samples)(args)


def on_text(args: argparse.Namespace) -> None:
    print("| Recipe or goal | MB | KL | Perplexity | Cost |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        output, recipe = Path(scratch) / "out.litertlm", "int4-dynamic-accurate"
        tune = [*PTQ, "tune", args.model, "--data", args.calibration, "-o", output]
        goals = [*(f"--max-size {n}" for n in args.sizes), *(f"--max-kl {n}" for n in args.kl)]
        commands = {recipe: ptq_apply(recipe, args.model, output, args.calibration, check=True)}
        for title, command in (commands | {goal: tune + goal.split() for goal in goals}).items():
            cost, found = measured(command), validate(args.model, output, args.evaluation)
            figures = f"{found.quantized_bytes / 1e6:.1f} | {found.kl:.3f} | {found.perplexity:.2f}"
            print(f"| `{title}` | {figures} | {cost} |", flush=True)


def on_samples(args: argparse.Namespace) -> None:
    print("| Recipe or goal | Bytes | SNR | Drop | Cost |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "out.tflite"

        def row(title, command, data=args.evaluation, labels=args.labels):
            cost = measured(command)
            found = validate(args.model, output, data, labels=labels)
            top1 = found.accuracy
            drop = f"{top1.original - top1.quantized:.1f}" if top1 else ""
            figures = f"{found.quantized_bytes:,} | {found.snr_db:.1f} dB | {drop} | {cost}"
            print(f"| `{title}` | {figures} |", flush=True)
            return found

        def tune(data, *flags):
            return [*PTQ, "tune", args.model, "--data", data, "-o", output, *flags]

        narrow, wide = (
            row(recipe, ptq_apply(recipe, args.model, output, args.calibration))
            for recipe in ("int4-static", "int8-static-accurate")
        )
        goals = {
            "size": f"--max-size {(narrow.quantized_bytes + wide.quantized_bytes) // 2}",
            "less": f"--min-snr {wide.snr_db - 3:.1f}",
            "more": f"--min-snr {wide.snr_db + 3:.1f}",
        }
        for goal in args.goals:
            row(goals[goal], tune(args.calibration, *goals[goal].split()))
        if args.labels:
            arrays, labels = dict(np.load(args.evaluation)), np.load(args.labels)
            even, odd = ({key: v[start::2] for key, v in arrays.items()} for start in (0, 1))
            np.savez(data := Path(scratch) / "even.npz", **even)
            np.save(classes := Path(scratch) / "even.npy", labels[::2])
            row("--max-drop 1", tune(data, "--max-drop", 1, "--labels", classes), odd, labels[1::2])


if __name__ == "__main__":
    main()
