"""Runs under QEMU: `python guest.py FOLDER...`, each with model.tflite and inputs.npz.

Each folder gets outputs.npz. Tensors go by their position, and hold stored values. Before and after
a model's second call, counter.c prints its count.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

READING = -7777


def print_count():
    with suppress(OSError):
        os.close(READING)


def run(folder):
    interpreter = Interpreter(str(folder / "model.tflite"), num_threads=1)
    interpreter.allocate_tensors()
    inputs = list(np.load(folder / "inputs.npz").values())

    def feed():
        for details, values in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], values)

    feed()
    interpreter.invoke()  # The first call also packs weights.
    outputs = [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]
    np.savez(folder / "outputs.npz", *outputs)
    feed()
    print_count()
    interpreter.invoke()
    print_count()


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        run(Path(argument))
