"""Runs models in a process of their own: `python child.py old|gpu FOLDER...`.

Each folder holds model.tflite and inputs.npz, and gets outputs.npz, all in stored values. The old
runtime's environment has nothing but numpy.
"""

import sys
from pathlib import Path

import numpy as np


def old(path):
    from tflite_runtime.interpreter import Interpreter

    runner = Interpreter(path).get_signature_runner()
    return lambda feed: runner(**feed)


def gpu(path):
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.interpreter import Interpreter

    model = CompiledModel.from_file(path, HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    names = model.get_signature_by_index(0)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    details = Interpreter(path).get_signature_runner().get_output_details()
    print(f"Accelerated: {model.is_fully_accelerated()}", file=sys.stderr)

    def call(feed):
        for name, buffer in zip(names["inputs"], inputs, strict=True):
            buffer.write(feed[name])
        model.run_by_index(0, inputs, outputs)
        return {
            name: buffer.read(int(details[name]["shape"].prod()), details[name]["dtype"])
            for name, buffer in zip(names["outputs"], outputs, strict=True)
        }

    return call


def run(runtime, folder):
    call = {"old": old, "gpu": gpu}[runtime](str(folder / "model.tflite"))
    data = dict(np.load(folder / "inputs.npz"))
    count = len(next(iter(data.values())))
    rows = [call({name: np.array(each[i]) for name, each in data.items()}) for i in range(count)]
    np.savez(folder / "outputs.npz", **{name: [row[name] for row in rows] for name in rows[0]})


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        print("Next model", file=sys.stderr, flush=True)
        run(sys.argv[1], Path(argument))
