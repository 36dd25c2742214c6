"""Runs results in MediaPipe Tasks and in LiteRT.js."""

import json
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ptq.formats import read_model
from ptq.graph import DType, Options
from tests.builder import Net

MEDIAPIPE, LITERT_JS = os.environ.get("PTQ_MEDIAPIPE_PYTHON"), os.environ.get("PTQ_LITERT_JS")
needs_mediapipe = pytest.mark.skipif(
    not MEDIAPIPE, reason="needs MediaPipe; see `make test-mediapipe`"
)
needs_litert_js = pytest.mark.skipif(
    not LITERT_JS, reason="needs LiteRT.js; see `make test-litert-js`"
)
_WIDTH = 64


def run_task(task, contents, images):
    """For each model and its images, the answers of a vision task."""
    with _folders(contents) as folders:
        for folder, pixels in zip(folders, images, strict=True):
            np.save(folder / "images.npy", pixels)
        _call(MEDIAPIPE, Path(__file__).with_name("tasks.py"), task, *folders)
        return [np.load(folder / "answers.npy") for folder in folders]


def run_on_mediapipe(contents, data):
    """The real outputs of any models, each of which runs inside an image embedder."""
    pairs = [_as_embedder(content, data) for content in contents]
    embedders, images = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    for content, joined in zip(contents, run_task("ImageEmbedder", embedders, images), strict=True):
        outputs = read_model(content).entries[0].outputs
        ends = np.cumsum([tensor.size for tensor in outputs.values()])
        yield dict(zip(outputs, np.split(joined, ends[:-1], axis=1), strict=True))


def _as_embedder(content, data):
    """A model that reads its inputs' bytes from an image and joins its outputs, and the images."""
    model, net = read_model(content), Net()
    entry = model.entries[0]
    stored = [each.reshape(len(each), -1).view(np.uint8) for each in entry.encoded(data).values()]
    rows = np.hstack(stored)
    rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % (3 * _WIDTH))])
    images = rows.reshape(len(rows), -1, _WIDTH, 3)

    def moved(kind, x, *operands, shape):
        return net.op(kind, [x, *map(net.ints, operands)], shape, dtype=x.dtype)

    image, start = net.input(samples=images[:, None], name="image"), 0
    flat = moved("RESHAPE", image, [-1], shape=[image.size])
    for tensor, part in zip(entry.inputs.values(), stored, strict=True):
        count, width = part.shape[1], tensor.dtype.numpy.itemsize
        shape = (*tensor.shape, width) if width > 1 else tensor.shape
        own = moved("SLICE", flat, [start], [count], shape=[count])
        own = moved("RESHAPE", own, shape, shape=shape)
        net.op("CAST" if tensor.dtype is DType.BOOL else "BITCAST", [own])
        net.operators[-1].outputs = [tensor]
        start += count
    net.operators += entry.subgraph.operators
    parts = [
        net.reshape(net.op("DEQUANTIZE" if y.form.is_quantized else "CAST", [y]), 1, y.size)
        for y in entry.outputs.values()
    ]
    shape = 1, sum(part.size for part in parts)
    joined = net.op("CONCATENATION", parts, shape, Options("ConcatenationOptions", axis=1))
    return net.bytes(y=joined), images


def run_on_litert_js(contents, data):
    """The real outputs of each model, on the WebAssembly back end."""
    entries = [read_model(content).entries[0] for content in contents]
    with _folders(contents) as folders:
        for folder, entry in zip(folders, entries, strict=True):
            stored = entry.encoded(data)
            columns = (each.reshape(len(each), -1).tolist() for each in stored.values())
            samples = [dict(zip(stored, row, strict=True)) for row in zip(*columns, strict=True)]
            (folder / "inputs.json").write_text(json.dumps(samples))
        _call(*_node(), Path(__file__).with_name("browser.mjs"), LITERT_JS, *folders)
        found = [json.loads((folder / "outputs.json").read_text()) for folder in folders]
    for entry, rows in zip(entries, found, strict=True):
        yield {
            name: y.form.decode(np.array([row[name] for row in rows], y.dtype.numpy))
            for name, y in entry.outputs.items()
        }


@cache
def _node():
    """The command for Node with relaxed SIMD, which browsers have and Node 20 only on request."""
    options = subprocess.run(["node", "--v8-options"], capture_output=True, text=True).stdout
    return ["node", *re.findall(r"--experimental-wasm-relaxed-simd\b", options)[:1]]


@contextmanager
def _folders(contents):
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in contents]
        for folder, content in zip(folders, contents, strict=True):
            (folder / "model.tflite").write_bytes(content)
        yield folders


def _call(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
