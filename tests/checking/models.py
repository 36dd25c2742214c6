"""Small models with each kind of output. Most can be built sound, or so that int8 ruins them."""

import re

import numpy as np
import pytest

from ptq import CheckError, Quantizer
from ptq.graph import Options
from tests.builder import Net


def applied(model, recipe, data=None, **settings):
    """The result, after its check."""
    return Quantizer(model).quantize(recipe, data, **settings)


def untouched(model, recipe, data=None, **settings):
    """A result that the check has judged, and found nothing in."""
    result = applied(model, recipe, data, **settings)
    assert result.report.error and not result.report.repairs, result.report
    assert not [text for text in result.report.warnings if "the output" in text]
    return result


def refusal(model, recipe, data=None, **settings):
    with pytest.raises(CheckError, match="nothing was written") as caught:
        applied(model, recipe, data, **settings)
    return str(caught.value)


def advice(message):
    """The options, and their values, with which a refusal says that the result is accepted."""
    return re.search(r"to accept it, give (--.*)", message)[1].split()


def squeezed(net, x, loud):
    """Computes nothing, by way of a tensor in which two features are `loud` times the others."""
    sizes = np.float32([loud] * 2 + [1] * (x.shape[-1] - 2))
    return net.binary("MUL", net.binary("MUL", x, net.const(sizes)), net.const(1 / sizes))


def bottleneck(loud=1000):
    """Its operators 1 and 2 do the harm."""
    net = Net()
    return net.bytes(y=net.dense(squeezed(net, net.dense(net.input(4, 32)), loud))), net.data


def regression(offset):
    net = Net(count=64)
    hidden = net.dense(net.input(1, 16), 32, "RELU")
    return net.bytes(y=net.dense(hidden, 1, bias=net.const([offset]))), net.data


def classifier(classes=6, loud=1, count=64):
    net = Net(count=count)
    hidden = squeezed(net, net.dense(net.input(1, 24)), loud)
    logits = net.dense(hidden, weights=net.const(net.normal(classes, 32) / 2), bias=False)
    scores = net.softmax(logits) if classes > 1 else net.op("LOGISTIC", [logits])
    return net.bytes(y=scores), net.data


def detector(background):
    """Logits for 128 anchors, most of which lie at `background`, beside their boxes."""
    net = Net()
    x = net.input(1, 128, 16)
    priors = np.where(np.arange(128) % 16, background, -1).reshape(1, 128, 1)
    scores = net.binary("ADD", net.dense(x, 1), net.const(priors))
    return net.bytes(boxes=net.dense(x, 4), scores=scores), net.data


def embedder(change):
    """Its samples are noise, after a `change`."""
    net = Net()
    x = net.input(samples=np.float32(change(net.normal(64, 1, 32))))
    vector = net.dense(x, 32, bias=False)
    return net.bytes(
        y=net.op("L2_NORMALIZATION", [vector], None, Options("L2NormOptions"))
    ), net.data


def filtered(loud=1):
    """Lists those of 64 points whose score is positive."""
    net = Net()
    x = squeezed(net, net.input(64, 8), loud)
    score = net.reshape(net.dense(x, 1), 64)
    is_prequantized = net.op("GREATER", [score, net.const(0)], dtype="bool")
    places = net.op("WHERE", [is_prequantized], (1, 1), dtype="int64")
    rows = net.op("GATHER", [net.dense(x, 8), places], (1, 1, 8), Options("GatherOptions"))
    places.shape_signature, rows.shape_signature = (-1, 1), (-1, 1, 8)
    return net.bytes(rows=rows), net.data
