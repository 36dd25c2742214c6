"""Hands a model to a real toolchain. Each of these raises if the toolchain refuses it."""

import io
import re
import runpy
import tempfile
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from ptq.formats import read_model

NPUS = {"ethos-u55": "ethos-u55-128", "ethos-u85": "ethos-u85-256"}


def needs(module, package):
    return pytest.mark.skipif(find_spec(module) is None, reason=f"needs {package}")


def _outputs(content, data, call):
    """Real values by output name, from a function of the stored inputs in the graph's order."""
    [entry] = read_model(content).entries
    names, graph = {tensor: name for name, tensor in entry.inputs.items()}, entry.subgraph
    found = []
    for i in range(len(next(iter(data.values())))):
        feed = [t.form.encode(np.array(data[names[t]][i])).reshape(t.shape) for t in graph.inputs]
        found.append(dict(zip(graph.outputs, call(feed, len(graph.outputs)), strict=True)))
    return {
        name: np.stack([tensor.form.decode(results[tensor]) for results in found])
        for name, tensor in entry.outputs.items()
    }


def run_on_micro(content, data):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_bytes(content, arena_size=1 << 22)

    def call(feed, count):
        for position, values in enumerate(feed):
            interpreter.set_input(values, position)
        interpreter.invoke()
        return [interpreter.get_output(position).copy() for position in range(count)]

    return _outputs(content, data, call)


def run_on_tvm(content, data):
    import tflite
    import tvm
    from tvm.relax.frontend.tflite import from_tflite

    module = from_tflite(tflite.Model.GetRootAsModel(content, 0))
    main = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]

    def call(feed, count):
        result = main(*map(tvm.runtime.tensor, feed))
        return [each.numpy() for each in (result if count > 1 else [result])]

    return _outputs(content, data, call)


def left_on_cpu_by_vela(content, target="ethos-u55"):
    """The number of operators that Vela does not place on the NPU, and all that it printed."""
    from ethosu.vela.vela import main

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        (path := Path(folder, "model.tflite")).write_bytes(content)
        main([str(path), "--accelerator-config", NPUS[target], "--output-dir", folder])
    return int(re.search(r"CPU operators = (\d+)", printed.getvalue())[1]), printed.getvalue()


def converted_to_nnef(content):
    """The graph, as NNEF's own parser reads it back."""
    import nnef

    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "model.tflite"), Path(folder, "model.nnef")
        source.write_bytes(content)
        formats = ["--input-format", "tflite", "--output-format", "nnef"]
        paths = ["--input-model", str(source), "--output-model", str(result)]
        with patch("sys.argv", ["convert", *formats, *paths]), pytest.raises(SystemExit) as end:
            runpy.run_module("nnef_tools.convert", run_name="__main__")
        assert end.value.code == 0
        return nnef.load_graph(str(result))
