"""Runs models on LiteRT for 64-bit Arm, under QEMU, and counts their instructions."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptq.formats import read_model

FOLDER = os.environ.get("PTQ_ARM")
"""Where `make test-arm` has put the emulator."""
CPUS = ("cortex-a53", "cortex-a76", "neoverse-n2")
"""With plain NEON; with the dot product too; and with int8 matrix instructions as well."""


class Run(NamedTuple):
    instructions: int
    """Of one call, on one thread."""
    outputs: dict
    """Their real values, by name."""


def run_on(cpu, calls):
    """A run for each pair of a model's bytes and a sample, with real values by input name."""
    home = Path(FOLDER).resolve()
    entries = [read_model(content).entries[0] for content, _ in calls]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(len(calls))]
        for folder, entry, (content, sample) in zip(folders, entries, calls, strict=True):
            folder.mkdir()
            (folder / "model.tflite").write_bytes(content)
            stored = {entry.inputs[name]: values for name, values in entry.encoded(sample).items()}
            np.savez(folder / "inputs.npz", *map(stored.get, entry.subgraph.inputs))
        command = [home / "root/bin/emulated", Path(__file__).with_name("guest.py"), *folders]
        variables = os.environ | {"ARM_CPU": cpu, "QEMU_PLUGIN": str(home / "counter.so")}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        counts = np.array(done.stdout.split(), np.int64).reshape(-1, 2)
        return [
            Run(int(after - before), _outputs(folder, entry))
            for folder, entry, (before, after) in zip(folders, entries, counts, strict=True)
        ]


def _outputs(folder, entry):
    with np.load(folder / "outputs.npz") as file:
        stored = dict(zip(entry.subgraph.outputs, file.values(), strict=True))
    return {name: tensor.form.decode(stored[tensor]) for name, tensor in entry.outputs.items()}
