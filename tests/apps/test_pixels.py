import io
import json
import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner
from PIL import Image

from ptq import ImageFolder
from ptq.cli import ptq
from ptq.data import data_files, load_samples
from ptq.evaluation.evaluator import pair_entry
from ptq.evaluation.kinds import OutputKinds
from ptq.formats import read_model
from ptq.formats.metadata import descriptions, restate
from ptq.graph import Options
from tests.apps.models import described, metadata
from tests.builder import Net
from tests.judges import snr
from tests.shortcuts import extended, kinds, quantized

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 1, 6, 6, 3), np.uint8)


def classifier(mean=127.5, std=127.5, content=None, body=lambda net, x: net.conv(x, 16, 5)):
    """Its file, and samples of dim images."""
    net = Net()
    x = net.input(samples=((30 + PIXELS * 0.6 - mean) / std).astype(np.float32))
    model = net.model(y=body(net, x))
    return described(model, metadata(mean, std) if content is None else content), net.data


def run(model, inputs):
    """As an app does: the input gets these very bytes."""
    interpreter = Interpreter(model_content=model)
    runner = interpreter.get_signature_runner()
    scale, zero = runner.get_output_details()["y"]["quantization"]
    return (np.array([runner(x=x)["y"] for x in inputs], float) - zero) * (scale or 1)


def input_form(result):
    form = read_model(result.to_bytes()).subgraphs[0].inputs[0].form
    return form.step, form.zero


def stated_limits(model):
    data = dict(model.metadata)["TFLITE_METADATA"].read()
    return [
        data[at + data[at:][:4].view("<u4")[0] + 4 :][:4].view("<f4")[0]
        for said in descriptions(model).values()
        for at in map(said.places.get, ("max", "min"))
    ]


@pytest.mark.parametrize(("mean", "std", "zero"), [(127.5, 127.5, 128), ([0] * 3, [255] * 3, 0)])
def test_a_uint8_input_takes_raw_pixels(mean, std, zero):
    model, data = classifier(mean, std)
    result = quantized(model, "int8-static", data, io="uint8")
    assert input_form(result) == (np.float32(1 / np.mean(std)), zero)
    assert (kinds(result), result.report.warnings) == (["QUANTIZE", "CONV_2D", "QUANTIZE"], [])
    pixels = (30 + PIXELS * 0.6).astype(np.uint8)
    want = run(model, reals := ((pixels - np.array(mean)) / std).astype(np.float32))
    assert snr(want, run(result.to_bytes(), pixels)) > 35

    after = read_model(result.to_bytes())
    fed = pair_entry(read_model(model), after, 0).feed(after, {"x": reals[0]})
    np.testing.assert_array_equal(after.entries[0].encoded(fed)["x"], pixels[0])
    assert stated_limits(after) == [255, 0, 255, 0]
    old, new = (dict(m.metadata)["TFLITE_METADATA"].read() for m in (read_model(model), after))
    assert np.count_nonzero(old != new[: len(old)]) <= 8  # Four offsets.
    assert zipfile.ZipFile(io.BytesIO(result.to_bytes())).read("labels.txt") == b"cat\ndog"


def joined(net, x):
    loud = net.binary("MUL", net.conv(x, 3), net.const([3]))
    return net.op("CONCATENATION", [x, loud], (1, 6, 6, 6), Options("ConcatenationOptions", axis=3))


@pytest.mark.parametrize("recipe", ["int8-static-accurate", "int16x8", "int8-dynamic"])
def test_the_pixels_do_not_narrow_what_they_join(recipe):
    model, data = classifier(0, 255, body=joined)
    result = quantized(model, recipe, data, io="uint8")
    assert input_form(result) == (np.float32(1 / 255), 0)
    pixels = (30 + PIXELS * 0.6).astype(np.uint8)
    assert snr(run(model, pixels / np.float32(255)), run(result.to_bytes(), pixels)) > 30


