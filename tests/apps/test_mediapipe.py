"""`--target mediapipe`. The tests that need MediaPipe itself skip without it."""

import numpy as np
import pytest

import ptq
from ptq.errors import RecipeError
from ptq.formats import model_bytes, read_model
from ptq.formats.metadata import descriptions
from ptq.recipe.loading import built_in
from tests.apps.models import described, metadata, ssd
from tests.apps.test_pixels import PIXELS, classifier, run
from tests.builder import Net
from tests.judges import snr
from tests.shortcuts import extended, kinds, quantized, reasons
from tests.targets.apps import needs_mediapipe, run_task

IMAGENET = [123.7, 116.3, 103.5], [58.4, 57.1, 57.4]
IMAGES = (30 + PIXELS * 0.6).astype(np.uint8)


def two_classes(net, x):
    return net.dense(net.reshape(net.conv(x, 4, activation="RELU"), 1, 144), 2)


def wanted(model, mean, std):
    return run(model, ((IMAGES - np.array(mean)) / std).astype(np.float32))


def problems(model):
    return [str(problem) for problem in ptq.inspect(model, target="mediapipe").problems]


@pytest.mark.parametrize(
    ("mean", "std", "io"), [(*IMAGENET, "float32"), (*IMAGENET, "uint8"), (-40, 100, "uint8")]
)
@pytest.mark.parametrize("recipe", ["int8-static", "int8-dynamic"])
def test_a_normalization_that_mediapipe_cannot_apply_is_folded_in(mean, std, io, recipe):
    model, data = classifier(mean, std)
    result = quantized(model, recipe, data, target="mediapipe", io=io)
    after = read_model(content := result.to_bytes())
    assert descriptions(after)[after.subgraphs[0].inputs[0]].normalization.is_raw
    assert snr(wanted(model, mean, std), run(content, IMAGES.astype(io))) > 30
    assert any("takes raw pixels" in note for note in result.report.notes)
    assert not result.report.warnings and not problems(content)


@pytest.mark.slow
def test_the_samples_of_the_float_model_serve_a_folded_result():
    model, data = classifier(*IMAGENET, body=two_classes)
    result = ptq.Quantizer(model).quantize("int8-static", data, target="mediapipe", io="uint8")
    assert not result.report.repairs
    found = result.validate(data, layers=True)
    assert found.snr_db > 25 and not found.warnings
    assert min(op.own_snr_db for op in found.layers.operators) > 25


def test_a_single_mean_and_std_add_no_operator():
    model, data = classifier()
    result = quantized(model, "int8-static", data, target="mediapipe", io="uint8")
    assert kinds(result) == ["QUANTIZE", "CONV_2D", "QUANTIZE"]
    assert "applies only one mean" in problems(classifier(*IMAGENET)[0])[0]


def test_int4_becomes_int8_and_int8_inputs_are_refused():
    model, data = classifier()
    int4 = extended("int8-static", {"weights": {"dtype": "int4"}}, target="mediapipe")
    assert "fewer than 8 bits" in reasons(quantized(model, int4, data))["CONV_2D"]
    with pytest.raises(RecipeError, match="allows float32, uint8, not int8"):
        quantized(model, int4, data, io="int8")


def test_landmarks_stay_float():
    net = Net()
    x = net.conv(net.input(samples=IMAGES / np.float32(255)))
    model = net.bytes(points=net.conv(x), presence=net.conv(x, 1))
    recipe = extended("int8-static", io="uint8", ranges={"x": [0, 1]})
    report = quantized(model, recipe, net.data, target="mediapipe").report
    assert (report.inputs, report.outputs) == ("uint8", "float32")
    assert (
        "reads such outputs as float32"
        in problems(quantized(model, recipe, net.data).to_bytes())[0]
    )


def test_a_detectors_float_outputs_are_reported_as_such():
    net, outputs = ssd(count=2)
    report = ptq.Quantizer(net.bytes(**outputs)).plan("int8-static", io="uint8")
    assert (report.inputs, report.outputs) == ("uint8", "float32")


def test_only_an_image_becomes_uint8():
    net = Net(count=4)
    model = net.bytes(y=net.dense(net.input(1, 16)))
    report = quantized(model, "int8-static", net.data, target="mediapipe", io="uint8").report
    assert (report.inputs, report.outputs) == ("float32", "float32")


@pytest.mark.parametrize(
    ("shape", "signature", "content", "cause"),
    [
        ((1, 6, 6, 3), None, None, "needs the mean and std"),
        ((1, 3, 6, 6), None, metadata(0, 255), "feeds only"),
        ((1, 1, 1, 3), (1, -1, -1, 3), metadata(0, 255), "--shape"),
        ((1, 6, 6, 3), None, metadata([1, 2], [3, 4]), "do not fit 3 channels"),
    ],
)
def test_an_image_that_mediapipe_could_not_feed_is_refused(shape, signature, content, cause):
    net = Net(count=1)
    x = net.input(*shape)
    x.shape_signature = signature
    model = net.model(y=net.conv(x))
    model = described(model, content) if content else model_bytes(model)
    with pytest.raises(RecipeError, match=cause):
        quantized(model, "int8-dynamic", target="mediapipe")


@needs_mediapipe
@pytest.mark.parametrize("recipe", built_in("recipe"))
def test_mediapipe_classifies_with_every_recipe(recipe):
    results, answers = [], []
    for mean, std in (127.5, 127.5), IMAGENET:
        model, data = classifier(mean, std, body=two_classes)
        for io in ("float32", "uint8"):
            results.append(quantized(model, recipe, data, target="mediapipe", io=io).to_bytes())
            answers.append(wanted(model, mean, std)[:, 0])
    found = run_task("ImageClassifier", results, [IMAGES[:, 0]] * len(results))
    assert min(map(snr, answers, found)) > 20
