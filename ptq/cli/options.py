"""Arguments and options that several commands take."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]

FILE = click.Path(path_type=Path)

recipe = click.argument("recipe")
model = click.argument("model", type=FILE)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
target = click.option(
    "--target", metavar="NAME|FILE", help="Where the model must run, such as tflite-micro."
)
io = click.option(
    "--io",
    type=click.Choice(["float32", "int8", "uint8", "int16"]),
    help="The type of the model's inputs and outputs.",
)
shape = click.option(
    "--shape",
    multiple=True,
    metavar="INPUT=1,49,10,1",
    callback=lambda _context, _option, texts: dict(map(_named_shape, texts)) or None,
    help="Fix the free sizes of an input.",
)
tokenizer = click.option(
    "--tokenizer",
    type=FILE,
    help="A tokenizer.json or a SentencePiece model, with which a .tflite takes text.",
)
strict = click.option(
    "--strict",
    is_flag=True,
    default=None,
    help="Fail if an operator cannot have what its rule asks.",
)
jobs = click.option(
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="Calibrate in N processes. [default: as many as pay off]",
)
backend = click.option(
    "--backend",
    metavar="NAME",
    help="litert, litert-ref, tflite-micro, numpy or numpy-micro. "
    "[default: litert, unless only TFLite Micro has the model's kernels]",
)
state = click.option(
    "--state",
    multiple=True,
    metavar="INPUT=OUTPUT",
    callback=lambda _context, _option, pairs: dict(pair.partition("=")[::2] for pair in pairs),
    help="Hand this output back to that input from sample to sample, starting with zeros.",
)
labels = click.option(
    "--labels",
    type=FILE,
    help="An .npy, .txt or .csv with the class of each sample or token.  [default: the data's own]",
)
trust_data = click.option(
    "--trust-data",
    is_flag=True,
    help="The samples are what the model will see, however odd they look.",
)
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Calibrate on this Dask cluster.")


def output(text: str, *, required: bool = False) -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=FILE, required=required, help=text)


def min_snr(text: str) -> Callable[[Command], Command]:
    return click.option("--min-snr", type=float, metavar="DB", help=text)


def data(*, required: bool) -> Callable[[Command], Command]:
    """`--data`, with the settings of images and sound. The command gets one argument, `data`."""

    def decorate(command: Command) -> Command:
        @click.option(
            "--data",
            required=required,
            metavar="DATA",
            help="Samples: an .npz, .npy, .csv or .jsonl; a folder of those, of images or of "
            "WAV files; or FILE.py:FUNCTION. For a bundle, or with --tokenizer, text.",
        )
        @click.option("--mean", type=_numbers, metavar="M[,M,M]", help=_MEAN_HELP)
        @click.option("--std", type=_numbers, metavar="S[,S,S]", help="See --mean.")
        @click.option(
            "--resize",
            type=click.Choice(["stretch", "crop", "letterbox"]),
            help="How images get the input's size.  [default: stretch]",
        )
        @click.option("--fill", type=int, metavar="0..255", help="The grey of letterbox bars.")
        @click.option("--bgr", is_flag=True, default=None, help="The model takes blue first.")
        @click.option(
            "--sample-rate",
            type=int,
            metavar="HZ",
            help="The rate of the sound that the model takes.  [default: from its metadata]",
        )
        @wraps(command)
        def with_data(data: Any, sample_rate: int | None, **others: Any) -> None:
            flags = {key: others.pop(key) for key in ("mean", "std", "resize", "fill", "bgr")}
            if given := {key: value for key, value in flags.items() if value is not None}:
                if data is None:
                    raise click.UsageError(f"--{next(iter(given))} goes with --data FOLDER")
                from ptq.data import ImageFolder

                data = ImageFolder(data, **given)
            if sample_rate is not None:
                if data is None or given:
                    raise click.UsageError("--sample-rate goes with --data that holds recordings")
                from ptq.data import SoundFolder

                data = SoundFolder(data, sample_rate)
            command(data=data, **others)

        return with_data

    return decorate


_MEAN_HELP = (
    "For a folder of images: the model gets (pixel - mean) / std, with pixels 0 to 255.  "
    "[default: from the model's metadata]"
)


def _named_shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    try:
        return name, [int(size) for size in re.split("[,xX]", sizes.strip("[]() "))]
    except ValueError:
        raise click.BadParameter(f"{text!r} should read like input=1,49,10,1") from None


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))
