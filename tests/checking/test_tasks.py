"""The check measures what each kind of output is used for."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.builder import Net
from tests.checking import models
from tests.checking.models import applied, refusal, untouched
from tests.judges import outputs, snr
from tests.shortcuts import quantized

UNGATED = {"extends": "int8-static", "min_snr": None}


def both(model, result, data, name="y"):
    return (outputs(each, data)[name] for each in (model, result.to_bytes()))


def test_an_offset_is_no_signal():
    untouched(*with_recipe(models.regression(0)))
    model, data = models.regression(1013)
    want, plain = both(model, quantized(model, "int8-static", data, io="int8"), data)
    assert snr(want, plain) > 50 and len(np.unique(plain)) < 4

    want, got = both(model, applied(model, "int8-static", data), data)
    assert snr(want - want.mean(), got - want.mean()) > 20
    assert "against its variation" in refusal(model, "int8-static", data, io="int8", strict=True)


def with_recipe(made, recipe="int8-static"):
    model, data = made
    return model, recipe, data


def test_a_detector_is_judged_by_its_highest_scores():
    def error(model, result, data):
        want, got = (1 / (1 + np.exp(-v.max(2))) for v in both(model, result, data, "scores"))
        return np.sqrt(np.square(want - got).mean())

    model, data = models.detector(-4)
    sound = untouched(model, "int8-static", data)
    [scores] = [each for each in sound.report.error if each.name == "scores"]
    assert scores.top_score_error < 0.01 and error(model, sound, data) < 0.01
    assert scores.top1_agreement is None

    model, data = models.detector(-200)
    plain = quantized(model, "int8-static", data)
    assert snr(*both(model, plain, data, "scores")) > 40 and error(model, plain, data) > 0.02
    assert error(model, applied(model, "int8-static", data), data) < 0.02
    assert "the highest scores in" in refusal(model, "int8-static", data, strict=True)


def test_an_embedding_is_judged_by_its_worst_sample():
    [sound] = untouched(*with_recipe(models.embedder(lambda x: x))).report.error
    assert sound.kind == "embedding" and sound.top1_agreement is None
    assert sound.least_cosine > 0.99 and sound.kept_neighbours > 90

    model, data = models.embedder(lambda x: np.concatenate([x[:1] / 90, x[1:]]))
    want, plain = both(model, quantized(model, "int8-static", data), data)
    assert snr(want, plain) > 15 and (want * plain).sum(-1).min() < 0.9
    assert "worst sample" in refusal(model, "int8-static", data, strict=True)
    want, got = both(model, applied(model, "int8-static", data), data)
    assert (want * got).sum(-1).min() > 0.9


def test_an_embedding_is_judged_by_its_neighbours():
    def kept(want, got):
        before, after = (
            np.linalg.norm(v - v[:, 0], axis=-1).argsort()[:, 1:11] for v in (want, got)
        )
        return np.mean([np.isin(a, b) for a, b in zip(before, after, strict=True)])

    model, data = models.embedder(lambda x: x[:1] + x / 100)
    want, plain = both(model, quantized(model, "int8-static", data), data)
    assert snr(want, plain) > 30 and kept(want, plain) < 0.7
    assert "nearest neighbours" in refusal(model, "int8-static", data, strict=True)
    assert kept(*both(model, applied(model, "int8-static", data), data)) > 0.7


def integrator(decay):
    """Sums values that cancel, and a constant one whose small weight is 0 in int8."""
    net, weights = Net(count=96), np.eye(32) + 0.0035 * np.roll(np.eye(32), 1, 1)
    weights[1::2] = weights[::2]
    samples = net.normal(96, 1, 32)
    samples[1::2] = -samples[::2]
    samples[..., 1::2] = 1
    step = net.dense(net.input(samples=samples), weights=net.const(weights), bias=False)
    state = net.binary("MUL", net.input(1, 32, name="state"), net.const(decay))
    return net.bytes(y=net.binary("ADD", state, step)), {"x": samples}


def streamed(model, data):
    runner, found = Interpreter(model_content=model).get_signature_runner(), []
    for x in data["x"]:
        found.append(runner(x=x, state=found[-1] if found else np.zeros_like(x))["y"])
    return np.array(found)


def test_a_stream_is_judged_to_its_end():
    recipe = {"rules": [{"mode": "weight_only"}], "state": {"state": "y"}}
    model, data = integrator(0.5)
    assert untouched(model, recipe, data).report.error[0].end_snr_db > 35

    model, data = integrator(1)
    want, plain = (streamed(m, data) for m in (model, quantized(model, recipe, data).to_bytes()))
    assert snr(want[:8], plain[:8]) > 25 and snr(want[-24:], plain[-24:]) < 15
    assert "at the end of the stream" in refusal(model, recipe, data, strict=True)
    assert snr(want[-24:], streamed(applied(model, recipe, data).to_bytes(), data)[-24:]) > 20


def lengths(model, data):
    runner = Interpreter(model_content=model).get_signature_runner()
    return np.array([len(runner(x=x)["rows"]) for x in data["x"]])


@pytest.mark.slow
def test_the_rows_of_a_list_are_matched():
    model, data = models.filtered()
    result = untouched(model, "int8-static", data)
    assert (lengths(model, data) != lengths(result.to_bytes(), data)).any()
    assert result.report.error[0].matched_detections > 95 and "rows matched" in str(result.report)

    model, data = models.filtered(loud=1000)
    assert "of the rows of" in " ".join(applied(model, UNGATED, data).report.warnings)
    repaired = applied(model, "int8-static", data).to_bytes()
    assert np.abs(lengths(model, data) - lengths(repaired, data)).mean() < 1


def test_only_scores_get_a_top1_agreement():
    net = Net()
    hidden = net.op("TANH", [net.dense(net.input(1, 6, 32))])
    model = net.bytes(y=hidden, p=net.softmax(net.dense(hidden, 5)))
    result = untouched(model, "int8-weight-only", net.data)
    found = {each.name: each for each in result.report.error}
    assert found["y"].top1_agreement is None and "top" not in str(found["y"])
    want, got = (v.argmax(-1) for v in both(model, result, net.data, "p"))
    assert found["p"].top1_agreement == pytest.approx(100 * np.mean(want == got))


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 2], ids=["logistic", "softmax"])
def test_two_classes_are_judged_by_the_answers_that_change(width):
    def changed(result):
        want, got = (v[..., -1] > 0.5 for v in both(model, result, data))
        return np.mean(want != got)

    model, data = models.classifier(width, count=128)
    sound = untouched(model, "int8-static", data)
    assert sound.report.error[0].changed_answers < 2 and changed(sound) < 0.02

    model, data = models.classifier(width, loud=40, count=128)
    assert changed(quantized(model, "int8-static", data)) > 0.03
    assert "of its answers" in refusal(model, "int8-static", data, strict=True)
    assert changed(applied(model, "int8-static", data)) < 0.03


def test_labels_for_each_token_leave_out_the_negative_ones():
    net = Net()
    model = net.bytes(y=net.dense(net.dense(net.input(1, 6, 32)), 5))
    labels = outputs(model, net.data)["y"].argmax(-1)[:, 0]
    labels[:, 0], labels[:, 4:] = (labels[:, 0] + 1) % 5, -100
    result = untouched(model, "int8-weight-only", net.data, labels=labels)
    is_right = outputs(result.to_bytes(), net.data)["y"].argmax(-1)[:, 0] == labels
    assert result.report.accuracy.original == 75
    assert result.report.accuracy.quantized == pytest.approx(100 * is_right[:, :4].mean())
