import numpy as np
import pytest

import ptq
from tests.builder import small_cnn
from tests.evaluation.pairs import command, quantize, strict_json, written


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model, data = small_cnn(count=8)
    return written(tmp_path_factory.mktemp("pair"), model, quantize(model, data), data)


def validate(pair, *flags):
    return command("validate", pair.original, pair.quantized, "--data", pair.data, *flags)


@pytest.mark.slow
def test_json_holds_everything(pair, tmp_path):
    np.save(labels := tmp_path / "labels.npy", ptq.run(pair.original, pair.data)["y"].argmax(-1))
    flags = "--json", "--layers", "--labels", labels, "--backend", "numpy-micro", "--min-snr", 10
    result = validate(pair, *flags)
    found = strict_json(result.stdout)
    assert result.exit_code == 0
    assert found["quantized_bytes"] == pair.quantized.stat().st_size
    assert (found["backend"], found["accuracy"]["output"]) == ("numpy-micro", "y")
    assert sorted(op["index"] for op in found["layers"]["operators"]) == list(range(9))


def test_a_low_snr_gives_status_1_after_the_figures(pair):
    result = validate(pair, "--min-snr", 90)
    assert result.exit_code == 1
    assert "y: SNR" in result.stdout
    assert "below the required 90 dB" in result.stderr


def test_labels_that_fit_no_output(pair, tmp_path):
    np.save(labels := tmp_path / "labels.npy", np.arange(8) + 10)
    result = validate(pair, "--labels", labels)
    assert result.exit_code == 2
    assert "the labels go up to 17" in result.stderr


def test_bad_flags(pair):
    for flags, message in [(["--report", pair.data], "is an input"), (["--min-snr", "nan"], "nan")]:
        result = validate(pair, *flags)
        assert (result.exit_code, message in result.stderr) == (2, True)
