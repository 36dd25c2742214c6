"""Runs exports on the real ONNX runtimes, from real values to real values."""

import cv2
import numpy as np
import onnxruntime

from ptq.export.onnx.conversion import to_onnx
from ptq.formats import read_model


def exported(model):
    return to_onnx(read_model(model))


def on_onnxruntime(proto):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return lambda feed: session.run(None, feed)


def on_opencv(proto):
    net = cv2.dnn.readNetFromONNX(np.frombuffer(proto.SerializeToString(), np.uint8))

    def run(feed):
        for name, values in feed.items():
            net.setInput(values, name)
        return [values.copy() for values in net.forward([y.name for y in proto.graph.output])]

    return run


def onnx_outputs(model, data, runtime=on_onnxruntime):
    """What `tests.judges.outputs` gives, from the model's export."""
    proto, (entry,) = exported(model), read_model(model).entries
    run = runtime(proto)
    rows = [
        run({name: x.form.encode(np.asarray(data[name][i])) for name, x in entry.inputs.items()})
        for i in range(len(next(iter(data.values()))))
    ]
    return {
        y.name: entry.outputs[y.name].form.decode(np.stack(values)).astype(np.float64)
        for y, values in zip(proto.graph.output, zip(*rows, strict=True), strict=True)
    }


def kinds(proto):
    return [node.op_type for node in proto.graph.node]
