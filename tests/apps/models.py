"""Detectors, and TFLITE_METADATA written with the flatbuffers library."""

import io
import zipfile

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers

from ptq.formats import model_bytes
from ptq.graph import Options
from ptq.graph.buffers import Stored
from tests.builder import Net

SIDE = 6
"""Of the grid of anchors."""


def metadata(mean, std, sample_rate=0):
    """For one input, which is an image unless it has a rate, and one output with labels."""
    builder = flatbuffers.Builder()

    def table(*fields):
        builder.StartObject(len(fields))
        for slot, value in enumerate(fields):
            if isinstance(value, bytes):
                builder.PrependUint8Slot(slot, value[0], 0)
            elif value:
                builder.PrependUOffsetTRelativeSlot(slot, value, 0)
        return builder.EndObject()

    def floats(values):
        return builder.CreateNumpyVector(np.array(values, np.float32, ndmin=1))

    def one(item):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    text, high = builder.CreateString, floats(1)
    units = one(table(b"\1", table(floats(mean), floats(std))))
    content = table(b"\2", table(b"\1"))
    if sample_rate:
        builder.StartObject(1)
        builder.PrependUint32Slot(0, sample_rate, 0)
        content = table(b"\4", builder.EndObject())
    image = table(text("image"), 0, 0, content, units, table(high, floats(-1)))
    labels = one(table(text("labels.txt"), 0, b"\2"))
    output = table(text("y"), 0, 0, 0, 0, table(high, floats(0)), labels)
    subgraph = table(0, 0, one(image), one(output))
    builder.Finish(table(text("A model"), 0, 0, one(subgraph), text("An author")), b"M001")
    return bytes(builder.Output())


def described(model, content):
    """The model's file, with that metadata and an attached file."""
    model.metadata = [("TFLITE_METADATA", Stored(content))]
    file = io.BytesIO(model_bytes(model))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    return file.getvalue()


def heads(classes, count=16):
    """A net, and for each anchor four offsets and the scores of the classes."""
    net = Net(count=count)
    x = net.conv(net.input(1, SIDE, SIDE, 3), 16, activation="RELU")
    offsets = net.reshape(net.conv(x, 4, size=1), 1, SIDE**2, 4)
    logits = net.reshape(net.conv(x, classes, size=1), 1, SIDE**2, classes)
    return net, offsets, net.op("LOGISTIC", [logits])


def centres():
    return (np.indices((SIDE, SIDE)).reshape(2, -1).T + 0.5) / SIDE


def ssd(count=16, **settings):
    """A net that ends in TFLite_Detection_PostProcess, and its outputs."""
    net, offsets, scores = heads(91, count)
    anchors = net.const(np.hstack([centres(), np.full((SIDE**2, 2), 0.3)]))
    outputs = net.op_n("CUSTOM", [offsets, scores, anchors], [(1, 10, 4), (1, 10), (1, 10), (1,)])
    options = {
        "max_detections": 10,
        "max_classes_per_detection": 1,
        "num_classes": 90,
        "nms_score_threshold": 0.3,
        "nms_iou_threshold": 0.5,
        **{"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0},
    }
    op = net.operators[-1]
    op.custom_code = "TFLite_Detection_PostProcess"
    op.opaque = {"custom_options": bytes(flexbuffers.Dumps(options | settings))}
    return net, dict(zip(("boxes", "classes", "scores", "count"), outputs, strict=True))


def selecting(kind, count=16):
    """A net whose one output has a box, a score and an anchor's number for each detection."""
    net, offsets, scores = heads(1, count)
    corners = net.const(np.hstack([centres() - 0.15, centres() + 0.15]))
    offsets = net.binary("MUL", net.reshape(offsets, SIDE**2, 4), net.const([0.02]))
    boxes, scores = net.binary("ADD", offsets, corners), net.reshape(scores, SIDE**2)
    if kind == "TOPK_V2":
        best, places = net.op_n(kind, [scores, net.ints(10)], [(10,), (10,)])
        places.form = net.ints(0).form
    else:
        inputs = [boxes, scores, net.ints(10), net.const(0.5), net.const(0.3), net.const(0)]
        places, best, found = net.op_n(kind, inputs, [(10,), (10,), ()], dtype="int32")
        best.form = scores.form
    parts = [
        net.op("GATHER", [boxes, places], (10, 4), Options("GatherOptions")),
        net.reshape(best, 10, 1),
        net.reshape(net.op("CAST", [places]), 10, 1),
    ]
    rows = net.op("CONCATENATION", parts, (10, 6), Options("ConcatenationOptions", axis=1))
    return net, {"rows": rows} | ({} if kind == "TOPK_V2" else {"count": found})