@pytest.mark.parametrize(
    ("made", "keys", "cause"),
    [
        ({"mean": [123.7, 116.3, 103.5]}, {}, "can express the mean 123.7,116.3,103.5"),
        ({"mean": -10}, {}, "can express the mean -10"),
        ({"content": metadata(0, 0)}, {}, "no usable mean and std"),
        ({"content": metadata(0, 255)[:90]}, {}, "damaged"),
        ({"std": 1, "content": metadata(0, 255)}, {}, "but by TFLITE_METADATA images give 0 to 1"),
        ({}, {"ranges": {"x": [-0.5, 0.5]}}, "it needs 0.00784314 and 128"),
        ({}, {"io": "int8"}, "refuse int8"),
        ({}, {"io": {"outputs": "int16"}}, "refuse int16"),
    ],
)
def test_what_an_app_would_get_wrong_is_said(made, keys, cause):
    model, data = classifier(**made)
    result = quantized(model, extended("int8-static", **{"io": "uint8"} | keys), data)
    (warning,) = result.report.warnings
    assert cause in warning


def test_a_label_file_marks_scores_only_if_it_fits():
    def kind(classes):
        model = read_model(classifier(body=lambda net, x: net.conv(x, classes))[0])
        return OutputKinds.of(model, model.entries[0]).kinds["y"]

    assert (kind(2), kind(3)) == ("scores", "values")


def test_no_damage_to_the_metadata_raises():
    model, whole = read_model(classifier()[0]), metadata(127.5, 127.5)
    stored = type(model.metadata[0][1])
    found = set()
    for at, value in np.ndindex(len(whole), 2):
        damaged = whole[:at] + (b"\xff", b"\x03")[value] + whole[at + 1 :]
        model.metadata = [("TFLITE_METADATA", stored(damaged))]
        if said := descriptions(model):
            restate(model, {tensor: {"min": 0, "max": 255, "mean": 0} for tensor in said})
        found.add(len(said))
    assert {0, 2} <= found


def test_images_are_scaled_as_the_metadata_says_unless_the_user_does(tmp_path, caplog):
    Image.fromarray(pixels := PIXELS[0, 0]).save(tmp_path / "0.png")
    model, data = classifier(100, 50)

    def loaded(folder, model=model):
        (sample,) = load_samples(folder, read_model(model))
        return sample.inputs["x"][0]

    with caplog.at_level("INFO", "ptq"):
        np.testing.assert_allclose(loaded(tmp_path), (pixels - 100.0) / 50, 1e-6)
        np.testing.assert_allclose(loaded(ImageFolder(tmp_path, mean=0)), pixels / 50, 1e-6)
        np.testing.assert_array_equal(loaded(ImageFolder(tmp_path, 0, 1)), pixels)
    assert [text.partition(",")[0] for text in caplog.messages] == [
        "The images get mean 100 and std 50",
        "The images get std 50",
    ]
    assert data_files(tmp_path) == [tmp_path / "0.png"]

    model, data = classifier()
    result = quantized(model, "int8-static", data, io="uint8").to_bytes()
    form = read_model(result).subgraphs[0].inputs[0].form
    np.testing.assert_array_equal(form.encode(loaded(tmp_path, result)), pixels)


def test_flags_and_recipe_keys_give_the_same_images(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    Image.fromarray(PIXELS[0, 0, :3]).save(photos / "0.png")
    (path := tmp_path / "model.tflite").write_bytes(model := classifier()[0])
    keys = {"resize": "letterbox", "fill": 114, "bgr": True}
    flags = ["--data", photos, "--resize", "letterbox", "--fill", 114, "--bgr", "--no-check"]
    arguments = ["apply", "int8-static", path, *flags, "-o", tmp_path / "out.tflite", "--json"]
    done = CliRunner().invoke(ptq, list(map(str, arguments)))
    assert "mean 127.5 and std 127.5" in done.stderr and not json.loads(done.stdout)["warnings"]
    by_recipe = quantized(model, extended("int8-static", data={"images": str(photos)} | keys))
    assert by_recipe.to_bytes() == (tmp_path / "out.tflite").read_bytes()
    assert by_recipe.to_bytes() != quantized(model, "int8-static", photos).to_bytes()
