"""Moves an image's normalization from the metadata into the model, which then takes raw pixels.

This is no pass: it changes what the input means, so it comes after all that reads the samples.
"""

from __future__ import annotations

import numpy as np

from ptq.analysis.pairs import conversion
from ptq.analysis.prequantized import signed
from ptq.formats.metadata import PixelNormalization, descriptions, restate
from ptq.graph import FLOAT, DType, Form, Model, Operator, Options, Tensor
from ptq.ops.versions import select_kernel
from ptq.targets.interface import image_input

_PIXELS = Form.per_tensor(DType.UINT8, 1)


def fold_normalization(before: Model, result: Model) -> None:
    """Puts a 1x1 convolution behind the result's image input, unless an app can feed that as it is.

    The first layer cannot take the work over, since the zeros that it pads with would change.
    """
    image, was = image_input(result), before.subgraphs[0].inputs
    said = descriptions(result).get(image) if image and was[0].is_float else None
    if image is None or said is None or (normalization := said.normalization) is None:
        return
    if normalization.is_uniform if image.is_float else normalization.stores_pixels(image.form):
        return
    graph = result.subgraphs[0]
    pixels = image.like(image.name, FLOAT if image.is_float else _PIXELS)
    image.name = f"{image.name}_normalized"
    if image.is_float:
        added = [_normalizing(pixels, normalization, image)]
    else:
        added = _in_int8(pixels, normalization, image, graph.operators)
    graph.inputs, graph.operators = [pixels], added + graph.operators
    graph.tensors = [pixels, *(t for t in graph.tensors if t is not image)]
    graph.link()
    for signature in result.signatures:
        signature.inputs = dict.fromkeys(signature.inputs, pixels)
    restate(result, {pixels: {"mean": 0, "std": 1, "min": 0, "max": 255}})


def _in_int8(
    pixels: Tensor, normalization: PixelNormalization, image: Tensor, operators: list[Operator]
) -> list[Operator]:
    """The steps from uint8 pixels to the image. Takes its conversion to int8 out of `operators`."""
    source = pixels.like(f"{pixels.name}_pixels", signed(_PIXELS))
    first, form = conversion("QUANTIZE", pixels, source), signed(image.form)
    match image.readers:
        case [reader] if reader.kind == "QUANTIZE" and reader.outputs[0].form == form:
            operators.remove(reader)
            return [first, _normalizing(source, normalization, reader.outputs[0])]
    result = image.like(f"{image.name}_int8", form)
    last = conversion("QUANTIZE", result, image)
    return [first, _normalizing(source, normalization, result), last]


def _normalizing(pixels: Tensor, normalization: PixelNormalization, result: Tensor) -> Operator:
    """A convolution that computes (pixel - mean) / std, in the type of its tensors."""
    channels = pixels.shape[-1]
    mean, std = (np.broadcast_to(values, channels) for values in normalization)
    weights_form = bias_form = FLOAT
    if not pixels.is_float:
        scales = (1 / std / DType.INT8.limits[1]).astype(np.float32)
        zeros = np.zeros(channels, np.int64)
        weights_form, bias_form = (
            Form(dtype, scales, zeros, axis=0) for dtype in (DType.INT8, DType.INT32)
        )
    diagonal = np.diag(1 / std).reshape(channels, 1, 1, channels)
    weights = Tensor.constant(f"{pixels.name}_std", weights_form.encode(diagonal), weights_form)
    bias = Tensor.constant(f"{pixels.name}_mean", bias_form.encode(-mean / std), bias_form)
    options = Options("Conv2DOptions", padding="VALID", stride_h=1, stride_w=1)
    select_kernel(op := Operator("CONV_2D", [pixels, weights, bias], [result], options))
    return op
