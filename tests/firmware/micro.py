"""Asks TFLite Micro's own interpreter."""

import faulthandler
import multiprocessing
import os

import numpy as np

from tests.targets.toolchains import needs

needs_micro = needs("tflite_micro", "ptq[tflite-micro]")


def _interpreter(content, arena):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    return Interpreter.from_bytes(content, arena_size=arena)


def runs_in(content, arena):
    """In a child, since too small an arena can crash the interpreter."""
    import tflite_micro.python.tflite_micro.runtime  # noqa: F401

    def attempt():
        faulthandler.disable()
        try:
            _interpreter(content, arena).invoke()
            os._exit(0)
        finally:
            os._exit(1)

    child = multiprocessing.get_context("fork").Process(target=attempt)
    child.start()
    child.join()
    return child.exitcode == 0


def stored_outputs(content, arena=1 << 20, outputs=1):
    """For three calls on seeded noise, of a model with one input."""
    interpreter, rng, found = _interpreter(content, arena), np.random.default_rng(0), []
    details = interpreter.get_input_details(0)
    for _ in range(3):
        interpreter.set_input(rng.integers(-99, 99, details["shape"]).astype(details["dtype"]), 0)
        interpreter.invoke()
        found += [interpreter.get_output(n).tolist() for n in range(outputs)]
    return found
