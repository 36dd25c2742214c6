"""Models that have only inputs, which is all that data is checked against."""

import numpy as np

from ptq.data import load_samples
from ptq.graph import FLOAT, DType, Form, Model, Signature, Subgraph, Tensor


def tensor(*shape, form=FLOAT, name=""):
    """An input; -1 is a dynamic dimension, and `form` may be the name of a type."""
    form = Form(DType(form)) if isinstance(form, str) else form
    return Tensor(name, tuple(map(abs, shape)), form, None, shape if -1 in shape else None)


def with_signatures(**inputs_by_key):
    signatures = [
        Signature(key, Subgraph(key, list(inputs.values()), [], []), inputs, {})
        for key, inputs in inputs_by_key.items()
    ]
    return Model([signature.subgraph for signature in signatures], signatures)


def taking(**inputs):
    return with_signatures(serve=inputs)


def loaded(data, model):
    """The inputs of each sample."""
    return [sample.inputs for sample in load_samples(data, model)]


def classifying(classes, **inputs):
    model = taking(**inputs)
    model.signatures[0].outputs["scores"] = tensor(1, classes)
    return model


def stack(samples, name="x"):
    """The values of one input, with the samples in place of the batch axis."""
    return np.concatenate([sample.inputs[name] for sample in samples])
