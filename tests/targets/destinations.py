"""Runs a result on tflite-runtime 2.14, LiteRT's GPU accelerator or Qualcomm's emulator."""

import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ptq.export.onnx.conversion import to_onnx
from ptq.formats import read_model
from ptq.targets import Status, findings, load_target
from tests.builder import Net
from tests.judges import outputs, snr
from tests.shortcuts import extended, quantized

OLD_PYTHON, VULKAN = os.environ.get("PTQ_OLD_PYTHON"), os.environ.get("PTQ_VULKAN")
needs_old = pytest.mark.skipif(not OLD_PYTHON, reason="needs tflite-runtime; see `make test-old`")
needs_gpu = pytest.mark.skipif(not VULKAN, reason="needs software Vulkan; see `make test-gpu`")


def mixed_types(first, second, io, target):
    """A model of two layers with these activations, its samples, and the result for a target."""
    net = Net(count=4)
    model = net.bytes(y=net.dense(net.dense(net.input(1, 16))))
    rules = [
        {"select": {"index": index}, "activations": {"dtype": dtype}}
        for index, dtype in enumerate((first, second))
    ]
    recipe = extended("int8-static", *rules, io=io, target=target)
    return model, net.data, quantized(model, recipe, net.data)


def is_fast(content, target):
    return all(
        f.status is not Status.SLOW for f in findings(read_model(content), load_target(target))
    )


def agreement(content, data, theirs):
    """With LiteRT's CPU, in dB, for the worst output."""
    ours = outputs(content, data)
    return min(snr(want, theirs[name].reshape(want.shape)) for name, want in ours.items())


def run_on_old(contents, data):
    return [found for found, _ in _in_child(OLD_PYTHON, "old", contents, data, {})]


def run_on_gpu(contents, data):
    """For each model, the outputs, and whether the GPU took every operator."""
    folder = Path(VULKAN).resolve()
    driver = next(folder.glob("share/vulkan/icd.d/lvp_*"))
    variables = {"LD_LIBRARY_PATH": str(folder / "lib"), "VK_DRIVER_FILES": str(driver)}
    for found, log in _in_child(sys.executable, "gpu", contents, data, variables):
        # What XNNPACK takes counts as accelerated too, so the log has to tell the rest.
        yield found, "Accelerated: True" in log and "not supported by GPU" not in log


def run_on_qnn(content, data):
    """The outputs of the export, and whether the NPU took every node."""
    import onnx
    import onnxruntime

    model, options = read_model(content), onnxruntime.SessionOptions()
    options.add_provider_for_devices(*_qnn())
    with tempfile.TemporaryDirectory() as folder:
        compiled = Path(folder, "compiled.onnx")
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_embed_mode", "1")
        options.add_session_config_entry("ep.context_file_path", str(compiled))
        proto = to_onnx(model, load_target("qnn").onnx)
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, enable_fallback=False
        )
        nodes = onnx.load(compiled).graph.node if compiled.exists() else proto.graph.node
    [entry] = model.entries
    stored = entry.encoded(data)
    count = len(next(iter(stored.values())))
    feeds = ({name: np.array(each[i]) for name, each in stored.items()} for i in range(count))
    columns = zip(*(session.run(list(entry.outputs), feed) for feed in feeds), strict=True)
    found = {
        name: tensor.form.decode(np.stack(column))
        for (name, tensor), column in zip(entry.outputs.items(), columns, strict=True)
    }
    return found, all(node.op_type == "EPContext" for node in nodes)


@cache
def _qnn():
    """The emulator, as the NPU of a Snapdragon 8 Gen 3."""
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.disable_telemetry_events()
    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == qnn.EP_NAME]
    return devices[:1], {
        "backend_path": qnn.get_qnn_htp_path(),
        "offload_graph_io_quantization": "0",
        "soc_model": "57",
        "htp_arch": "75",
    }


def _in_child(python, runtime, contents, data, variables):
    """For each model, its outputs and the runtime's log."""
    entries = [read_model(content).entries[0] for content in contents]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in entries]
        for folder, content, entry in zip(folders, contents, entries, strict=True):
            (folder / "model.tflite").write_bytes(content)
            np.savez(folder / "inputs.npz", **entry.encoded(data))
        command = [python, Path(__file__).with_name("child.py"), runtime, *folders]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        logs = done.stderr.split("Next model")[1:]
        for folder, entry, log in zip(folders, entries, logs, strict=True):
            stored = dict(np.load(folder / "outputs.npz"))
            yield {name: y.form.decode(stored[name]) for name, y in entry.outputs.items()}, log
