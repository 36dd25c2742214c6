"""Samples that cannot be what the model will see are refused, with the likely cause."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ptq import ImageFolder, Quantizer
from ptq.errors import DataError
from ptq.formats import read_model
from tests.apps.models import described, metadata
from tests.builder import Net
from tests.checking.models import applied, classifier, regression, untouched
from tests.evaluation.pairs import command
from tests.judges import worst_snr
from tests.shortcuts import extended, quantized


def image_model(has_metadata=True):
    """It takes pixels from -1 to 1."""
    net = Net()
    x = net.input(samples=np.float32(net.rng.uniform(-1, 1, (16, 1, 8, 8, 3))))
    model = net.model(y=net.conv(x))
    return described(model, metadata(127.5, 127.5) if has_metadata else b""), net.data


def ruled_out_by_metadata():
    model, data = image_model()
    return model, data, {"x": 127.5 * (data["x"] + 1)}, "images give -1 to 1"


def too_dim_for_metadata():
    model, data = image_model()
    return model, data, {"x": data["x"] / 255}, "images give -1 to 1"


def one_answer():
    model, data = classifier()
    x = data["x"]
    return model, data, {"x": x[:1] + x / 20}, r"one answer, class \d, for all 64 samples"


def wrong_scale():
    """Its first layer is made for pixels from 0 to 255."""
    net = Net()
    x = net.input(samples=np.float32(net.rng.uniform(0, 255, (32, 1, 4, 4, 3))))
    weights = net.normal(8, 1, 1, 3) / 100
    x = net.conv(x, weights=net.const(weights), bias=net.const(-127.5 * weights.sum((1, 2, 3))))
    model = net.bytes(y=net.softmax(net.dense(net.reshape(x, 1, 128), 10)))
    return model, net.data, {"x": net.data["x"] / 255}, "scale .* multiplied by 255"


def too_few():
    model, data = regression(0)
    return model, data, {"x": data["x"][:4]}, "only 4 samples"


def copies():
    model, data = regression(0)
    return model, data, {"x": data["x"][:2].repeat(20, 0)}, "of the 40 samples, only 2 are distinct"


def outlier():
    model, data = regression(0)
    x = data["x"].copy()
    x[17, 0, 3] = -9999
    return model, data, {"x": x}, "sample 17 would set the range of 'x' .* -9999"


def zero_state():
    net = Net()
    x, state = net.input(1, 16), net.input(samples=np.tanh(net.normal(32, 1, 32)), name="state_in")
    state = net.op("TANH", [net.binary("ADD", net.dense(x), net.dense(state))])
    model = net.bytes(y=net.dense(state, 4), state_out=state)
    zeros = net.data | {"state_in": 0 * net.data["state_in"]}
    return model, net.data, zeros, "'state_in' is 0 in every sample.*state: .*state_out"


MISTAKES = [
    *(ruled_out_by_metadata, too_dim_for_metadata, one_answer, wrong_scale),
    *(too_few, copies, outlier, zero_state),
]
LENIENT = extended("int8-static", min_snr=None)
"""Leaves only the tests of the samples."""


@pytest.mark.slow
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_unless_the_user_insists(mistake):
    model, sound, wrong, cause = mistake()
    untouched(model, "int8-static", sound)
    with pytest.raises(DataError, match=f"{cause}.*--trust-data"):
        applied(model, LENIENT, wrong)
    trusted = applied(model, LENIENT, wrong, trust_data=True)
    assert trusted.report.error
    assert trusted.to_bytes() == applied(model, "int8-static", wrong, check=False).to_bytes()


@pytest.mark.parametrize("mistake", [each for each in MISTAKES if each is not too_few])
def test_calibrate_and_tune_name_it_too(mistake):
    model, _, wrong, cause = mistake()
    with pytest.raises(DataError, match=cause):
        Quantizer(model).calibrate("int8-static", wrong)
    with pytest.raises(DataError, match=cause):
        Quantizer(model).tune(wrong, min_snr=20)


@pytest.mark.parametrize(
    ("words", "options"),
    [("apply int8-static", []), ("calibrate int8-static", []), ("tune", ["--min-snr", 20])],
)
def test_each_command_has_status_2_and_takes_trust_data(files, words, options):
    model, _, wrong, _ = copies()
    arguments = [*words.split(), *files(model, wrong), *options, "-o", "out"]
    done = command(*arguments)
    assert done.exit_code == 2 and "only 2 are distinct" in done.stderr
    assert not Path("out").exists()
    assert command(*arguments, "--trust-data").exit_code == 0 and Path("out").exists()


def test_the_parts_of_a_calibration_may_be_small_but_not_their_sum():
    model, data = regression(0)
    parts = [Quantizer(model).calibrate("int8-static", x) for x in np.split(data["x"][:12], 3)]
    untouched(model, "int8-static", statistics=parts)
    with pytest.raises(DataError, match="only 4 samples"):
        applied(model, "int8-static", statistics=parts[0])
    assert applied(model, LENIENT, statistics=parts[0], trust_data=True).report.error


def test_an_outlier_is_no_matter_where_samples_set_no_range():
    model, _, wrong, _ = outlier()
    assert worst_snr(model, untouched(model, "int8-weight-only", wrong).to_bytes(), wrong) > 30


def test_a_std_for_pixels_from_0_to_1_is_converted_in_the_message(tmp_path):
    model, data = image_model(has_metadata=False)
    for number, x in enumerate(data["x"]):
        Image.fromarray(np.uint8(127.5 * (x[0] + 1))).save(tmp_path / f"{number}.png")
    wrong = ImageFolder(tmp_path, mean=0.5, std=0.5)
    with pytest.raises(DataError, match=r"give the mean 127\.5 and the std 127\.5"):
        applied(model, "int8-static", wrong)
    trusted = applied(model, "int8-static", wrong, trust_data=True)
    assert trusted.to_bytes() == quantized(model, "int8-static", wrong).to_bytes()
    result = untouched(model, "int8-static", ImageFolder(tmp_path, mean=127.5, std=127.5))
    assert worst_snr(model, result.to_bytes(), data) > 25


@pytest.mark.parametrize("io", ["float32", "int8"])
def test_an_image_input_covers_the_range_of_the_metadata(io):
    def span(has_metadata):
        model, data = image_model(has_metadata)
        result = untouched(model, "int8-static", {"x": data["x"] / 4}, io=io)
        [conv] = [op for op in read_model(result.to_bytes()).operators if op.kind == "CONV_2D"]
        return conv.inputs[0].form.span

    assert span(True) == pytest.approx((-1, 1), abs=0.01)
    assert span(False) == pytest.approx((-0.25, 0.25), abs=0.01)
