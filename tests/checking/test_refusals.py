"""A result that fails the check, and cannot be repaired, is not written."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.builder import Net
from tests.checking.models import advice, applied, bottleneck, classifier, refusal, untouched
from tests.evaluation.pairs import command
from tests.judges import outputs, snr, worst_snr
from tests.shortcuts import extended, quantized

MODEL, DATA = bottleneck()
SOUND = bottleneck(loud=1)[0]
OUTPUT = Path("out.tflite")


@pytest.mark.slow
def test_a_refusal_names_the_loss_the_operators_and_a_setting_that_accepts_it(files):
    arguments = ["apply", "int8-static", *files(MODEL, DATA), "--strict", "-o", OUTPUT]
    done = command(*arguments, "--save-recipe", "saved.yaml")
    assert (done.exit_code, done.stdout) == (1, "")
    assert {path.name for path in Path().iterdir()} == {"m.tflite", "d.npz"}
    for words in ["'y' has an SNR of", "below the required 15 dB", "#1 MUL", "`strict`"]:
        assert words in done.stderr

    assert command(*arguments, *advice(done.stderr)).exit_code == 0
    assert OUTPUT.read_bytes() == quantized(MODEL, "int8-static", DATA, strict=True).to_bytes()
    assert worst_snr(MODEL, OUTPUT.read_bytes(), DATA) < 10


def test_a_refusal_leaves_an_older_result_as_it_was(files):
    settings = "--strict", "-o", OUTPUT
    assert command("apply", "int8-static", *files(SOUND, DATA), *settings).exit_code == 0
    older = OUTPUT.read_bytes()
    assert command("apply", "int8-static", *files(MODEL, DATA), *settings).exit_code == 1
    assert OUTPUT.read_bytes() == older and worst_snr(SOUND, older, DATA) > 30


def test_a_recipe_without_extends_is_checked_too():
    recipe = {"rules": [{"mode": "static"}]}
    untouched(SOUND, recipe, DATA)
    assert worst_snr(MODEL, applied(MODEL, recipe, DATA).to_bytes(), DATA) > 20
    assert "`strict`" in refusal(MODEL, recipe | {"strict": True}, DATA)


@pytest.mark.slow
@pytest.mark.parametrize("io", ["int8", "uint8"])
def test_an_integer_input_that_is_too_coarse_is_refused(io):
    untouched(SOUND, "int8-static", DATA, io=io)
    net, sizes = Net(), np.float32([1000] + [1] * 31)
    x = net.input(samples=sizes * net.normal(32, 1, 32))
    model = net.bytes(y=net.dense(net.binary("MUL", x, net.const(1 / sizes))))
    message = refusal(model, "int8-static", net.data, io=io)
    assert f"its {io} inputs" in message and "--io" in message
    result = applied(model, "int8-static", net.data, io=io, min_snr=float(advice(message)[1]))
    assert worst_snr(model, result.to_bytes(), net.data) < 10


def test_only_a_lower_floor_or_no_check_lifts_the_gate():
    model, data = bottleneck(loud=40)
    plain = quantized(model, "int8-static", data).to_bytes()
    assert 8 < worst_snr(model, plain, data) < 14
    assert applied(model, "int8-static", data).report.repairs
    assert applied(model, "int8-static", data, min_snr=5).to_bytes() == plain
    unchecked = applied(model, extended("int8-static", min_snr=None), data)
    assert unchecked.to_bytes() == plain and "below the required" in unchecked.report.warnings[0]
    assert "required 14.5 dB" in refusal(model, "int8-static", data, min_snr=14.5, strict=True)


def test_a_higher_floor_keeps_the_other_limits():
    net = Net()
    model = net.bytes(y=net.dense(net.input(1, 32), 1, bias=net.const([1013])))
    settings = {"strict": True, "io": "int8"}
    result = applied(model, "int8-static", net.data, min_snr=14, **settings)
    assert worst_snr(model, result.to_bytes(), net.data) > 50
    assert "its variation" in refusal(model, "int8-static", net.data, min_snr=20, **settings)


@pytest.mark.slow
def test_a_floor_holds_for_small_columns_in_every_command(files):
    net, sizes = Net(), np.float32([100, 70, 90, 2])
    weights = net.const(net.normal(4, 32) * sizes[:, None])
    model = net.bytes(y=net.dense(net.dense(net.input(1, 32)), weights=weights, bias=False))
    arguments = [*files(model, net.data), "--min-snr", 25]
    want = outputs(model, net.data)["y"]

    def snrs():
        got = outputs(OUTPUT.read_bytes(), net.data)["y"]
        return snr(want, got), snr(want[..., 3], got[..., 3])

    def validated():
        return command("validate", arguments[0], OUTPUT, *arguments[1:])

    quantized(model, "int8-static", net.data).save(OUTPUT)
    whole, small = snrs()
    assert small < 20 and whole > 30
    for done in (validated(), command("apply", "int8-static", *arguments, "--strict")):
        assert done.exit_code == 1 and "small columns, below the required 25 dB" in done.stderr
    for name in (["apply", "int8-static"], ["tune"]):
        OUTPUT.unlink()
        assert command(*name, *arguments, "-o", OUTPUT).exit_code == 0
        assert min(snrs()) > 25 and validated().exit_code == 0


def test_a_saved_recipe_gives_the_same_bytes_and_keeps_the_check(tmp_path):
    (repaired := applied(MODEL, "int8-static", DATA)).save_recipe(saved := tmp_path / "r.yaml")
    assert repaired.report.repairs and yaml.safe_load(saved.read_text()).get("min_snr", 15)
    assert untouched(MODEL, saved, DATA).to_bytes() == repaired.to_bytes()

    untouched(SOUND, "int8-static", DATA, strict=True).save_recipe(saved)
    assert "below the required" in refusal(MODEL, saved, DATA)


def test_labels_add_the_accuracy(files):
    model, data = classifier()
    labels = outputs(model, data)["y"].argmax(-1).ravel()
    labels[:16] = (labels[:16] + 1) % 6
    arguments = ["apply", "int8-dynamic", *files(model, data), "--labels", "l.npy"]
    np.save("l.npy", labels)
    found = json.loads(command(*arguments, "-o", OUTPUT, "--json").stdout)["accuracy"]
    is_right = outputs(OUTPUT.read_bytes(), data)["y"].argmax(-1).ravel() == labels
    assert (found["original"], found["quantized"]) == (75, pytest.approx(100 * is_right.mean()))
    done = command(*arguments, "--no-check")
    assert done.exit_code == 2 and "labels serve the check" in done.stderr


def test_a_fall_in_accuracy_is_a_loss():
    model, data = classifier(loud=1000)
    labels = outputs(model, data)["y"].argmax(-1).ravel()
    message = refusal(model, "int8-static", data, labels=labels, strict=True)
    assert "accuracy falls from 100.0%" in message
    result = applied(model, "int8-static", data, labels=labels)
    assert "accuracy 100.0% -> " in str(result.report)
    assert np.mean(outputs(result.to_bytes(), data)["y"].argmax(-1).ravel() == labels) > 0.93


@pytest.mark.slow
@pytest.mark.parametrize("floor", [[], ["--min-snr", 90]])
def test_the_advice_accepts_a_classifier_that_misses_the_users_kl(files, floor):
    arguments = ["apply", "int8-static", *files(*classifier()), "--strict", "-o", OUTPUT]
    arguments += ["--max-kl", 1e-9, *floor]
    done = command(*arguments)
    assert done.exit_code == 1 and "--max-kl" in advice(done.stderr)
    assert command(*arguments, *advice(done.stderr)).exit_code == 0
